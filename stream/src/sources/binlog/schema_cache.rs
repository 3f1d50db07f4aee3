//! Remembers the columns of the tables that are followed.
//!
//! By default a binlog has no column names, and the server can describe only a table's current
//! columns. Those may not fit older rows. After a table has changed, its rows are therefore skipped
//! up to the position at which the binlog ended when the columns were read. A resync then reads
//! the table again, so the skipped changes are not lost.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use mysql_common::binlog::events::TableMapEvent;

use super::layout::RowLayout;
use crate::{
    config::TablePattern,
    error::Result,
    model::{BinlogPosition, TableSchema},
    origin::mysql::MysqlDatabase,
};

/// The followed tables, by name and by the ids that the binlog gives them.
pub(super) struct SchemaCache {
    /// The tables to follow.
    patterns: Vec<TablePattern>,
    by_name: BTreeMap<String, CachedTable>,
    by_id: HashMap<u64, TableMapEntry>,
}

/// A table's columns, and the part of the binlog to which they apply.
#[derive(Clone)]
pub(super) struct CachedTable {
    pub(super) schema: Arc<TableSchema>,
    /// Up to this position, the table's rows may have had other columns.
    pub(super) schema_valid_after: BinlogPosition,
}

/// The result of the last table map event for one table id.
struct TableMapEntry {
    event_bytes: Vec<u8>,
    mapping: TableMapping,
}

/// What a table id in a rows event stands for.
pub(super) enum TableMapping {
    /// A table that is not followed.
    Ignored,
    /// A followed table whose columns are not cached. Either its creation was not logged, or it has
    /// been dropped since.
    Unknown { name: String },
    /// A followed table. `layout` is an error if the binlog's columns do not fit the cached ones.
    Known { table: CachedTable, layout: Result<RowLayout, String> },
}

impl SchemaCache {
    /// Creates a cache of `tables`.
    ///
    /// `schema_valid_after` returns the position after which a table's rows have its given columns.
    pub(super) fn new(
        patterns: Vec<TablePattern>,
        tables: Vec<Arc<TableSchema>>,
        schema_valid_after: impl Fn(&TableSchema) -> BinlogPosition,
    ) -> Self {
        let mut cache = Self { patterns, by_name: BTreeMap::new(), by_id: HashMap::default() };
        for schema in tables {
            let position = schema_valid_after(&schema);
            cache.insert(schema, position);
        }
        cache
    }

    fn insert(&mut self, schema: Arc<TableSchema>, schema_valid_after: BinlogPosition) {
        self.by_name.insert(schema.name.to_string(), CachedTable { schema, schema_valid_after });
    }

    /// Returns those of `names` that need a resync because of a statement at `position`.
    ///
    /// A table needs none if it is not followed, or if its columns were read after the statement.
    /// The name `DATABASE.*` stands for all tables of that database.
    pub(super) fn tables_to_resync(
        &self,
        names: Vec<String>,
        position: &BinlogPosition,
    ) -> Vec<String> {
        let mut followed = Vec::new();
        for name in names {
            if let Some(prefix) = name.strip_suffix('*') {
                let in_database = self.by_name.keys().filter(|table| table.starts_with(prefix));
                followed.extend(in_database.cloned());
            } else if self.is_followed(&name) {
                followed.push(name);
            }
        }
        followed.retain(|name| {
            self.by_name.get(name).is_none_or(|table| !table.schema_valid_after.includes(position))
        });
        followed
    }

    fn is_followed(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(name))
    }

    /// Reads the columns of the tables in `names` again. `None` stands for all tables.
    ///
    /// Returns true if any of these tables differs from what was cached.
    pub(super) async fn reload(
        &mut self,
        database: &MysqlDatabase,
        names: Option<&[String]>,
    ) -> Result<bool> {
        let is_selected = |table: &str| {
            names.is_none_or(|names| names.iter().any(|name| name.eq_ignore_ascii_case(table)))
        };
        let mut current = match names {
            Some(names) => {
                let patterns: Vec<TablePattern> =
                    names.iter().filter_map(|name| name.clone().try_into().ok()).collect();
                database.tables(&patterns).await?
            }
            None => database.tables(&self.patterns).await?,
        };
        // As a pattern, a name that contains `*` or `?` also matches other tables.
        current.retain(|table| is_selected(&table.name));
        let end = database.current_position().await?;

        let removed = self.by_name.extract_if(.., |name, _| is_selected(name));
        let previous: Vec<_> = removed.map(|(_, table)| table.schema).collect();
        let has_changed = previous != current;
        for schema in current {
            self.insert(schema, end.clone());
        }
        self.clear_table_ids();
        Ok(has_changed)
    }

    /// Returns all cached tables, ordered by name.
    pub(super) fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.by_name.values().map(|table| table.schema.clone()).collect()
    }

    /// Records which table the id in `event` stands for.
    ///
    /// The binlog repeats the same event for each use of a table. Comparing `event_bytes` avoids
    /// building the layout again each time.
    pub(super) fn record_table_map(&mut self, event: &TableMapEvent<'_>, event_bytes: &[u8]) {
        let table_id = event.table_id();
        if self.by_id.get(&table_id).is_some_and(|entry| entry.event_bytes == event_bytes) {
            return;
        }
        let name = format!("{}.{}", event.database_name(), event.table_name());
        let mapping = match self.by_name.get(&name) {
            Some(table) => {
                let layout = RowLayout::new(event, &table.schema);
                TableMapping::Known { table: table.clone(), layout }
            }
            // The server's own tables are never loaded, even if a pattern matches them.
            None if self.is_followed(&name) && !name.starts_with("mysql.") => {
                TableMapping::Unknown { name }
            }
            None => TableMapping::Ignored,
        };
        self.by_id.insert(table_id, TableMapEntry { event_bytes: event_bytes.to_vec(), mapping });
    }

    /// Returns what `table_id` stands for, or `None` if no table map event has defined it.
    pub(super) fn mapping(&self, table_id: u64) -> Option<&TableMapping> {
        self.by_id.get(&table_id).map(|entry| &entry.mapping)
    }

    /// Removes all table ids. Each binlog file defines its ids again, so the old ones are useless.
    pub(super) fn clear_table_ids(&mut self) {
        self.by_id.clear();
    }
}
