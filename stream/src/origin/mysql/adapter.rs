//! Implements [`Origin`] for MySQL and MariaDB.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use snapsync_collector::sql::Server;
use tokio::time::Instant;

use super::MysqlDatabase;
use crate::{
    config::{RouteConfig, TablePattern},
    error::Result,
    model::{Finding, Key, Position, Row, TableSchema},
    origin::{AffectsQuery, Origin, RowChunk, RowFilter, Scan},
};

/// A MySQL or MariaDB server in the role of a stream's origin.
pub(crate) struct MysqlOrigin {
    pub(crate) database: Arc<MysqlDatabase>,
    /// This is false if the changes come from a broker or a file. The binlog may then be off.
    reads_binlog: bool,
    replica: Option<Box<Self>>,
    /// The server that this one replicates, if it is the replica of another origin.
    primary: Option<Arc<MysqlDatabase>>,
}

impl MysqlOrigin {
    pub(crate) fn new(
        server: &Server,
        replica: Option<&Server>,
        reads_binlog: bool,
    ) -> Result<Self> {
        let database = Arc::new(MysqlDatabase::new(server)?);
        let mut origin = Self { database, reads_binlog, replica: None, primary: None };
        if let Some(replica) = replica {
            let primary = Some(origin.database.clone());
            origin.replica = Some(Box::new(Self { primary, ..Self::new(replica, None, false)? }));
        }
        Ok(origin)
    }
}

#[async_trait]
impl Origin for MysqlOrigin {
    async fn check(&self, route: &RouteConfig) -> Result<Vec<Finding>> {
        self.database.check_tables(route, self.reads_binlog).await
    }

    async fn tables(&self, patterns: &[TablePattern]) -> Result<Vec<Arc<TableSchema>>> {
        self.database.tables(patterns).await
    }

    fn scan(&self, table: Arc<TableSchema>, scan: Scan) -> BoxStream<'_, Result<RowChunk>> {
        self.database.scan(table, scan)
    }

    async fn estimate_rows(&self, table: &TableSchema, filter: &RowFilter) -> Result<u64> {
        self.database.estimate_rows(table, filter).await
    }

    async fn affected_keys(&self, query: AffectsQuery<'_>) -> Result<RowChunk> {
        self.database.affected_keys(query).await
    }

    async fn get(
        &self,
        table: &TableSchema,
        key_columns: &[String],
        keys: &[Key],
        columns: &[String],
    ) -> Result<Vec<Row>> {
        self.database.get_rows(table, key_columns, keys, columns).await
    }

    async fn query(
        &self,
        sql: &str,
        key_table: Option<&TableSchema>,
        key_columns: &[String],
        keys: &[Key],
    ) -> Result<Vec<Row>> {
        self.database.run_fetch_query(sql, key_table, key_columns, keys).await
    }

    async fn current_position(&self) -> Result<Option<Position>> {
        if !self.reads_binlog {
            return Ok(None);
        }
        let end = self.database.current_position().await?;
        Ok(Some(Position::Binlog(end)))
    }

    async fn can_resume(&self, from: &Position) -> Result<bool> {
        let Some(from) = from.as_binlog() else { return Ok(false) };
        self.database.can_resume(from).await
    }

    async fn wait_until_visible(
        &self,
        position: Option<&Position>,
        read_at: Instant,
    ) -> Result<()> {
        if let Some(primary) = &self.primary {
            return self.database.wait_for_primary(primary).await;
        }
        let position = position.and_then(Position::as_binlog);
        self.database.wait_until_visible(position, read_at).await
    }

    fn replica(&self) -> Option<&dyn Origin> {
        Some(self.replica.as_deref()?)
    }
}
