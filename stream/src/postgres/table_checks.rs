//! Finds problems in the tables that a route follows. Each finding says how to fix it.

use postgres_protocol::escape::escape_identifier;

use super::{
    catalog::{Catalog, Generated, Table},
    publication::Publication,
    types::{JsonForm, Types},
};
use crate::{
    config::{RouteConfig, TableConfig},
    model::{Finding, lists_column},
    origin::{route_checks, skipped_tables},
};

/// Finds the problems of the tables that `route` follows.
///
/// `reads_log` is false if the changes come from a broker, and `publication` is not the stream's.
pub(super) fn check_tables(
    route: &RouteConfig,
    catalog: &Catalog,
    publication: &Publication,
    reads_log: bool,
) -> Vec<Finding> {
    let schemas = catalog.schemas();
    let mut findings = Vec::new();
    let mut all_tables = Vec::new();
    for (index, entry) in route.tables.iter().enumerate() {
        let pattern = &entry.table;
        let mut tables: Vec<_> =
            catalog.tables.iter().filter(|table| pattern.matches(&table.schema.name)).collect();
        if tables.is_empty() {
            findings.push(Finding::fatal(format!(
                "no table matches {pattern} (views and partitions do not count): \
                 create it, or correct the name, which is SCHEMA.TABLE"
            )));
        }
        let skipped = skipped_tables(entry, &schemas);
        findings.extend(skipped.iter().map(route_checks::skipped_table_finding));
        tables.retain(|table| skipped.iter().all(|skipped| skipped.name != table.schema.name));
        for table in tables {
            let mut causes = Vec::from_iter(why_unreadable(table, &publication.quoted_user));
            let obstacle = publication
                .why_unpublishable(table)
                .or_else(|| why_unpublished(table, publication));
            match obstacle.filter(|_| reads_log) {
                Some(cause) => causes.push(cause),
                // The advice on old values could harm a table that has one of those obstacles.
                None => causes.extend(check_logged_columns(
                    route,
                    entry,
                    table,
                    &catalog.types,
                    publication,
                )),
            }
            findings.extend(causes.into_iter().map(Finding::fatal));
            let schema = &table.schema;
            let is_first = index == 0;
            let quote = escape_identifier;
            findings.extend(route_checks::check_columns(route, entry, schema, is_first, quote));
            all_tables.push(schema.clone());
        }
    }
    route_checks::check_across_tables(route, &all_tables, &mut findings);
    findings
}

fn why_unreadable(table: &Table, user: &str) -> Option<String> {
    let name = &table.schema.quoted_name;
    if !table.details.may_read {
        return Some(format!(
            "the user cannot read {name}: run GRANT USAGE ON SCHEMA {} TO {user}; \
             GRANT SELECT ON {name} TO {user};",
            table.details.quoted_schema
        ));
    }
    table.details.has_row_security.then(|| {
        format!("row security hides rows of {name} from the user: run ALTER ROLE {user} BYPASSRLS;")
    })
}

/// Returns why an existing publication does not send all changes of `table`, and never will.
fn why_unpublished(table: &Table, publication: &Publication) -> Option<String> {
    let name = &table.schema.quoted_name;
    let publication_name = publication.quoted_name();
    let add = publication.add_statement(table);
    let may_add = publication.may_change && table.details.is_owner;
    match &table.details.membership {
        None if publication.exists && !may_add => Some(format!(
            "the publication does not list {name}, and the user may not add it: \
             as an administrator, run {add};"
        )),
        Some(membership) if membership.is_filtered => Some(format!(
            "the publication has only some rows or columns of {name}: \
             run ALTER PUBLICATION {publication_name} DROP TABLE {name}; {add};"
        )),
        _ if publication.hides_partitions && table.details.is_partitioned => Some(format!(
            "the publication hides the partitions of {name}: \
             run ALTER PUBLICATION {publication_name} SET (publish_via_partition_root = false);"
        )),
        _ => None,
    }
}

/// Finds the columns that the route must read from each change, before and after, but cannot.
fn check_logged_columns(
    route: &RouteConfig,
    entry: &TableConfig,
    table: &Table,
    types: &Types,
    publication: &Publication,
) -> Vec<String> {
    let Table { schema, details } = table;
    let mut needed: Vec<_> = entry.key.names().iter().collect();
    if entry.affects.is_none() {
        needed.extend(route.placement_columns());
    }
    let columns =
        details.columns.iter().filter(|column| lists_column(needed.clone(), &column.name));

    let mut causes = Vec::new();
    for column in columns {
        let subject = format!("the route needs the column {:?} of {}", column.name, schema.name);
        let form = types.json_form(column.type_oid);
        let is_structured = matches!(form, None | Some(JsonForm::Json | JsonForm::Array { .. }));
        let is_key = lists_column(entry.key.names(), &column.name);
        if column.generated != Generated::No {
            causes.push(format!("{subject}, but it is generated: use a plain column"));
        } else if form.is_none() || (is_key && is_structured) {
            causes.push(format!("{subject}, but its type is too complex: use a plain column"));
        } else if schema.columns_without_old_values.contains(&column.name) {
            let fix = full_identity_fix(table, publication);
            causes.push(format!("{subject} as it was before a change, which the log lacks: {fix}"));
        }
    }
    causes
}

/// Says how to make the log have all old values of `table`.
fn full_identity_fix(table: &Table, publication: &Publication) -> String {
    if table.details.columns.iter().any(|column| publication.rejects_in_identity(column.generated))
    {
        return "REPLICA IDENTITY FULL would make UPDATEs fail, because of a generated column. Add \
                the column to a unique index, and use REPLICA IDENTITY USING INDEX"
            .into();
    }
    let leaves = table.details.leaves.iter().filter(|leaf| leaf.identity.is_some());
    let statements: Vec<_> = leaves
        .map(|leaf| format!("ALTER TABLE {} REPLICA IDENTITY FULL;", leaf.quoted_name))
        .collect();
    format!("run {}", statements.join(" "))
}
