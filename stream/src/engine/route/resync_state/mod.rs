//! Tracks which resyncs a route still needs, and which one is running.

use snapsync_common::Timestamp;
use tokio::time::Instant;

use super::{active_resync::ActiveResync, retries::Failure};
use crate::{
    engine::offsets::AckGuard,
    model::Key,
    state::{ResyncProgress, ResyncScope},
    targets::SyncPhase,
};

pub(super) struct ResyncState {
    /// What must be resynced next. The route drops the changes that this covers, because the
    /// resync will read their rows later.
    pending: ResyncScope,
    active: Option<ActiveResync>,
}

impl ResyncState {
    /// Creates the state from a checkpoint's `unfinished` scope and the `progress` within it.
    pub(super) fn new(
        unfinished: ResyncScope,
        progress: Option<ResyncProgress>,
        now: Instant,
    ) -> Self {
        match progress {
            Some(ResyncProgress { started, scope, next_scope, scan: Some(scan) }) => {
                let active = ActiveResync::new(scope, Some(scan), started, now);
                Self { pending: next_scope, active: Some(active) }
            }
            _ => Self { pending: unfinished, active: None },
        }
    }

    /// Returns the scope of the resync that has not started yet.
    pub(super) fn pending(&self) -> &ResyncScope {
        &self.pending
    }

    /// Adds `scope` to the next resync. A full resync cancels the one that is running.
    pub(super) fn add_pending(&mut self, scope: ResyncScope) {
        if scope.all {
            self.active = None;
        }
        self.pending.merge(scope);
    }

    /// Records that a change which the next resync covers has removed a row.
    pub(super) fn require_sweep(&mut self) {
        self.pending.skips_sweep = false;
    }

    pub(super) fn can_start_pending(&self) -> bool {
        self.active.is_none() && !self.pending.is_empty()
    }

    pub(super) fn start_pending(&mut self, started: Timestamp, now: Instant) {
        let scope = std::mem::take(&mut self.pending);
        self.active = Some(ActiveResync::new(scope, None, started, now));
    }

    /// Starts to delete all keys. `guard` keeps the checkpoint back until that is done.
    pub(super) fn start_truncation(&mut self, guard: AckGuard, started: Timestamp, now: Instant) {
        self.active = Some(ActiveResync::for_truncation(guard, started, now));
    }

    pub(super) fn active(&self) -> Option<&ActiveResync> {
        self.active.as_ref()
    }

    pub(super) fn active_mut(&mut self) -> Option<&mut ActiveResync> {
        self.active.as_mut()
    }

    /// Returns true if a resync is pending or running.
    pub(super) fn is_unfinished(&self) -> bool {
        self.active.is_some() || !self.pending.is_empty()
    }

    /// Returns true if a resync of all rows, not only of some tenants, is pending or running.
    pub(super) fn is_full_resync_unfinished(&self) -> bool {
        self.pending.all || self.active.as_ref().is_some_and(|active| active.scope.all)
    }

    /// Returns what must be resynced after a restart.
    ///
    /// A truncation is left out, because the route would read its message again.
    pub(super) fn unfinished_scope(&self) -> ResyncScope {
        let mut scope = self.pending.clone();
        if let Some(active) = self.active.as_ref().filter(|active| !active.is_truncation()) {
            scope.merge(active.scope.clone());
        }
        scope
    }

    /// Returns how far the running resync is delivered.
    pub(super) fn progress(&self) -> Option<ResyncProgress> {
        let active = self.active.as_ref()?;
        Some(ResyncProgress {
            started: active.started,
            scope: active.scope.clone(),
            next_scope: self.pending.clone(),
            scan: active.delivered_scan().cloned(),
        })
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.active.as_ref()?.failure()
    }

    /// Records a change to `key`, so that a running truncation does not delete that key.
    pub(super) fn record_change(&mut self, key: &Key) {
        if let Some(active) = &mut self.active {
            active.record_change(key);
        }
    }

    /// Returns true if only the resync's final write remains, and that is not in flight.
    pub(super) fn needs_final_write(&self) -> bool {
        self.active.as_ref().and_then(ActiveResync::is_final_write_in_flight) == Some(false)
    }

    /// Returns the phase for a write that starts now. That write may be the resync's final one.
    pub(super) fn start_write(&mut self) -> SyncPhase {
        if self.needs_final_write() {
            self.set_final_write_in_flight(true);
            SyncPhase::ResyncComplete
        } else if self.is_full_resync_unfinished() {
            SyncPhase::Resyncing
        } else {
            SyncPhase::Live
        }
    }

    /// Records that the final write has failed, so that it is sent again.
    pub(super) fn retry_final_write(&mut self) {
        self.set_final_write_in_flight(false);
    }

    fn set_final_write_in_flight(&mut self, value: bool) {
        if let Some(active) = &mut self.active {
            active.set_final_write_in_flight(value);
        }
    }

    /// Ends the resync after its final write. Returns false if another has replaced it meanwhile.
    pub(super) fn finish_final_write(&mut self) -> bool {
        self.active.take_if(|active| active.is_final_write_in_flight() == Some(true)).is_some()
    }
}

#[cfg(test)]
mod tests;
