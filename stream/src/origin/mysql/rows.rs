//! Reads the rows that have certain keys, and converts query results to JSON rows.

use std::iter::repeat_n;

use mysql_async::{Conn, Value, consts::ColumnType::MYSQL_TYPE_NEWDECIMAL, prelude::Queryable};
use snapsync_collector::sql::{mysql::JsonEncoding, mysql_query};

use super::{MysqlDatabase, quote_identifier};
use crate::{
    Error,
    error::Result,
    model::{Column, ColumnType, JSON_NULL, Key, Row, RowHeader, TableSchema, split_key},
    origin::{KEYS_PLACEHOLDER, route_checks::check_result_columns},
};

/// Fewer keys than this are always listed, and never selected by their range.
const MIN_KEYS_FOR_RANGE: usize = 32;
/// A range of keys is read instead of a list if it can have at most this many rows for each key.
const MAX_ROWS_PER_WANTED_ROW: u64 = 2;

impl TableSchema {
    /// Returns the column list for a SELECT.
    ///
    /// If `columns` is empty, it names every column, because `*` would omit invisible ones.
    pub(crate) fn select_list(&self, columns: &[String]) -> String {
        let quoted: Vec<_> = if columns.is_empty() {
            self.columns.iter().map(|column| quote_identifier(&column.name)).collect()
        } else {
            columns.iter().map(|name| quote_identifier(name)).collect()
        };
        quoted.join(", ")
    }
}

impl MysqlDatabase {
    /// Returns the rows of `table` that have `keys`. Empty `columns` select all columns.
    ///
    /// The result may have extra rows, such as those whose keys a collation treats as equal.
    pub(crate) async fn get_rows(
        &self,
        table: &TableSchema,
        key_columns: &[String],
        keys: &[Key],
        columns: &[String],
    ) -> Result<Vec<Row>> {
        let select = async {
            let mut connection = self.get_connection().await?;
            let key_columns = table.key_columns(key_columns)?;
            let range = range_condition(&key_columns, keys, MAX_ROWS_PER_WANTED_ROW);
            let Some((condition, params)) = range.or_else(|| key_condition(&key_columns, keys))
            else {
                return Ok(Vec::new());
            };
            let select_list = table.select_list(columns);
            let sql = format!("SELECT {select_list} FROM {} WHERE {condition}", table.quoted_name);
            Ok(connection.exec(sql, params).await?)
        };
        let rows = self.with_timeout(select).await?;
        convert_rows(&rows, 0)
    }

    /// Runs a route's `fetch` query, with `keys` in the place of `{keys}`.
    ///
    /// `key_table` gives the types of the key columns. Without it, the query's result does.
    pub(super) async fn run_fetch_query(
        &self,
        sql: &str,
        key_table: Option<&TableSchema>,
        key_columns: &[String],
        keys: &[Key],
    ) -> Result<Vec<Row>> {
        let select = async {
            let mut connection = self.get_connection().await?;
            let inferred;
            let columns = match key_table {
                Some(table) => table.key_columns(key_columns)?,
                None => {
                    inferred = infer_key_columns(&mut connection, sql, key_columns).await?;
                    inferred.iter().collect()
                }
            };
            let Some((sql, params)) = bind_keys(sql, &columns, keys) else { return Ok(Vec::new()) };
            let statement = mysql_query::prepare(&mut connection, &sql).await?;
            let result_columns = statement.columns();
            check_result_columns(
                result_columns.iter().map(|column| column.name_str()),
                key_columns,
            )?;
            let rows: Vec<mysql_async::Row> = connection.exec(statement, params).await?;
            if let Some(row) = rows.first() {
                mysql_query::check_columns(row.columns_ref()).map_err(Error::Setup)?;
            }
            match mysql_query::incomplete_result_cause(&mut connection).await? {
                Some(cause) => Err(Error::Setup(cause)),
                None => Ok(rows),
            }
        };
        let rows = self.with_timeout(select).await?;
        convert_rows(&rows, 0)
    }
}

/// Returns a user's query with a list of `keys` in the place of `{keys}`, and its parameters.
///
/// Returns `None` if no row can have any of these keys.
pub(super) fn bind_keys(
    sql: &str,
    columns: &[&Column],
    keys: &[Key],
) -> Option<(String, Vec<Value>)> {
    let (list, list_params) = key_list(columns, keys)?;
    let list_count = sql.matches(KEYS_PLACEHOLDER).count();
    let params = repeat_n(list_params, list_count).flatten().collect();
    Some((sql.replace(KEYS_PLACEHOLDER, &list), params))
}

/// Describes the key columns of a `fetch` query from its result.
///
/// Every column but a DECIMAL counts as text, which a server converts without loss.
async fn infer_key_columns(
    connection: &mut Conn,
    sql: &str,
    key_columns: &[String],
) -> Result<Vec<Column>> {
    let one_key = format!("({})", vec!["?"; key_columns.len()].join(","));
    let statement = connection.prep(sql.replace(KEYS_PLACEHOLDER, &one_key)).await?;
    let result_columns = statement.columns();
    let describe = |name: &String| {
        let found = result_columns.iter().find(|found| found.name_str().eq_ignore_ascii_case(name));
        match found {
            Some(found) if found.column_type() == MYSQL_TYPE_NEWDECIMAL => Column {
                column_type: ColumnType::Number,
                declared_type: format!("decimal(65,{})", found.decimals()),
                ..Column::untyped(name)
            },
            _ => Column::untyped(name),
        }
    };
    Ok(key_columns.iter().map(describe).collect())
}

/// Returns an SQL condition that selects the rows with `keys`, and its parameters.
///
/// Returns `None` if no row can have any of these keys.
pub(crate) fn key_condition(columns: &[&Column], keys: &[Key]) -> Option<(String, Vec<Value>)> {
    let (list, params) = key_list(columns, keys)?;
    let names: Vec<_> = columns.iter().map(|column| quote_identifier(&column.name)).collect();
    Some((format!("({}) IN ({list})", names.join(", ")), params))
}

/// Returns a condition for the range from the lowest of `keys` to the highest, which a server reads
/// much faster than a list. Returns `None` unless the keys are integers with an average distance of
/// at most `max_distance`.
pub(crate) fn range_condition(
    columns: &[&Column],
    keys: &[Key],
    max_distance: u64,
) -> Option<(String, Vec<Value>)> {
    let [Column { name, column_type: ColumnType::Integer { .. }, .. }] = columns else {
        return None;
    };
    if keys.len() < MIN_KEYS_FOR_RANGE {
        return None;
    }
    let numbers: Vec<i64> = keys.iter().map(|key| key.parse().ok()).collect::<Option<_>>()?;
    let lowest = *numbers.iter().min()?;
    let highest = *numbers.iter().max()?;
    let condition = format!("{} BETWEEN ? AND ?", quote_identifier(name));
    (highest.abs_diff(lowest) <= max_distance * keys.len() as u64)
        .then(|| (condition, vec![lowest.into(), highest.into()]))
}

/// Returns the placeholders for an `IN (…)` list of `keys`, and their parameters.
///
/// Keys that do not fit the types of `columns` are left out. Returns `None` if no key remains.
fn key_list(columns: &[&Column], keys: &[Key]) -> Option<(String, Vec<Value>)> {
    let to_params = |parts: Vec<&str>| -> Option<Vec<Value>> {
        columns.iter().zip(parts).map(|(column, part)| column.key_to_param(part)).collect()
    };
    let split_keys = keys.iter().flat_map(|key| split_key(key, columns.len()));
    let mut tuples: Vec<_> = split_keys.filter_map(to_params).collect();

    // The last key is repeated until the length is a power of two, so that only a few different
    // statements have to be prepared.
    let last = tuples.last()?.clone();
    tuples.resize(tuples.len().next_power_of_two(), last);

    let placeholders: Vec<_> = columns.iter().map(|column| column.placeholder()).collect();
    let placeholders = placeholders.join(",");
    let placeholder = if columns.len() == 1 { placeholders } else { format!("({placeholders})") };
    let list = vec![placeholder; tuples.len()].join(",");
    Some((list, tuples.concat()))
}

/// Converts the result of a query to JSON rows, without its last `omitted_columns` columns.
pub(crate) fn convert_rows(rows: &[mysql_async::Row], omitted_columns: usize) -> Result<Vec<Row>> {
    let Some(first_row) = rows.first() else { return Ok(Vec::new()) };
    let columns = first_row.columns_ref();
    let columns = &columns[..columns.len() - omitted_columns];
    let header = RowHeader::new(columns.iter().map(|column| column.name_str()));
    let encodings: Vec<_> = columns.iter().map(JsonEncoding::for_column).collect();
    let convert = |row: &mysql_async::Row| {
        Row::build(&header, |index, out| match (&row[index], encodings[index]) {
            (Value::Bytes(json), JsonEncoding::Json) if json == b"null" => {
                out.extend_from_slice(JSON_NULL.as_bytes());
                Ok(())
            }
            (value, encoding) => encoding.write(value, out),
        })
    };
    rows.iter().map(convert).collect::<Result<_, _>>().map_err(Error::Setup)
}
