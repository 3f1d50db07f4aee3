//! The loop for one dataset. It collects when a collection is due, and checks and repairs the store
//! between collections.

use std::{sync::Arc, time::Duration};

use snapsync_common::{
    Result, Timestamp,
    format::CatalogEntry,
    runtime::{Backoff, propagate_panic},
    store::{Catalog, held},
};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    CollectorStatus, DatasetJob, Schedule,
    store_check::{StoreCheck, StoreHealth},
};
use crate::publish::{PublishError, REPORT_CACHE_TTL};

/// The shortest time between two collections. It lets a waiting publisher take the lease.
const MIN_SLEEP: Duration = Duration::from_millis(50);
/// How late another collector may be before this one takes over, in milliseconds.
const TAKEOVER_DELAY_MILLIS: u64 = 3000;
/// The longest wait between two attempts to take the lease.
const MAX_LEASE_RETRY_DELAY: Duration = Duration::from_secs(2);
/// How long a collection or a repair may keep those of other datasets from starting.
const MAX_PERMIT_TIME: Duration = Duration::from_secs(3);
/// The waits before a failed collection is retried ahead of its schedule. They grow quickly,
/// because each attempt reads the whole source.
const RETRY_DELAY_SECONDS: [u64; 6] = [1, 4, 15, 60, 240, 900];

/// Keeps one dataset published until shutdown.
pub(super) struct DatasetWorker {
    job: DatasetJob,
    schedule: Schedule,
    status: CollectorStatus,
    store_check: StoreCheck,
    /// The start of the last collection, by this collector or another. `None` makes one due now.
    last_start: Option<Timestamp>,
    /// Whether another collector ran the last collection. If so, it gets the first chance to run
    /// the next one.
    is_standby: bool,
    /// The planned retry, if the last collection failed.
    retry: Option<PendingRetry>,
    /// Whether an early collection was already triggered because the newest version could not be
    /// restored. It is reset when the store is healthy again.
    has_tried_source: bool,
    /// The task that drives the rollout in progress. A slow source must not delay an abort.
    rollout_task: Option<AbortOnDropHandle<()>>,
}

/// The next attempt after one or more failed collections.
#[derive(Clone, Copy)]
struct PendingRetry {
    consecutive_failures: usize,
    due: Instant,
}

impl PendingRetry {
    /// Plans the retry of a collection that just failed. `previous` is the plan before that.
    fn after_failure(previous: Option<Self>) -> Self {
        let earlier_failures = previous.map_or(0, |retry| retry.consecutive_failures);
        let step = earlier_failures.min(RETRY_DELAY_SECONDS.len() - 1);
        Self {
            consecutive_failures: earlier_failures + 1,
            due: Instant::now() + Duration::from_secs(RETRY_DELAY_SECONDS[step]),
        }
    }
}

impl DatasetWorker {
    pub(super) fn new(job: DatasetJob, schedule: Schedule, status: CollectorStatus) -> Self {
        Self {
            job,
            schedule,
            status,
            store_check: StoreCheck::new(),
            last_start: None,
            is_standby: false,
            retry: None,
            has_tried_source: false,
            rollout_task: None,
        }
    }

    /// Runs until shutdown. `is_reload` says that a config reload added or changed the dataset.
    ///
    /// The first collection normally starts at once. With a cron schedule, it does so only after a
    /// reload, or if a scheduled time was missed.
    pub(super) async fn run(mut self, is_reload: bool) {
        let shutdown = self.job.shutdown.clone();
        let mut lease_backoff = Backoff::up_to(MAX_LEASE_RETRY_DELAY);
        if self.schedule.is_cron()
            && !is_reload
            && let Some(Ok(catalog)) = shutdown.run_until_cancelled(self.read_catalog()).await
            && let Some(entry) = catalog.get(&self.job.dataset)
        {
            self.last_start = Some(self.job.context.store_clock.to_local(entry.time));
        }

        while !shutdown.is_cancelled() {
            let mut min_sleep = MIN_SLEEP;
            if self.time_until_due().is_zero() {
                let Some(permit) = self.wait_for_permit().await else { break };
                match run_with_permit(permit, self.try_collect()).await {
                    Ok(()) => lease_backoff.reset(),
                    Err(_) => min_sleep = min_sleep.max(lease_backoff.next_wait()),
                }
            }
            self.follow_rollout().await;
            // The worker wakes up to check the store as often as the cached reports can change.
            let sleep_time = self.time_until_due().min(REPORT_CACHE_TTL).max(min_sleep);
            shutdown.run_until_cancelled(sleep(sleep_time)).await;
            match shutdown.run_until_cancelled(self.poll_store()).await {
                Some(Ok(StoreHealth::NeedsRepair)) => {
                    let Some(permit) = self.wait_for_permit().await else { break };
                    run_with_permit(permit, self.repair()).await;
                }
                Some(Ok(StoreHealth::Healthy)) => self.has_tried_source = false,
                _ => {}
            }
        }
        if let Some(task) = self.rollout_task.take() {
            propagate_panic(task.await);
        }
    }

    /// Starts driving a rollout that the head shows. When that has ended, it makes a collection
    /// due, because a newer one may be waiting.
    async fn follow_rollout(&mut self) {
        let has_rollout =
            self.job.publisher.current().is_some_and(|head| head.manifest().rollout.is_some());
        if let Some(task) = self.rollout_task.take_if(|task| task.is_finished()) {
            propagate_panic(task.await);
            self.last_start = None;
        } else if has_rollout && self.rollout_task.is_none() {
            let run = Box::pin(self.job.rollout_driver().run());
            self.rollout_task = Some(AbortOnDropHandle::new(tokio::spawn(run)));
        }
    }

    /// Waits until few enough other datasets are at work. Returns `None` at shutdown.
    async fn wait_for_permit(&self) -> Option<OwnedSemaphorePermit> {
        let acquire = self.job.context.job_permits.clone().acquire_owned();
        self.job.shutdown.run_until_cancelled(acquire).await?.ok()
    }

    /// Returns the time until this collector should collect.
    fn time_until_due(&self) -> Duration {
        let Some(last_start) = self.last_start else { return Duration::ZERO };
        let mut now = self.job.context.clock.now();
        if self.is_standby {
            // A standby acts as if its clock were slow, so that the other collector goes first.
            now = Timestamp(now.0.saturating_sub(TAKEOVER_DELAY_MILLIS));
        }
        let until_retry = self.retry.map_or(Duration::MAX, |retry| retry.due - Instant::now());
        self.schedule.time_until_next(last_start, now).min(until_retry)
    }

    /// Collects and publishes one time, and records the result, whether it is a success or not.
    ///
    /// Returns an error only if the lease could not be taken.
    async fn try_collect(&mut self) -> Result<(), PublishError> {
        let started = self.job.context.clock.now();
        let timer = Instant::now();
        let lease = match self.job.acquire_lease().await {
            Ok(lease) => lease,
            Err(error @ (PublishError::Store(_) | PublishError::Refused(_))) => {
                self.status.record(&self.job.dataset, started, timer.elapsed(), Err(error.clone()));
                return Err(error);
            }
            Err(error) => return Err(error),
        };

        self.job.publisher.check_interval = Some(self.schedule.time_until_next(started, started));
        let result = self.job.collect_and_publish(lease).await;
        self.retry = match result {
            Ok(_) => None,
            Err(_) => Some(PendingRetry::after_failure(self.retry)),
        };
        self.last_start = Some(started);
        self.is_standby = false;
        if result != Err(PublishError::Interrupted) {
            self.status.record(&self.job.dataset, started, timer.elapsed(), result);
        }
        Ok(())
    }

    /// Looks for collections by other collectors, and checks the health of the store.
    async fn poll_store(&mut self) -> Result<StoreHealth> {
        let catalog = self.read_catalog().await?;
        self.defer_to_another_collector(catalog.get(&self.job.dataset));
        self.notice_end_of_hold().await;
        self.store_check.run(&mut self.job.publisher, &self.job.dataset, &catalog).await
    }

    /// Updates the status if an operator has ended a hold, as the next collection may be far off.
    async fn notice_end_of_hold(&self) {
        let dataset = &self.job.dataset;
        if self.status.is_held(dataset)
            && let Ok(None) = held::manifest(&*self.job.context.store, dataset).await
        {
            self.status.mark_not_held(dataset);
        }
    }

    /// Reads the catalog, and also the store's clock, which is needed to interpret its times.
    async fn read_catalog(&self) -> Result<Arc<Catalog>> {
        self.job.context.store_clock.refresh().await?;
        self.job.context.report_cache.catalog().await
    }

    /// Makes this worker a standby, if `entry` shows that another collector has collected since
    /// `last_start`.
    fn defer_to_another_collector(&mut self, entry: Option<&CatalogEntry>) {
        let Some(last_start) = self.last_start else { return };
        let now = self.job.context.clock.now();
        // If the clock was set back, `last_start` is in the future. The schedule treats such a time
        // as the current time, so the next collection would keep moving away unless it is reset.
        let last_start = last_start.min(now);
        self.last_start = Some(last_start);

        let Some(entry) = entry else { return };
        let is_from_another_collector =
            entry.collector.is_some() && entry.collector != self.job.context.collector_id;
        let other_start =
            self.job.context.store_clock.to_local(entry.attempted.unwrap_or(entry.time));
        // A time far ahead is not trusted. An earlier release wrote times by its own clock.
        let latest_trusted = Timestamp(now.0 + TAKEOVER_DELAY_MILLIS);
        if is_from_another_collector && (last_start..=latest_trusted).contains(&other_start) {
            self.last_start = Some(other_start);
            self.is_standby = true;
            self.status.mark_standby(&self.job.dataset);
            self.retry = None;
        }
    }

    /// Repairs the store. If no copy of the newest version exists, makes one collection due now.
    async fn repair(&mut self) {
        let result = self.job.repair().await;
        let dataset = &self.job.dataset;
        match result {
            Ok(()) => {}
            Err(PublishError::VersionLost) if !self.has_tried_source => {
                tracing::warn!(%dataset, "Redis lacks the newest version, and no node can supply it");
                self.last_start = None;
                self.has_tried_source = true;
            }
            Err(error) => tracing::debug!(%dataset, "the store was not repaired: {error}"),
        }
    }
}

/// Runs `work`, and releases `permit` after [`MAX_PERMIT_TIME`] at the latest, so that slow sources
/// do not delay the other datasets.
fn run_with_permit<F: Future>(
    permit: OwnedSemaphorePermit,
    work: F,
) -> impl Future<Output = F::Output> {
    // The future is large. In a box, it takes no memory while the dataset is idle.
    let mut work = Box::pin(work);
    async move {
        let result = timeout(MAX_PERMIT_TIME, &mut work).await;
        drop(permit);
        match result {
            Ok(output) => output,
            Err(_) => work.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Semaphore;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn slow_work_releases_its_permit_and_still_finishes() {
        let permits = Arc::new(Semaphore::new(1));
        let started = Instant::now();
        let permit = permits.clone().acquire_owned().await.unwrap();
        let next_job = async { permits.acquire().await.map(|_| started.elapsed()).unwrap() };
        let ((), waited) =
            tokio::join!(run_with_permit(permit, sleep(10 * MAX_PERMIT_TIME)), next_job);
        assert_eq!(waited, MAX_PERMIT_TIME);
        assert_eq!(started.elapsed(), 10 * MAX_PERMIT_TIME);
    }
}
