//! The work on one dataset, one turn with the lease at a time.

use std::time::Duration;

use snapsync_common::{DatasetName, History, Result, Version};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    DatasetConfig, LeaseGuard, PublishContext, PublishError, Published, Publisher, SourceReader,
};

/// How often a publisher that waits for the lease asks for it.
const LEASE_POLL: Duration = Duration::from_millis(20);

/// A dataset's source and its publisher.
#[derive(Debug)]
pub struct Job {
    pub(super) context: PublishContext,
    pub(super) dataset: DatasetName,
    pub(super) publisher: Publisher,
    pub(super) shutdown: CancellationToken,
    reader: SourceReader,
    is_forced: bool,
}

impl Job {
    /// A job that gives up whatever it is doing at `shutdown`.
    pub fn new(
        context: &PublishContext,
        dataset: &DatasetName,
        config: &DatasetConfig,
        shutdown: &CancellationToken,
    ) -> Self {
        Self {
            context: context.clone(),
            dataset: dataset.clone(),
            publisher: Publisher::new(context.clone(), dataset.clone(), config.policy.clone()),
            shutdown: shutdown.clone(),
            reader: SourceReader::new(config.source.clone(), config.rules.clone()),
            is_forced: config.policy.force,
        }
    }

    /// Collects and publishes one time, waiting up to `patience` for the lease.
    pub async fn once(&mut self, patience: Duration) -> Result<Published, PublishError> {
        let deadline = Instant::now() + patience;
        loop {
            match self.take_lease().await {
                Err(PublishError::Busy) if Instant::now() < deadline => {
                    self.context.progress.set_message("waiting for another publisher");
                    sleep(LEASE_POLL).await;
                }
                tenure => return self.collect(tenure?).await,
            }
        }
    }

    /// Collects, and tells what publishing that would do. It writes nothing.
    pub async fn preview(&mut self) -> Result<Published, PublishError> {
        let collection = self.reader.collect(&self.context.progress).await?;
        self.publisher.preview(collection).await
    }

    pub(super) async fn collect(&mut self, tenure: LeaseGuard) -> Result<Published, PublishError> {
        self.context.progress.set_message("reading");
        let publish = self.publisher.publish(&tenure, self.reader.collect(&self.context.progress));
        let result = self.shutdown.run_until_cancelled(publish).await;
        tenure.release().await;
        result.unwrap_or(Err(PublishError::Interrupted))
    }

    /// Restores what the store has lost.
    pub(super) async fn repair(&mut self) -> Result<(), PublishError> {
        let tenure = self.take_lease().await?;
        let result = self.shutdown.run_until_cancelled(self.publisher.repair(&tenure)).await;
        tenure.release().await;
        result.unwrap_or(Err(PublishError::Interrupted))
    }

    pub(super) async fn take_lease(&self) -> Result<LeaseGuard, PublishError> {
        let take = async {
            if self.is_forced {
                return LeaseGuard::force_acquire(&self.context, &self.dataset).await.map(Some);
            }
            LeaseGuard::acquire(&self.context, &self.dataset).await
        };
        let taken = self.shutdown.run_until_cancelled(take).await;
        if let Some(tenure) = taken.ok_or(PublishError::Interrupted)?? {
            return Ok(tenure);
        }
        // An owner never gives the lease up, so there is no use in waiting for it.
        let history = History::read(&*self.context.store, &self.dataset, Version(0)).await?;
        if let Some(head) = history.manifests().last() {
            self.publisher.respect_owner(&head.controls)?;
        }
        Err(PublishError::Busy)
    }
}
