//! Makes a version: writes its segments, commits its manifest, notifies the nodes, and then trims
//! old versions.

use futures_util::stream;
use snapsync_common::{
    Error, History, LoadPath, LoadedVersion, PageTable, Result, Timestamp, Version,
    format::{
        Controls, Manifest, Reason, Retention, Rollout, Rules, Settings, delta::Delta, snapshot,
    },
    runtime::offload,
    store::TrimBounds,
};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Author, LeaseGuard, PublishError, Publisher,
    draft::VersionDraft,
    guard::undone,
    recovery::{DatasetState, NodeReports},
    retention,
};

/// A version that is ready to be committed, and has no number yet.
pub(super) struct PendingVersion {
    pub(super) draft: VersionDraft,
    pub(super) reason: Reason,
    /// The time at which the source had these records.
    pub(super) checked: Timestamp,
    pub(super) controls: Controls,
    pub(super) settings: Settings,
    pub(super) checkpoint: Option<String>,
}

impl Publisher {
    /// Waits until this process may write one more dataset, and renews `lease` meanwhile.
    pub(super) async fn wait_for_write_permit(
        &self,
        lease: &LeaseGuard,
    ) -> Result<OwnedSemaphorePermit> {
        let permits = self.context.write_permits.clone();
        let acquire = async { Ok(permits.acquire_owned().await.expect("it is never closed")) };
        lease.with_keep_alive(acquire).await
    }

    /// Commits `pending`, adds a snapshot if one is due, and trims old versions.
    ///
    /// Only a failed commit is an error, because the version is published after that step.
    pub(super) async fn commit_and_trim(
        &mut self,
        lease: &LeaseGuard,
        state: &mut DatasetState,
        pending: PendingVersion,
    ) -> Result<()> {
        let head = self.commit(lease, state, pending).await?;
        let cleanup = self.snapshot_and_trim(lease, &mut state.history, &head);
        match lease.with_keep_alive(cleanup).await {
            Ok(()) | Err(Error::Fenced) => {}
            Err(error) => {
                tracing::warn!(dataset = %self.dataset, "old versions stay for now: {error}")
            }
        }
        Ok(())
    }

    /// Makes `pending` the next version, notifies the nodes, and updates `state`.
    pub(super) async fn commit(
        &mut self,
        lease: &LeaseGuard,
        state: &mut DatasetState,
        pending: PendingVersion,
    ) -> Result<LoadedVersion> {
        let PendingVersion { draft, reason, checked, mut controls, settings, checkpoint } = pending;
        let VersionDraft { table, counts, delta } = draft;
        let time = self.context.store_clock.now();
        let version = match state.rollout() {
            // The staged records keep their number, so that `min_version` can name them beforehand.
            Some(rollout) if reason == Reason::Promoted => rollout.staged.version,
            _ => state.highest_number().next(time),
        };
        let Author { by, why } = self.author_of(reason, state, &controls);
        if reason != Reason::Restored && self.changes_config_rules(&settings.rules) {
            controls.rules_version = version;
        }
        // Only a pause and its end leave a rollout in progress.
        let keeps_rollout = matches!(reason, Reason::Paused | Reason::Resumed);
        let mut rollout = state.rollout().filter(|_| keeps_rollout).cloned().map(Box::new);
        if let Some(rollout) = &mut rollout {
            rollout.staged.version = version.next(time);
        }
        // What a rollback undid is no longer suspicious once it has been published on purpose.
        controls.undone.retain(|changes| controls.deleted || !undone::is_back_in(changes, &table));
        let mut manifest = Manifest {
            version,
            by,
            why,
            parent: state.head.as_ref().map(LoadedVersion::id),
            counts,
            time,
            checked,
            reason,
            controls,
            settings,
            checkpoint,
            rollout,
            ..Manifest::of(&table)
        };
        manifest.set_sequence(state.history.manifests().last());

        self.context.progress.set_message("writing");
        let write = write_segments(lease, &mut manifest, &table, delta);
        if let Err(error) = lease.with_keep_alive(write).await {
            let keep = retention::after_failed_write(&error, manifest.settings.keep);
            // If this trim fails too, the lease's next holder removes the uncommitted segments.
            let _ = self.trim(lease, &mut state.history, keep, None).await;
            return Err(error);
        }
        lease.commit(&mut state.history, &manifest).await?;

        let head = LoadedVersion::new(manifest, table)?;
        let entry = self.catalog_entry(head.id(), checked);
        self.context.announce(&self.dataset, &entry).await;
        self.set_current(head.clone());
        state.set_head(head.clone());
        Ok(head)
    }

    /// Returns who makes a version for `reason`, and why.
    fn author_of(&self, reason: Reason, state: &DatasetState, controls: &Controls) -> Author {
        let own = self.context.author.clone();
        match (reason, state.rollout(), &controls.aborted) {
            (Reason::Promoted, Some(Rollout { staged, .. }), _) => {
                Author { by: staged.by.clone(), why: staged.why.clone() }
            }
            (Reason::Aborted, _, Some(abort)) => {
                Author { why: Some(abort.objection.message.clone()), ..own }
            }
            (Reason::Restored, _, Some(abort)) if state.open_staged_version().is_some() => {
                Author { why: Some(abort.objection.message.clone()), ..own }
            }
            // The user's reason is about their own command, which only found the loss.
            (Reason::Restored, ..) => Author { why: None, ..own },
            _ => own,
        }
    }

    /// Returns true if `rules` replace other rules, and a config file has given either.
    fn changes_config_rules(&self, rules: &Rules) -> bool {
        match self.current().map(|current| &current.manifest().settings.rules) {
            Some(old) => old != rules && (old.is_from_config() || rules.is_from_config()),
            None => rules.is_from_config(),
        }
    }

    /// Ends a publish or an operation. Deletes the held collection if it is obsolete, and updates
    /// the mirror.
    pub(super) async fn finish(
        &self,
        lease: &LeaseGuard,
        state: &DatasetState,
        is_held_obsolete: bool,
    ) -> Result<(), PublishError> {
        if is_held_obsolete {
            // If this fails, the next publish deletes the held collection.
            let _ = lease.delete_held().await;
        }
        let Some(head) = state.usable_head() else { return Ok(()) };
        lease.with_keep_alive(self.update_mirror(head)).await
    }

    /// Writes `head` to the dataset's mirror, if it has one. A mirror is a plain copy in Redis.
    pub(super) async fn update_mirror(&self, head: &LoadedVersion) -> Result<(), PublishError> {
        let Some(mirror) = &head.manifest().settings.mirror else { return Ok(()) };
        self.context.progress.set_message("mirroring");
        self.context.store.write_mirror(mirror, head).await.map_err(PublishError::Mirror)
    }

    /// Adds a snapshot to the new head if one is due, and removes what is no longer needed.
    async fn snapshot_and_trim(
        &self,
        lease: &LeaseGuard,
        history: &mut History,
        head: &LoadedVersion,
    ) -> Result<()> {
        let startup_path = LoadPath::to(head.manifest(), None, history)?;
        let snapshot_result = if retention::is_snapshot_due(&startup_path) {
            add_snapshot(lease, history, head).await
        } else {
            Ok(())
        };
        let mut keep = head.manifest().settings.keep;
        if let Err(error) = &snapshot_result {
            keep = retention::after_failed_write(error, keep);
        }
        self.trim(lease, history, keep, None).await?;
        snapshot_result
    }

    /// Removes old versions from the store and from `history`.
    ///
    /// A version stays if `keep` covers it, if a node needs it for a load in progress, or if it is
    /// `keep_from` or later.
    pub(super) async fn trim(
        &self,
        lease: &LeaseGuard,
        history: &mut History,
        keep: Retention,
        keep_from: Option<Version>,
    ) -> Result<()> {
        // Cached reports are too old here, because the last notice has made nodes start loading.
        let reports = self.context.report_cache.fresh_reports().await?;
        let loading = NodeReports::new(&reports, &self.dataset).oldest_loading_snapshot();
        let keep_from = loading.into_iter().chain(keep_from).min();
        let now = self.context.store_clock.now();
        let bounds = if history.is_partial() {
            let is_enough =
                |oldest: &History| retention::are_ends_enough(oldest, history, keep, now);
            let oldest =
                History::read_oldest(&*self.context.store, &self.dataset, is_enough).await?;
            let ends = retention::join_ends(&oldest, history);
            let TrimBounds { oldest, .. } = retention::trim_bounds(&ends, keep, now, keep_from);
            TrimBounds { oldest, ..retention::committed_bounds(history) }
        } else {
            retention::trim_bounds(history, keep, now, keep_from)
        };
        lease.trim(bounds).await?;
        history.trim(bounds.oldest);
        Ok(())
    }
}

/// Writes the segments of a new version, and lists them in `manifest`.
///
/// A version without a parent is always a snapshot, because a delta would have no base.
async fn write_segments(
    lease: &LeaseGuard,
    manifest: &mut Manifest,
    table: &PageTable,
    delta: Option<Delta>,
) -> Result<()> {
    let version = manifest.version;
    if let Some(delta) = delta.filter(|_| manifest.parent.is_some()) {
        let segments = offload(delta.size(), move || delta.encode(version)).await?;
        let segments = stream::iter(segments.into_iter().map(Ok));
        manifest.delta = Some(lease.put_segments(segments).await?);
    } else {
        manifest.snapshot = Some(lease.put_segments(snapshot::write(table, version)).await?);
    }
    Ok(())
}

/// Writes a snapshot of `head`, which is already committed, and adds it to the head's manifest.
async fn add_snapshot(
    lease: &LeaseGuard,
    history: &mut History,
    head: &LoadedVersion,
) -> Result<()> {
    let stats = lease.put_segments(snapshot::write(head.table(), head.id().version)).await?;
    let manifest = Manifest { snapshot: Some(stats), ..head.manifest().clone() };
    lease.commit(history, &manifest).await
}
