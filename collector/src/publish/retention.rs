//! What stays in the store, and when a fresh snapshot lets older data go. All of it is pure.

use snapsync_common::{
    History, LoadPath, Timestamp, Version,
    format::{Manifest, Retention, SegmentKind},
    store::TrimBounds,
};

/// How many contents stay when Redis is full: the head, and one to go back to.
pub(super) const KEEP_WHEN_FULL: u32 = 2;
/// The most deltas that a starting node should have to apply.
const MAX_DELTAS: usize = 128;

/// Everything but the segments that earlier holders of the lease left uncommitted.
pub(super) fn committed(history: &History) -> TrimBounds {
    TrimBounds {
        oldest: Version(0),
        newest_delta: history.head_version().unwrap_or_default(),
        newest_snapshot: snapshot_under(history, Version::MAX),
    }
}

/// What the versions that `keep` covers need, and every version from `spared` on.
pub(super) fn retained(
    history: &History,
    keep: Retention,
    now: Timestamp,
    spared: Option<Version>,
) -> TrimBounds {
    let (mut oldest, mut contents) = (history.head_version().unwrap_or_default(), 1);
    let pairs = history.manifests().array_windows().rev();
    for [manifest, successor] in pairs.take(Retention::MAX_VERSIONS as usize - 1) {
        // A pause or a restore repeats its parent's content, and must not push history out.
        contents += u32::from(manifest.digest != successor.digest);
        if contents > keep.versions && now.since(successor.time).as_secs() >= keep.seconds {
            break;
        }
        oldest = manifest.version;
    }
    let oldest = snapshot_under(history, spared.map_or(oldest, |spared| spared.min(oldest)));
    TrimBounds { oldest, ..committed(history) }
}

/// The newest version that has a snapshot, up to `version`.
fn snapshot_under(history: &History, version: Version) -> Version {
    let usable = |manifest: &&Manifest| manifest.snapshot.is_some() && manifest.version <= version;
    history.manifests().iter().rfind(usable).map_or(Version(0), |manifest| manifest.version)
}

/// Whether the deltas on a starting node's `path` have grown too large or too many.
pub(super) fn snapshot_is_due(path: &LoadPath) -> bool {
    let snapshot = path
        .snapshot
        .as_ref()
        .map_or(0, |manifest| manifest.segment_stats(SegmentKind::Snapshot).bytes);
    path.deltas.len() >= MAX_DELTAS || path.bytes() - snapshot > snapshot / 4
}

#[cfg(test)]
mod tests {
    use snapsync_common::format::SegmentStats;

    use super::*;

    /// Versions 1 to 9, a second apart, with snapshots at 1, 4 and 7.
    fn history(digest: impl Fn(u64) -> u64) -> History {
        let manifest = |n| Manifest {
            version: Version(n),
            digest: u128::from(digest(n)).into(),
            time: Timestamp(n * 1000),
            snapshot: [1, 4, 7].contains(&n).then(SegmentStats::default),
            ..Manifest::default()
        };
        (1..=9).map(manifest).collect()
    }

    fn oldest(history: &History, versions: u32, seconds: u64, spared: Option<u64>) -> u64 {
        retained(history, Retention { versions, seconds }, Timestamp(9000), spared.map(Version))
            .oldest
            .0
    }

    #[test]
    fn keeps_the_snapshot_under_every_kept_or_spared_version() {
        let history = history(|n| n);
        assert_eq!([1, 3, 4, 99].map(|keep| oldest(&history, keep, 0, None)), [7, 7, 4, 1]);
        assert_eq!([4, 9].map(|spared| oldest(&history, 1, 0, Some(spared))), [4, 7]);
        let TrimBounds { newest_delta, newest_snapshot, .. } = committed(&history);
        assert_eq!((newest_delta, newest_snapshot), (Version(9), Version(7)));
    }

    #[test]
    fn counts_contents_rather_than_versions_and_keeps_by_time_too() {
        assert_eq!(oldest(&history(|n| n.min(6)), 2, 0, None), 4);
        assert_eq!([2, 3].map(|seconds| oldest(&history(|n| n), 1, seconds, None)), [7, 4]);
    }
}
