//! The publication, which lists the tables whose changes the server sends.
//!
//! Tables are always listed one by one. `FOR ALL TABLES` would make the application's UPDATEs fail
//! on every table that has no replica identity.

use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::{
    catalog::{Catalog, Generated, Table},
    database::Database,
};
use crate::{config::RouteConfig, error::Result, origin::skipped_tables};

/// From this version on, UPDATEs fail if the replica identity has a column that is not published.
const GENERATED_COLUMNS_VERSION: u32 = 180_000;

const PUBLICATION_SQL: &str = "
    SELECT $1::text AS name, p.oid IS NOT NULL AS exists, quote_ident(current_user) AS quoted_user,
        current_setting('server_version_num')::int AS server_version,
        coalesce(
            pg_has_role(pubowner, 'USAGE'), has_database_privilege(current_database(), 'CREATE')
        ) AS may_change,
        obj_description(p.oid, 'pg_publication') AS comment,
        coalesce(pubinsert AND pubupdate AND pubdelete AND pubtruncate, true) AS has_all_actions,
        coalesce(pubviaroot, false) AS hides_partitions,
        p.oid IS NULL OR to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's' AS has_stored_columns,
        ARRAY(
            SELECT json_build_array(c.oid::bigint, format('%s.%I', relnamespace::regnamespace, relname))
            FROM pg_publication_rel JOIN pg_class c ON c.oid = prrelid WHERE prpubid = p.oid
            ORDER BY c.oid
        ) AS tables
    FROM (SELECT) AS one LEFT JOIN pg_publication p ON pubname = $1::text";

/// A publication as it is, or as the stream would create it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Publication {
    name: String,
    pub(super) exists: bool,
    pub(super) quoted_user: String,
    server_version: u32,
    /// True if the stream's user may alter the publication, or may create it if it is missing.
    pub(super) may_change: bool,
    comment: Option<String>,
    pub(super) has_all_actions: bool,
    /// True with `publish_via_partition_root`, which hides a partition's TRUNCATE and its identity.
    pub(super) hides_partitions: bool,
    has_stored_columns: bool,
    /// The id and the quoted name of each listed table.
    tables: Vec<(u32, String)>,
}

impl Publication {
    pub(super) async fn read(database: &Database, name: &str) -> Result<Self> {
        database.query_one(PUBLICATION_SQL, &[name]).await
    }

    pub(super) fn quoted_name(&self) -> String {
        escape_identifier(&self.name)
    }

    /// Returns true if the stream that reads `slot` has created the publication.
    pub(super) fn belongs_to(&self, slot: &str) -> bool {
        self.comment.as_ref() == Some(&ownership_comment(slot))
    }

    /// Returns the statement that creates the publication with `tables`.
    pub(super) fn create_statement(&self, tables: &[&Table]) -> String {
        let mut sql = format!("CREATE PUBLICATION {}", self.quoted_name());
        let names: Vec<_> = tables.iter().map(|table| &*table.schema.quoted_name).collect();
        if !names.is_empty() {
            sql += &format!(" FOR TABLE {}", names.join(", "));
        }
        if self.server_version >= GENERATED_COLUMNS_VERSION {
            sql += " WITH (publish_generated_columns = stored)";
        }
        sql
    }

    pub(super) fn add_statement(&self, table: &Table) -> String {
        format!("ALTER PUBLICATION {} ADD TABLE {}", self.quoted_name(), table.schema.quoted_name)
    }

    /// Returns true if the server refuses UPDATEs while such a column is in the replica identity.
    pub(super) fn rejects_in_identity(&self, generated: Generated) -> bool {
        let is_published = match generated {
            Generated::No => true,
            Generated::Stored => self.has_stored_columns,
            Generated::Virtual => false,
        };
        !is_published && self.server_version >= GENERATED_COLUMNS_VERSION
    }

    /// Returns why `table` must not be published, with the statement that fixes it.
    pub(super) fn why_unpublishable(&self, table: &Table) -> Option<String> {
        const HARM: &str = "so publishing it would make its UPDATEs and DELETEs fail";
        let Table { schema, details } = table;
        let name = &schema.quoted_name;
        let add_key = format!("run ALTER TABLE {name} ADD PRIMARY KEY (…);");
        if details.has_children {
            return Some(format!(
                "other tables inherit from {name}: follow each of them, or make them partitions"
            ));
        }
        if details.is_partitioned && !schema.indexes.contains_key("PRIMARY") {
            // Only a primary key is passed on to the partitions that are created later.
            return Some(format!(
                "{name} is partitioned and has no primary key, {HARM}: {add_key}"
            ));
        }
        for leaf in &details.leaves {
            let name = &leaf.quoted_name;
            if !leaf.is_logged {
                return Some(format!(
                    "{name} is unlogged or foreign, so the log lacks its changes: \
                     run ALTER TABLE {name} SET LOGGED;"
                ));
            }
            if leaf.identity.as_ref().is_some_and(Vec::is_empty) {
                return Some(format!(
                    "{name} has no primary key or other replica identity, {HARM}: {add_key} \
                     or ALTER TABLE {name} REPLICA IDENTITY FULL;"
                ));
            }
            let mut identity =
                details.columns.iter().filter(|column| leaf.has_in_identity(&column.name));
            if let Some(column) = identity.find(|column| self.rejects_in_identity(column.generated))
            {
                return Some(format!(
                    "the replica identity of {name} has the unpublished generated column {:?}, \
                     {HARM}: run ALTER TABLE {name} REPLICA IDENTITY DEFAULT;",
                    column.name
                ));
            }
        }
        None
    }

    /// Returns the tables that `routes` follow, and that can be published without harm.
    pub(super) fn wanted_tables<'a>(
        &self,
        catalog: &'a Catalog,
        routes: &[RouteConfig],
    ) -> Vec<&'a Table> {
        let schemas = catalog.schemas();
        let entries = routes.iter().flat_map(|route| &route.tables);
        let entries: Vec<_> =
            entries.map(|entry| (&entry.table, skipped_tables(entry, &schemas))).collect();
        let is_followed = |table: &&Table| {
            let name = &table.schema.name;
            entries.iter().any(|(pattern, skipped)| {
                pattern.matches(name) && skipped.iter().all(|other| other.name != *name)
            })
        };
        let followed = catalog.tables.iter().filter(is_followed);
        followed.filter(|table| self.why_unpublishable(table).is_none()).collect()
    }

    /// Creates the publication, and adds the `wanted` tables, as far as the user may.
    ///
    /// Other tables are removed only from a publication that belongs to `slot`. Returns true if
    /// something has changed.
    pub(super) async fn update(
        &self,
        database: &Database,
        slot: &str,
        wanted: &[&Table],
    ) -> Result<bool> {
        if !self.may_change {
            return Ok(false);
        }
        let name = self.quoted_name();
        let mut statements = Vec::new();
        if !self.exists {
            let comment = escape_literal(&ownership_comment(slot));
            statements.push(self.create_statement(&[]));
            statements.push(format!("COMMENT ON PUBLICATION {name} IS {comment}"));
        }
        for (oid, table_name) in self.tables.iter().filter(|_| self.belongs_to(slot)) {
            if wanted.iter().all(|table| table.details.oid != *oid) {
                statements.push(format!("ALTER PUBLICATION {name} DROP TABLE ONLY {table_name}"));
            }
        }
        let is_addable =
            |table: &&&Table| table.details.membership.is_none() && table.details.is_owner;
        statements.extend(wanted.iter().filter(is_addable).map(|table| self.add_statement(table)));
        for statement in &statements {
            tracing::info!("running {statement}");
            database.execute(statement, &[]).await?;
        }
        Ok(!statements.is_empty())
    }
}

fn ownership_comment(slot: &str) -> String {
    format!("snapsync manages this publication for the slot {slot}")
}
