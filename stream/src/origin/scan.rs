//! Reads all rows of a route's tables, one table after another, from the replica if there is one.

use async_stream::try_stream;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::time::Instant;

use super::{Fetcher, ReadFrom, RowChunk, RowFilter, Scan};
use crate::{
    error::Result,
    model::{Key, Row, TableCursor},
};

/// Consecutive rows of one table. There is at least one.
pub(crate) struct ScannedRows {
    pub(crate) rows: Vec<Row>,
    pub(crate) cursor: TableCursor,
}

impl Fetcher {
    /// Reads the rows of [`tables`](Self::tables) in chunks. Empty `columns` select all columns.
    pub(crate) fn scan(
        &self,
        columns: Vec<String>,
        filter: RowFilter,
    ) -> BoxStream<'_, Result<Vec<Row>>> {
        self.scan_after(columns, filter, None).map_ok(|chunk| chunk.rows).boxed()
    }

    /// Does the same as [`scan`](Self::scan), but leaves out the rows up to `after`.
    pub(crate) fn scan_after(
        &self,
        columns: Vec<String>,
        filter: RowFilter,
        after: Option<TableCursor>,
    ) -> BoxStream<'_, Result<ScannedRows>> {
        let key_columns = self.route.key_columns().to_vec();
        let scan = Scan { key_columns, columns, filter, after: None };
        let chunks = try_stream! {
            self.wait_for_replica().await?;
            let database = self.database(ReadFrom::Replica)?;
            for table in self.tables().await? {
                let after = match &after {
                    Some(after) if table.name < after.table => continue,
                    Some(after) if table.name == after.table => Some(after.row.clone()),
                    _ => None,
                };
                let mut chunks = database.scan(table.clone(), Scan { after, ..scan.clone() });
                while let Some(RowChunk { rows, cursor }) = chunks.try_next().await? {
                    self.require_known_columns(&table, &rows)?;
                    if let Some(row) = cursor {
                        let cursor = TableCursor { table: table.name.clone(), row };
                        yield ScannedRows { rows, cursor };
                    }
                }
            }
        };
        chunks.boxed()
    }

    /// Waits until the replica, if there is one, has everything that the origin has committed.
    pub(crate) async fn wait_for_replica(&self) -> Result<()> {
        match self.origin()?.replica() {
            Some(replica) => replica.wait_until_visible(None, Instant::now()).await,
            None => Ok(()),
        }
    }

    /// Returns about how many rows a scan with `filter` reads.
    pub(crate) async fn estimate_rows(&self, filter: &RowFilter) -> Result<u64> {
        let mut total = 0;
        for table in self.tables().await? {
            total += self.origin()?.estimate_rows(&table, filter).await?;
        }
        Ok(total)
    }

    /// Returns those of `keys` for which the origin has no row. A resync removes them.
    pub(crate) async fn keys_without_rows(
        &self,
        mut keys: Vec<Key>,
        read_from: ReadFrom,
    ) -> Result<Vec<Key>> {
        let rows = self.get_rows(&keys, self.route.key_columns(), read_from).await?;
        keys.retain(|key| !matches!(rows.get(key), Some(Some(_))));
        Ok(keys)
    }
}
