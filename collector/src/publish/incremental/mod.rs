//! Publishes changes as they arrive, for a route or a migration that owns the dataset.
//!
//! The owner keeps the dataset's lease between batches, so a batch costs only one delta and one
//! commit. Snapshots are written in the background, while commits continue.
//!
//! - This file has the [`IncrementalPublisher`], which opens and closes the dataset.
//! - `open_dataset` commits versions and adds snapshots while the dataset is open.
//! - `delta_chain` tracks the deltas since the newest snapshot.
//! - `reviewer` and `unique` decide whether a version is held.

mod delta_chain;
mod open_dataset;
mod reviewer;
#[cfg(test)]
mod tests;
mod unique;

use std::{mem, time::Duration};

use snapsync_common::{
    DatasetName, Digest, Error, History, LoadedVersion, Result, Version,
    format::{Controls, Guard, Reason, Settings, delta::Delta},
    runtime::offload,
};
use tokio::time::Instant;

use self::{
    delta_chain::DeltaChain,
    open_dataset::OpenDataset,
    reviewer::{Batch, Reviewer},
};
use super::{
    LeaseGuard, PublishContext, PublishError, PublishPolicy, Publisher, commit::PendingVersion,
    draft::VersionDraft,
};

/// An estimate of the bytes that are processed for each byte of a delta. It is more than one,
/// because a small change rewrites a whole page.
const WORK_PER_DELTA_BYTE: usize = 32;
/// Held changes are stored as a whole snapshot. Before that is done again, this many times its
/// duration must pass, so that a busy table does not keep Redis busy.
const HOLD_PAUSE_FACTOR: u32 = 10;
const MAX_HOLD_PAUSE: Duration = Duration::from_secs(30);

/// The changes that were last stored for a person to review.
#[derive(Debug)]
struct Hold {
    digest: Digest,
    /// When newer changes may replace them.
    replace_at: Instant,
}

/// Publishes batches of changes to a dataset that has one owner.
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
    /// Only a review that is running has taken this out.
    reviewer: Option<Reviewer>,
    guard: Option<Guard>,
    has_whole_transactions: bool,
    hold: Option<Hold>,
    /// Whether the store may have held changes, perhaps from an earlier run.
    may_have_held: bool,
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
            reviewer: None,
            guard: None,
            has_whole_transactions: true,
            hold: None,
            may_have_held: true,
        }
    }

    /// Sets the guard that each version must pass. Without one, only a repeat in a unique index
    /// holds a version.
    pub fn with_guard(self, guard: Option<Guard>) -> Self {
        Self { guard, ..self }
    }

    /// Says whether each batch ends with a transaction of the source, which is the default.
    pub fn set_whole_transactions(&mut self, has_whole_transactions: bool) {
        self.has_whole_transactions = has_whole_transactions;
    }

    /// Returns true if a person has made `head` by approving the changes that this publisher held.
    pub fn is_approved(&self, head: &LoadedVersion) -> bool {
        head.manifest().reason == Reason::Approved
            && self.hold.as_ref().is_some_and(|hold| hold.digest == head.id().digest)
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
            Some(head) if head.settings.rules.rollout.is_some() && !head.controls.deleted => {
                Err(PublishError::Refused(format!(
                    "{dataset} has `rollout`, which a streamed dataset cannot have: collect it once without that"
                )))
            }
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
    /// version is made. If the result is [held](PublishError::Held), the next call must repeat the
    /// changes, together with any later ones.
    pub async fn apply(&mut self, changes: Delta, checkpoint: String) -> Result<(), PublishError> {
        let head = self.open().await?.cloned();
        let (draft, violation) = self.draft(changes, head.as_ref()).await?;
        if let Some(reason) = violation {
            self.hold(&draft, &reason, checkpoint).await?;
            let dataset = &self.publisher.dataset;
            return Err(PublishError::Held(format!(
                "{dataset} is held, because {reason}: see `snapsync diff {dataset} --held`, \
                 then fix the table or, if it is a guard that objects, run `snapsync approve {dataset}`"
            )));
        }
        let changes_nothing = head.is_some_and(|head| {
            draft.table.digest() == head.id().digest
                && head.manifest().checkpoint.is_some()
                && head.manifest().settings == self.publisher.settings()
        });
        if !changes_nothing {
            self.publish(draft, checkpoint).await?;
        }
        self.end_hold().await;
        Ok(())
    }

    /// Drafts the version that `changes` lead to. Returns it with the reason to hold it, if any.
    ///
    /// Without a usable `head`, the upserts in `changes` are the whole dataset.
    async fn draft(
        &mut self,
        changes: Delta,
        head: Option<&LoadedVersion>,
    ) -> Result<(VersionDraft, Option<String>), PublishError> {
        let new_reviewer = || Reviewer::new(self.guard.clone(), self.publisher.settings().indexes);
        let mut reviewer = self.reviewer.take().unwrap_or_else(new_reviewer);
        if head.is_some_and(|head| self.is_approved(head)) {
            reviewer.forget_peak();
        }
        let has_new_indexes =
            head.is_some_and(|head| head.manifest().settings.indexes != reviewer.indexes);
        let head = head.map(|head| head.table().clone());
        // `usize::MAX` moves the work to another thread, whatever its size.
        let work_bytes =
            if head.is_none() || has_new_indexes || reviewer.must_read_all(head.as_ref()) {
                usize::MAX
            } else {
                changes.size().saturating_mul(WORK_PER_DELTA_BYTE)
            };
        let open_dataset = self.open_dataset.as_ref().ok_or(Error::Fenced)?;
        let batch = Batch {
            changes,
            head,
            has_new_indexes,
            controls: open_dataset.controls(),
            has_whole_transactions: self.has_whole_transactions,
            now: Instant::now(),
        };
        let review =
            offload(work_bytes, move || Ok::<_, PublishError>((reviewer.draft(batch)?, reviewer)));
        let (reviewed, reviewer) = open_dataset.lease.with_keep_alive(review).await?;
        self.reviewer = Some(reviewer);
        Ok(reviewed)
    }

    /// Stores `draft` for a person to review, unless earlier changes were stored just now.
    async fn hold(
        &mut self,
        draft: &VersionDraft,
        reason: &str,
        checkpoint: String,
    ) -> Result<(), PublishError> {
        let started = Instant::now();
        if self.hold.as_ref().is_some_and(|hold| started < hold.replace_at) {
            return Ok(());
        }
        let open_dataset = self.open_dataset.take().ok_or(Error::Fenced)?;
        self.may_have_held = true;
        let result = open_dataset.hold(&self.publisher, draft, reason, checkpoint).await;
        self.keep_open_or_close(open_dataset, result).await?;
        let pause = MAX_HOLD_PAUSE.min(started.elapsed() * HOLD_PAUSE_FACTOR);
        self.hold = Some(Hold { digest: draft.table.digest(), replace_at: Instant::now() + pause });
        Ok(())
    }

    /// Deletes the held changes, which the source has moved past.
    async fn end_hold(&mut self) {
        self.hold = None;
        if mem::take(&mut self.may_have_held)
            && let Some(open_dataset) = &self.open_dataset
        {
            self.may_have_held = open_dataset.lease.delete_held().await.is_err();
        }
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
        if self.guard.is_none() {
            controls.undone.clear();
        }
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
        // The source has something newer for as long as changes are held.
        let is_caught_up = is_caught_up && self.hold.is_none();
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
