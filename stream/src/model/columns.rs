//! The columns that tables had at some point in the log, and how they differ from the present ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Column, TableSchema, schema_fingerprint};

/// The columns of a route's tables at the position of its checkpoint.
///
/// It is stored, so the names of its fields must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ColumnsSnapshot {
    /// The hash by which a checkpoint refers to these columns.
    pub(crate) fingerprint: String,
    groups: Vec<TableGroup>,
    /// The `storage_ids` of each table that has some.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    storage_ids: BTreeMap<Arc<str>, Vec<String>>,
}

/// Tables that have the same columns, as the shards of one table do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct TableGroup {
    tables: Vec<Arc<str>>,
    columns: Vec<ColumnDefinition>,
}

/// All that decides how the values of a column are stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ColumnDefinition {
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) declared_type: String,
    pub(crate) charset: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) revision: Option<String>,
}

impl Column {
    pub(crate) fn definition(&self) -> ColumnDefinition {
        ColumnDefinition {
            name: self.name.clone(),
            declared_type: self.declared_type.clone(),
            charset: self.charset.clone(),
            revision: self.revision.clone(),
        }
    }
}

impl TableSchema {
    pub(crate) fn definitions(&self) -> Vec<ColumnDefinition> {
        self.columns.iter().map(Column::definition).collect()
    }
}

impl ColumnsSnapshot {
    pub(crate) fn new<'a>(tables: impl Iterator<Item = &'a Arc<TableSchema>> + Clone) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        let mut storage_ids = BTreeMap::new();
        for table in tables.clone() {
            if !table.storage_ids.is_empty() {
                storage_ids.insert(table.name.clone(), table.storage_ids.clone());
            }
            groups.entry(table.definitions()).or_default().push(table.name.clone());
        }
        let groups = groups.into_iter().map(|(columns, tables)| TableGroup { tables, columns });
        Self { fingerprint: schema_fingerprint(tables), groups: groups.collect(), storage_ids }
    }

    pub(crate) fn storage_ids_of(&self, table: &str) -> &[String] {
        self.storage_ids.get(table).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn of_table(&self, name: &str) -> Option<&[ColumnDefinition]> {
        let has_table = |group: &&TableGroup| group.tables.iter().any(|table| **table == *name);
        self.groups.iter().find(has_table).map(|group| &group.columns[..])
    }

    /// Returns the columns of each table, by the table's name.
    pub(crate) fn by_table(&self) -> BTreeMap<&str, &[ColumnDefinition]> {
        let mut by_table = BTreeMap::new();
        for TableGroup { tables, columns } in &self.groups {
            by_table.extend(tables.iter().map(|table| (&**table, &columns[..])));
        }
        by_table
    }
}

/// Returns the names of the columns that were added, dropped or defined differently.
pub(crate) fn changed_columns(old: &[ColumnDefinition], new: &[ColumnDefinition]) -> Vec<String> {
    let only_old = old.iter().filter(|column| !new.contains(column));
    let only_new = new.iter().filter(|column| !old.contains(column));
    let names: BTreeSet<_> = only_old.chain(only_new).map(|column| column.name.clone()).collect();
    names.into_iter().collect()
}
