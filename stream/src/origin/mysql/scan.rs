//! Reads a whole table in short queries, and estimates how many rows that will be.

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::{StreamExt, stream::BoxStream};
use mysql_async::{Value, prelude::Queryable};
use snapsync_common::runtime::propagate_panic;
use tokio_util::task::AbortOnDropHandle;

use super::{MysqlDatabase, key_condition, paging::PagedQuery, quote_identifier};
use crate::{
    Error,
    error::Result,
    model::{ColumnType, Key, TableSchema},
    origin::{CHUNK_ROWS, RowChunk, RowFilter, Scan},
};

impl MysqlDatabase {
    /// Reads some or all rows of `table`, in chunks.
    ///
    /// The rows are sorted by the primary key, or by the scan's key columns if the table has none.
    /// No transaction or lock lasts longer than one chunk, so rows that change meanwhile may be
    /// missed.
    pub(crate) fn scan(
        &self,
        table: Arc<TableSchema>,
        scan: Scan,
    ) -> BoxStream<'_, Result<RowChunk>> {
        let chunks = try_stream! {
            let query = Arc::new(scan_query(&table, &scan)?);
            let mut after = scan.after;
            let mut has_more = true;
            while has_more {
                let chunk = self.read_chunk(query.clone(), after).await?;
                after = chunk.cursor.clone();
                has_more = chunk.rows.len() == CHUNK_ROWS;
                yield chunk;
            }
        };
        chunks.boxed()
    }

    async fn read_chunk(&self, query: Arc<PagedQuery>, after: Option<String>) -> Result<RowChunk> {
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let read = async move { query.read_page(&mut connection, after.as_deref()).await };
            // The chunk is read in a task of its own, so that two scans can use two cores.
            let task = AbortOnDropHandle::new(tokio::spawn(read));
            propagate_panic(task.await)
        })
        .await
    }

    /// Returns the number of rows that the server's planner expects to pass `filter`.
    pub(super) async fn estimate_rows(
        &self,
        table: &TableSchema,
        filter: &RowFilter,
    ) -> Result<u64> {
        let (condition, params) = filter_condition(table, filter)?;
        let sql = format!("EXPLAIN SELECT 1 FROM {} WHERE {condition}", table.quoted_name);
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let plan: Option<mysql_async::Row> = connection.exec_first(sql, params).await?;
            Ok(plan.and_then(|plan| plan.get_opt("rows")?.ok()).unwrap_or(0))
        })
        .await
    }
}

fn scan_query(table: &TableSchema, scan: &Scan) -> Result<PagedQuery> {
    let (condition, params) = filter_condition(table, &scan.filter)?;
    let order_names = match table.indexes.get("PRIMARY") {
        Some(primary_key) => &primary_key.columns,
        None => &scan.key_columns,
    };
    Ok(PagedQuery {
        select_list: table.select_list(&scan.columns),
        from: table.quoted_name.clone(),
        condition,
        params,
        order_columns: table.key_columns(order_names)?.into_iter().cloned().collect(),
        page_rows: CHUNK_ROWS,
    })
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
