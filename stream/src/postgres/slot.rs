//! The replication slot, which makes the server keep its log until the stream has delivered it.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::database::Database;
use crate::{error::Result, model::WalPosition};

/// A slot stays in use for a moment after its reader has left.
const MAX_RELEASE_WAIT: Duration = Duration::from_secs(2);
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(20);

const SLOT_SQL: &str = "
    SELECT plugin IS NOT DISTINCT FROM 'pgoutput' AND database = current_database() AS is_compatible,
        active_pid,
        wal_status IS NOT DISTINCT FROM 'lost' OR restart_lsn IS NULL
            OR to_jsonb(slot) ->> 'invalidation_reason' IS NOT NULL AS is_lost,
        confirmed_flush_lsn - '0/0' AS confirmed_lsn,
        greatest(pg_current_wal_lsn() - restart_lsn, 0) AS retained_bytes
    FROM pg_replication_slots slot WHERE slot_name = $1";

#[derive(Deserialize)]
pub(super) struct SlotState {
    /// False if the slot belongs to another database, or to another kind of replication.
    pub(super) is_compatible: bool,
    /// The server's process that is sending from the slot.
    active_pid: Option<u32>,
    /// True if the server has given up the log that the slot needs.
    is_lost: bool,
    /// The server no longer sends the commits before this position.
    pub(super) confirmed_lsn: Option<u64>,
    pub(super) retained_bytes: u64,
}

impl Database {
    pub(super) async fn slot_state(&self, slot: &str) -> Result<Option<SlotState>> {
        Ok(self.query_as(SLOT_SQL, &[slot]).await?.pop())
    }

    /// Fails if another process keeps reading from `slot`. Returns true if the slot exists.
    pub(super) async fn require_unused_slot(&self, slot: &str) -> Result<bool> {
        let deadline = Instant::now() + MAX_RELEASE_WAIT;
        loop {
            let Some(state) = self.slot_state(slot).await? else { return Ok(false) };
            let Some(pid) = state.active_pid else { return Ok(true) };
            if Instant::now() > deadline {
                return Err(self.unavailable(format!(
                    "the process {pid} is using the slot {slot}: each stream needs a `slot` of its own"
                )));
            }
            sleep(RELEASE_POLL_INTERVAL).await;
        }
    }

    /// Returns true if `slot` can send every commit after `from`.
    ///
    /// A slot that was dropped and created again fails this test, because it starts later.
    pub(super) async fn can_resume(&self, slot: &str, from: &WalPosition) -> Result<bool> {
        let Some(state) = self.slot_state(slot).await? else { return Ok(false) };
        let starts_in_time = state.confirmed_lsn.is_some_and(|lsn| lsn <= from.lsn);
        Ok(!state.is_lost && starts_in_time && self.written_position().await?.includes(from))
    }

    /// Creates `slot`, unless it exists and is usable. The publication must exist by then.
    pub(super) async fn ensure_slot(&self, slot: &str) -> Result<()> {
        match self.slot_state(slot).await? {
            Some(state) if state.is_lost => drop(self.drop_slot(slot).await?),
            Some(_) => return Ok(()),
            None => {}
        }
        tracing::info!("creating the replication slot {slot}, which waits for open transactions");
        let sql = "SELECT FROM pg_create_logical_replication_slot($1, 'pgoutput')";
        let result = self.execute(sql, &[slot]).await;
        result.map(drop).map_err(|error| error.context(format!("creating the slot {slot}")))
    }

    /// Drops `slot` if it is a `pgoutput` slot of this database. Returns true if there was one.
    ///
    /// It fails while a process reads from the slot.
    pub(super) async fn drop_slot(&self, slot: &str) -> Result<bool> {
        let exists = self.slot_state(slot).await?.is_some_and(|state| state.is_compatible);
        if exists {
            self.execute("SELECT FROM pg_drop_replication_slot($1)", &[slot]).await?;
        }
        Ok(exists)
    }
}
