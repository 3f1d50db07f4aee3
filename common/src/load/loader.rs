//! Reading a version out of a store.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use crate::{
    DatasetName, Error, LoadPath, NoCache, PageCache, PageTable, Result, Version, VersionId,
    format::{Manifest, Segment, SegmentKind, delta::Delta, snapshot},
    runtime::offload,
    store::VersionSource,
};

/// Segments requested at once. Redis copies each reply, so this bounds its memory per reader.
const READ_AHEAD: usize = 2;

/// A whole version in memory, checked against its manifest.
#[derive(Clone, Debug)]
pub struct LoadedVersion {
    manifest: Manifest,
    table: PageTable,
}

impl LoadedVersion {
    /// Pairs records with their manifest, if digest and count agree.
    pub fn new(manifest: Manifest, table: PageTable) -> Result<Self> {
        if (table.digest(), table.records()) == (manifest.digest, manifest.records) {
            Ok(Self { manifest, table })
        } else {
            let version = manifest.version;
            Err(Error::corrupt(format_args!("version {version} does not match its digest")))
        }
    }

    /// What describes the version.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Its records.
    pub fn table(&self) -> &PageTable {
        &self.table
    }

    /// Its number and digest.
    pub fn id(&self) -> VersionId {
        self.manifest.id()
    }
}

/// The end of a path, and what was passed on the way.
#[derive(Debug)]
pub struct LoadResult {
    /// The target version.
    pub content: LoadedVersion,
    /// The snapshot that the path began with, if it began with one.
    pub base: Option<PageTable>,
    /// The segments of the deltas that were applied.
    pub deltas: Vec<Segment>,
}

/// Follows `path`, building the new version beside `held`, for which the path was planned.
pub async fn load(
    store: &dyn VersionSource,
    dataset: &DatasetName,
    path: &LoadPath,
    held: Option<&PageTable>,
    cache: &Arc<dyn PageCache>,
) -> Result<LoadResult> {
    let base = match (&path.snapshot, held) {
        (Some(manifest), _) => {
            let manifests = std::slice::from_ref(manifest);
            snapshot::read(fetch(store, dataset, SegmentKind::Snapshot, manifests), cache).await?
        }
        (None, Some(held)) => held.clone(),
        (None, None) => return Err(Error::corrupt("a path starts nowhere")),
    };
    let deltas: Vec<_> =
        fetch(store, dataset, SegmentKind::Delta, &path.deltas).try_collect().await?;
    let table = apply(base.clone(), deltas.clone(), cache).await?;
    let base = path.snapshot.is_some().then_some(base);
    Ok(LoadResult { content: LoadedVersion::new(path.target.clone(), table)?, base, deltas })
}

/// Does the same as [`load`] without a page cache, for a reader that keeps one version at a time.
pub async fn load_uncached(
    source: &dyn VersionSource,
    dataset: &DatasetName,
    path: &LoadPath,
    current: Option<&PageTable>,
) -> Result<LoadedVersion> {
    let loaded = load(source, dataset, path, current, &NoCache::shared()).await?;
    Ok(loaded.content)
}

/// Merges the segments of consecutive deltas and applies them in one step.
pub async fn apply(
    base: PageTable,
    deltas: Vec<Segment>,
    cache: &Arc<dyn PageCache>,
) -> Result<PageTable> {
    if deltas.is_empty() {
        return Ok(base);
    }
    // A change of a few dozen bytes rewrites a page of a few thousand.
    let bytes: usize = deltas.iter().map(Segment::raw_len).sum();
    let work = bytes + bytes.saturating_mul(64).min(base.raw_bytes() as usize);
    let cache = cache.clone();
    offload(work, move || base.apply(&Delta::decode(&deltas)?.changes()?, &*cache)).await
}

/// The segments of one kind that `manifests` list, in order.
fn fetch<'a>(
    store: &'a dyn VersionSource,
    dataset: &'a DatasetName,
    kind: SegmentKind,
    manifests: &[Manifest],
) -> impl Stream<Item = Result<Segment>> + Send + 'a {
    let runs: Vec<_> =
        manifests.iter().map(|m| (m.version, m.segment_stats(kind).segments)).collect();
    // A stream's deltas are many and tiny, and would otherwise cost a round trip for every two.
    let largest = manifests.iter().map(|m| m.segment_stats(kind).bytes).max().unwrap_or(0).max(1);
    let read_ahead = (Segment::TARGET / largest as usize).clamp(READ_AHEAD, 64);
    let places = |(version, segments)| (0..segments).map(move |position| (version, position));
    stream::iter(runs.into_iter().flat_map(places))
        .map(move |(version, position)| fetch_one(store, dataset, kind, version, position))
        .buffered(read_ahead)
        .boxed()
}

async fn fetch_one(
    store: &dyn VersionSource,
    dataset: &DatasetName,
    kind: SegmentKind,
    version: Version,
    position: u32,
) -> Result<Segment> {
    let stored = store.segment(dataset, kind, version, position).await?;
    let segment = stored.map(Segment::parse).transpose()?;
    segment
        .filter(|s| (s.kind(), s.version(), s.position()) == (kind, version, position))
        .ok_or_else(|| {
            let kind = kind.name();
            Error::corrupt(format_args!(
                "segment {position} of the {kind} of version {version} is missing"
            ))
        })
}
