//! Reads a collection that a guard has stopped.
//!
//! A held collection has no version number, and is stored under its own key, which nodes never
//! load. The segments of its snapshot have the indexes from 1 on. Its manifest is written last.

use futures_util::{StreamExt, stream};

use super::VersionSource;
use crate::{
    DatasetName, Error, LoadedVersion, NoCache, Result, Timestamp, VersionId,
    format::{DatasetReport, Manifest, Segment, SegmentKind, archive, snapshot},
};

const MANIFEST_INDEX: u32 = 0;

/// A version that is known from its manifest or from a node's report.
#[derive(Clone, Copy, Debug)]
pub struct KnownVersion {
    /// The version's number and digest.
    pub id: VersionId,
    /// When the source was last seen to have its records.
    pub checked: Timestamp,
}

/// Returns the versions that `manifests` describe, and those that `reports` say are served.
pub fn known_versions<'a>(
    manifests: &[Manifest],
    reports: impl Iterator<Item = &'a DatasetReport>,
) -> Vec<KnownVersion> {
    let stored = manifests
        .iter()
        .map(|manifest| KnownVersion { id: manifest.id(), checked: manifest.checked });
    let served = reports
        .filter_map(|report| Some(KnownVersion { id: report.serving?, checked: report.checked }));
    stored.chain(served).collect()
}

/// Returns true if other records were published, or found in the source, after `held` was stored.
///
/// Either event deletes a held collection, but an old dump or a failover can bring it back.
pub fn is_obsolete(held: &Manifest, known: &[KnownVersion]) -> bool {
    let replaces_parent = |id: VersionId| {
        held.parent.is_some_and(|parent| id.version > parent.version && id.digest != parent.digest)
    };
    known.iter().any(|known| known.checked > held.time || replaces_parent(known.id))
}

/// Reads the manifest of the held collection, if there is one. Its `note` says why it is held.
pub async fn manifest(
    store: &dyn VersionSource,
    dataset: &DatasetName,
) -> Result<Option<Manifest>> {
    let Some(bytes) = store.held_segment(dataset, MANIFEST_INDEX).await? else { return Ok(None) };
    let segment = Segment::parse(bytes)?;
    archive::decode_manifest(&segment).map(Some)
}

/// Loads the held collection, if there is one.
pub async fn load(
    store: &dyn VersionSource,
    dataset: &DatasetName,
) -> Result<Option<LoadedVersion>> {
    let Some(manifest) = manifest(store, dataset).await? else { return Ok(None) };
    let count = manifest.segment_stats(SegmentKind::Snapshot).segments;
    let segments = stream::iter(1..=count).then(|index| read_segment(store, dataset, index));
    let table = snapshot::read(segments.boxed(), &NoCache::shared()).await?;
    LoadedVersion::new(manifest, table).map(Some)
}

async fn read_segment(
    store: &dyn VersionSource,
    dataset: &DatasetName,
    index: u32,
) -> Result<Segment> {
    match store.held_segment(dataset, index).await? {
        Some(bytes) => Segment::parse(bytes),
        None => Err(Error::corrupt("a held segment is missing")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Version;

    fn id(version: u64, digest: u128) -> VersionId {
        VersionId { version: Version(version), digest: digest.into() }
    }

    #[test]
    fn a_held_collection_outlasts_a_pause_but_no_publish_rollback_or_later_check() {
        let held =
            Manifest { parent: Some(id(5, 50)), time: Timestamp(100), ..Manifest::default() };
        let is_obsolete_after =
            |id, checked| is_obsolete(&held, &[KnownVersion { id, checked: Timestamp(checked) }]);
        assert!(!is_obsolete_after(id(4, 40), 80), "an earlier version");
        assert!(!is_obsolete_after(id(6, 50), 100), "a pause");
        assert!(is_obsolete_after(id(6, 60), 101), "a publish");
        assert!(is_obsolete_after(id(6, 40), 80), "a rollback");
        assert!(is_obsolete_after(id(5, 50), 101), "a source that is good again");
    }
}
