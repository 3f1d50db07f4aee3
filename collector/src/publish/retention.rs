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
        staged: history.rollout().map(|rollout| rollout.first_version),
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
    let mut oldest = oldest_covered(history, keep, now);
    if let Some(keep_from) = keep_from {
        oldest = oldest.min(keep_from);
    }
    TrimBounds { oldest: newest_snapshot_up_to(history, oldest), ..committed_bounds(history) }
}

/// Returns the oldest version that `keep` covers.
fn oldest_covered(history: &History, keep: Retention, now: Timestamp) -> Version {
    let mut oldest = history.head_version().unwrap_or_default();
    let mut versions: u64 = 1;
    let mut contents: u64 = 1;
    for [manifest, successor] in history.manifests().array_windows().rev() {
        // A pause or a restore has the same records as its parent. It does not count as a content,
        // so that it does not cause an older version to be removed.
        let one_step =
            Distance { versions: 1, contents: (manifest.digest != successor.digest).into() };
        let distance = Distance::between(manifest, successor).unwrap_or(one_step);
        versions = versions.saturating_add(distance.versions);
        contents = contents.saturating_add(distance.contents);
        let seconds_since_replaced = now.since(successor.time).as_secs();
        let is_covered = contents <= keep.versions.into() || seconds_since_replaced < keep.seconds;
        if !is_covered || versions > Retention::MAX_VERSIONS.into() {
            break;
        }
        oldest = manifest.version;
    }
    oldest
}

/// How many versions lead from one version to a later one, and how many of them changed records.
struct Distance {
    versions: u64,
    contents: u64,
}

impl Distance {
    /// Returns `None` if the two manifests do not tell, because an earlier release was involved.
    fn between(older: &Manifest, newer: &Manifest) -> Option<Self> {
        let older = older.sequence?;
        let newer = newer.sequence.filter(|newer| newer.start == older.start)?;
        Some(Self {
            versions: newer.versions.checked_sub(older.versions)?,
            contents: newer.contents.checked_sub(older.contents)?,
        })
    }
}

/// Returns one history with the manifests of both ends of the stored history.
pub(super) fn join_ends(oldest: &History, newest: &History) -> History {
    let boundary = newest.manifests().first().map_or(Version::MAX, |first| first.version);
    let older = oldest.manifests().iter().take_while(|manifest| manifest.version < boundary);
    older.chain(newest.manifests()).cloned().collect()
}

/// Returns true if the manifests between the two ends cannot change the result of a trim. That is
/// so if there are none, or if `keep` covers them all.
pub(super) fn are_ends_enough(
    oldest: &History,
    newest: &History,
    keep: Retention,
    now: Timestamp,
) -> bool {
    let Some(before_gap) = oldest.manifests().last() else { return false };
    let Some(after_gap) = newest.manifests().first() else { return false };
    if before_gap.version >= after_gap.version {
        return true;
    }
    Distance::between(before_gap, after_gap).is_some()
        && oldest_covered(&join_ends(oldest, newest), keep, now) < before_gap.version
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
    fn the_ends_of_a_history_are_enough_only_if_they_give_the_same_trim_as_all_of_it() {
        let uncounted = history(|version| version / 2).manifests().to_vec();
        let mut counted: Vec<Manifest> = Vec::new();
        for mut manifest in uncounted.clone() {
            manifest.set_sequence(counted.last());
            counted.push(manifest);
        }
        let part = |manifests: &[Manifest]| manifests.iter().cloned().collect::<History>();
        let now = Timestamp(9000);
        let mut enough = 0;
        for (versions, seconds) in (1..7).flat_map(|n| (0..9).map(move |seconds| (n, seconds))) {
            let keep = Retention { versions, seconds };
            let expected = oldest_covered(&part(&uncounted), keep, now);
            assert!(!are_ends_enough(&part(&uncounted[..4]), &part(&uncounted[7..]), keep, now));
            let oldest = part(&counted[..4]);
            let newest = part(&counted[7..]);
            if are_ends_enough(&oldest, &newest, keep, now) {
                assert_eq!(oldest_covered(&join_ends(&oldest, &newest), keep, now), expected);
                enough += 1;
            }
        }
        assert!(enough > 10, "{enough}");
    }

    #[test]
    fn a_replaced_version_stays_for_the_configured_time() {
        let history = history(|version| version);
        assert_eq!([2, 3].map(|seconds| oldest_kept(&history, 1, seconds, None)), [7, 4]);
    }
}
