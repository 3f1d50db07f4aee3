//! Combines what the store, the nodes and the publisher's memory say about a dataset.

use snapsync_common::{
    DatasetName, Digest, History, LoadedVersion, Version, VersionId,
    format::{ChangeCounts, Controls, DatasetReport, Manifest},
    store::held::{self, KnownVersion},
};

use super::{NodeReports, head::StoredVersions, report_cache::Reports};
use crate::publish::{Outcome, PublishSummary};

/// What a publisher knows about a dataset from the store, from the nodes and from its own memory.
#[derive(Debug)]
pub(crate) struct DatasetState {
    dataset: DatasetName,
    /// The newest manifests in the store.
    pub(crate) history: History,
    /// The store's head, if a starting node could load it and this publisher has nothing newer.
    pub(crate) head: Option<LoadedVersion>,
    /// The highest version seen anywhere. It says whether the dataset is paused, and the guard
    /// compares new collections with it.
    latest: Option<LatestKnown>,
    pub(super) reports: Reports,
}

/// The facts about a version that both a manifest and a node's report contain.
#[derive(Clone, Debug)]
struct LatestKnown {
    id: VersionId,
    records: u64,
    controls: Controls,
}

impl LatestKnown {
    fn from_manifest(manifest: &Manifest) -> Self {
        Self { id: manifest.id(), records: manifest.records, controls: manifest.controls.clone() }
    }

    /// Returns the version that a node serves, if it serves one.
    fn from_report(report: &DatasetReport) -> Option<Self> {
        let id = report.serving?;
        Some(Self { id, records: report.records, controls: report.controls.clone() })
    }
}

impl DatasetState {
    /// Combines the store's versions, the publisher's `current` version and the nodes' `reports`.
    pub(super) fn new(
        dataset: &DatasetName,
        StoredVersions { history, head }: StoredVersions,
        current: Option<&LoadedVersion>,
        reports: Reports,
    ) -> Self {
        let served = NodeReports::new(&reports, dataset).all().filter_map(LatestKnown::from_report);
        let stored = history.manifests().last().map(LatestKnown::from_manifest);
        let in_memory = current.map(|current| LatestKnown::from_manifest(current.manifest()));
        // Among equal version numbers, `max_by_key` chooses the last.
        let latest = served.chain(stored).chain(in_memory).max_by_key(|known| known.id.version);
        Self { dataset: dataset.clone(), history, head, latest, reports }
    }

    /// Combines the store's manifests and the nodes' `reports`, without a loaded head.
    pub(crate) fn without_head(dataset: &DatasetName, history: History, reports: Reports) -> Self {
        Self::new(dataset, StoredVersions { history, head: None }, None, reports)
    }

    /// Records that `head` has just been committed.
    pub(crate) fn set_head(&mut self, head: LoadedVersion) {
        self.latest = Some(LatestKnown::from_manifest(head.manifest()));
        self.head = Some(head);
    }

    /// Returns the head, if every node can load it and will switch to it.
    pub(crate) fn usable_head(&self) -> Option<&LoadedVersion> {
        let nodes = NodeReports::new(&self.reports, &self.dataset);
        self.head.as_ref().filter(|head| !nodes.any_is_ahead_of(head.id()))
    }

    /// Returns true if the store has lost or corrupted the newest version.
    pub(crate) fn is_broken(&self) -> bool {
        self.usable_head().is_none() && self.highest_version() > Version(0)
    }

    /// Returns the highest version number in use, even if its manifest is unreadable. It is 0 if
    /// nothing has been published.
    pub(crate) fn highest_version(&self) -> Version {
        let latest = self.latest.as_ref().map(|latest| latest.id.version);
        latest.max(self.history.head_version()).unwrap_or_default()
    }

    /// Returns the number and digest of the latest known version.
    pub(crate) fn latest_id(&self) -> Option<VersionId> {
        self.latest.as_ref().map(|latest| latest.id)
    }

    /// Returns the versions that tell whether a held collection is obsolete.
    pub(crate) fn known_versions(&self) -> Vec<KnownVersion> {
        let reports = NodeReports::new(&self.reports, &self.dataset).all();
        held::known_versions(self.history.manifests(), reports)
    }

    /// Returns the digest of the latest known version.
    pub(crate) fn latest_digest(&self) -> Option<Digest> {
        self.latest_id().map(|id| id.digest)
    }

    /// Returns the number of records in the latest known version.
    pub(crate) fn records(&self) -> u64 {
        self.latest.as_ref().map_or(0, |latest| latest.records)
    }

    /// Returns the controls of the latest known version.
    pub(crate) fn controls(&self) -> Controls {
        self.latest.as_ref().map(|latest| latest.controls.clone()).unwrap_or_default()
    }

    /// Returns the summary of a publish that left the dataset in this state.
    pub(crate) fn summary(&self, counts: ChangeCounts, outcome: Outcome) -> PublishSummary {
        PublishSummary {
            dataset: self.dataset.clone(),
            version: self.highest_version(),
            records: self.records(),
            counts,
            outcome,
        }
    }
}
