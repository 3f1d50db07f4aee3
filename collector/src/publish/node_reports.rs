//! What the nodes' reports say about one dataset. Nodes remember what Redis may have lost.

use std::time::Duration;

use snapsync_common::{
    DatasetName, Version, VersionId, format::DatasetReport, store::ReceivedReport,
};

use super::state::Newest;

/// How long a trim waits for a node's snapshot load.
const SPARE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub(super) struct Fleet<'a> {
    pub(super) reports: &'a [ReceivedReport],
    pub(super) dataset: &'a DatasetName,
}

impl<'a> Fleet<'a> {
    fn holdings(self) -> impl Iterator<Item = (&'a ReceivedReport, &'a DatasetReport)> {
        self.reports
            .iter()
            .filter_map(|heard| Some((heard, heard.report.datasets.get(self.dataset)?)))
    }

    /// The versions that nodes serve, or served when they fell silent.
    pub(super) fn served(self) -> impl Iterator<Item = Newest> {
        self.holdings().filter_map(|(_, DatasetReport { serving, records, controls, .. })| {
            Some(Newest { stamp: (*serving)?, records: *records, controls: controls.clone() })
        })
    }

    /// Whether some node will never switch to `head`, because it is there already or beyond.
    pub(super) fn is_past(self, head: VersionId) -> bool {
        self.holdings()
            .filter_map(|(_, holding)| holding.serving)
            .any(|stamp| stamp.version >= head.version && stamp != head)
    }

    /// Whether a running node finds the stored bytes of `head` damaged.
    pub(super) fn finds_damage(self, head: Version) -> bool {
        (self.holdings())
            .filter_map(|(heard, holding)| holding.failure.as_ref().filter(|_| heard.is_live()))
            .any(|failure| failure.damaged && failure.version >= head)
    }

    /// The oldest snapshot that a node is in the middle of.
    pub(super) fn loading(self) -> Option<Version> {
        (self.holdings())
            .filter_map(|(heard, holding)| holding.loading.filter(|_| heard.is_live()))
            .filter(|loading| loading.seconds < SPARE.as_secs())
            .map(|loading| loading.version)
            .min()
    }
}
