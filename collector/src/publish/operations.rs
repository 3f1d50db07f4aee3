//! The commands that operators run on a dataset. A command that changes anything makes a version.

use snapsync_common::{
    Digest, History, LoadPath, LoadedVersion, PageTable, Timestamp, Version,
    format::{ChangeCounts, Controls, Indexes, Manifest, Reason, delta::Delta},
    load::load_uncached,
    runtime::offload,
    store::held,
};

use super::{
    Collection, LeaseGuard, Outcome, PublishError, PublishSummary, Publisher,
    commit::PendingVersion, draft::VersionDraft, recovery::DatasetState,
};

/// The maximum number of rolled-back digests that a dataset remembers.
const MAX_REJECTED_DIGESTS: usize = 32;

/// A command that an operator runs on a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Publishes the held collection. If a digest is given, the held collection must have it.
    Approve(Option<Digest>),
    /// Publishes the records of an earlier version again, and pauses the dataset. The default is
    /// the newest version whose records differ from the head's and have not been rolled back.
    Rollback(Option<Version>),
    /// Stops new collections from being published.
    Pause,
    /// Ends a pause.
    Resume,
    /// Publishes a tombstone, and pauses the dataset.
    Delete,
}

impl Publisher {
    /// Runs `operation`. The guard does not apply to it.
    pub async fn run_operation(
        &mut self,
        lease: &LeaseGuard,
        operation: Operation,
    ) -> Result<PublishSummary, PublishError> {
        let mut state = lease.with_keep_alive(self.recover_state(lease)).await?;
        let pending = lease.with_keep_alive(self.prepare_operation(&state, operation)).await?;
        let changes_nothing = state.usable_head().is_some_and(|head| {
            head.id().digest == pending.draft.table.digest()
                && head.manifest().controls == pending.controls
        });
        let summary = if changes_nothing {
            state.summary(ChangeCounts::default(), Outcome::Unchanged)
        } else {
            let counts = pending.draft.counts;
            self.commit_and_trim(lease, &mut state, pending).await?;
            state.summary(counts, Outcome::Published)
        };
        let is_held_obsolete = !matches!(operation, Operation::Pause | Operation::Resume);
        self.finish(lease, &state, is_held_obsolete).await?;
        Ok(summary)
    }

    /// Returns the version that `operation` would publish.
    async fn prepare_operation(
        &self,
        state: &DatasetState,
        operation: Operation,
    ) -> Result<PendingVersion, PublishError> {
        match operation {
            Operation::Approve(digest) => self.prepare_approve(state, digest).await,
            Operation::Rollback(version) => self.prepare_rollback(state, version).await,
            Operation::Pause => self.prepare_set_paused(state, true).await,
            Operation::Resume => self.prepare_set_paused(state, false).await,
            Operation::Delete => self.prepare_delete(state).await,
        }
    }

    async fn prepare_approve(
        &self,
        state: &DatasetState,
        expected_digest: Option<Digest>,
    ) -> Result<PendingVersion, PublishError> {
        let Some(held) = held::load(&*self.context.store, &self.dataset).await? else {
            return Err(PublishError::Refused(format!("nothing is held for {}", self.dataset)));
        };
        let Manifest { digest, checked, .. } = *held.manifest();
        if expected_digest.is_some_and(|expected| expected != digest) {
            return Err(PublishError::Refused(format!(
                "what is held now has the digest {digest}: look again"
            )));
        }
        let draft = self.draft_from_table(held.table()).await?;
        let mut pending = self.pending_version(state, draft, Reason::Approved, checked);
        pending.controls.mark_published(digest);
        pending.settings = held.manifest().settings.clone();
        Ok(pending)
    }

    async fn prepare_rollback(
        &self,
        state: &DatasetState,
        version: Option<Version>,
    ) -> Result<PendingVersion, PublishError> {
        let head = self.require_head(state)?;
        let path = rollback_path(&state.history, &state.controls(), head, version)?;
        let store = &*self.context.store;
        let target = load_uncached(store, &self.dataset, &path, Some(head.table())).await?;
        let draft = self.draft_from_table(target.table()).await?;
        let checked = target.manifest().checked;
        let mut pending = self.pending_version(state, draft, Reason::RolledBack, checked);

        let controls = &mut pending.controls;
        if !controls.deleted {
            controls.rejected.push(head.id().digest);
            let excess = controls.rejected.len().saturating_sub(MAX_REJECTED_DIGESTS);
            controls.rejected.drain(..excess);
        }
        controls.mark_published(target.id().digest);
        controls.paused = true;

        // The earlier records may have duplicates in a field that was made unique later, so such a
        // field gets an ordinary index.
        let unique_in_target = &target.manifest().settings.indexes.unique;
        let Indexes { fields, unique } = &mut pending.settings.indexes;
        fields.extend(unique.extract_if(.., |field| !unique_in_target.contains(field)));
        Ok(pending)
    }

    /// Prepares a version with an empty delta, which only sets or clears the pause.
    async fn prepare_set_paused(
        &self,
        state: &DatasetState,
        paused: bool,
    ) -> Result<PendingVersion, PublishError> {
        let head = self.require_head(state)?;
        let draft = VersionDraft {
            table: head.table().clone(),
            counts: ChangeCounts::default(),
            delta: Some(Delta::default()),
        };
        let reason = if paused { Reason::Paused } else { Reason::Resumed };
        let checked = self.last_checked(head).await?;
        let mut pending = self.pending_version(state, draft, reason, checked);
        pending.controls.paused = paused;
        Ok(pending)
    }

    async fn prepare_delete(&self, state: &DatasetState) -> Result<PendingVersion, PublishError> {
        // A dataset whose first collection was held has no version, but it can still be deleted.
        if held::manifest(&*self.context.store, &self.dataset).await?.is_none() {
            self.require_any_version(state)?;
        }
        let no_records = Collection::from_records::<&str, &str>([])?;
        let draft = self.draft(no_records).await?;
        let now = self.context.clock.now();
        let mut pending = self.pending_version(state, draft, Reason::Deleted, now);
        pending.controls.paused = true;
        pending.controls.deleted = true;
        pending.controls.owner = None;
        Ok(pending)
    }

    /// Returns a version of `draft` that keeps the dataset's controls and settings.
    fn pending_version(
        &self,
        state: &DatasetState,
        draft: VersionDraft,
        reason: Reason,
        checked: Timestamp,
    ) -> PendingVersion {
        let controls = state.controls();
        let settings = self.settings();
        PendingVersion { draft, reason, checked, controls, settings, checkpoint: None }
    }

    /// Drafts the next version from the records of `table`.
    async fn draft_from_table(&self, table: &PageTable) -> Result<VersionDraft, PublishError> {
        let table = table.clone();
        let bytes = table.raw_bytes() as usize;
        let collection = offload(bytes, move || Collection::from_table(&table)).await?;
        Ok(self.draft(collection).await?)
    }

    fn require_any_version(&self, state: &DatasetState) -> Result<(), PublishError> {
        if state.highest_version() == Version(0) {
            return Err(PublishError::Refused(format!(
                "there is no dataset {}; `status` lists them",
                self.dataset
            )));
        }
        Ok(())
    }

    fn require_head<'a>(&self, state: &'a DatasetState) -> Result<&'a LoadedVersion, PublishError> {
        self.require_any_version(state)?;
        state.usable_head().ok_or(PublishError::VersionLost)
    }
}

/// Chooses the version that a rollback publishes again, and returns the path from `head` to it.
fn rollback_path(
    history: &History,
    controls: &Controls,
    head: &LoadedVersion,
    requested: Option<Version>,
) -> Result<LoadPath, PublishError> {
    let head_digest = head.id().digest;
    let is_wanted = |manifest: &Manifest| match requested {
        Some(version) => manifest.version == version,
        None => manifest.digest != head_digest && !controls.rejected.contains(&manifest.digest),
    };
    let target = history.manifests().iter().rfind(|manifest| {
        !manifest.controls.deleted && is_wanted(manifest) && history.can_restore(manifest.version)
    });
    let Some(target) = target else {
        let missing = match requested {
            Some(version) => format!("version {version}"),
            None => "earlier content".into(),
        };
        return Err(PublishError::Refused(format!(
            "Redis has no {missing} to go back to; `history` marks those it has"
        )));
    };
    Ok(LoadPath::to(target, Some(head_digest), history)?)
}
