//! Decides which versions stay in the store, and when to add a snapshot so that older data can be
//! removed. It does no I/O.

use std::time::Duration;

use serde::Deserialize;
use snapsync_common::{
    Error, History, LoadPath, Timestamp, Version,
    config::duration,
    format::{Manifest, Retention, SegmentKind},
    store::TrimBounds,
};

/// The number of versions that stay when Redis is full: the head, and one to roll back to.
const VERSIONS_KEPT_WHEN_FULL: u32 = 2;
/// The maximum number of deltas that a starting node should have to apply.
const DELTAS_BEFORE_SNAPSHOT: usize = 128;

/// The `keep` setting, as it is written in the config file.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KeepSection {
    versions: Option<u32>,
    #[serde(deserialize_with = "duration::read")]
    time: Duration,
}

impl TryFrom<KeepSection> for Retention {
    type Error = String;

    fn try_from(KeepSection { versions, time }: KeepSection) -> Result<Self, String> {
        let versions = versions.unwrap_or(Self::default().versions);
        if !(1..=Self::MAX_VERSIONS).contains(&versions) {
            return Err(format!("`keep.versions` must be from 1 to {}", Self::MAX_VERSIONS));
        }
        Ok(Self { versions, seconds: time.as_secs() })
    }
}

/// Returns the retention to apply after a write failed with `error`.
///
/// A full Redis accepts no writes until something is removed, so in that case fewer versions stay.
pub(super) fn after_failed_write(error: &Error, configured: Retention) -> Retention {
    match error {
        Error::OutOfMemory => {
            Retention { versions: configured.versions.min(VERSIONS_KEPT_WHEN_FULL), seconds: 0 }
        }
        _ => configured,
    }
}

/// Returns bounds that keep every committed version. A trim with them removes only the segments
/// that earlier holders of the lease wrote and never committed.
pub(super) fn committed_bounds(history: &History) -> TrimBounds {
    TrimBounds {
        oldest: Version(0),
        newest_delta: history.head_version().unwrap_or_default(),
        newest_snapshot: newest_snapshot_up_to(history, Version::MAX),
    }
}

/// Returns bounds that keep the versions that `keep` covers, every version from `keep_from` on, and
/// the snapshot and deltas that are needed to load them.
pub(super) fn trim_bounds(
    history: &History,
    keep: Retention,
    now: Timestamp,
    keep_from: Option<Version>,
) -> TrimBounds {
    let mut oldest = history.head_version().unwrap_or_default();
    let mut counted_versions = 1;
    let newest_first = history.manifests().array_windows().rev();
    for [manifest, successor] in newest_first.take(Retention::MAX_VERSIONS as usize - 1) {
        // A pause or a restore has the same records as its parent. It does not count, so that it
        // does not cause an older version to be removed.
        if manifest.digest != successor.digest {
            counted_versions += 1;
        }
        let seconds_since_replaced = now.since(successor.time).as_secs();
        if counted_versions > keep.versions && seconds_since_replaced >= keep.seconds {
            break;
        }
        oldest = manifest.version;
    }
    if let Some(keep_from) = keep_from {
        oldest = oldest.min(keep_from);
    }
    TrimBounds { oldest: newest_snapshot_up_to(history, oldest), ..committed_bounds(history) }
}

/// Returns the newest version that has a snapshot and is not above `version`, or 0 if none is.
fn newest_snapshot_up_to(history: &History, version: Version) -> Version {
    let is_match =
        |manifest: &&Manifest| manifest.snapshot.is_some() && manifest.version <= version;
    history.manifests().iter().rfind(is_match).map_or(Version(0), |manifest| manifest.version)
}

/// Returns true if a starting node, which loads `path`, has to apply too many deltas, or deltas
/// that are larger than a quarter of the snapshot.
pub(super) fn is_snapshot_due(path: &LoadPath) -> bool {
    let snapshot_bytes = match &path.snapshot {
        Some(manifest) => manifest.segment_stats(SegmentKind::Snapshot).bytes,
        None => 0,
    };
    let delta_bytes = path.bytes() - snapshot_bytes;
    path.deltas.len() >= DELTAS_BEFORE_SNAPSHOT || delta_bytes > snapshot_bytes / 4
}

#[cfg(test)]
mod tests {
    use snapsync_common::format::SegmentStats;

    use super::*;

    /// Returns versions 1 to 9, published a second apart, with snapshots at 1, 4 and 7.
    fn history(digest_of: impl Fn(u64) -> u64) -> History {
        let manifest = |version| Manifest {
            version: Version(version),
            digest: u128::from(digest_of(version)).into(),
            time: Timestamp(version * 1000),
            snapshot: [1, 4, 7].contains(&version).then(SegmentStats::default),
            ..Manifest::default()
        };
        (1..=9).map(manifest).collect()
    }

    fn oldest_kept(history: &History, versions: u32, seconds: u64, keep_from: Option<u64>) -> u64 {
        let keep = Retention { versions, seconds };
        let bounds = trim_bounds(history, keep, Timestamp(9000), keep_from.map(Version));
        bounds.oldest.0
    }

    #[test]
    fn a_trim_keeps_the_snapshot_that_the_oldest_kept_version_needs() {
        let history = history(|version| version);
        assert_eq!([1, 3, 4, 99].map(|keep| oldest_kept(&history, keep, 0, None)), [7, 7, 4, 1]);
        assert_eq!([4, 9].map(|from| oldest_kept(&history, 1, 0, Some(from))), [4, 7]);
    }

    #[test]
    fn committed_bounds_end_at_the_head_and_at_the_newest_snapshot() {
        let bounds = committed_bounds(&history(|version| version));
        assert_eq!(bounds.newest_delta, Version(9));
        assert_eq!(bounds.newest_snapshot, Version(7));
    }

    #[test]
    fn consecutive_versions_with_the_same_records_count_as_one() {
        let history = history(|version| version.min(6));
        assert_eq!(oldest_kept(&history, 2, 0, None), 4);
    }

    #[test]
    fn a_replaced_version_stays_for_the_configured_time() {
        let history = history(|version| version);
        assert_eq!([2, 3].map(|seconds| oldest_kept(&history, 1, seconds, None)), [7, 4]);
    }
}
