use std::iter::successors;

use crate::{
    Digest, Error, History, Result, VersionId,
    format::{Manifest, SegmentKind},
};

/// What a reader should do, given the version that it holds and the store's manifests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    /// It holds the head.
    UpToDate,
    /// The store has nothing newer: it is empty, or it lost commits. Keep what is held.
    StoreIsBehind,
    /// Load a newer version.
    Load(Box<LoadPath>),
}

/// The runs to read in order to reach a version.
///
/// With neither a snapshot nor deltas, the held records are right and only their number is new.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadPath {
    /// Where the path ends.
    pub target: Manifest,
    /// The snapshot to start from, instead of what is held.
    pub snapshot: Option<Manifest>,
    /// The deltas to apply, oldest first.
    pub deltas: Vec<Manifest>,
}

/// Decides how a reader that holds `held` gets to the head. It never goes backwards.
pub fn plan(held: Option<VersionId>, history: &History) -> Result<Plan> {
    let Some(head) = history.head()? else { return Ok(Plan::StoreIsBehind) };
    match held {
        Some(held) if held == head.id() => Ok(Plan::UpToDate),
        Some(held) if held.version >= head.version => Ok(Plan::StoreIsBehind),
        _ => Ok(Plan::Load(LoadPath::to(head, held.map(|held| held.digest), history)?.into())),
    }
}

impl LoadPath {
    /// The cheapest path to `target` for a reader that holds the records with digest `held`.
    ///
    /// Only the digest matters, so a reader whose version the store has lost can use deltas too.
    pub fn to(target: &Manifest, held: Option<Digest>, history: &History) -> Result<Self> {
        let chain: Vec<_> = successors(Some(target), |child| {
            let parent = delta_parent(child).filter(|parent| parent.version < child.version)?;
            history.get(parent.version).filter(|manifest| manifest.id() == parent)
        })
        .collect();
        let path = |snapshot: Option<&Manifest>, deltas: &[&Manifest]| Self {
            target: target.clone(),
            snapshot: snapshot.cloned(),
            deltas: deltas.iter().rev().map(|&manifest| manifest.clone()).collect(),
        };
        if held == Some(target.digest) {
            return Ok(path(None, &[]));
        }
        let follows_held =
            |child: &&Manifest| delta_parent(child).is_some_and(|p| Some(p.digest) == held);
        let by_deltas = chain.iter().position(follows_held).map(|at| path(None, &chain[..=at]));
        let by_snapshot = (chain.iter().position(|manifest| manifest.snapshot.is_some()))
            .map(|at| path(Some(chain[at]), &chain[..at]));
        by_deltas.into_iter().chain(by_snapshot).min_by_key(Self::bytes).ok_or_else(|| {
            Error::corrupt(format_args!("no snapshot leads to version {}", target.version))
        })
    }

    /// How many bytes the path reads.
    pub fn bytes(&self) -> u64 {
        let snapshot =
            self.snapshot.iter().map(|manifest| manifest.segment_stats(SegmentKind::Snapshot));
        let deltas = self.deltas.iter().map(|manifest| manifest.segment_stats(SegmentKind::Delta));
        snapshot.chain(deltas).fold(0, |sum, run| sum.saturating_add(run.bytes))
    }
}

/// What the version's delta applies to, if it has a delta.
fn delta_parent(manifest: &Manifest) -> Option<VersionId> {
    manifest.delta.and(manifest.parent)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Version, format::SegmentStats};

    fn stamp(version: u64, digest: u128) -> VersionId {
        VersionId { version: Version(version), digest: digest.into() }
    }

    /// Versions 1 to 5 with digests 10 to 50, deltas of 10 bytes, and snapshots at 1 and 4.
    fn history(snapshot_bytes: u64) -> History {
        let run = |bytes| SegmentStats { segments: 1, bytes };
        (1..=5)
            .map(|n| Manifest {
                version: Version(n),
                digest: (u128::from(n) * 10).into(),
                parent: (n > 1).then(|| stamp(n - 1, u128::from(n - 1) * 10)),
                delta: (n > 1).then(|| run(10)),
                snapshot: (n == 1 || n == 4).then(|| run(snapshot_bytes)),
                ..Manifest::default()
            })
            .collect()
    }

    fn steps(held: Option<VersionId>, history: &History) -> (Option<u64>, Vec<u64>) {
        let Plan::Load(path) = plan(held, history).unwrap() else { panic!("nothing to load") };
        (path.snapshot.map(|m| m.version.0), path.deltas.iter().map(|m| m.version.0).collect())
    }

    #[test]
    fn takes_the_cheapest_route() {
        assert_eq!(steps(None, &history(100)), (Some(4), vec![5]));
        assert_eq!(steps(Some(stamp(2, 20)), &history(100)), (None, vec![3, 4, 5]));
        assert_eq!(steps(Some(stamp(2, 20)), &history(15)), (Some(4), vec![5]));
    }

    #[test]
    fn trusts_digests_rather_than_numbers() {
        assert_eq!(steps(Some(stamp(4, 99)), &history(100)), (Some(4), vec![5]));
        assert_eq!(steps(Some(stamp(1, 40)), &history(100)), (None, vec![5]));
        assert_eq!(steps(Some(stamp(1, 50)), &history(100)), (None, vec![]));
    }

    #[test]
    fn never_goes_backwards_or_sideways() {
        assert_eq!(plan(Some(stamp(5, 50)), &history(100)), Ok(Plan::UpToDate));
        assert_eq!(plan(Some(stamp(5, 99)), &history(100)), Ok(Plan::StoreIsBehind));
        assert_eq!(plan(Some(stamp(6, 60)), &history(100)), Ok(Plan::StoreIsBehind));
        assert_eq!(plan(Some(stamp(6, 60)), &History::default()), Ok(Plan::StoreIsBehind));
    }

    #[test]
    fn a_head_with_no_snapshot_behind_it_is_damage() {
        let tail: History = history(100).manifests()[4..].iter().cloned().collect();
        assert!(matches!(plan(None, &tail), Err(Error::Corrupt(_))));
    }
}
