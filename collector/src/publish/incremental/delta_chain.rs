//! Tracks what a starting node must load: the newest snapshot, and the deltas after it.

use snapsync_common::{
    DatasetName, LoadPath, Result, Version,
    format::{Manifest, SegmentKind, SegmentStats},
    store::VersionStore,
};

use crate::publish::recovery::DatasetState;

/// The cost of a version in addition to its delta: a manifest, and a read by each starting node.
const VERSION_OVERHEAD_BYTES: u64 = 1 << 10;
/// Deltas that cost less than this in total are never worth a snapshot.
const MIN_COST_FOR_SNAPSHOT: u64 = 128 * VERSION_OVERHEAD_BYTES;

/// Running totals for the newest snapshot and the deltas after it.
#[derive(Debug, Default)]
pub(super) struct DeltaChain {
    /// The version of the snapshot that the chain starts with.
    pub(super) snapshot_version: Version,
    snapshot: SegmentStats,
    /// The number of segments in all deltas.
    delta_segments: u64,
    /// The size of all deltas, plus [`VERSION_OVERHEAD_BYTES`] for each.
    delta_cost: u64,
}

impl DeltaChain {
    /// Returns the chain that ends at the head. It is empty if there is no head.
    pub(super) fn leading_to_head(state: &DatasetState) -> Result<Self> {
        if state.head.is_none() {
            return Ok(Self::default());
        }
        // The manifest is taken from the history, because a snapshot may have been added to it
        // after the head was loaded.
        let Some(head) = state.history.manifests().last() else { return Ok(Self::default()) };
        let LoadPath { snapshot, deltas, .. } = LoadPath::to(head, None, &state.history)?;
        let snapshot = snapshot.unwrap_or_default();
        let mut chain = Self {
            snapshot_version: snapshot.version,
            snapshot: snapshot.segment_stats(SegmentKind::Snapshot),
            ..Self::default()
        };
        for manifest in &deltas {
            chain.add_delta(manifest);
        }
        Ok(chain)
    }

    pub(super) fn add_delta(&mut self, manifest: &Manifest) {
        let stats = manifest.segment_stats(SegmentKind::Delta);
        self.delta_segments += u64::from(stats.segments);
        self.delta_cost += stats.bytes + VERSION_OVERHEAD_BYTES;
    }

    /// Returns true if the deltas cost more than the minimum, and more than a quarter of the
    /// snapshot's size.
    pub(super) fn is_snapshot_due(&self) -> bool {
        self.delta_cost > MIN_COST_FOR_SNAPSHOT.max(self.snapshot.bytes / 4)
    }

    /// Returns true if the store still has the whole chain, which ends at `head`.
    ///
    /// Counting segments and manifests is enough to find an evicted key or a lost commit.
    pub(super) async fn is_stored(
        &self,
        store: &dyn VersionStore,
        dataset: &DatasetName,
        head: Version,
    ) -> Result<bool> {
        let start = self.snapshot_version;
        let (snapshot_segments, delta_segments, manifests_from_head) = tokio::try_join!(
            store.count_segments(dataset, SegmentKind::Snapshot, start..=start),
            store.count_segments(dataset, SegmentKind::Delta, Version(start.0 + 1)..=head),
            store.manifests(dataset, head),
        )?;
        Ok(snapshot_segments == u64::from(self.snapshot.segments)
            && delta_segments == self.delta_segments
            && manifests_from_head.len() == 1)
    }
}
