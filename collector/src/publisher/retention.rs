//! What stays in the store, and when a fresh snapshot lets older data go. All of it is pure.

use snapsync_common::{
    History, Route, Version,
    format::{Kind, Manifest},
    store::Retained,
};

/// How many of the newest versions stay loadable.
pub(super) const KEEP: usize = 10;
/// How many stay when Redis is full: the head, and one to go back to.
pub(super) const KEEP_WHEN_FULL: usize = 2;
/// The most deltas that a starting node should have to apply.
const MAX_DELTAS: usize = 128;

/// What the newest `keep` versions need, and every version from `spared` on.
pub(super) fn retained(history: &History, keep: usize, spared: Option<Version>) -> Retained {
    let manifests = history.manifests();
    let kept = manifests.get(manifests.len().saturating_sub(keep)).map(|manifest| manifest.version);
    let snapshot_up_to = |version: Version| {
        let usable =
            |manifest: &&Manifest| manifest.snapshot.is_some() && manifest.version <= version;
        manifests.iter().rfind(usable).map_or(Version(0), |manifest| manifest.version)
    };
    Retained {
        oldest: snapshot_up_to(kept.into_iter().chain(spared).min().unwrap_or_default()),
        newest_delta: history.head_version().unwrap_or_default(),
        newest_snapshot: snapshot_up_to(Version::MAX),
    }
}

/// Whether the deltas on a starting node's `route` have grown too large or too many.
pub(super) fn snapshot_is_due(route: &Route) -> bool {
    let snapshot = route.snapshot.as_ref().map_or(0, |manifest| manifest.run(Kind::Snapshot).bytes);
    route.deltas.len() >= MAX_DELTAS || route.bytes() - snapshot > snapshot / 4
}

#[cfg(test)]
mod tests {
    use snapsync_common::format::Run;

    use super::*;

    #[test]
    fn keeps_the_snapshot_under_every_kept_or_spared_version() {
        let history: History = (1..=9)
            .map(|n| Manifest {
                version: Version(n),
                snapshot: [1, 4, 7].contains(&n).then(Run::default),
                ..Manifest::default()
            })
            .collect();
        let oldest =
            |keep, spared: Option<u64>| retained(&history, keep, spared.map(Version)).oldest.0;
        assert_eq!(
            [oldest(1, None), oldest(3, None), oldest(4, None), oldest(99, None)],
            [7, 7, 4, 1]
        );
        assert_eq!([oldest(1, Some(4)), oldest(1, Some(9))], [4, 7]);
        let Retained { newest_delta, newest_snapshot, .. } = retained(&history, 1, None);
        assert_eq!((newest_delta, newest_snapshot), (Version(9), Version(7)));
    }
}
