//! When datasets are collected: once, or for as long as the process runs.

use std::{collections::BTreeMap, time::Duration};

use snapsync_common::{DatasetName, task::Backoff};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{Context, DatasetConfig, Outcome, PublishError, Published, Publisher, Tenure};

/// How often a publisher that waits for the lease asks for it.
const LEASE_POLL: Duration = Duration::from_millis(20);
/// The least time between two collections, in which a waiting publisher gets the lease.
const REST: Duration = Duration::from_millis(50);

/// Collects and publishes a dataset one time, waiting up to `patience` for its lease.
pub async fn publish_once(
    context: &Context,
    dataset: &DatasetName,
    config: &DatasetConfig,
    patience: Duration,
    shutdown: &CancellationToken,
) -> Result<Published, PublishError> {
    let mut job = Job::new(context, dataset, config, shutdown);
    let deadline = Instant::now() + patience;
    loop {
        match job.turn().await {
            Err(PublishError::Busy) if Instant::now() < deadline => {
                context.progress.set_message("waiting for another publisher");
                sleep(LEASE_POLL).await;
            }
            result => return result,
        }
    }
}

/// Collects every dataset on its own schedule until `shutdown`.
pub async fn run(
    context: Context,
    datasets: BTreeMap<DatasetName, DatasetConfig>,
    shutdown: CancellationToken,
) {
    let mut jobs = JoinSet::new();
    for (dataset, config) in &datasets {
        jobs.spawn(Job::new(&context, dataset, config, &shutdown).repeat());
    }
    jobs.join_all().await;
}

/// The work on one dataset.
struct Job {
    context: Context,
    dataset: DatasetName,
    config: DatasetConfig,
    publisher: Publisher,
    shutdown: CancellationToken,
}

impl Job {
    fn new(
        context: &Context,
        dataset: &DatasetName,
        config: &DatasetConfig,
        shutdown: &CancellationToken,
    ) -> Self {
        Self {
            context: context.clone(),
            dataset: dataset.clone(),
            config: config.clone(),
            publisher: Publisher::new(context.clone(), dataset.clone()),
            shutdown: shutdown.clone(),
        }
    }

    /// Takes the lease, collects, publishes and gives the lease back.
    async fn turn(&mut self) -> Result<Published, PublishError> {
        let acquired =
            self.shutdown.run_until_cancelled(Tenure::acquire(&self.context.store, &self.dataset));
        let tenure = acquired.await.ok_or(PublishError::Interrupted)??.ok_or(PublishError::Busy)?;
        self.context.progress.set_message("reading");
        let collect =
            self.config.source.collect(self.config.rules(), self.context.progress.clone());
        let result =
            self.shutdown.run_until_cancelled(self.publisher.publish(&tenure, collect)).await;
        tenure.release().await;
        result.unwrap_or(Err(PublishError::Interrupted))
    }

    async fn repeat(mut self) {
        let mut backoff = Backoff::up_to(self.config.every.min(Duration::from_secs(5)));
        let mut last_error = None;
        loop {
            let started = Instant::now();
            let result = self.turn().await;
            let due = match result {
                Err(PublishError::Interrupted) => return,
                Err(PublishError::Store(_) | PublishError::Busy) => {
                    Instant::now() + backoff.next_wait()
                }
                _ => {
                    backoff.reset();
                    (started + self.config.every).max(Instant::now() + REST)
                }
            };
            self.log(&result, last_error.as_ref());
            last_error = result.err();
            self.shutdown.run_until_cancelled(sleep_until(due)).await;
        }
    }

    /// Logs a new version and a change of state, but not the same news again.
    fn log(&self, result: &Result<Published, PublishError>, last_error: Option<&PublishError>) {
        let dataset = &self.dataset;
        match result {
            Ok(Published { outcome: Outcome::Published, version, records, counts, .. }) => {
                let (added, changed, removed) = (counts.added, counts.changed, counts.removed);
                tracing::info!(%dataset, %version, records, added, changed, removed, "published");
            }
            Ok(_) if last_error.is_some() => {
                tracing::info!(%dataset, "the head matches the source")
            }
            Err(error) if last_error != Some(error) => {
                tracing::warn!(%dataset, "nothing published: {error}")
            }
            _ => {}
        }
    }
}
