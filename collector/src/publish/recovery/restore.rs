//! Reads a dataset's state, and publishes its newest version again if the store has lost it.

use snapsync_common::{
    Error, History, LoadedVersion, NoCache, Result, VersionId,
    format::{ChangeCounts, Manifest, Objection, Reason, ReceivedReport, Report},
    load::peers::fetch_newest,
};
use tokio::time::{Instant, sleep};

use super::{
    DatasetState, NodeReports,
    head::{StoredVersions, load_head},
};
use crate::publish::{
    LeaseGuard, PublishError, Publisher, commit::PendingVersion, draft::VersionDraft, retention,
};

/// The problems with a publisher's current version that the nodes' recent reports show.
pub(crate) struct ReportedProblems {
    /// A node serves a higher version, or other records under the same version number.
    pub(crate) is_node_ahead: bool,
    /// A node could not load the version, because its stored bytes are corrupt.
    pub(crate) is_corrupt: bool,
}

impl Publisher {
    /// Checks the nodes' cached reports for problems with the current version.
    pub(crate) async fn reported_problems(&self) -> Result<ReportedProblems> {
        let reports = self.context.report_cache.cached_reports().await?;
        let nodes = NodeReports::new(&reports, &self.dataset);
        let no_version = Manifest::default();
        let current = self.current().map_or(&no_version, LoadedVersion::manifest);
        Ok(ReportedProblems {
            is_node_ahead: nodes.any_is_ahead_of(current),
            is_corrupt: nodes.any_found_corrupt(current.version),
        })
    }

    /// Loads the store's head, and returns true if the store needs a [repair](Self::repair).
    pub(crate) async fn needs_repair(&mut self) -> Result<bool> {
        Ok(self.read_state().await?.is_broken())
    }

    /// Restores the newest version, the catalog entry and the mirror, if the store has lost them.
    ///
    /// Returns [`PublishError::VersionLost`] if no copy of the newest version exists. Only a new
    /// collection can repair the dataset then.
    pub(crate) async fn repair(&mut self, lease: &LeaseGuard) -> Result<(), PublishError> {
        let state = lease.with_keep_alive(self.recover_state(lease)).await?;
        if let Some(head) = state.usable_head() {
            let checked = self.checked.max(head.manifest().checked);
            let entry = self.catalog_entry(head.id(), checked);
            self.context.store.put_catalog_entry(&self.dataset, &entry).await?;
            lease.with_keep_alive(self.update_mirror(head)).await?;
        }
        if state.is_broken() { Err(PublishError::VersionLost) } else { Ok(()) }
    }

    /// Returns the dataset's state according to reports that may be out of date. It writes nothing.
    pub(crate) async fn read_state(&mut self) -> Result<DatasetState> {
        let stored = self.read_head().await?;
        let reports = self.context.report_cache.cached_reports().await?;
        Ok(DatasetState::new(&self.dataset, stored, self.current(), reports))
    }

    /// Returns the dataset's state according to new reports. It writes nothing, and needs no lease.
    pub(crate) async fn request_state(&mut self) -> Result<DatasetState> {
        let reports = self.context.report_cache.request_reports(Instant::now()).await?;
        let stored = self.read_head().await?;
        Ok(DatasetState::new(&self.dataset, stored, self.current(), reports))
    }

    /// Returns the dataset's state according to reports sent after the lease was acquired.
    ///
    /// It also removes uncommitted segments. If the store has lost the newest version and a copy
    /// exists, it restores that version.
    pub(crate) async fn recover_state(&mut self, lease: &LeaseGuard) -> Result<DatasetState> {
        let report_cache = self.context.report_cache.clone();
        let store_clock = self.context.store_clock.clone();
        let ((), stored, mut reports) = tokio::try_join!(
            biased;
            store_clock.sync(lease.acquired_at),
            self.read_head(),
            report_cache.request_reports(lease.acquired_at),
        )?;
        // After Redis is flushed, we do not know which nodes exist, so we can only count reports.
        // A node that has just started can complete the count before an older node reports.
        // Therefore, ask a second time.
        if stored.history.head_version().is_none() && !reports.is_empty() {
            // A relay that has just started too has not yet heard what its followers remember.
            sleep(ReceivedReport::time_until_complete(&reports)).await;
            reports = report_cache.request_reports_after_loss(Instant::now()).await?;
        }

        let mut state = DatasetState::new(&self.dataset, stored, self.current(), reports);
        lease.trim(retention::committed_bounds(&state.history)).await?;
        if state.is_broken()
            && let Some(copy) = self.find_copy_of_latest(&state).await
        {
            self.restore(lease, &mut state, &copy).await?;
        }
        Ok(state)
    }

    /// Reads the manifests and loads the head, which becomes the current version if it is intact.
    async fn read_head(&mut self) -> Result<StoredVersions> {
        let store = &*self.context.store;
        let dataset = &self.dataset;
        let current_version = self.current().map(|current| current.id().version);
        let history = History::read_newest(store, dataset, current_version).await?;
        let loaded = load_head(store, dataset, &history, self.current(), self.must_reload).await;
        let head = match loaded {
            Ok(head) => head,
            Err(Error::Corrupt(cause)) => {
                tracing::debug!(%dataset, "the head cannot be loaded: {cause}");
                None
            }
            Err(error) => return Err(error),
        };
        if let Some(head) = &head {
            self.set_current(head.clone());
        }
        Ok(StoredVersions { history, head })
    }

    /// Returns the records of the latest known version, from memory or from a node.
    ///
    /// It never returns older records or older rules, because restoring those would undo a publish.
    async fn find_copy_of_latest(&self, state: &DatasetState) -> Option<LoadedVersion> {
        let digest = state.latest_digest()?;
        let rules_version = state.controls().rules_version;
        let has_latest_records = |id: VersionId| id.digest == digest && id.version >= rules_version;
        if let Some(current) = self.current()
            && has_latest_records(current.id())
        {
            return Some(current.clone());
        }

        let dataset = &self.dataset;
        // A copy from a node of the first release would have no rules.
        let knows_rules = |report: &&Report| {
            let served = report.datasets.get(dataset);
            served.is_some_and(|served| served.controls.rules_version >= rules_version)
        };
        let live = state.reports.iter().filter(|received| received.is_live());
        let reports = live.map(|received| &received.report).filter(knows_rules).collect();
        let peers = &*self.context.peers;
        match fetch_newest(peers, reports, dataset, has_latest_records, &NoCache::shared()).await {
            Ok(copy) => copy,
            Err(error) => {
                tracing::debug!(%dataset, "no node supplied the newest version: {error}");
                None
            }
        }
    }

    /// Publishes `copy` as a snapshot with a new version number.
    async fn restore(
        &mut self,
        lease: &LeaseGuard,
        state: &mut DatasetState,
        copy: &LoadedVersion,
    ) -> Result<()> {
        let table = copy.table().clone();
        let manifest = copy.manifest();
        let mut controls = state.controls();
        // A copy has only the stable records, so a rollout cannot go on.
        if let Some(staged) = state.open_staged_version() {
            self.record_abort(&mut controls, staged, Objection::lost());
        }
        let pending = PendingVersion {
            draft: VersionDraft { table, counts: ChangeCounts::default(), delta: None },
            reason: Reason::Restored,
            checked: self.checked.max(manifest.checked),
            controls,
            settings: manifest.settings.clone(),
            checkpoint: manifest.checkpoint.clone(),
        };
        let _permit = self.wait_for_write_permit(lease).await?;
        self.commit_and_trim(lease, state, pending).await?;
        tracing::warn!(
            dataset = %self.dataset,
            version = %state.highest_version(),
            "Redis had lost or damaged the newest version: restored"
        );
        Ok(())
    }
}
