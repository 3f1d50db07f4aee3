//! The replication slot, which makes the server keep its log until the stream has delivered it.

use serde::Deserialize;

use super::database::Database;
use crate::{error::Result, model::WalPosition};

const SLOT_SQL: &str = "
    SELECT plugin IS NOT DISTINCT FROM 'pgoutput' AND database = current_database() AS is_ours,
        wal_status IS NOT DISTINCT FROM 'lost' OR restart_lsn IS NULL
            OR to_jsonb(slot) ->> 'invalidation_reason' IS NOT NULL AS is_lost,
        confirmed_flush_lsn - '0/0' AS confirmed_lsn,
        greatest(pg_current_wal_lsn() - restart_lsn, 0) AS retained_bytes
    FROM pg_replication_slots slot WHERE slot_name = $1";

#[derive(Deserialize)]
pub(super) struct SlotState {
    /// False if the slot belongs to another database, or to another kind of replication.
    pub(super) is_ours: bool,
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
        let is_ours = self.slot_state(slot).await?.is_some_and(|state| state.is_ours);
        if is_ours {
            self.execute("SELECT FROM pg_drop_replication_slot($1)", &[slot]).await?;
        }
        Ok(is_ours)
    }
}
