//! A collection that a guard has stopped. It sits in its own key, unnumbered, where no node looks.
//!
//! Its snapshot's segments have the indexes from 1 on. Its manifest is written last, at index 0.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use crate::{
    DatasetName, Error, LoadedVersion, NoCache, PageCache, Result,
    format::{Manifest, Segment, SegmentKind, archive, snapshot},
    store::VersionSource,
};

/// What describes the held collection, if there is one. Its `note` is the guard's objection.
pub async fn manifest(
    store: &dyn VersionSource,
    dataset: &DatasetName,
) -> Result<Option<Manifest>> {
    let stored = store.held_segment(dataset, 0).await?;
    stored.map(|bytes| archive::decode_manifest(&Segment::parse(bytes)?)).transpose()
}

/// The held collection, if there is one.
pub async fn load(
    store: &dyn VersionSource,
    dataset: &DatasetName,
) -> Result<Option<LoadedVersion>> {
    let Some(manifest) = manifest(store, dataset).await? else { return Ok(None) };
    let segments = stream::iter(1..=manifest.segment_stats(SegmentKind::Snapshot).segments).then(
        |index| async move {
            let stored = store.held_segment(dataset, index).await?;
            Segment::parse(stored.ok_or(Error::Corrupt("a held segment is missing".into()))?)
        },
    );
    let table =
        snapshot::read(segments.boxed(), &(Arc::new(NoCache) as Arc<dyn PageCache>)).await?;
    LoadedVersion::new(manifest, table).map(Some)
}
