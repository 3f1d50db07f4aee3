//! Interprets the nodes' reports for one dataset. Nodes remember versions that Redis has lost.

use std::time::Duration;

use snapsync_common::{
    DatasetName, Version,
    format::{DatasetReport, Manifest},
    store::ReceivedReport,
};

/// How long a snapshot is protected from trims while a node is loading it.
const MAX_PROTECTED_LOAD_TIME: Duration = Duration::from_secs(600);

/// What the nodes have reported about one dataset.
#[derive(Clone, Copy)]
pub(crate) struct NodeReports<'a> {
    reports: &'a [ReceivedReport],
    dataset: &'a DatasetName,
}

impl<'a> NodeReports<'a> {
    pub(crate) fn new(reports: &'a [ReceivedReport], dataset: &'a DatasetName) -> Self {
        Self { reports, dataset }
    }

    /// Returns the last report of every node, including the nodes that have stopped reporting.
    pub(super) fn all(self) -> impl Iterator<Item = &'a DatasetReport> {
        self.reports.iter().filter_map(|received| received.report.datasets.get(self.dataset))
    }

    /// Returns the reports of the running nodes that load from the store, and not from a relay.
    fn loading_from_store(self) -> impl Iterator<Item = &'a DatasetReport> {
        let live = self.reports.iter().filter(|received| received.is_live());
        live.filter(|received| received.report.via.is_none())
            .filter_map(|received| received.report.datasets.get(self.dataset))
    }

    /// Returns true if some node will never switch to `head`.
    pub(super) fn any_is_ahead_of(self, head: &Manifest) -> bool {
        self.all().any(|report| report.is_ahead_of(head))
    }

    /// Returns true if a running node has found the stored bytes of `head`, or of a later version,
    /// to be corrupt.
    pub(super) fn any_found_corrupt(self, head: Version) -> bool {
        let mut failures = self.loading_from_store().filter_map(|report| report.failure.as_ref());
        failures.any(|failure| failure.damaged && failure.version >= head)
    }

    /// Returns the oldest snapshot that a running node is loading.
    pub(crate) fn oldest_loading_snapshot(self) -> Option<Version> {
        self.loading_from_store()
            .filter_map(|report| report.loading)
            .filter(|loading| loading.seconds < MAX_PROTECTED_LOAD_TIME.as_secs())
            .map(|loading| loading.version)
            .min()
    }
}
