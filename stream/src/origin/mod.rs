//! Queries the origin, which is the database that a stream's changes come from.
//!
//! The [`Origin`] trait hides the kind of database.
//!
//! - `mysql` implements it for MySQL and MariaDB, and the crate's `postgres` for PostgreSQL.
//! - `route_checks` finds the problems of a route's columns that every kind of database can have.
//! - `fetch` reads a route's current rows and documents, from an origin or through `http`.
//! - `scan` reads all of a route's rows, and `affects` finds the documents of a lookup table's row.
//! - `selection` decides which of the tables that match a pattern are not followed.
//! - `omitted` stops a route whose omitted column may have been renamed.
//! - `shared_keys` logs the keys that several rows have.

mod affects;
mod fetch;
mod http;
pub(crate) mod mysql;
mod omitted;
pub(crate) mod route_checks;
mod scan;
mod selection;
mod shared_keys;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use snapsync_collector::sql::Server;
use tokio::time::Instant;

use self::mysql::MysqlOrigin;
pub(crate) use self::{
    affects::KeyPage,
    fetch::{Documents, Fetched, Fetcher, ReadFrom},
    scan::ScannedRows,
    selection::skipped_tables,
};
use crate::{
    Error,
    config::{RouteConfig, SourceConfig, TablePattern},
    error::Result,
    model::{Column, Finding, Key, Position, Row, TableSchema},
    postgres::PostgresOrigin,
};

/// Stands for a list of keys in a user's query.
pub(crate) const KEYS_PLACEHOLDER: &str = "{keys}";
/// How many rows one query of a scan reads.
pub(crate) const CHUNK_ROWS: usize = 2000;

/// The database that the changes come from. Resyncs, fetches and `verify` read rows from it.
#[async_trait]
pub(crate) trait Origin: Send + Sync {
    /// Returns the problems of the tables that `route` follows.
    async fn check(&self, route: &RouteConfig) -> Result<Vec<Finding>>;

    /// Returns the tables that match any of `patterns`, ordered by name.
    async fn tables(&self, patterns: &[TablePattern]) -> Result<Vec<Arc<TableSchema>>>;

    /// Reads some or all rows of `table`, in chunks.
    ///
    /// The scan is not a snapshot, so it may miss rows that change while it runs.
    fn scan(&self, table: Arc<TableSchema>, scan: Scan) -> BoxStream<'_, Result<RowChunk>>;

    /// Returns about how many rows of `table` pass `filter`, without reading them.
    async fn estimate_rows(&self, table: &TableSchema, filter: &RowFilter) -> Result<u64>;

    /// Runs an `affects` query, and returns one page of its result in the order of the keys.
    ///
    /// The page has no cursor if it is known to be the last.
    async fn affected_keys(&self, query: AffectsQuery<'_>) -> Result<RowChunk>;

    /// Returns the rows of `table` that have `keys`. Empty `columns` select all columns.
    ///
    /// The result may have extra rows, such as those whose keys a collation treats as equal.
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

    /// Waits for the open transactions whose changes to the tables of `route` the log may lack.
    async fn wait_for_unlogged_writes(&self, _route: &RouteConfig) -> Result<()> {
        Ok(())
    }

    /// Returns the replica that takes the load of scans, if the config names one.
    ///
    /// Its `wait_until_visible` waits until it has everything that this database has committed.
    fn replica(&self) -> Option<&dyn Origin> {
        None
    }
}

/// Says what a scan of a table reads.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scan {
    pub(crate) key_columns: Vec<String>,
    /// An empty list selects all columns.
    pub(crate) columns: Vec<String>,
    pub(crate) filter: RowFilter,
    /// The cursor of an earlier chunk. If it no longer fits the table, the scan starts again.
    pub(crate) after: Option<String>,
}

/// Consecutive rows of a scan or of a query.
#[derive(Debug, Default)]
pub(crate) struct RowChunk {
    pub(crate) rows: Vec<Row>,
    /// Names the last of the rows, so that reading can go on after it. It is `None` without rows.
    pub(crate) cursor: Option<String>,
}

impl RowChunk {
    /// Removes the cursor of a page that has fewer than `limit` rows, and so is the last.
    pub(crate) fn without_cursor_below(self, limit: usize) -> Self {
        Self { cursor: self.cursor.filter(|_| self.rows.len() >= limit), rows: self.rows }
    }
}

/// Asks for the documents that some rows of a lookup table affect.
pub(crate) struct AffectsQuery<'a> {
    /// The user's query, in which `{keys}` stands for `lookup_keys`.
    pub(crate) sql: &'a str,
    pub(crate) lookup_columns: Vec<&'a Column>,
    pub(crate) lookup_keys: &'a [Key],
    /// The key columns of the documents. The result has their names, whatever the query calls them.
    pub(crate) key_columns: Vec<&'a Column>,
    pub(crate) after: Option<&'a str>,
    pub(crate) limit: usize,
}

impl AffectsQuery<'_> {
    /// Fails unless a result with `column_count` columns can be the documents' keys.
    pub(crate) fn check_result_width(&self, column_count: usize) -> Result<()> {
        if column_count == self.key_columns.len() {
            return Ok(());
        }
        Err(Error::Setup(format!(
            "the query must return only the documents' key, which has {} column(s)",
            self.key_columns.len()
        )))
    }
}

/// Selects the rows that a scan reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum RowFilter {
    /// Selects every row.
    #[default]
    All,
    /// Selects the rows whose `column` has one of the `values`.
    Tenants { column: String, values: Vec<String> },
    /// Selects the rows whose time `column` is at most `age` old.
    ChangedWithin { column: String, age: Duration },
}

/// Builds the origin that `source` names, if it names one. It connects when it is first used.
pub(crate) fn build(source: &SourceConfig) -> Result<Option<Arc<dyn Origin>>> {
    let Some(server) = &source.origin else { return Ok(None) };
    for_server(server, source.replica.as_ref(), source.reads_log()).map(Some)
}

/// Builds the origin that suits the kind of `server`.
fn for_server(
    server: &Server,
    replica: Option<&Server>,
    reads_log: bool,
) -> Result<Arc<dyn Origin>> {
    if server.is_postgres() {
        return Ok(Arc::new(PostgresOrigin::new(server, replica, reads_log)?));
    }
    Ok(Arc::new(MysqlOrigin::new(server, replica, reads_log)?))
}
