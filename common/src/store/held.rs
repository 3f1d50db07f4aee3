//! Reads a collection that a guard has stopped.
//!
//! A held collection has no version number, and is stored under its own key, which nodes never
//! load. The segments of its snapshot have the indexes from 1 on. Its manifest is written last.

use futures_util::{StreamExt, stream};

use super::VersionSource;
use crate::{
    DatasetName, Error, LoadedVersion, NoCache, Result,
    format::{Manifest, Segment, SegmentKind, archive, snapshot},
};

const MANIFEST_INDEX: u32 = 0;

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
