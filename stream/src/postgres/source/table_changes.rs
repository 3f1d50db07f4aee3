//! Finds the changes to tables that the log does not show, by comparing two states of the catalog.

use std::sync::Arc;

use crate::{
    error::Result,
    model::{
        ColumnsChanged, ColumnsSnapshot, CurrentSchema, Event, ResyncRequired, TableSchema,
        changed_columns,
    },
    postgres::{
        catalog::leaf_oid,
        database::{Database, oid_array},
    },
};

/// A relation has no size until its first row is written, even by an open transaction.
const HAS_ROWS_SQL: &str =
    "SELECT EXISTS (SELECT FROM unnest($1::oid[]) leaf WHERE pg_relation_size(leaf) > 0)";

/// Returns the events that take routes from `old` to those `tables` that they follow.
///
/// `current` has all tables of the stream.
pub(super) async fn find_changes(
    database: &Database,
    old: &ColumnsSnapshot,
    tables: &[Arc<TableSchema>],
    current: &CurrentSchema,
) -> Result<Vec<Event>> {
    let resync = |table: &str, cause: &str| {
        Event::ResyncRequired(ResyncRequired {
            tables: Some(vec![table.into()]),
            cause: cause.into(),
            is_truncated: false,
            schema: Some(current.tables.clone()),
        })
    };
    let mut events = Vec::new();
    for name in old.by_table().into_keys() {
        if tables.iter().all(|table| *table.name != *name) {
            events.push(resync(name, "the table was dropped or renamed"));
        }
    }
    for table in tables {
        let old_ids = old.storage_ids_of(&table.name);
        if old_ids.iter().any(|id| !table.storage_ids.contains(id)) {
            let cause = "a partition is gone, or the table or its publication was replaced";
            events.push(resync(&table.name, cause));
            continue;
        }
        let new_ids = table.storage_ids.iter().filter(|id| !old_ids.contains(id));
        let new_leaves: Vec<_> = new_ids.filter_map(|id| leaf_oid(id)).collect();
        if has_rows(database, &new_leaves).await? {
            events.push(resync(&table.name, "a new table or partition has rows already"));
            continue;
        }
        let old_columns = old.of_table(&table.name);
        let columns = old_columns.map(|old| changed_columns(old, &table.definitions()));
        if !new_leaves.is_empty() || columns.as_ref().is_none_or(|names| !names.is_empty()) {
            events.push(Event::ColumnsChanged(ColumnsChanged {
                table: table.name.to_string(),
                columns: columns.unwrap_or_default(),
                schema: Some(current.clone()),
            }));
        }
    }
    Ok(events)
}

async fn has_rows(database: &Database, leaves: &[u32]) -> Result<bool> {
    if leaves.is_empty() {
        return Ok(false);
    }
    let rows = database.query(HAS_ROWS_SQL, &[&oid_array(leaves.iter().copied())]).await?;
    Ok(rows.iter().any(|row| row.get(0)))
}
