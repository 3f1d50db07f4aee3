use snapsync_common::{
    DatasetName, History, LoadedVersion, Version, VersionId,
    format::{ChangeCounts, Controls, Manifest},
};

use super::{Outcome, Published, node_reports::Fleet, report_cache::Reports};

/// What a publisher knows of a dataset: from the store, from the nodes and from its own memory.
#[derive(Debug)]
pub(super) struct Standing {
    pub(super) dataset: DatasetName,
    pub(super) history: History,
    /// The store's head, if a starting node could load it and this publisher knows nothing newer.
    pub(super) head: Option<LoadedVersion>,
    /// The highest version seen anywhere. It supplies the pause and the guards' baseline.
    pub(super) newest: Option<Newest>,
    pub(super) reports: Reports,
}

/// As much of a version as a node's report tells.
#[derive(Clone, Debug)]
pub(super) struct Newest {
    pub(super) stamp: VersionId,
    pub(super) records: u64,
    pub(super) controls: Controls,
}

impl From<&Manifest> for Newest {
    fn from(manifest: &Manifest) -> Self {
        Self {
            stamp: manifest.id(),
            records: manifest.records,
            controls: manifest.controls.clone(),
        }
    }
}

impl Standing {
    pub(super) fn new(
        dataset: &DatasetName,
        (history, head): (History, Option<LoadedVersion>),
        remembered: Option<&LoadedVersion>,
        reports: Reports,
    ) -> Self {
        let manifests =
            history.manifests().last().into_iter().chain(remembered.map(LoadedVersion::manifest));
        let known =
            Fleet { reports: &reports, dataset }.served().chain(manifests.map(Newest::from));
        let newest = known.max_by_key(|newest| newest.stamp.version);
        Self { dataset: dataset.clone(), history, head, newest, reports }
    }

    pub(super) fn fleet(&self) -> Fleet<'_> {
        Fleet { reports: &self.reports, dataset: &self.dataset }
    }

    /// The head, if every node can and will switch to it.
    pub(super) fn sound_head(&self) -> Option<&LoadedVersion> {
        self.head.as_ref().filter(|head| !self.fleet().is_past(head.id()))
    }

    /// Whether the store has lost or damaged the newest version.
    pub(super) fn is_broken(&self) -> bool {
        self.sound_head().is_none() && self.highest_version() > Version(0)
    }

    pub(super) fn highest_version(&self) -> Version {
        let newest = self.newest.as_ref().map(|newest| newest.stamp.version);
        newest.max(self.history.head_version()).unwrap_or_default()
    }

    pub(super) fn records(&self) -> u64 {
        self.newest.as_ref().map_or(0, |newest| newest.records)
    }

    pub(super) fn controls(&self) -> Controls {
        self.newest.as_ref().map(|newest| newest.controls.clone()).unwrap_or_default()
    }

    pub(super) fn result(&self, counts: ChangeCounts, outcome: Outcome) -> Published {
        let (version, records) = (self.highest_version(), self.records());
        Published { dataset: self.dataset.clone(), version, records, counts, outcome }
    }
}
