//! Loads the head from the store, and checks that a starting node could load it too.

use snapsync_common::{
    DatasetName, Error, History, LoadPath, LoadedVersion, Plan, Result,
    format::{Manifest, SegmentKind},
    load::load_uncached,
    plan,
    store::VersionStore,
};

/// What the store has of one dataset.
pub(super) struct StoredVersions {
    pub(super) history: History,
    /// The head, or `None` if it is missing, corrupt, or behind the publisher's current version.
    pub(super) head: Option<LoadedVersion>,
}

/// Loads the head as a node would, reusing the records of `current`. Returns `None` if the store
/// has neither `current` nor a newer version.
///
/// With `must_reload`, it downloads everything as a starting node would, which also finds a corrupt
/// segment.
pub(super) async fn load_head(
    store: &dyn VersionStore,
    dataset: &DatasetName,
    history: &History,
    current: Option<&LoadedVersion>,
    must_reload: bool,
) -> Result<Option<LoadedVersion>> {
    let Some(head) = history.head()? else { return Ok(None) };
    if plan(current.map(LoadedVersion::id), history)? == Plan::StoreIsBehind {
        return Ok(None);
    }

    let startup_path = LoadPath::to(head, None, history)?;
    let snapshot = startup_path.snapshot.as_slice();
    check_segments_exist(store, dataset, SegmentKind::Snapshot, snapshot).await?;
    check_segments_exist(store, dataset, SegmentKind::Delta, &startup_path.deltas).await?;

    if !must_reload && let Some(current) = current {
        let path = LoadPath::to(head, Some(current.id().digest), history)?;
        match load_uncached(store, dataset, &path, Some(current.table())).await {
            Ok(head) => return Ok(Some(head)),
            // The corrupt delta may be one that a starting node does not need, so try its path too.
            Err(Error::Corrupt(_)) if path != startup_path => {}
            Err(error) => return Err(error),
        }
    }
    let head = load_uncached(store, dataset, &startup_path, None).await?;
    Ok(Some(head))
}

/// Checks that the store has as many segments of one kind as `manifests` list. This finds an
/// evicted key without a download.
async fn check_segments_exist(
    store: &dyn VersionStore,
    dataset: &DatasetName,
    kind: SegmentKind,
    manifests: &[Manifest],
) -> Result<()> {
    let (Some(first), Some(last)) = (manifests.first(), manifests.last()) else { return Ok(()) };
    let expected: u64 =
        manifests.iter().map(|manifest| u64::from(manifest.segment_stats(kind).segments)).sum();
    let stored = store.count_segments(dataset, kind, first.version..=last.version).await?;
    if stored != expected {
        return Err(Error::Corrupt(format!("{} segments are missing", kind.name())));
    }
    Ok(())
}
