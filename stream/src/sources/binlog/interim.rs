//! Works out a table's columns for the part of the binlog that the server can no longer describe.
//!
//! A route that does not use a changed column must get the rows in that part too. The statements
//! in the binlog say which columns there are, and in which order. They are not asked for types: a
//! changed column is read only well enough to tell whether its value has changed.
//!
//! The server has not confirmed any of this, so the rows are provisional. When the binlog reaches
//! the columns that the server has described, the two must agree, or the table is resynced.

use std::sync::Arc;

use crate::{
    model::{Column, ColumnDefinition, ColumnType, RowHeader, TableSchema},
    origin::mysql::statement::{ColumnChange, ColumnPlace},
};

/// What is known about a table before the position after which its described columns are valid.
#[derive(Clone, Debug)]
pub(super) enum Interim {
    /// Nothing is known. The rows are skipped, because the routes have them or will resync.
    Skipped,
    /// The table did not exist yet.
    NotCreated,
    /// The table has been created, and is taken to have had the described columns from the start.
    Assumed(Arc<TableSchema>),
    /// The columns follow from earlier ones, and from the statements since.
    Derived(Arc<TableSchema>),
}

impl Interim {
    /// Returns the state of a table that had the `earlier` columns, and is now `described`.
    pub(super) fn from_definitions(earlier: &[ColumnDefinition], described: &TableSchema) -> Self {
        let to_column = |definition: &ColumnDefinition| {
            let same = described.columns.iter().find(|column| column.definition() == *definition);
            same.cloned().unwrap_or_else(|| unknown_column(&definition.name))
        };
        Self::Derived(provisional_schema(earlier.iter().map(to_column).collect(), described))
    }

    /// Returns the columns by which rows are decoded, if there are any.
    pub(super) fn schema(&self) -> Option<&Arc<TableSchema>> {
        match self {
            Self::Skipped | Self::NotCreated => None,
            Self::Assumed(schema) | Self::Derived(schema) => Some(schema),
        }
    }

    /// Returns true if the statements in the binlog have led to the `described` columns.
    pub(super) fn agrees_with(&self, described: &TableSchema) -> bool {
        let Some(schema) = self.schema() else { return matches!(self, Self::Skipped) };
        let is_same = |(derived, described): (&Column, &Column)| match derived.column_type {
            ColumnType::Unknown => derived.name.eq_ignore_ascii_case(&described.name),
            _ => derived.definition() == described.definition(),
        };
        schema.columns.len() == described.columns.len()
            && schema.columns.iter().zip(&described.columns).all(is_same)
    }
}

/// Returns a schema with `columns` whose rows are provisional, and otherwise like `described`.
pub(super) fn provisional_schema(
    columns: Vec<Column>,
    described: &TableSchema,
) -> Arc<TableSchema> {
    let unknown = columns.iter().filter(|column| column.column_type == ColumnType::Unknown);
    let inexact_columns = unknown.map(|column| column.name.clone()).collect();
    Arc::new(TableSchema {
        name: described.name.clone(),
        quoted_name: described.quoted_name.clone(),
        header: RowHeader::new(columns.iter().map(|column| &column.name))
            .provisional(inexact_columns),
        columns,
        indexes: described.indexes.clone(),
        storage_ids: Vec::new(),
        columns_without_old_values: Vec::new(),
    })
}

/// Returns `columns` after `changes`, or `None` if the changes do not fit them.
pub(super) fn apply_changes(
    mut columns: Vec<Column>,
    changes: &[ColumnChange],
) -> Option<Vec<Column>> {
    let find = |columns: &[Column], name: &String| {
        columns.iter().position(|column| column.name.eq_ignore_ascii_case(name))
    };
    for ColumnChange { old_name, new_name, place, is_conditional } in changes {
        let mut index = columns.len();
        if let Some(old_name) = old_name {
            match find(&columns, old_name) {
                Some(old_index) => index = old_index,
                None if *is_conditional => continue,
                None => return None,
            }
            columns.remove(index);
        }
        let Some(new_name) = new_name else { continue };
        match find(&columns, new_name) {
            Some(_) if *is_conditional && old_name.is_none() => continue,
            Some(_) => return None,
            None => {}
        }
        match place {
            Some(ColumnPlace::First) => index = 0,
            Some(ColumnPlace::After(name)) => index = find(&columns, name)? + 1,
            None => {}
        }
        columns.insert(index, unknown_column(new_name));
    }
    Some(columns)
}

fn unknown_column(name: &str) -> Column {
    Column { column_type: ColumnType::Unknown, ..Column::untyped(name) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::origin::mysql::statement::{Statement, classify};

    /// Returns the columns of a table `(a, b, c)` after the clauses. A changed one ends in `?`.
    fn altered(clauses: &str) -> Option<String> {
        let statement = classify(&format!("ALTER TABLE t {clauses}"), "d");
        let Statement::ChangesColumns { changes, .. } = statement else { return None };
        let columns = apply_changes(["a", "b", "c"].map(Column::untyped).into(), &changes)?;
        let describe = |column: Column| match column.column_type {
            ColumnType::Unknown => column.name + "?",
            _ => column.name,
        };
        Some(columns.into_iter().map(describe).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_clauses_of_a_statement_give_the_names_and_the_order_of_the_columns() {
        for (clauses, expected) in [
            ("ADD INDEX (a), ADD `key` DECIMAL(4, 2) AFTER A, ALGORITHM = INSTANT", "a key? b c"),
            ("ADD COLUMN (x INT, y ENUM('a', 'b')), DROP b", "a c x? y?"),
            ("MODIFY c TEXT COMMENT 'after' FIRST", "c? a b"),
            ("CHANGE COLUMN a x INT, RENAME COLUMN b TO first", "x? first? c"),
            ("ADD first INT, ADD x INT AFTER first", "a b c first? x?"),
            ("ADD IF NOT EXISTS a INT, DROP COLUMN IF EXISTS x, DROP c", "a b"),
        ] {
            assert_eq!(altered(clauses).as_deref(), Some(expected), "{clauses}");
        }
    }

    #[test]
    fn a_statement_that_may_do_more_or_does_not_fit_gives_no_columns() {
        for clauses in [
            "DROP x",
            "CHANGE a b INT, CHANGE b a INT",
            "DROP a, RENAME TO u",
            "DROP PARTITION a",
            "ADD x INT PRIMARY KEY",
            "ADD SYSTEM VERSIONING",
        ] {
            assert_eq!(altered(clauses), None, "{clauses}");
        }
    }
}
