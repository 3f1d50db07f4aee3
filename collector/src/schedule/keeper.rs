//! Keeps one dataset published: collects when it is due, and watches the store in between.

use std::time::Duration;

use snapsync_common::{Content, Result, Stamp, Timestamp, format::Check, task::Backoff};
use tokio::time::{Instant, sleep};

use super::{Board, Job, Timetable};
use crate::{Outcome, PublishError, Published, publisher::lookout::FRESH};

/// The least time between two collections, in which a waiting publisher gets the lease.
const REST: Duration = Duration::from_millis(50);
/// How late another collector may be before this one takes over.
const GRACE: Duration = Duration::from_secs(3);
/// The longest wait before a turn that the store spoiled is tried again.
const RETRY: Duration = Duration::from_secs(2);
/// What reading the head back may cost the store, on average.
const AUDIT_BYTES_PER_SECOND: u64 = 1 << 20;

pub(super) struct Keeper {
    job: Job,
    timetable: Timetable,
    board: Board,
    /// When the last collection began, here or at another collector. `None` if one is due now.
    last: Option<Timestamp>,
    /// Whether that was at another collector, which then gets the first chance at the next.
    is_standby: bool,
    /// When to count the head's segments, and when to read them back.
    next_count: Instant,
    next_audit: Instant,
    /// The last head that was read back because a node found it damaged.
    doubted: Option<Stamp>,
    /// Whether a collection has been tried since the store was last found broken beyond repair.
    has_tried_source: bool,
}

impl Keeper {
    pub(super) fn new(job: Job, timetable: Timetable, board: Board) -> Self {
        let (next_count, next_audit) = (Instant::now(), Instant::now() + audit_gap(None, 1));
        let (last, is_standby, doubted, has_tried_source) = Default::default();
        Self {
            job,
            timetable,
            board,
            last,
            is_standby,
            next_count,
            next_audit,
            doubted,
            has_tried_source,
        }
    }

    pub(super) async fn run(mut self) {
        let (shutdown, mut backoff) = (self.job.shutdown.clone(), Backoff::up_to(RETRY));
        shutdown.run_until_cancelled(self.resume_timetable()).await;
        while !shutdown.is_cancelled() {
            let mut pause = REST;
            if self.wait().is_zero() {
                if self.collect().await {
                    backoff.reset();
                } else {
                    pause = pause.max(backoff.next_wait());
                }
            }
            shutdown.run_until_cancelled(sleep(self.wait().min(FRESH).max(pause))).await;
            if let Some(Ok(true)) = shutdown.run_until_cancelled(self.finds_fault()).await {
                self.repair().await;
            }
        }
    }

    /// With cron, a start is no reason to collect, unless a time was missed.
    async fn resume_timetable(&mut self) {
        if self.timetable.is_cron()
            && let Ok(catalog) = self.job.context.lookout.catalog().await
        {
            self.last = catalog.get(&self.job.dataset).map(|check| check.time);
        }
    }

    /// How long until this collector should collect.
    fn wait(&self) -> Duration {
        let (Some(last), now) = (self.last, self.job.context.clock.now()) else {
            return Duration::ZERO;
        };
        let grace = if self.is_standby { GRACE.as_millis() as u64 } else { 0 };
        self.timetable.wait(last, Timestamp(now.0.saturating_sub(grace)))
    }

    /// Returns false if the turn was spoiled, and should be tried again soon.
    async fn collect(&mut self) -> bool {
        let started = self.job.context.clock.now();
        let result = self.job.collect().await;
        let counts = matches!(result, Ok(_) | Err(PublishError::Collect(_)));
        if counts {
            (self.last, self.is_standby) = (Some(started), false);
        }
        if !matches!(result, Err(PublishError::Busy | PublishError::Interrupted)) {
            let before = self.board.post(&self.job.dataset, started, result.clone());
            self.log(&result, before.as_ref());
        }
        counts
    }

    /// Whether the store needs a repair. It looks closely only when it has cause to, or it is time.
    async fn finds_fault(&mut self) -> Result<bool> {
        let (catalog, now) = (self.job.context.lookout.catalog().await?, Instant::now());
        let check = catalog.get(&self.job.dataset);
        self.defer_to_another_collector(check);

        let head = self.job.publisher.remembered().map(Content::stamp);
        let (is_past, is_damaged) = self.job.publisher.rumours(head).await?;
        if now >= self.next_audit || is_damaged && self.doubted != head {
            self.doubted = head.filter(|_| is_damaged);
            self.next_audit = now + audit_gap(self.job.publisher.remembered(), catalog.len());
            self.job.publisher.distrust();
        } else if now < self.next_count && !is_past && check.map(|check| check.stamp) == head {
            return Ok(false);
        }
        // However many datasets there are, about fifty are counted each second.
        self.next_count = now + FRESH.max(Duration::from_millis(20 * catalog.len() as u64));
        let is_broken = self.job.publisher.needs_repair().await?;
        self.has_tried_source &= is_broken;
        Ok(is_broken || check.is_none() && self.job.publisher.remembered().is_some())
    }

    fn defer_to_another_collector(&mut self, check: Option<&Check>) {
        let now = self.job.context.clock.now();
        // After the clock was set back, `last` would otherwise move along with it.
        self.last = self.last.map(|last| last.min(now));
        if let (Some(last), Some(check @ Check { collector: Some(_), .. })) = (self.last, check)
            && check.collector != self.job.context.collector
            && (last..=Timestamp(now.0 + GRACE.as_millis() as u64)).contains(&check.time)
        {
            (self.last, self.is_standby) = (Some(check.time), true);
        }
    }

    async fn repair(&mut self) {
        match self.job.repair().await {
            Ok(false) if !self.has_tried_source => {
                tracing::warn!(dataset = %self.job.dataset, "Redis lacks the newest version, and no node can supply it");
                (self.last, self.has_tried_source) = (None, true);
            }
            Err(error) => tracing::debug!(dataset = %self.job.dataset, "no repair: {error}"),
            Ok(_) => {}
        }
    }

    /// Logs a new version and a change of state, but not the same news again.
    fn log(
        &self,
        result: &Result<Published, PublishError>,
        before: Option<&Result<Published, PublishError>>,
    ) {
        let dataset = &self.job.dataset;
        let state =
            |result: &Result<Published, _>| result.clone().map(|published| published.outcome);
        match (result, before.map(state)) {
            (Ok(Published { outcome: Outcome::Published, version, records, counts, .. }), _) => {
                let (added, changed, removed) = (counts.added, counts.changed, counts.removed);
                tracing::info!(%dataset, %version, records, added, changed, removed, "published");
            }
            (_, Some(before)) if before == state(result) => {}
            (Ok(Published { outcome: Outcome::Held { reason, .. }, .. }), _) => {
                tracing::warn!(%dataset, "held: {reason}. See `snapsync diff {dataset} --held`");
            }
            (Ok(Published { outcome: Outcome::Paused, .. }), _) => {
                tracing::warn!(%dataset, "paused, until `snapsync resume {dataset}`");
            }
            (Ok(_), Some(Ok(Outcome::Published))) => {}
            (Ok(_), _) => tracing::info!(%dataset, "the head matches the source"),
            (Err(error), _) => tracing::warn!(%dataset, "nothing published: {error}"),
        }
    }
}

/// How long to wait between two read-backs of `head`, in a namespace with this many datasets.
fn audit_gap(head: Option<&Content>, datasets: usize) -> Duration {
    let by_size = head.map_or(0, |head| head.table().raw_bytes() / AUDIT_BYTES_PER_SECOND);
    Duration::from_secs(by_size.max(datasets as u64 / 10).max(5))
}
