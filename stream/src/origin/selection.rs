//! Decides which of the tables that match a route's patterns the route does not follow.

use std::{fmt, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::{
    config::{RouteConfig, TableConfig},
    model::TableSchema,
};

/// A table that matches a pattern, but is not followed.
#[derive(Debug, PartialEq)]
pub(crate) struct SkippedTable {
    pub(crate) name: Arc<str>,
    pub(super) reason: SkipReason,
}

#[derive(Debug, PartialEq)]
pub(super) enum SkipReason {
    /// Another table has the same name in the letter case that the pattern has.
    OtherCase,
    /// The pattern is one name, which several tables have in other letter cases.
    AmbiguousCase,
    /// The table lacks this key column, which other tables of the glob have.
    MissingKeyColumn(String),
}

impl fmt::Display for SkippedTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match &self.reason {
            SkipReason::OtherCase => write!(
                f,
                "{name} is not followed, because another table has that name in the route's letter case"
            ),
            SkipReason::AmbiguousCase => write!(
                f,
                "{name} differs from another table only in letter case: \
                 write the exact name of one of them in the route"
            ),
            SkipReason::MissingKeyColumn(column) => write!(
                f,
                "{name} has no column {column:?}, so it is not followed: \
                 add the column, or write a pattern that does not match the table"
            ),
        }
    }
}

/// Returns those of `tables` that match the pattern of `config`, but must not be followed.
pub(crate) fn skipped_tables(
    config: &TableConfig,
    tables: &[Arc<TableSchema>],
) -> Vec<SkippedTable> {
    let pattern = &config.table;
    let matching: Vec<_> = tables.iter().filter(|table| pattern.matches(&table.name)).collect();
    let mut spellings = HashMap::<String, Vec<&str>>::default();
    for table in &matching {
        spellings.entry(table.name.to_lowercase()).or_default().push(&table.name);
    }
    let missing_key_column = |table: &TableSchema| {
        config.key.names().iter().find(|name| table.column(name).is_err()).cloned()
    };
    // If no table has the key, the config is wrong, and the route must fail.
    let some_table_has_key = matching.iter().any(|table| missing_key_column(table).is_none());

    let skip_reason = |table: &TableSchema| {
        let same_names = &spellings[&table.name.to_lowercase()];
        if same_names.len() > 1 && !pattern.matches_exactly(&table.name) {
            if same_names.iter().any(|name| pattern.matches_exactly(name)) {
                return Some(SkipReason::OtherCase);
            }
            if !pattern.is_glob() {
                return Some(SkipReason::AmbiguousCase);
            }
        }
        let column = missing_key_column(table).filter(|_| pattern.is_glob() && some_table_has_key);
        column.map(SkipReason::MissingKeyColumn)
    };
    let to_skipped = |table: &Arc<TableSchema>| {
        Some(SkippedTable { name: table.name.clone(), reason: skip_reason(table)? })
    };
    matching.iter().copied().filter_map(to_skipped).collect()
}

/// The tables that a running route skips, for each entry in its list of tables.
pub(crate) struct TableSelection {
    skipped: Mutex<Vec<Vec<SkippedTable>>>,
}

impl TableSelection {
    pub(super) fn new(route: &RouteConfig) -> Self {
        Self { skipped: Mutex::new(route.tables.iter().map(|_| Vec::new()).collect()) }
    }

    /// Decides again for `tables`, which are all that the source knows. Logs each new decision.
    pub(crate) fn update(&self, route: &RouteConfig, tables: &[Arc<TableSchema>]) {
        for (config, skipped) in route.tables.iter().zip(self.skipped.lock().iter_mut()) {
            let mut current = skipped_tables(config, tables);
            for table in current.iter().filter(|table| !skipped.contains(table)) {
                tracing::warn!("{table}");
            }
            // If the table that is meant has been dropped, the other must not take its place.
            skipped
                .retain(|table| table.reason == SkipReason::OtherCase && !current.contains(table));
            skipped.append(&mut current);
        }
    }

    /// Returns the cause if the route names one table, and it is unclear which one that is.
    pub(crate) fn ambiguity(&self) -> Option<String> {
        let skipped = self.skipped.lock();
        let mut tables = skipped.iter().flatten();
        tables.find(|table| table.reason == SkipReason::AmbiguousCase).map(ToString::to_string)
    }

    /// Returns true if the entry with the index `entry` skips the table `name`.
    pub(crate) fn skips(&self, entry: usize, name: &str) -> bool {
        self.skipped.lock()[entry].iter().any(|table| *table.name == *name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Column, RowHeader};

    /// Returns the names that `pattern` skips with the key `id`. Each table has one column.
    fn skipped_names(pattern: &str, tables: &[(&str, &str)]) -> Vec<String> {
        let config = serde_json::json!({ "table": pattern, "key": "id" });
        let to_schema = |&(name, column): &(&str, &str)| {
            Arc::new(TableSchema {
                name: name.into(),
                quoted_name: name.into(),
                columns: vec![Column::untyped(column)],
                header: RowHeader::new([column]),
                indexes: Default::default(),
                storage_ids: Vec::new(),
                columns_without_old_values: Vec::new(),
            })
        };
        let tables: Vec<_> = tables.iter().map(to_schema).collect();
        let skipped = skipped_tables(&serde_json::from_value(config).unwrap(), &tables);
        skipped.iter().map(|table| table.name.to_string()).collect()
    }

    #[test]
    fn letter_case_matters_only_between_tables_of_the_same_name() {
        let tables = [("d.t", "id"), ("d.T", "id"), ("d.T2", "id")];
        assert_eq!(skipped_names("d.t", &tables), ["d.T"]);
        assert_eq!(skipped_names("d.t*", &tables), ["d.T"]);
        assert_eq!(skipped_names("D.t", &tables), ["d.t", "d.T"]);
        assert!(skipped_names("d.*", &tables).is_empty());
        assert!(skipped_names("d.t2", &tables).is_empty());
    }

    #[test]
    fn a_table_without_the_key_is_skipped_only_if_another_has_it() {
        assert_eq!(skipped_names("d.t*", &[("d.t1", "ID"), ("d.tx", "n")]), ["d.tx"]);
        assert!(skipped_names("d.t*", &[("d.other", "id"), ("d.tx", "n")]).is_empty());
    }
}
