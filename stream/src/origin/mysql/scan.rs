//! Reads a whole table in short queries. Each query continues after the last row of the one before.

use std::sync::Arc;

use futures_util::{StreamExt, stream, stream::BoxStream};
use mysql_async::{Conn, Value, prelude::Queryable};
use snapsync_common::runtime::propagate_panic;
use tokio_util::task::AbortOnDropHandle;

use super::{MysqlDatabase, convert_rows, key_condition, quote_identifier};
use crate::{
    Error,
    error::Result,
    model::{Column, ColumnType, Key, Row, TableSchema},
    origin::RowFilter,
};

/// How many rows one query reads.
const CHUNK_ROWS: usize = 2000;

/// What a scan reads, and how far it has come.
struct TableScan {
    table: Arc<TableSchema>,
    /// The columns to read. If this is empty, all columns are read.
    columns: Vec<String>,
    /// The columns by which the rows are sorted.
    order_columns: Vec<String>,
    /// The SQL condition that selects the rows.
    condition: String,
    condition_params: Vec<Value>,
    cursor: ScanPosition,
}

/// The point at which a scan continues.
enum ScanPosition {
    Start,
    /// After the row that has these values in the order columns.
    After(Vec<Value>),
    End,
}

/// The result of one query of a scan.
struct ScanChunk {
    rows: Vec<Row>,
    next: ScanPosition,
}

impl MysqlDatabase {
    /// Reads the rows of `table` that pass `filter`, in chunks. Empty `columns` select all columns.
    ///
    /// The rows are sorted by the primary key, or by `key_columns` if the table has none. No
    /// transaction or lock lasts longer than one chunk, so rows that change meanwhile may be
    /// missed.
    pub(crate) fn scan(
        &self,
        table: Arc<TableSchema>,
        key_columns: &[String],
        columns: &[String],
        filter: &RowFilter,
    ) -> BoxStream<'_, Result<Vec<Row>>> {
        let (condition, condition_params) = match filter_condition(&table, filter) {
            Ok(condition) => condition,
            Err(error) => return stream::iter([Err(error)]).boxed(),
        };
        let order_columns = match table.indexes.get("PRIMARY") {
            Some(primary_key) => primary_key.columns.clone(),
            None => key_columns.to_vec(),
        };
        let scan = TableScan {
            table,
            columns: columns.to_vec(),
            order_columns,
            condition,
            condition_params,
            cursor: ScanPosition::Start,
        };
        let chunks = stream::try_unfold(scan, move |mut scan| async move {
            if let ScanPosition::End = scan.cursor {
                return Ok(None);
            }
            let chunk = self.next_chunk(&scan).await?;
            scan.cursor = chunk.next;
            Ok(Some((chunk.rows, scan)))
        });
        chunks.boxed()
    }

    async fn next_chunk(&self, scan: &TableScan) -> Result<ScanChunk> {
        let (sql, params) = scan.next_query()?;
        self.with_timeout(async {
            let connection = self.get_connection().await?;
            let read = read_chunk(connection, sql, params, scan.order_columns.len());
            // The chunk is read in a task of its own, so that two scans can use two cores.
            let task = AbortOnDropHandle::new(tokio::spawn(read));
            propagate_panic(task.await)
        })
        .await
    }
}

impl TableScan {
    /// Returns the query for the chunk after the cursor, and its parameters.
    ///
    /// The query selects the order columns again after the wanted columns, for the next cursor.
    fn next_query(&self) -> Result<(String, Vec<Value>)> {
        let order: Vec<_> = self.order_columns.iter().map(|name| quote_identifier(name)).collect();
        let order_columns = self.table.key_columns(&self.order_columns)?;
        let mut condition = self.condition.clone();
        let mut params = self.condition_params.clone();
        if let ScanPosition::After(values) = &self.cursor {
            let (after_cursor, cursor_params) = after_condition(&order_columns, values);
            condition = format!("({condition}) AND ({after_cursor})");
            params.extend(cursor_params);
        }

        let mut select_list = self.table.select_list(&self.columns);
        for column in order_columns {
            select_list += ", ";
            select_list += &cursor_expression(column);
        }
        let table = &self.table.quoted_name;
        let order = order.join(", ");
        let sql = format!(
            "SELECT {select_list} FROM {table} WHERE {condition} ORDER BY {order} LIMIT {CHUNK_ROWS}"
        );
        Ok((sql, params))
    }
}

/// Returns a condition for the rows that sort after `values`, and its parameters.
///
/// For two columns it is `(a > ?) OR (a <=> ? AND b > ?)`. The shorter `(a, b) > (?, ?)` would make
/// MySQL read the index from its start.
fn after_condition(columns: &[&Column], values: &[Value]) -> (String, Vec<Value>) {
    let compare = |column: &Column, operator: &str| {
        format!("{} {operator} {}", quote_identifier(&column.name), column.placeholder())
    };
    let mut alternatives = Vec::new();
    let mut params = Vec::new();
    for (index, column) in columns.iter().enumerate() {
        let earlier_are_equal: String =
            columns[..index].iter().map(|earlier| compare(earlier, "<=>") + " AND ").collect();
        alternatives.push(format!("({earlier_are_equal}{})", compare(column, ">")));
        params.extend_from_slice(&values[..=index]);
    }
    (alternatives.join(" OR "), params)
}

/// Returns the SQL expression that selects the value of `column` for a cursor.
fn cursor_expression(column: &Column) -> String {
    let name = quote_identifier(&column.name);
    match column.column_type {
        // MySQL sorts these types by their numbers, but compares them as text if the other value is
        // a string. So the cursor must have the number.
        ColumnType::Enum(_) | ColumnType::Set(_) | ColumnType::Bits => {
            format!("CAST({name} + 0 AS UNSIGNED)")
        }
        _ => name,
    }
}

/// Runs the query for one chunk. Its last `cursor_columns` columns are the values for the cursor.
async fn read_chunk(
    mut connection: Conn,
    sql: String,
    params: Vec<Value>,
    cursor_columns: usize,
) -> Result<ScanChunk> {
    let result: Vec<mysql_async::Row> = connection.exec(sql, params).await?;
    let rows = convert_rows(&result, cursor_columns)?;
    let next = match result.last() {
        Some(last_row) if result.len() == CHUNK_ROWS => {
            let indexes = last_row.len() - cursor_columns..last_row.len();
            ScanPosition::After(indexes.map(|index| last_row[index].clone()).collect())
        }
        _ => ScanPosition::End,
    };
    Ok(ScanChunk { rows, next })
}

/// Translates `filter` into a condition for a WHERE clause, and its parameters.
fn filter_condition(table: &TableSchema, filter: &RowFilter) -> Result<(String, Vec<Value>)> {
    match filter {
        RowFilter::All => Ok(("TRUE".into(), Vec::new())),
        RowFilter::Tenants { column, values } => {
            let tenants: Vec<Key> = values.iter().map(|value| value.as_str().into()).collect();
            let condition = key_condition(&[table.column(column)?], &tenants);
            Ok(condition.unwrap_or(("FALSE".into(), Vec::new())))
        }
        RowFilter::ChangedWithin { column, age } => {
            let column = table.column(column)?;
            let now = match column.column_type {
                ColumnType::Timestamp => "NOW()",
                // A DATETIME has no time zone. Most applications write it in the server's zone.
                ColumnType::DateTime => "CONVERT_TZ(NOW(), '+00:00', @@GLOBAL.time_zone)",
                _ => {
                    let name = &column.name;
                    let cause = format!("`time_column` {name:?} is no TIMESTAMP or DATETIME");
                    return Err(Error::Setup(cause));
                }
            };
            let name = quote_identifier(&column.name);
            let seconds = age.as_secs().max(1);
            Ok((format!("{name} >= {now} - INTERVAL {seconds} SECOND"), Vec::new()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cursor_condition_compares_one_column_after_another() {
        let decimal = Column { declared_type: "decimal(20,2)".into(), ..Column::untyped("b") };
        let columns = [&Column::untyped("a"), &decimal];
        let (condition, params) = after_condition(&columns, &[Value::Int(1), Value::Int(2)]);
        assert_eq!(condition, "(`a` > ?) OR (`a` <=> ? AND `b` > CAST(? AS DECIMAL(65, 2)))");
        assert_eq!(params, [1, 1, 2].map(Value::Int));
    }
}
