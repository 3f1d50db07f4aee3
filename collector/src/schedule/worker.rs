//! Keeps one dataset published: collects when it is due, and repairs the store in between.

use std::time::Duration;

use snapsync_common::{Result, Timestamp, format::CatalogEntry, runtime::Backoff};
use tokio::time::{Instant, sleep};

use super::{
    CollectorStatus, Job, Schedule,
    store_check::{Audit, Finding},
};
use crate::{PublishError, publish::report_cache::FRESH};

/// The least time between two collections, in which a waiting publisher gets the lease.
const REST: Duration = Duration::from_millis(50);
/// How late another collector may be before this one takes over.
const GRACE: Duration = Duration::from_secs(3);
/// The longest wait between two attempts to get the lease.
const LEASE_RETRY: Duration = Duration::from_secs(2);
/// The waits before a failed collection is tried again ahead of its timetable. They grow quickly,
/// because each try reads the whole source.
const RETRY_SECONDS: [u64; 6] = [1, 4, 15, 60, 240, 900];

pub(super) struct Keeper {
    job: Job,
    timetable: Schedule,
    board: CollectorStatus,
    audit: Audit,
    /// When the last collection began, here or at another collector. `None` if one is due now.
    last: Option<Timestamp>,
    /// Whether that was at another collector, which then gets the first chance at the next.
    is_standby: bool,
    /// How many collections in a row have failed, and when to try again.
    retry: Option<(usize, Instant)>,
    /// Whether a collection has been tried since the store was last found broken beyond repair.
    has_tried_source: bool,
}

impl Keeper {
    pub(super) fn new(job: Job, timetable: Schedule, board: CollectorStatus) -> Self {
        let (last, is_standby, retry, has_tried_source) = Default::default();
        Self {
            job,
            timetable,
            board,
            audit: Audit::new(),
            last,
            is_standby,
            retry,
            has_tried_source,
        }
    }

    /// Runs until shutdown. With cron, it collects at once only if it `is_news` or a time was missed.
    pub(super) async fn run(mut self, is_news: bool) {
        let (shutdown, mut backoff) = (self.job.shutdown.clone(), Backoff::up_to(LEASE_RETRY));
        if self.timetable.is_cron()
            && !is_news
            && let Some(Ok(catalog)) =
                shutdown.run_until_cancelled(self.job.context.lookout.catalog()).await
        {
            self.last = catalog.get(&self.job.dataset).map(|check| check.time);
        }
        while !shutdown.is_cancelled() {
            let mut pause = REST;
            if self.wait().is_zero() {
                match self.collect().await {
                    Ok(()) => backoff.reset(),
                    Err(_no_lease) => pause = pause.max(backoff.next_wait()),
                }
            }
            shutdown.run_until_cancelled(sleep(self.wait().min(FRESH).max(pause))).await;
            match shutdown.run_until_cancelled(self.look_around()).await {
                Some(Ok(Finding::NeedsRepair)) => self.repair().await,
                Some(Ok(Finding::Sound)) => self.has_tried_source = false,
                _ => {}
            }
        }
    }

    /// How long until this collector should collect.
    fn wait(&self) -> Duration {
        let (Some(last), now) = (self.last, self.job.context.clock.now()) else {
            return Duration::ZERO;
        };
        let grace = if self.is_standby { GRACE.as_millis() as u64 } else { 0 };
        let retry = self.retry.map_or(Duration::MAX, |(_, at)| at - Instant::now());
        self.timetable.wait(last, Timestamp(now.0.saturating_sub(grace))).min(retry)
    }

    /// Takes a turn, however that ends. It fails only if it cannot get the lease.
    async fn collect(&mut self) -> Result<(), PublishError> {
        let (dataset, began, timer) =
            (self.job.dataset.clone(), self.job.context.clock.now(), Instant::now());
        let tenure = self.job.take_lease().await.inspect_err(|error| {
            if let PublishError::Store(_) = error {
                self.board.post(&dataset, began, timer.elapsed(), Err(error.clone()));
            }
        })?;
        let result = self.job.collect(tenure).await;
        let failures = self.retry.map_or(0, |(failures, _)| failures);
        let wait = Duration::from_secs(RETRY_SECONDS[failures.min(RETRY_SECONDS.len() - 1)]);
        self.retry = result.is_err().then(|| (failures + 1, Instant::now() + wait));
        (self.last, self.is_standby) = (Some(began), false);
        if result != Err(PublishError::Interrupted) {
            self.board.post(&dataset, began, timer.elapsed(), result);
        }
        Ok(())
    }

    async fn look_around(&mut self) -> Result<Finding> {
        let catalog = self.job.context.lookout.catalog().await?;
        self.defer_to_another_collector(catalog.get(&self.job.dataset));
        self.audit.run(&mut self.job.publisher, &self.job.dataset, &catalog).await
    }

    fn defer_to_another_collector(&mut self, check: Option<&CatalogEntry>) {
        let now = self.job.context.clock.now();
        // After the clock was set back, `last` would otherwise move along with it.
        self.last = self.last.map(|last| last.min(now));
        if let (Some(last), Some(check @ CatalogEntry { collector: Some(_), .. })) =
            (self.last, check)
            && check.collector != self.job.context.collector
            && let theirs = check.attempted.unwrap_or(check.time)
            && (last..=Timestamp(now.0 + GRACE.as_millis() as u64)).contains(&theirs)
        {
            (self.last, self.is_standby, self.retry) = (Some(theirs), true, None);
        }
    }

    async fn repair(&mut self) {
        let dataset = self.job.dataset.clone();
        match self.job.repair().await {
            Err(PublishError::Lost) if !self.has_tried_source => {
                tracing::warn!(%dataset, "Redis lacks the newest version, and no node can supply it");
                (self.last, self.has_tried_source) = (None, true);
            }
            Err(error) => tracing::debug!(%dataset, "no repair: {error}"),
            Ok(()) => {}
        }
    }
}
