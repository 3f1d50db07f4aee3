//! Implements [`Origin`] for MySQL and MariaDB.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tokio::time::Instant;

use super::MysqlDatabase;
use crate::{
    config::{RouteConfig, TablePattern},
    error::Result,
    model::{Finding, Key, Position, Row, TableSchema},
    origin::{Origin, RowFilter},
};

/// A MySQL or MariaDB server in the role of a stream's origin.
pub(crate) struct MysqlOrigin {
    database: Arc<MysqlDatabase>,
    /// This is false if the changes come from a broker or a file. The binlog may then be off.
    reads_binlog: bool,
}

impl MysqlOrigin {
    pub(crate) fn new(database: Arc<MysqlDatabase>, reads_binlog: bool) -> Self {
        Self { database, reads_binlog }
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

    fn scan(
        &self,
        table: Arc<TableSchema>,
        key_columns: &[String],
        columns: &[String],
        filter: &RowFilter,
    ) -> BoxStream<'_, Result<Vec<Row>>> {
        self.database.scan(table, key_columns, columns, filter)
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
        let Position::Binlog(from) = from;
        self.database.can_resume(from).await
    }

    async fn wait_until_visible(
        &self,
        position: Option<&Position>,
        read_at: Instant,
    ) -> Result<()> {
        let position = position.map(|Position::Binlog(position)| position);
        self.database.wait_until_visible(position, read_at).await
    }
}
