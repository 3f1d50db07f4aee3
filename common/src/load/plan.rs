//! Decides which snapshot and deltas a reader must load to reach a version. It does no I/O.

use crate::{
    Digest, Error, History, Result, VersionId,
    format::{Manifest, SegmentKind},
};

/// What a reader should do, given its current version and the store's manifests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    /// The reader already has the head.
    UpToDate,
    /// The store has nothing newer, because it is empty or has lost commits. The reader keeps its
    /// current version.
    StoreIsBehind,
    /// The reader should load a newer version.
    Load(Box<LoadPath>),
}

/// The snapshot and the deltas to read in order to reach a version.
///
/// If there is neither, the reader already has the right records, and only the number is new.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadPath {
    /// The version that the path leads to.
    pub target: Manifest,
    /// The snapshot to start from. Without one, the path starts from the reader's current records.
    pub snapshot: Option<Manifest>,
    /// The deltas to apply, oldest first.
    pub deltas: Vec<Manifest>,
}

/// Decides how a reader gets from its `current` version to the head. It never goes backwards.
pub fn plan(current: Option<VersionId>, history: &History) -> Result<Plan> {
    let Some(head) = history.head()? else { return Ok(Plan::StoreIsBehind) };
    match current {
        Some(current) if current == head.id() => Ok(Plan::UpToDate),
        Some(current) if current.version >= head.version => Ok(Plan::StoreIsBehind),
        _ => {
            let path = LoadPath::to(head, current.map(|id| id.digest), history)?;
            Ok(Plan::Load(Box::new(path)))
        }
    }
}

impl LoadPath {
    /// Returns the path to `target` that reads the fewest bytes, for a reader whose records have
    /// the digest `current`.
    ///
    /// Only the digest is compared, so a reader can use deltas even if the store has lost the
    /// version that it has.
    pub fn to(target: &Manifest, current: Option<Digest>, history: &History) -> Result<Self> {
        if current == Some(target.digest) {
            return Ok(Self::new(target, None, &[]));
        }
        let chain = delta_chain(target, history);

        let applies_to_current = |manifest: &&Manifest| {
            delta_parent(manifest).is_some_and(|parent| Some(parent.digest) == current)
        };
        let first_delta = chain.iter().position(applies_to_current);
        let from_current = first_delta.map(|index| Self::new(target, None, &chain[..=index]));

        let newest_snapshot = chain.iter().position(|manifest| manifest.snapshot.is_some());
        let from_snapshot =
            newest_snapshot.map(|index| Self::new(target, Some(chain[index]), &chain[..index]));

        let cheapest = from_current.into_iter().chain(from_snapshot).min_by_key(Self::bytes);
        cheapest.ok_or_else(|| {
            Error::corrupt(format_args!("no snapshot leads to version {}", target.version))
        })
    }

    fn new(target: &Manifest, snapshot: Option<&Manifest>, newest_first: &[&Manifest]) -> Self {
        Self {
            target: target.clone(),
            snapshot: snapshot.cloned(),
            deltas: newest_first.iter().rev().map(|&manifest| manifest.clone()).collect(),
        }
    }

    /// Returns how many bytes the path reads.
    pub fn bytes(&self) -> u64 {
        let snapshot =
            self.snapshot.iter().map(|manifest| manifest.segment_stats(SegmentKind::Snapshot));
        let deltas = self.deltas.iter().map(|manifest| manifest.segment_stats(SegmentKind::Delta));
        snapshot.chain(deltas).fold(0, |sum, stats| sum.saturating_add(stats.bytes))
    }
}

/// Returns `target` and the ancestors that are linked to it by deltas, the newest first.
fn delta_chain<'a>(target: &'a Manifest, history: &'a History) -> Vec<&'a Manifest> {
    let mut chain = vec![target];
    let mut child = target;
    while let Some(parent_id) = delta_parent(child)
        && parent_id.version < child.version
        && let Some(parent) = history.get(parent_id.version)
        && parent.id() == parent_id
    {
        chain.push(parent);
        child = parent;
    }
    chain
}

/// Returns the version that the manifest's delta applies to, if it has a delta.
fn delta_parent(manifest: &Manifest) -> Option<VersionId> {
    manifest.parent.filter(|_| manifest.delta.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Version, format::SegmentStats};

    fn id(version: u64, digest: u128) -> VersionId {
        VersionId { version: Version(version), digest: digest.into() }
    }

    /// Returns versions 1 to 5 with digests 10 to 50, deltas of 10 bytes, and snapshots at 1 and 4.
    fn history(snapshot_bytes: u64) -> History {
        let stats = |bytes| SegmentStats { segments: 1, bytes };
        (1..=5)
            .map(|n| Manifest {
                version: Version(n),
                digest: (u128::from(n) * 10).into(),
                parent: (n > 1).then(|| id(n - 1, u128::from(n - 1) * 10)),
                delta: (n > 1).then(|| stats(10)),
                snapshot: (n == 1 || n == 4).then(|| stats(snapshot_bytes)),
                ..Manifest::default()
            })
            .collect()
    }

    /// Returns the versions of the planned snapshot and of the planned deltas.
    fn steps(current: Option<VersionId>, history: &History) -> (Option<u64>, Vec<u64>) {
        let Plan::Load(path) = plan(current, history).unwrap() else { panic!("nothing to load") };
        let snapshot = path.snapshot.map(|manifest| manifest.version.0);
        let deltas = path.deltas.iter().map(|manifest| manifest.version.0).collect();
        (snapshot, deltas)
    }

    #[test]
    fn chooses_the_path_with_the_fewest_bytes() {
        assert_eq!(steps(None, &history(100)), (Some(4), vec![5]));
        assert_eq!(steps(Some(id(2, 20)), &history(100)), (None, vec![3, 4, 5]));
        assert_eq!(steps(Some(id(2, 20)), &history(15)), (Some(4), vec![5]));
    }

    #[test]
    fn matches_versions_by_digest_and_not_by_number() {
        assert_eq!(steps(Some(id(4, 99)), &history(100)), (Some(4), vec![5]));
        assert_eq!(steps(Some(id(1, 40)), &history(100)), (None, vec![5]));
        assert_eq!(steps(Some(id(1, 50)), &history(100)), (None, vec![]));
    }

    #[test]
    fn loads_only_versions_with_a_higher_number() {
        assert_eq!(plan(Some(id(5, 50)), &history(100)), Ok(Plan::UpToDate));
        assert_eq!(plan(Some(id(5, 99)), &history(100)), Ok(Plan::StoreIsBehind));
        assert_eq!(plan(Some(id(6, 60)), &history(100)), Ok(Plan::StoreIsBehind));
        assert_eq!(plan(Some(id(6, 60)), &History::default()), Ok(Plan::StoreIsBehind));
    }

    #[test]
    fn a_head_that_no_snapshot_leads_to_is_corrupt() {
        let only_head: History = history(100).manifests()[4..].iter().cloned().collect();
        assert!(matches!(plan(None, &only_head), Err(Error::Corrupt(_))));
    }
}
