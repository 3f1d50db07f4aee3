//! Reads the segments of a [`LoadPath`] from a store, and builds the version from them.

use std::{slice, sync::Arc};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use crate::{
    DatasetName, Error, KeyHash, LoadPath, LoadedVersion, NoCache, PageCache, PageTable, Result,
    Version,
    format::{Manifest, Rollout, Segment, SegmentKind, SegmentStats, delta, snapshot},
    store::VersionSource,
};

/// How many full-size segments are requested at once. Redis copies each reply, so this limits the
/// memory that it needs for one reader.
const MIN_READ_AHEAD: usize = 2;
/// How many segments are requested at once if they are all very small.
const MAX_READ_AHEAD: usize = 64;
/// Segments above this size have large records, and are requested one at a time.
const LARGE_SEGMENT_BYTES: u64 = 2 * Segment::TARGET_BODY_BYTES as u64;
/// The memory that the load of a snapshot needs beyond its buffers, in segments of the mean size.
/// The allocator keeps freed buffers for each thread, and the largest segment is a few times larger
/// than the mean.
const RETAINED_SEGMENTS: u64 = 8;

/// A version that was loaded, and the parts that it was built from.
#[derive(Debug)]
pub struct LoadResult {
    /// The target version of the path.
    pub version: LoadedVersion,
    /// The records of the snapshot that the path began with, if it began with one.
    pub base: Option<PageTable>,
    /// The segments of the deltas that were applied.
    pub deltas: Vec<Segment>,
    /// The hashes of the keys that those deltas name.
    pub changed_keys: Vec<KeyHash>,
}

/// Loads the target of `path`. `current` is the table that the path was planned for.
///
/// The new version is built beside `current`, which does not change.
pub async fn load(
    source: &dyn VersionSource,
    dataset: &DatasetName,
    path: &LoadPath,
    current: Option<&PageTable>,
    cache: &Arc<dyn PageCache>,
) -> Result<LoadResult> {
    let base = match (&path.snapshot, current) {
        (Some(manifest), _) => {
            let _scratch = cache.reserve_scratch(retained_bytes(manifest) as usize)?;
            let manifests = slice::from_ref(manifest);
            let segments = fetch_segments(source, dataset, SegmentKind::Snapshot, manifests);
            snapshot::read(segments, cache).await?
        }
        (None, Some(current)) => current.clone(),
        (None, None) => {
            return Err(Error::corrupt("there is no snapshot or current version to start from"));
        }
    };
    let stored_sizes =
        path.deltas.iter().map(|delta| delta.segment_stats(SegmentKind::Delta).bytes);
    let _scratch = cache.reserve_scratch(stored_sizes.sum::<u64>() as usize)?;
    let deltas: Vec<_> =
        fetch_segments(source, dataset, SegmentKind::Delta, &path.deltas).try_collect().await?;
    let (table, changed_keys) = delta::apply(base.clone(), deltas.clone(), cache).await?;
    let version = LoadedVersion::new(path.target.clone(), table)?;
    Ok(LoadResult { version, base: path.snapshot.is_some().then_some(base), deltas, changed_keys })
}

/// Does the same as [`load`] without a page cache, for a reader that keeps one version at a time.
pub async fn load_uncached(
    source: &dyn VersionSource,
    dataset: &DatasetName,
    path: &LoadPath,
    current: Option<&PageTable>,
) -> Result<LoadedVersion> {
    let loaded = load(source, dataset, path, current, &NoCache::shared()).await?;
    Ok(loaded.version)
}

/// Loads the staged version of `rollout`, beside the `stable` records that its delta applies to.
pub async fn load_staged(
    source: &dyn VersionSource,
    dataset: &DatasetName,
    rollout: &Rollout,
    stable: &PageTable,
    cache: &Arc<dyn PageCache>,
) -> Result<LoadedVersion> {
    let kind = SegmentKind::Staged;
    let _scratch = cache.reserve_scratch(rollout.staged.segment_stats(kind).bytes as usize)?;
    let as_stored = Manifest { version: rollout.first_version, ..rollout.staged.clone() };
    let segments = fetch_segments(source, dataset, kind, &[as_stored]).try_collect().await?;
    let (table, _) = delta::apply(stable.clone(), segments, cache).await?;
    LoadedVersion::new(rollout.staged.clone(), table)
}

/// Estimates the memory that freed buffers take during the load of a snapshot with large records.
fn retained_bytes(snapshot: &Manifest) -> u64 {
    let stats = snapshot.segment_stats(SegmentKind::Snapshot);
    if has_large_segments(stats) {
        stats.bytes.min(RETAINED_SEGMENTS * stats.bytes / u64::from(stats.segments))
    } else {
        0
    }
}

fn has_large_segments(stats: SegmentStats) -> bool {
    stats.bytes.checked_div(stats.segments.into()).is_some_and(|mean| mean > LARGE_SEGMENT_BYTES)
}

/// Fetches the segments of one kind that `manifests` list, in order.
fn fetch_segments<'a>(
    source: &'a dyn VersionSource,
    dataset: &'a DatasetName,
    kind: SegmentKind,
    manifests: &[Manifest],
) -> impl Stream<Item = Result<Segment>> + Send + 'a {
    let segment_counts: Vec<_> = manifests
        .iter()
        .map(|manifest| (manifest.version, manifest.segment_stats(kind).segments))
        .collect();
    let positions = segment_counts
        .into_iter()
        .flat_map(|(version, count)| (0..count).map(move |position| (version, position)));
    stream::iter(positions)
        .map(move |(version, position)| fetch_segment(source, dataset, kind, version, position))
        .buffered(read_ahead(kind, manifests))
        .boxed()
}

/// Returns how many segments to request at once.
///
/// Small segments are requested in larger numbers. A stream publishes many tiny deltas, which would
/// otherwise cost one round trip for every two.
fn read_ahead(kind: SegmentKind, manifests: &[Manifest]) -> usize {
    if manifests.iter().any(|manifest| has_large_segments(manifest.segment_stats(kind))) {
        return 1;
    }
    let sizes = manifests.iter().map(|manifest| manifest.segment_stats(kind).bytes);
    let largest = sizes.max().unwrap_or(0).max(1) as usize;
    (Segment::TARGET_BODY_BYTES / largest).clamp(MIN_READ_AHEAD, MAX_READ_AHEAD)
}

async fn fetch_segment(
    source: &dyn VersionSource,
    dataset: &DatasetName,
    kind: SegmentKind,
    version: Version,
    position: u32,
) -> Result<Segment> {
    if let Some(bytes) = source.segment(dataset, kind, version, position).await? {
        let segment = Segment::parse(bytes)?;
        // The store finds a segment by its rank, so it returns a later one if any is missing.
        if segment.kind() == kind && segment.version() == version && segment.position() == position
        {
            return Ok(segment);
        }
    }
    let kind = kind.name();
    Err(Error::corrupt(format_args!(
        "segment {position} of the {kind} of version {version} is missing"
    )))
}
