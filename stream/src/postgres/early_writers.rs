//! Waits for the transactions that may have written to a table before it was published.
//!
//! The server never sends those writes, even if they commit later. So a scan must see them.

use std::time::Duration;

use foldhash::HashMap;
use serde::Deserialize;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{
    catalog::Table,
    database::{Database, oid_array},
};
use crate::error::Result;

/// How long one wait lasts. After that the route shows an error, and waits again.
const MAX_WAIT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Lists the open transactions that have written to the relations `$1`.
const WRITERS_SQL: &str = "
    SELECT virtualtransaction AS transaction, pid FROM pg_locks
    WHERE mode = 'RowExclusiveLock' AND granted AND relation = ANY ($1::oid[])
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// The writers that were open when this process first scanned a table, by its `storage_ids`.
///
/// The catalog does not say when a table was published, but later writers began after that.
#[derive(Default)]
pub(super) struct EarlyWriters(Mutex<HashMap<Vec<String>, Vec<Writer>>>);

#[derive(Deserialize)]
struct Writer {
    transaction: String,
    /// A prepared transaction has no process.
    pid: Option<u32>,
}

impl EarlyWriters {
    pub(super) async fn wait(&self, database: &Database, table: &Table) -> Result<()> {
        let deadline = Instant::now() + MAX_WAIT;
        while let Some(writer) = self.describe_first(database, table).await? {
            if Instant::now() > deadline {
                return Err(database.unavailable(format!(
                    "the resync waits for {writer}, which may have written to {} before it was \
                     published",
                    table.schema.name
                )));
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Describes one of the early writers of `table` that is still open.
    async fn describe_first(&self, database: &Database, table: &Table) -> Result<Option<String>> {
        let mut by_table = self.0.lock().await;
        let ids = &table.schema.storage_ids;
        let earlier = by_table.get(ids);
        if earlier.is_some_and(Vec::is_empty) {
            return Ok(None);
        }
        let oids = oid_array(table.details.leaves.iter().map(|leaf| leaf.oid));
        let mut writers: Vec<Writer> = database.query_as(WRITERS_SQL, &[&oids]).await?;
        if let Some(earlier) = earlier {
            // A transaction may get another id when it is prepared.
            writers.retain(|writer| {
                writer.pid.is_none()
                    || earlier.iter().any(|early| early.transaction == writer.transaction)
            });
        }
        let description = writers.first().map(|writer| match writer.pid {
            Some(pid) => format!("the open transaction of the process {pid}"),
            None => "a transaction in pg_prepared_xacts".into(),
        });
        by_table.insert(ids.clone(), writers);
        Ok(description)
    }
}
