//! Compares the two sides of a migration again and again, and repairs the rows that differ.
//!
//! The result is saved in the state, where it allows or blocks the next phase.

use std::time::Duration;

use futures_util::TryStreamExt;
use snapsync_common::{migration::Side, runtime::Backoff};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{
    Migration,
    copier::{Copier, CopyResult, MAX_LOCKED_ROWS, ReadBack},
    phases::VerifySummary,
    runner::{DesiredState, POLL_INTERVAL},
};
use crate::{
    Error,
    error::Result,
    model::Key,
    verify::{Verifier, VerifyOptions},
};

/// The pause after a verify is this many times as long as the verify took.
const PAUSE_FACTOR: u32 = 10;
/// The shortest pause after a verify that has finished.
const MIN_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

const MAX_COPY_RETRIES: u32 = 10;
const MAX_COPY_RETRY_DELAY: Duration = Duration::from_secs(1);

impl Migration {
    /// Verifies whenever all applications have confirmed the phase and the backfill has finished.
    /// It never returns.
    pub(super) async fn verify_repeatedly(
        &self,
        copier: &Copier,
        mut desired: watch::Receiver<DesiredState>,
    ) {
        loop {
            let DesiredState { confirmed_epoch, verify_requests, .. } =
                *desired.borrow_and_update();
            let started_at = Instant::now();
            let pause = if let Some(epoch) = confirmed_epoch
                && self.is_streaming_live(copier.from).await
            {
                match self.verify_once(copier, epoch, verify_requests).await {
                    Ok(()) => MIN_PAUSE.max(started_at.elapsed() * PAUSE_FACTOR),
                    Err(error) => {
                        tracing::warn!("the verify will start again: {error}");
                        PAUSE_AFTER_FAILURE
                    }
                }
            } else {
                POLL_INTERVAL
            };
            // A change of the desired state ends the pause early. The next step is the same in
            // both cases, so the result is ignored.
            let _ = timeout(pause, desired.changed()).await;
        }
    }

    /// Returns true if all streams from `side` are running, and none is in a backfill or resync.
    async fn is_streaming_live(&self, side: Side) -> bool {
        let routes = self.running_route_statuses(side).await;
        routes.is_some_and(|routes| routes.iter().all(|route| !route.resyncing))
    }

    /// Scans both sides once, and passes the keys that seem to differ to the copier. The copier
    /// compares them under their row locks, so a write in progress cannot look like a difference.
    ///
    /// `epoch` and `verify_requests` are the values that the state had before the verify started.
    async fn verify_once(&self, copier: &Copier, epoch: u64, verify_requests: u64) -> Result<()> {
        let names = (&self.name, &self.route);
        let options = VerifyOptions::default();
        let verifier = Verifier::new(&self.context, names, &self.forward, &options)?;
        let mut candidates = verifier.candidate_keys().await?;
        self.sides.invalidate_cache();
        let mut summary = VerifySummary::default();
        while let Some(keys) = candidates.try_next().await? {
            for keys in keys.chunks(MAX_LOCKED_ROWS) {
                let CopyResult { written, key_errors } = copy_with_retries(copier, keys).await?;
                summary.repaired += written as u64;
                summary.remaining += key_errors.len() as u64;
                if summary.cause.is_none()
                    && let Some(first) = key_errors.first()
                {
                    summary.cause = Some(format!("{}: {}", first.key, first.cause));
                }
            }
        }
        summary.checked = verifier.checked_rows();
        self.save_verify_result(summary, copier, epoch, verify_requests).await
    }

    /// Saves `summary` in the state, unless the phase has changed or a fresh verify was requested
    /// since this verify started.
    async fn save_verify_result(
        &self,
        summary: VerifySummary,
        copier: &Copier,
        epoch: u64,
        verify_requests: u64,
    ) -> Result<()> {
        let mut locked = self.sides.state_row.lock().await?;
        let one_sided_rows = copier.take_one_sided_rows();
        let is_same_phase = locked.state.switch.epoch == epoch;
        if is_same_phase {
            locked.state.one_sided_rows += one_sided_rows;
        }
        if is_same_phase && locked.state.verify_requests == verify_requests {
            let VerifySummary { checked, repaired, remaining: left, .. } = summary;
            if locked.state.last_verify.is_none() || repaired + left > 0 {
                tracing::info!(migration = %self.name, checked, repaired, left, "verified");
            }
            locked.state.last_verify = Some(VerifySummary { time: locked.now, ..summary });
        }
        locked.save().await?;
        Ok(())
    }
}

/// Copies `keys` and reads them back. It tries several times, because a copy waits only briefly for
/// the locks that applications hold.
async fn copy_with_retries(copier: &Copier, keys: &[Key]) -> Result<CopyResult> {
    let mut backoff = Backoff::up_to(MAX_COPY_RETRY_DELAY);
    for _ in 0..MAX_COPY_RETRIES {
        match copier.copy(keys, ReadBack::Yes).await {
            Err(Error::Unavailable(_)) => sleep(backoff.next_wait()).await,
            result => return result,
        }
    }
    copier.copy(keys, ReadBack::Yes).await
}
