//! The work of an incremental publisher while it holds the lease: commits, heartbeats and
//! background snapshots.

use std::sync::Arc;

use snapsync_common::{
    Error, LoadedVersion, Result, Timestamp, Version, VersionId,
    format::{Controls, SegmentStats, snapshot},
    runtime::propagate_panic,
};
use tokio_util::task::AbortOnDropHandle;

use super::delta_chain::DeltaChain;
use crate::publish::{
    LeaseGuard, Publisher, commit::PendingVersion, draft::VersionDraft, recovery::DatasetState,
};

/// The state of an incremental publisher from a successful open until the next error or close.
#[derive(Debug)]
pub(super) struct OpenDataset {
    pub(super) lease: Arc<LeaseGuard>,
    state: DatasetState,
    chain: DeltaChain,
    pending_snapshot: Option<PendingSnapshot>,
}

/// A snapshot that a background task writes. It is committed after the task has finished.
#[derive(Debug)]
struct PendingSnapshot {
    version: Version,
    task: AbortOnDropHandle<Result<SegmentStats>>,
}

impl OpenDataset {
    pub(super) fn new(lease: LeaseGuard, state: DatasetState, chain: DeltaChain) -> Self {
        Self { lease: Arc::new(lease), state, chain, pending_snapshot: None }
    }

    pub(super) fn usable_head(&self) -> Option<&LoadedVersion> {
        self.state.usable_head()
    }

    pub(super) fn controls(&self) -> Controls {
        self.state.controls()
    }

    /// Makes `pending` the next version.
    pub(super) async fn commit(
        &mut self,
        publisher: &mut Publisher,
        pending: PendingVersion,
    ) -> Result<()> {
        let head = publisher.commit(&self.lease, &mut self.state, pending).await?;
        if head.manifest().snapshot.is_some() {
            // The new version is a snapshot, so the snapshot of an older version is not needed.
            self.pending_snapshot = None;
            self.start_new_chain(publisher).await
        } else {
            self.chain.add_delta(head.manifest());
            self.advance_snapshot(publisher).await
        }
    }

    /// Stores `draft` as the held collection.
    pub(super) async fn hold(
        &self,
        publisher: &Publisher,
        draft: &VersionDraft,
        reason: &str,
        checkpoint: String,
    ) -> Result<()> {
        let now = publisher.context.store_clock.now();
        if self.state.highest_version() == Version(0) {
            // `status` finds a dataset through the catalog, even if it has no version yet.
            let no_version = publisher.catalog_entry(VersionId::default(), Timestamp::default());
            publisher.context.store.put_catalog_entry(&publisher.dataset, &no_version).await?;
        }
        let hold = publisher.hold_for_approval(
            &self.lease,
            &self.state,
            draft,
            reason,
            now,
            Some(checkpoint),
        );
        self.lease.with_keep_alive(hold).await
    }

    /// Renews the lease, checks the store, and updates the dataset's entry in the catalog.
    pub(super) async fn heartbeat(
        &mut self,
        publisher: &mut Publisher,
        is_caught_up: bool,
    ) -> Result<()> {
        self.lease.renew().await?;
        let Some(head) = self.state.head.as_ref().map(LoadedVersion::id) else { return Ok(()) };
        self.check_store(publisher, head.version).await?;
        publisher.context.store_clock.refresh().await?;
        if is_caught_up {
            publisher.checked = publisher.context.store_clock.now();
        }
        let entry = publisher.catalog_entry(head, publisher.checked);
        publisher.context.store.put_catalog_entry(&publisher.dataset, &entry).await?;
        self.advance_snapshot(publisher).await
    }

    /// Fails if the nodes' reports or the store show that data is lost. The error closes the
    /// dataset, and the next open restores it.
    async fn check_store(&self, publisher: &mut Publisher, head: Version) -> Result<()> {
        let problems = publisher.reported_problems().await?;
        if problems.is_corrupt {
            publisher.force_reload();
        }
        // If the head was already unusable at the last open, opening again would not help.
        let has_new_problem =
            (problems.is_node_ahead || problems.is_corrupt) && self.usable_head().is_some();
        let store = &*publisher.context.store;
        if has_new_problem || !self.chain.is_stored(store, &publisher.dataset, head).await? {
            return Err(Error::Corrupt("Redis has lost a part of the dataset".into()));
        }
        Ok(())
    }

    /// Commits the background snapshot if it has been written, and starts one if one is due.
    async fn advance_snapshot(&mut self, publisher: &Publisher) -> Result<()> {
        if let Some(written) = self.pending_snapshot.take_if(|pending| pending.task.is_finished()) {
            self.commit_snapshot(written).await?;
            self.start_new_chain(publisher).await?;
        }
        if self.pending_snapshot.is_none() && self.chain.is_snapshot_due() {
            self.start_snapshot();
        }
        Ok(())
    }

    /// Starts a task that writes a snapshot of the head.
    fn start_snapshot(&mut self) {
        let Some(head) = self.state.head.clone() else { return };
        let lease = self.lease.clone();
        let version = head.id().version;
        let write = async move { lease.put_segments(snapshot::write(head.table(), version)).await };
        let task = AbortOnDropHandle::new(tokio::spawn(write));
        self.pending_snapshot = Some(PendingSnapshot { version, task });
    }

    /// Adds a written snapshot to the manifest of its version.
    async fn commit_snapshot(&mut self, written: PendingSnapshot) -> Result<()> {
        let write_result = propagate_panic(written.task.await);
        let history = &mut self.state.history;
        let mut manifest = history.get(written.version).cloned().ok_or(Error::Fenced)?;
        manifest.snapshot = Some(write_result?);
        self.lease.commit(history, &manifest).await
    }

    /// Starts a chain at the newest snapshot, and trims old versions.
    ///
    /// The previous chain stays in the store, so that a node that is slightly behind can catch up
    /// with deltas and does not need to load a snapshot.
    async fn start_new_chain(&mut self, publisher: &Publisher) -> Result<()> {
        let keep_from = self.chain.snapshot_version;
        self.chain = DeltaChain::leading_to_head(&self.state)?;
        let keep = publisher.settings().keep;
        publisher.trim(&self.lease, &mut self.state.history, keep, Some(keep_from)).await
    }
}
