//! Queries the origin, which is the database that a stream's changes come from.
//!
//! The [`Origin`] trait hides the kind of database.
//!
//! - `mysql` implements it for MySQL and MariaDB.
//! - `fetch` reads a route's current rows and documents, from an origin or through `http`.
//! - `selection` decides which of the tables that match a pattern are not followed.
//! - `shared_keys` logs the keys that several rows have.

mod fetch;
mod http;
pub(crate) mod mysql;
mod selection;
mod shared_keys;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use snapsync_collector::sql::Server;
use tokio::time::Instant;

pub(crate) use self::fetch::{Documents, Fetched, Fetcher};
use self::mysql::{MysqlDatabase, MysqlOrigin};
use crate::{
    config::{RouteConfig, SourceConfig, TablePattern},
    error::Result,
    model::{Finding, Key, Position, Row, TableSchema},
};

/// The database that the changes come from. Resyncs, fetches and `verify` read rows from it.
#[async_trait]
pub(crate) trait Origin: Send + Sync {
    /// Returns the problems of the tables that `route` follows.
    async fn check(&self, route: &RouteConfig) -> Result<Vec<Finding>>;

    /// Returns the tables that match any of `patterns`, ordered by name.
    async fn tables(&self, patterns: &[TablePattern]) -> Result<Vec<Arc<TableSchema>>>;

    /// Reads the rows of `table` that pass `filter`, in chunks. Empty `columns` select all columns.
    ///
    /// The scan is not a snapshot, so it may miss rows that change while it runs.
    fn scan(
        &self,
        table: Arc<TableSchema>,
        key_columns: &[String],
        columns: &[String],
        filter: &RowFilter,
    ) -> BoxStream<'_, Result<Vec<Row>>>;

    /// Returns the rows of `table` that have `keys`. Empty `columns` select all columns.
    ///
    /// The result may have extra rows, because a collation can treat different keys as equal.
    async fn get(
        &self,
        table: &TableSchema,
        key_columns: &[String],
        keys: &[Key],
        columns: &[String],
    ) -> Result<Vec<Row>>;

    /// Runs a route's `fetch` query, with `keys` in the place of `{keys}`.
    ///
    /// `key_table` gives the types of the key columns. Without it, the query's result does.
    async fn query(
        &self,
        sql: &str,
        key_table: Option<&TableSchema>,
        key_columns: &[String],
        keys: &[Key],
    ) -> Result<Vec<Row>>;

    /// Returns the end of the log, which includes every commit that a query can see.
    ///
    /// Returns `None` if the stream does not read this database's log.
    async fn current_position(&self) -> Result<Option<Position>>;

    /// Returns true if the log still has every change after `from`.
    async fn can_resume(&self, from: &Position) -> Result<bool>;

    /// Waits until queries see the changes up to `position`, which the stream read at `read_at`.
    ///
    /// Without a position, it waits until a short time after `read_at`.
    async fn wait_until_visible(&self, position: Option<&Position>, read_at: Instant)
    -> Result<()>;
}

/// Selects the rows that a scan reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RowFilter {
    /// Selects every row.
    All,
    /// Selects the rows whose `column` has one of the `values`.
    Tenants { column: String, values: Vec<String> },
    /// Selects the rows whose time `column` is at most `age` old.
    ChangedWithin { column: String, age: Duration },
}

/// Builds the origin that `source` names, if it names one. It connects when it is first used.
pub(crate) fn build(source: &SourceConfig) -> Result<Option<Arc<dyn Origin>>> {
    let Some(server) = &source.origin else { return Ok(None) };
    for_server(server, source.reads_log()).map(Some)
}

/// Builds the origin that suits the kind of `server`.
fn for_server(server: &Server, reads_log: bool) -> Result<Arc<dyn Origin>> {
    let database = Arc::new(MysqlDatabase::new(server)?);
    Ok(Arc::new(MysqlOrigin::new(database, reads_log)))
}
