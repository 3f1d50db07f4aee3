//! Publishes a whole collection: compares it with the head, runs the guard, and then commits it or
//! holds it for approval.

use snapsync_common::{
    Digest, Error, Result, Timestamp, VersionId,
    format::{CatalogEntry, ChangeCounts, Manifest, Reason},
    runtime::offload,
    store::held,
};

use super::{
    CollectError, Collection, LeaseGuard, Outcome, PublishError, PublishSummary, Publisher,
    commit::PendingVersion, draft::VersionDraft, indexes, recovery::DatasetState,
};

/// The dataset's state, as read while the source was being collected.
struct InitialState {
    state: DatasetState,
    /// Whether the nodes were asked for new reports. If not, `state` relies on older reports.
    is_confirmed: bool,
}

impl Publisher {
    /// Publishes the collection that `collect` returns, unless the head already has the same
    /// records, the guard holds the collection, or the dataset is paused.
    ///
    /// While `collect` runs, this restores a version that the store has lost. It does so even if
    /// the source fails.
    pub async fn publish(
        &mut self,
        lease: &LeaseGuard,
        collect: impl Future<Output = Result<Collection, CollectError>>,
    ) -> Result<PublishSummary, PublishError> {
        self.context.store_clock.sync(lease.acquired_at).await?;
        let started = self.context.store_clock.now();
        // The source's result is wrapped in `Ok`, so that its failure does not cancel a restore.
        let collect = async { Ok::<_, Error>(collect.await) };
        let both = async { tokio::try_join!(biased; collect, self.read_initial_state(lease)) };
        let (collected, initial) = lease.with_keep_alive(both).await?;
        let collection = collected?;

        let InitialState { mut state, is_confirmed } = initial;
        self.check_not_owned(&state.controls())?;
        if !is_confirmed && self.decide(&state, &collection) != Outcome::Unchanged {
            state = lease.with_keep_alive(self.recover_state(lease)).await?;
        }

        let outcome = self.decide(&state, &collection);
        let digest = collection.digest();
        let collection = lease.with_keep_alive(self.check_indexes(collection, &outcome)).await?;
        let counts = match &outcome {
            Outcome::Published => {
                self.publish_collection(lease, &mut state, collection, started).await?
            }
            Outcome::Held { reason, .. } => {
                self.record_check(&state, digest, started).await?;
                let hold = self.hold_for_approval(lease, &state, collection, reason, started);
                lease.with_keep_alive(hold).await?
            }
            Outcome::Unchanged | Outcome::Paused => {
                self.record_check(&state, digest, started).await?;
                ChangeCounts::default()
            }
        };

        let is_held_obsolete = self.is_held_obsolete(&outcome, digest).await;
        self.finish(lease, &state, is_held_obsolete).await?;
        Ok(state.summary(counts, outcome))
    }

    /// Returns what [`publish`](Self::publish) would do with `collection`. It writes nothing.
    pub async fn preview(
        &mut self,
        collection: Collection,
    ) -> Result<PublishSummary, PublishError> {
        let state = self.read_state().await?;
        self.check_not_owned(&state.controls())?;
        let outcome = self.decide(&state, &collection);
        let records = collection.records();
        let collection = self.check_indexes(collection, &outcome).await?;
        let counts = self.draft(collection).await?.counts;
        Ok(PublishSummary { records, ..state.summary(counts, outcome) })
    }

    /// Reads the dataset's state, and asks the nodes for new reports only if necessary.
    ///
    /// Such a request costs every node a report, and most collections change nothing. So if the
    /// store looks healthy, the request waits until the collection is known to need it.
    async fn read_initial_state(&mut self, lease: &LeaseGuard) -> Result<InitialState> {
        if self.current().is_some() {
            let state = self.read_state().await?;
            let store_has_newest = state.history.head_version() == Some(state.highest_version());
            if !state.is_broken() && store_has_newest {
                return Ok(InitialState { state, is_confirmed: false });
            }
        }
        let state = self.recover_state(lease).await?;
        Ok(InitialState { state, is_confirmed: true })
    }

    /// Decides what to do with `collection`.
    fn decide(&self, state: &DatasetState, collection: &Collection) -> Outcome {
        let controls = state.controls();
        if controls.paused && !self.policy.force {
            return Outcome::Paused;
        }

        let digest = collection.digest();
        if state.latest_digest() == Some(digest) && !controls.deleted {
            // These records were already published, so the guard does not apply. They still need a
            // new version if the store has lost them or the settings have changed.
            return match state.usable_head() {
                Some(head) if head.manifest().settings == self.settings() => Outcome::Unchanged,
                _ => Outcome::Published,
            };
        }

        if self.policy.force {
            return Outcome::Published;
        }
        match self.policy.guard.violation(collection, state.records(), &controls) {
            Some(reason) => Outcome::Held { reason, digest },
            None => Outcome::Published,
        }
    }

    /// Checks `collection` against the indexes if it is going to be written, and returns it.
    async fn check_indexes(
        &self,
        collection: Collection,
        outcome: &Outcome,
    ) -> Result<Collection, PublishError> {
        if matches!(outcome, Outcome::Unchanged | Outcome::Paused) {
            return Ok(collection);
        }
        let dataset = self.dataset.clone();
        let indexes = self.settings().indexes;
        if let Some(current) = self.current() {
            for spec in current.manifest().settings.indexes.all() {
                if !indexes.all().iter().any(|kept| kept.identity() == spec.identity()) {
                    tracing::warn!(%dataset, "this drops the index on {:?}", spec.name());
                }
            }
        }
        let work_bytes = collection.raw_bytes() as usize * indexes.all().len();
        let check = move || {
            indexes::check(&dataset, &collection, &indexes)?;
            Ok(collection)
        };
        offload(work_bytes, check).await
    }

    /// Makes `collection` the next version.
    async fn publish_collection(
        &mut self,
        lease: &LeaseGuard,
        state: &mut DatasetState,
        collection: Collection,
        checked: Timestamp,
    ) -> Result<ChangeCounts> {
        let mut controls = state.controls();
        controls.mark_published(collection.digest());
        // A forced publish pauses a dataset that has an owner. Otherwise the owner would continue
        // to apply changes that assume the records that this publish replaces.
        if controls.owner.is_some() {
            controls.paused = true;
        }
        let reason = if self.policy.force { Reason::Forced } else { Reason::Collected };
        let _permit = self.wait_for_write_permit(lease).await?;
        let draft = lease.with_keep_alive(self.draft(collection)).await?;
        let counts = draft.counts;
        let settings = self.settings();
        let pending =
            PendingVersion { draft, reason, checked, controls, settings, checkpoint: None };
        self.commit_and_trim(lease, state, pending).await?;
        Ok(counts)
    }

    /// Stores `collection` as the held collection for a person to review, unless it is already
    /// stored. Returns the changes that approving it would make.
    async fn hold_for_approval(
        &self,
        lease: &LeaseGuard,
        state: &DatasetState,
        collection: Collection,
        violation: &str,
        checked: Timestamp,
    ) -> Result<ChangeCounts> {
        let note = Some(violation.into());
        let known = state.known_versions();
        let settings = self.settings();
        if let Ok(Some(held)) = held::manifest(&*self.context.store, &self.dataset).await
            && held.digest == collection.digest()
            && held.note == note
            && held.settings == settings
            && !held::is_obsolete(&held, &known)
        {
            return Ok(held.counts);
        }
        let _permit = self.wait_for_write_permit(lease).await?;
        let VersionDraft { table, counts, .. } = self.draft(collection).await?;
        // No earlier check may look later than this one, even if the store's clock was set back.
        let time = known.iter().map(|known| known.checked).fold(checked, Timestamp::max);
        let parent = state.latest_id();
        let manifest =
            Manifest { parent, counts, time, checked, settings, note, ..Manifest::of(&table) };
        lease.replace_held(&table, manifest).await?;
        Ok(counts)
    }

    /// Returns true if the held collection must be deleted, now that the source has `digest`.
    ///
    /// The held collection must never be older than the source's latest records, because a person
    /// could approve it.
    async fn is_held_obsolete(&self, outcome: &Outcome, digest: Digest) -> bool {
        match outcome {
            Outcome::Published | Outcome::Unchanged => true,
            Outcome::Held { .. } => false,
            Outcome::Paused => {
                let held = held::manifest(&*self.context.store, &self.dataset).await;
                matches!(held, Ok(Some(held)) if held.digest != digest)
            }
        }
    }

    /// Records in the catalog that the source had the records with `digest` at `time`.
    ///
    /// The check counts as successful if the head has the same records. Otherwise it is recorded
    /// only as an attempt.
    async fn record_check(
        &mut self,
        state: &DatasetState,
        digest: Digest,
        time: Timestamp,
    ) -> Result<()> {
        let entry = match state.usable_head() {
            Some(head) if head.id().digest == digest => {
                self.checked = time;
                self.catalog_entry(head.id(), time)
            }
            Some(head) => {
                let last_success = self.catalog_entry(head.id(), self.last_checked(head).await?);
                CatalogEntry { attempted: Some(time), ..last_success }
            }
            None if state.is_broken() => return Ok(()),
            None => {
                let no_version = self.catalog_entry(VersionId::default(), Timestamp::default());
                CatalogEntry { attempted: Some(time), ..no_version }
            }
        };
        self.context.store.put_catalog_entry(&self.dataset, &entry).await
    }
}
