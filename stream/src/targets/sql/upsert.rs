//! Inserts and updates the rows of one shard, without changing any row that has another key.
//!
//! A table may have unique columns besides its key. REPLACE would delete another row that has the
//! same value in such a column, and an unconditional upsert would overwrite that row. Therefore,
//! only rows whose key already exists are upserted. The others are inserted, and a conflict with
//! another row is reported as an error.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};
use mysql_async::Value;

use super::SqlWriter;
use crate::{
    error::Result,
    model::{Column, Key, Row, TableSchema},
    origin::mysql::{quote_identifier, value_expression},
    targets::KeyError,
};

/// The errors that a row's own values cause, so that a retry would fail again.
const INVALID_VALUE_ERRORS: [u16; 12] = [
    1048, // A column cannot be NULL.
    1264, // A value is out of range.
    1265, // A value would be truncated.
    1292, // A value, such as a date, has the wrong syntax.
    1364, // A column has no default value.
    1366, // A value is wrong for its column's type or character set.
    1367, // A value is illegal for its type.
    1406, // A value is too long.
    1416, // A value is not a valid geometry.
    3140, // A value is not valid JSON.
    3819, // A CHECK constraint failed in MySQL.
    4025, // A CHECK constraint failed in MariaDB.
];

/// The errors that other rows cause, so that a later write may resolve them.
const CONFLICT_ERRORS: [u16; 3] = [
    1216, // A foreign key refers to a missing row.
    1452, // The same, with details in the message.
    1062, // Another row has the same value in a unique column.
];

/// A row may conflict with one that is written later in the same batch, so it is tried twice.
const UPSERT_ATTEMPTS: usize = 2;
/// The most parameters that MySQL accepts in one statement.
const MAX_PARAMS_PER_STATEMENT: usize = 65_535;
const MAX_ROWS_PER_STATEMENT: usize = 256;

/// A row to write, and its key.
pub(super) struct KeyedRow<'a> {
    pub(super) key: &'a Key,
    pub(super) row: Row,
}

/// A row as statement parameters, in the order of the expressions of its [`InsertTemplate`].
struct RowParams<'a> {
    key: &'a Key,
    values: Vec<Value>,
}

/// What rows must have in common to be written by one statement.
#[derive(PartialEq, Eq, Hash)]
struct InsertTemplate<'a> {
    columns: Vec<&'a str>,
    /// For each column, the SQL that gives its value from parameters.
    expressions: Vec<Cow<'static, str>>,
    /// True if the table already has the rows' keys, so that the rows must be updated.
    is_update: bool,
}

impl SqlWriter<'_> {
    /// Writes `rows` to a shard, and returns an error for each row that could not be written.
    pub(super) async fn upsert(
        &mut self,
        shard: u32,
        mut rows: Vec<KeyedRow<'_>>,
    ) -> Result<Vec<KeyError>> {
        let mut invalid = Vec::new();
        let mut conflicts = Vec::new();
        for _ in 0..UPSERT_ATTEMPTS {
            if rows.is_empty() {
                break;
            }
            let new_errors = self.upsert_once(shard, &rows).await?;
            let all_errors = new_errors.into_iter().chain(invalid);
            (invalid, conflicts) = all_errors.partition(|error| error.is_permanent);
            rows.retain(|row| has_error_for(&conflicts, row.key));
        }
        let swapped_keys = self.swap_unique_values(shard, rows).await?;
        conflicts.retain(|error| !swapped_keys.contains(&error.key));
        Ok(invalid.into_iter().chain(conflicts).collect())
    }

    /// Writes conflicting rows by deleting all of them first, and returns the keys that it wrote.
    ///
    /// Rows that swap unique values conflict with each other in any order, so this is the only way
    /// to write them. If some rows still fail, the attempt is undone and repeated without them.
    async fn swap_unique_values(
        &mut self,
        shard: u32,
        mut rows: Vec<KeyedRow<'_>>,
    ) -> Result<Vec<Key>> {
        while rows.len() > 1 {
            let existing_rows = self.lock_rows(shard, &keys_of(&rows)).await?;
            // Each row is merged into the existing one, so that a column which only the target has
            // keeps its value.
            let merge_into_existing = |KeyedRow { key, row }| {
                let existing = existing_rows.iter().find(|existing| existing.key == *key)?;
                let existing = Row::parse(&existing.json).ok()?;
                Some(KeyedRow { key, row: existing.merged_with(&row) })
            };
            rows = rows.into_iter().filter_map(merge_into_existing).collect();

            self.execute_unprepared(shard, "SAVEPOINT before_swap").await?;
            // The rows come back at once, so this delete must not trigger an `ON DELETE` rule.
            self.execute_unprepared(shard, "SET foreign_key_checks = 0").await?;
            self.delete(shard, &keys_of(&rows)).await?;
            self.execute_unprepared(shard, "SET foreign_key_checks = DEFAULT").await?;
            let key_errors = self.upsert_once(shard, &rows).await?;
            if key_errors.is_empty() {
                return Ok(keys_of(&rows));
            }
            self.execute_unprepared(shard, "ROLLBACK TO SAVEPOINT before_swap").await?;
            rows.retain(|row| !has_error_for(&key_errors, row.key));
        }
        Ok(Vec::new())
    }

    /// Tries once to write each row, and returns the errors of those that failed.
    async fn upsert_once(&mut self, shard: u32, rows: &[KeyedRow<'_>]) -> Result<Vec<KeyError>> {
        let table = self.target.table_schema(shard).await?;
        let existing_keys = self.existing_keys(shard, &keys_of(rows)).await?;
        let mut key_errors = Vec::new();
        let groups = group_by_template(&table, rows, &existing_keys, &mut key_errors)?;
        for (template, rows) in groups {
            let mut remaining = &rows[..];
            while !remaining.is_empty() {
                let (chunk, rest) = remaining.split_at(template.chunk_size(remaining.len()));
                key_errors.extend(self.insert(shard, &table, &template, chunk).await?);
                remaining = rest;
            }
        }
        Ok(key_errors)
    }

    /// Writes `rows` in one statement. If the server rejects a row, the statement is split into
    /// halves until the rows that cause the error are found.
    async fn insert(
        &mut self,
        shard: u32,
        table: &TableSchema,
        template: &InsertTemplate<'_>,
        rows: &[RowParams<'_>],
    ) -> Result<Vec<KeyError>> {
        let mut key_errors = Vec::new();
        let mut unsent = vec![rows];
        while let Some(chunk) = unsent.pop() {
            let params = chunk.iter().flat_map(|row| &row.values).cloned().collect();
            let statement = template.statement(table, chunk.len());
            let Err(error) = self.try_execute(shard, &statement, params).await? else { continue };
            let is_invalid_value = INVALID_VALUE_ERRORS.contains(&error.code);
            if !is_invalid_value && !CONFLICT_ERRORS.contains(&error.code) {
                return Err(self.server_error(shard, error));
            }
            match chunk {
                [row] if is_invalid_value => {
                    key_errors.push(KeyError::permanent(row.key, error.message));
                }
                [row] => key_errors.push(KeyError::retryable(row.key, error.message)),
                _ => {
                    // The first half is pushed last, so that the rows are written in order.
                    let (first_half, second_half) = chunk.split_at(chunk.len() / 2);
                    unsent.extend([second_half, first_half]);
                }
            }
        }
        Ok(key_errors)
    }
}

impl InsertTemplate<'_> {
    /// Returns how many of the `remaining` rows the next statement should write.
    ///
    /// The number is a power of two, so that few different statements must be prepared.
    fn chunk_size(&self, remaining: usize) -> usize {
        let params_per_row: usize =
            self.expressions.iter().map(|sql| sql.matches('?').count()).sum();
        let max_rows = MAX_PARAMS_PER_STATEMENT / params_per_row.max(1);
        let max_rows = max_rows.clamp(1, MAX_ROWS_PER_STATEMENT);
        1 << remaining.min(max_rows).ilog2()
    }

    /// Returns the SQL that writes `row_count` rows.
    fn statement(&self, table: &TableSchema, row_count: usize) -> String {
        let names: Vec<_> = self.columns.iter().map(|name| quote_identifier(name)).collect();
        let column_list = names.join(",");
        let tuple = format!("({})", self.expressions.join(","));
        let tuples = vec![tuple; row_count].join(",");
        let insert = format!("INSERT INTO {} ({column_list}) VALUES {tuples}", table.quoted_name);
        if !self.is_update {
            return insert;
        }
        // The update sets the key columns too. If the server matches another row through a unique
        // column, the key then collides with the existing row, and the statement fails.
        let updates: Vec<_> = names.iter().map(|name| format!("{name} = VALUES({name})")).collect();
        format!("{insert} ON DUPLICATE KEY UPDATE {}", updates.join(","))
    }
}

/// Converts rows to statement parameters, and groups those that one statement can write.
///
/// A row with a value that cannot be converted is added to `key_errors` instead.
fn group_by_template<'a>(
    table: &'a TableSchema,
    rows: &[KeyedRow<'a>],
    existing_keys: &HashSet<Key>,
    key_errors: &mut Vec<KeyError>,
) -> Result<HashMap<InsertTemplate<'a>, Vec<RowParams<'a>>>> {
    let mut groups = HashMap::<_, Vec<_>>::default();
    for similar_rows in rows.chunk_by(|first, second| first.row.has_columns_of(&second.row)) {
        let columns = writable_columns(table, &similar_rows[0].row)?;
        let mut variants = HashMap::<_, Vec<_>>::default();
        for &KeyedRow { key, ref row } in similar_rows {
            let mut values = Vec::with_capacity(columns.len());
            let to_expression =
                |&(index, column): &_| value_expression(column, row.value_at(index), &mut values);
            match columns.iter().map(to_expression).collect::<Result<Vec<_>, _>>() {
                Ok(expressions) => {
                    let variant = (expressions, existing_keys.contains(key));
                    variants.entry(variant).or_default().push(RowParams { key, values });
                }
                Err(cause) => key_errors.push(KeyError::permanent(key, cause)),
            }
        }
        for ((expressions, is_update), rows) in variants {
            let columns = columns.iter().map(|(_, column)| column.name.as_str()).collect();
            groups
                .entry(InsertTemplate { columns, expressions, is_update })
                .or_default()
                .extend(rows);
        }
    }
    Ok(groups)
}

/// Returns the index and the table's column for each field of `row`.
///
/// Generated columns are left out, because they cannot be written.
fn writable_columns<'t>(table: &'t TableSchema, row: &Row) -> Result<Vec<(usize, &'t Column)>> {
    let mut columns = Vec::new();
    for (index, (name, _)) in row.fields().enumerate() {
        let column =
            table.column(name).map_err(|error| error.context("add the column to the target"))?;
        if !column.is_generated {
            columns.push((index, column));
        }
    }
    Ok(columns)
}

fn keys_of(rows: &[KeyedRow<'_>]) -> Vec<Key> {
    rows.iter().map(|row| row.key.clone()).collect()
}

fn has_error_for(key_errors: &[KeyError], key: &Key) -> bool {
    key_errors.iter().any(|error| error.key == *key)
}
