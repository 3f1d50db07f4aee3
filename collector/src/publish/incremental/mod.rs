//! Publishes changes as they arrive, for a route or a migration that owns the dataset.
//!
//! The owner keeps the dataset's lease between batches, so a batch costs only one delta and one
//! commit. Snapshots are written in the background, while commits continue.
//!
//! - This file has the [`IncrementalPublisher`], which opens and closes the dataset.
//! - `open_dataset` commits versions and adds snapshots while the dataset is open.
//! - `delta_chain` tracks the deltas since the newest snapshot.

mod delta_chain;
mod open_dataset;
#[cfg(test)]
mod tests;

use snapsync_common::{
    DatasetName, Error, History, LoadedVersion, Result, Version,
    format::{Controls, Reason, Settings, delta::Delta},
    runtime::offload,
};

use self::{delta_chain::DeltaChain, open_dataset::OpenDataset};
use super::{
    LeaseGuard, PublishContext, PublishError, PublishPolicy, Publisher, commit::PendingVersion,
    draft::VersionDraft,
};

/// An estimate of the bytes that are processed for each byte of a delta. It is more than one,
/// because a small change rewrites a whole page.
const WORK_PER_DELTA_BYTE: usize = 32;

/// Publishes batches of changes to a dataset that has one owner. No guard applies to them.
///
/// After any error it must be [opened](Self::open) again, and it may then find a different head.
#[derive(Debug)]
pub struct IncrementalPublisher {
    publisher: Publisher,
    owner: String,
    /// Whether the next open takes the lease by force.
    may_take_over: bool,
    /// The open dataset, or `None` while it is closed.
    ///
    /// A method that writes takes this value out and puts it back at the end. If that method is
    /// cancelled, the dataset is therefore closed, and the next open reads its state again.
    open_dataset: Option<OpenDataset>,
}

impl IncrementalPublisher {
    /// Creates a publisher that is not open yet. `owner` is the name that other publishers see when
    /// they are refused.
    pub fn new(
        mut context: PublishContext,
        dataset: DatasetName,
        owner: String,
        settings: Settings,
    ) -> Self {
        context.is_streaming = true;
        let policy = PublishPolicy { settings: Some(settings), ..PublishPolicy::default() };
        Self {
            publisher: Publisher::new(context, dataset, policy),
            owner,
            may_take_over: true,
            open_dataset: None,
        }
    }

    /// Stops even the first open from taking the lease by force. Use this if several processes
    /// publish as the same owner at the same time.
    pub fn without_takeover(self) -> Self {
        Self { may_take_over: false, ..self }
    }

    /// Returns the head. If the dataset is not open, this first takes the lease and restores what
    /// the store has lost.
    ///
    /// Opening fails while the dataset is paused or has another owner.
    pub async fn open(&mut self) -> Result<Option<&LoadedVersion>, PublishError> {
        if self.open_dataset.is_none() {
            self.open_dataset = Some(self.acquire_and_recover().await?);
        }
        Ok(self.open_dataset.as_ref().and_then(OpenDataset::usable_head))
    }

    async fn acquire_and_recover(&mut self) -> Result<OpenDataset, PublishError> {
        // This check comes before the lease is taken, so that another owner keeps its lease.
        self.check_stored_controls().await?;
        let lease = self.acquire_lease().await?;
        let recover = async {
            let state = lease.with_keep_alive(self.publisher.recover_state(&lease)).await?;
            self.check_may_publish(&state.controls())?;
            let chain = DeltaChain::leading_to_head(&state)?;
            Ok((state, chain))
        };
        match recover.await {
            Ok((state, chain)) => Ok(OpenDataset::new(lease, state, chain)),
            Err(error) => {
                lease.release().await;
                Err(error)
            }
        }
    }

    /// Takes the lease.
    ///
    /// The first open takes it by force, because its holder is normally an earlier run of this
    /// owner that has died. Later opens return `Busy` if the lease is taken, so that an operator's
    /// command can finish.
    async fn acquire_lease(&mut self) -> Result<LeaseGuard, PublishError> {
        let Publisher { context, dataset, .. } = &self.publisher;
        let lease = if self.may_take_over {
            LeaseGuard::force_acquire(context, dataset).await?
        } else {
            LeaseGuard::acquire(context, dataset).await?.ok_or(PublishError::Busy)?
        };
        self.may_take_over = false;
        Ok(lease)
    }

    /// Fails if the store's newest manifest says that the dataset has another owner or is paused.
    async fn check_stored_controls(&self) -> Result<(), PublishError> {
        let Publisher { context, dataset, .. } = &self.publisher;
        let since = self.publisher.current().map_or(Version(0), |current| current.id().version);
        let history = History::read(&*context.store, dataset, since).await?;
        match history.manifests().last() {
            Some(head) => self.check_may_publish(&head.controls),
            None => Ok(()),
        }
    }

    /// Fails if `controls` say that the dataset has another owner or is paused.
    fn check_may_publish(&self, controls: &Controls) -> Result<(), PublishError> {
        let dataset = &self.publisher.dataset;
        if let Some(owner) = &controls.owner
            && *owner != self.owner
        {
            return Err(PublishError::owned_by(dataset, owner));
        }
        if controls.paused {
            return Err(PublishError::Refused(format!(
                "{dataset} is paused: run `snapsync resume {dataset}`"
            )));
        }
        Ok(())
    }

    /// Applies `changes` to the head, and publishes the result together with `checkpoint`.
    ///
    /// If the records and the settings stay the same, and the head already has a checkpoint, no
    /// version is made.
    pub async fn apply(&mut self, changes: Delta, checkpoint: String) -> Result<(), PublishError> {
        let Some(head) = self.open().await?.cloned() else {
            return self.apply_to_empty(changes, checkpoint).await;
        };
        let table = head.table().clone();
        let work_bytes = changes.size().saturating_mul(WORK_PER_DELTA_BYTE);
        let draft = offload(work_bytes, move || VersionDraft::from_delta(changes, &table)).await?;
        let changes_nothing = draft.table.digest() == head.id().digest
            && head.manifest().checkpoint.is_some()
            && head.manifest().settings == self.publisher.settings();
        if changes_nothing {
            return Ok(());
        }
        self.publish(draft, checkpoint).await
    }

    /// Publishes the upserts in `changes` as the whole dataset, because there is no usable head.
    async fn apply_to_empty(
        &mut self,
        changes: Delta,
        checkpoint: String,
    ) -> Result<(), PublishError> {
        let lease = &self.open_dataset.as_ref().ok_or(Error::Fenced)?.lease;
        // `usize::MAX` moves the work to another thread, whatever its size.
        let build = offload(usize::MAX, move || VersionDraft::from_first_delta(&changes));
        let draft = lease.with_keep_alive(build).await?;
        self.publish(draft, checkpoint).await
    }

    async fn publish(
        &mut self,
        draft: VersionDraft,
        checkpoint: String,
    ) -> Result<(), PublishError> {
        let mut open_dataset = self.open_dataset.take().ok_or(Error::Fenced)?;
        let mut controls = open_dataset.controls();
        controls.mark_published(draft.table.digest());
        controls.owner = Some(self.owner.clone());
        let pending = PendingVersion {
            draft,
            reason: Reason::Streamed,
            checked: self.publisher.context.store_clock.now(),
            controls,
            settings: self.publisher.settings(),
            checkpoint: Some(checkpoint),
        };
        let result = open_dataset.commit(&mut self.publisher, pending).await;
        self.keep_open_or_close(open_dataset, result).await
    }

    /// Renews the lease, and checks that the store has lost nothing. Call it about once a second.
    ///
    /// If `is_caught_up`, it also tells the nodes that the source has nothing newer than the head.
    pub async fn heartbeat(&mut self, is_caught_up: bool) -> Result<(), PublishError> {
        let Some(mut open_dataset) = self.open_dataset.take() else { return Ok(()) };
        let result = open_dataset.heartbeat(&mut self.publisher, is_caught_up).await;
        self.keep_open_or_close(open_dataset, result).await
    }

    /// Puts `open_dataset` back after a write, and closes it if the write failed.
    async fn keep_open_or_close(
        &mut self,
        open_dataset: OpenDataset,
        result: Result<()>,
    ) -> Result<(), PublishError> {
        self.open_dataset = Some(open_dataset);
        if result.is_err() {
            self.close().await;
        }
        Ok(result?)
    }

    /// Releases the lease, and cancels a snapshot that is being written.
    pub async fn close(&mut self) {
        if let Some(open_dataset) = self.open_dataset.take() {
            open_dataset.lease.release().await;
        }
    }
}
