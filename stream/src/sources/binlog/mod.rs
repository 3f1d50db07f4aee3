//! Reads the binlog of a MySQL or MariaDB server, as a replica does.
//!
//! - `reader` owns the connection, and does everything that needs the server.
//! - `decoder` turns binlog events into batches. It does no I/O.
//! - `schema_cache` knows the columns of the tables that are followed, and `interim` those that
//!   they had between a schema change and the moment when the server described them.
//! - `layout` decodes one row, and `cells` one value. `json`, `labels` and `address` give the text
//!   of a JSON value, of an ENUM or SET, and of an INET6.
//!
//! A change that cannot be decoded is never silently skipped. It causes a resync. If a server
//! setting is the cause and is still wrong, the source stops instead.

mod address;
mod cells;
mod decoder;
mod interim;
mod json;
mod labels;
mod layout;
mod reader;
mod schema_cache;

use std::sync::Arc;

use async_trait::async_trait;

use self::reader::BinlogReader;
use super::{ChangeSource, SourceChannels, StartPoint, StreamInputs};
use crate::{
    config::{StreamConfig, TablePattern},
    error::Result,
    model::Finding,
    origin::mysql::{MysqlDatabase, MysqlOrigin},
};

/// Builds a binlog source, and an origin that shares its database.
pub(super) fn build(config: &StreamConfig, server_id: Option<u32>) -> Result<StreamInputs> {
    let server = config.source.origin.as_ref().expect("the config of a binlog names its server");
    let reads_binlog = true;
    let origin = Arc::new(MysqlOrigin::new(server, config.source.replica.as_ref(), reads_binlog)?);
    let database = origin.database.clone();
    let patterns = config.table_patterns().cloned().collect();
    let changes = Box::new(BinlogSource { database, server_id, patterns });
    Ok(StreamInputs { changes, origin: Some(origin) })
}

/// Reads the changes to some tables from the binlog of a MySQL or MariaDB server.
struct BinlogSource {
    database: Arc<MysqlDatabase>,
    /// The replica id. If the config has none, a random one is used.
    server_id: Option<u32>,
    /// `check` makes sure that the binlog covers the databases of these tables.
    patterns: Vec<TablePattern>,
}

#[async_trait]
impl ChangeSource for BinlogSource {
    async fn check(&self) -> Result<Vec<Finding>> {
        self.database.check_binlog(&self.patterns).await
    }

    async fn run(
        self: Box<Self>,
        start: Option<StartPoint>,
        channels: SourceChannels,
    ) -> Result<()> {
        let start = start.expect("a source that reads a log gets a start point");
        BinlogReader::new(self.database, self.server_id, start, channels).run().await
    }
}
