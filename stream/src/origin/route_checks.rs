//! Finds the problems of a route's columns that do not depend on the kind of database.

use std::sync::Arc;

use foldhash::HashSet;

use super::selection::{SkipReason, SkippedTable};
use crate::{
    Error,
    config::{RouteConfig, TableConfig, TargetConfig},
    error::Result,
    model::{ColumnType, Finding, TableSchema},
};

/// Adds the problems of all `tables` of `route` together, unless `findings` has a fatal one.
pub(crate) fn check_across_tables(
    route: &RouteConfig,
    tables: &[Arc<TableSchema>],
    findings: &mut Vec<Finding>,
) {
    if findings.iter().any(|finding| finding.is_fatal) {
        return;
    }
    if !route.target.stores_rows() {
        findings.extend(check_location_columns(route, tables));
    }
    findings.extend(check_omitted_columns(route, tables));
}

/// Reports a table that matches a pattern, but is not followed.
pub(crate) fn skipped_table_finding(table: &SkippedTable) -> Finding {
    match table.reason {
        SkipReason::AmbiguousCase => Finding::fatal(table.to_string()),
        _ => Finding::warning(table.to_string()),
    }
}

/// Finds the columns that the target needs for its cache keys, but that none of `tables` has.
fn check_location_columns(route: &RouteConfig, tables: &[Arc<TableSchema>]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in route.target.location_columns() {
        if tables.iter().all(|table| table.column(name).is_err()) {
            let message = format!("none of the route's tables has the column {name:?}");
            findings.push(Finding::fatal(message));
        }
    }
    findings
}

/// Finds the names in `omit` that none of `tables` has. A misspelled name would protect nothing.
fn check_omitted_columns(route: &RouteConfig, tables: &[Arc<TableSchema>]) -> Vec<Finding> {
    let is_unknown = |name: &&String| tables.iter().all(|table| table.column(name).is_err());
    let to_finding = |name: &String| Finding {
        // A fetched document may have fields of its own.
        is_fatal: route.fetch.is_none(),
        message: format!("`omit` names {name:?}, but none of the route's tables has that column"),
    };
    route.omit.iter().filter(is_unknown).map(to_finding).collect()
}

/// Finds the columns that `route` needs but `table` lacks, and columns of an unsuitable type.
///
/// `is_first_pattern` is true if the route's first pattern matched `table`. Such a table has one
/// row for each key. The other tables only tell the route which keys have changed. `quote`
/// writes a name as the database needs it.
pub(crate) fn check_columns(
    route: &RouteConfig,
    table_config: &TableConfig,
    table: &TableSchema,
    is_first_pattern: bool,
    quote: fn(&str) -> String,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in required_columns(route, table_config, is_first_pattern) {
        if let Err(error) = table.column(name) {
            findings.push(Finding::fatal(error.to_string()));
        }
    }

    let key_columns = table_config.key.names();
    let stores_rows = route.target.stores_rows();
    let is_float = |name: &String| {
        table.column(name).is_ok_and(|column| column.declared_type.starts_with("float"))
    };
    if stores_rows && key_columns.iter().any(is_float) {
        findings.push(Finding::fatal(format!(
            "the key of {} is a FLOAT, by which rows cannot be found exactly",
            table.name
        )));
    }
    if table_config.affects_reads(&table.name) {
        findings.push(Finding::warning(format!(
            "`affects` seems to read {}, and then finds no documents for a deleted row: \
             set `key` to the column that the documents refer to, and query only them",
            table.name
        )));
    }
    if !is_first_pattern {
        return findings;
    }

    findings.extend(check_shard_column(route, table));
    if findings.is_empty() && stores_rows && !table.is_unique(key_columns) {
        let names = key_columns.iter().filter_map(|name| table.column(name).ok());
        let columns = names.map(|column| quote(&column.name)).collect::<Vec<_>>().join(", ");
        findings.push(Finding::warning(format!(
            "rows of {} that share a key overwrite each other: \
             run ALTER TABLE {} ADD UNIQUE ({columns});",
            table.name, table.quoted_name
        )));
    }
    findings
}

/// Returns the columns that every table of `table_config` must have.
fn required_columns<'a>(
    route: &'a RouteConfig,
    table_config: &'a TableConfig,
    is_first_pattern: bool,
) -> Vec<&'a String> {
    let mut columns = Vec::from_iter(table_config.key.names());
    columns.extend(&table_config.columns);
    if is_first_pattern {
        columns.extend(&route.tenant_column);
        columns.extend(&route.verify.time_column);
        columns.extend(&route.patch);
        if let TargetConfig::Search(search) = &route.target {
            columns.extend(&search.routing);
        }
    }
    // With several patterns or with `fetch`, the target's columns may come from somewhere else.
    if route.tables.len() == 1 && route.fetch.is_none() {
        columns.extend(route.target.location_columns());
        columns.extend(route.target.part().map(|part| &part.column));
    }
    columns.sort();
    columns.dedup();
    columns
}

/// Warns if the target chooses shards by an integer, but the column is not numeric.
fn check_shard_column(route: &RouteConfig, table: &TableSchema) -> Option<Finding> {
    let TargetConfig::Sql(shards) = &route.target else { return None };
    let column = table.column(shards.integer_column()?).ok()?;
    if matches!(column.column_type, ColumnType::Integer { .. } | ColumnType::Number) {
        return None;
    }
    Some(Finding::warning(format!(
        "a row whose {:?} is no integer will be parked: for text, set `shard_hash = \"java\"`",
        column.name
    )))
}

/// Fails if the result of a `fetch` query has two columns with one name, or lacks a key column.
pub(crate) fn check_result_columns(
    columns: impl IntoIterator<Item = impl AsRef<str>>,
    key_columns: &[String],
) -> Result<()> {
    let mut names = HashSet::default();
    for column in columns {
        let name = column.as_ref();
        let is_new = names.insert(name.to_lowercase());
        if !is_new {
            let cause = format!("`fetch` returns two columns named {name:?}: rename one with AS");
            return Err(Error::Setup(cause));
        }
    }
    match key_columns.iter().find(|name| !names.contains(&name.to_lowercase())) {
        Some(name) => Err(Error::Setup(format!("`fetch` must return the key column {name:?}"))),
        None => Ok(()),
    }
}
