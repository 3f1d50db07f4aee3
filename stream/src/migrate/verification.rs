//! Compares the two sides of a migration, and repairs the rows that differ.
//!
//! A verify reads both sides in full, so it runs only when it is needed, and on the route's
//! schedule. The result is saved in the state, where it allows or blocks the next phase.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::TryStreamExt;
use snapsync_common::{Timestamp, migration::Side};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{
    Migration,
    copier::{Copier, MAX_LOCKED_ROWS},
    decision::Evidence,
    phases::VerifySummary,
    postponed::BackwardStream,
    runner::{DesiredState, POLL_INTERVAL},
};
use crate::{
    error::Result,
    model::Key,
    verify::{Verifier, VerifyOptions},
};

/// The pause before a verify is repeated is this many times as long as the verify took.
const PAUSE_FACTOR: u32 = 10;
/// The shortest pause before a verify is repeated.
const MIN_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// What a verify is made for. Its result counts only while the state still has both values.
#[derive(Clone, Copy, PartialEq)]
struct VerifyRequest {
    epoch: u64,
    verify_requests: u64,
}

/// The last verify that this process has finished.
struct FinishedVerify {
    request: VerifyRequest,
    is_clean: bool,
    ended_at: Timestamp,
    /// The end of the pause that keeps repeated verifies from loading the databases.
    may_repeat_at: Instant,
}

impl Migration {
    /// Verifies when one is due, all applications have confirmed the phase, and the backfill has
    /// finished. It never returns.
    pub(super) async fn verify_repeatedly(
        &self,
        copier: &Copier,
        backward: &[BackwardStream],
        mut desired: watch::Receiver<DesiredState>,
    ) {
        let mut last = None;
        loop {
            let DesiredState { confirmed_epoch, verify_requests, .. } =
                *desired.borrow_and_update();
            let mut pause = POLL_INTERVAL;
            if let Some(request) =
                confirmed_epoch.map(|epoch| VerifyRequest { epoch, verify_requests })
                && last.as_ref().is_none_or(|last| self.is_verify_due(last, request, copier))
                && self.is_streaming_live(copier.from).await
            {
                let started_at = Instant::now();
                copier.may_have_missed_changes.store(false, Relaxed);
                last = match self.verify_once(copier, backward, request).await {
                    Ok(is_clean) => Some(FinishedVerify {
                        request,
                        is_clean,
                        ended_at: self.context.clock.now(),
                        may_repeat_at: Instant::now()
                            + MIN_PAUSE.max(started_at.elapsed() * PAUSE_FACTOR),
                    }),
                    Err(error) => {
                        tracing::warn!("the verify will start again: {error}");
                        pause = PAUSE_AFTER_FAILURE;
                        None
                    }
                };
            }
            // A change of the desired state ends the pause early. The next step is the same in
            // both cases, so the result is ignored.
            let _ = timeout(pause, desired.changed()).await;
        }
    }

    /// Returns true if a step or the schedule asks for a verify, or if rows are known to differ.
    fn is_verify_due(
        &self,
        last: &FinishedVerify,
        request: VerifyRequest,
        copier: &Copier,
    ) -> bool {
        let now = self.context.clock.now();
        let schedule = self.verify_schedule.as_ref();
        let is_scheduled =
            schedule.is_some_and(|schedule| schedule.time_until_next(last.ended_at, now).is_zero());
        let needs_repair = !last.is_clean || copier.may_have_missed_changes.load(Relaxed);
        request != last.request
            || is_scheduled
            || (needs_repair && Instant::now() >= last.may_repeat_at)
    }

    /// Returns true if all streams from `side` are running, and none is in a backfill or resync.
    async fn is_streaming_live(&self, side: Side) -> bool {
        let routes = self.running_route_statuses(side).await;
        routes.is_some_and(|routes| routes.iter().all(|route| !route.resyncing))
    }

    /// Scans both sides once, and passes the keys that seem to differ to the copier. The copier
    /// compares them under their row locks, so a write in progress cannot look like a difference.
    ///
    /// Returns true if it has left the two sides equal.
    async fn verify_once(
        &self,
        copier: &Copier,
        backward: &[BackwardStream],
        request: VerifyRequest,
    ) -> Result<bool> {
        let names = (&self.name, &self.route);
        let options = VerifyOptions::default();
        // A replica may differ from the old table, which is what the new tables must equal.
        let mut config = self.forward.clone();
        config.source.replica = None;
        let verifier = Verifier::new(&self.context, names, &config, &options)?;
        let mut candidates = verifier.candidate_keys().await?;
        self.sides.invalidate_cache();
        let mut summary = VerifySummary::default();
        while let Some(keys) = candidates.try_next().await? {
            for keys in keys.chunks(MAX_LOCKED_ROWS) {
                let mut result = copier.repair(keys, &|_: &Key| Evidence::None).await?;
                // A key that is postponed a second time has been copied by a stream meanwhile.
                result.add(self.copy_postponed(copier, backward, &result.postponed).await?);
                summary.repaired += result.written as u64;
                summary.remaining += result.key_errors.len() as u64;
                if summary.cause.is_none()
                    && let Some(first) = result.key_errors.first()
                {
                    summary.cause = Some(format!("{}: {}", first.key, first.cause));
                }
            }
        }
        summary.checked = verifier.checked_rows();
        let VerifySummary { checked, repaired, remaining: left, .. } = summary;
        tracing::info!(migration = %self.name, checked, repaired, left, "verified");
        self.save_verify_result(summary, request).await?;
        Ok(left == 0)
    }

    /// Saves `summary` in the state, unless the phase has changed or a fresh verify was requested
    /// since this verify started.
    async fn save_verify_result(
        &self,
        summary: VerifySummary,
        request: VerifyRequest,
    ) -> Result<()> {
        let mut locked = self.sides.state_row.lock().await?;
        let state = &mut locked.state;
        if state.switch.epoch == request.epoch && state.verify_requests == request.verify_requests {
            state.last_verify = Some(VerifySummary { time: locked.now, ..summary });
        }
        locked.save().await?;
        Ok(())
    }
}
