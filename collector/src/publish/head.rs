//! Getting the head's records, and making sure that a starting node could get them too.

use std::sync::Arc;

use snapsync_common::{
    DatasetName, Error, History, LoadPath, LoadedVersion, NoCache, PageCache, Plan, Result,
    format::{Manifest, SegmentKind},
    load, plan,
    store::VersionStore,
};

/// The head, reached from `held` as a node would. `None` if the store has nothing as new as `held`.
///
/// `afresh` loads it as a starting node would, which finds a corrupt segment too.
pub(super) async fn load(
    store: &dyn VersionStore,
    dataset: &DatasetName,
    history: &History,
    held: Option<&LoadedVersion>,
    afresh: bool,
) -> Result<Option<LoadedVersion>> {
    let (Some(head), false) =
        (history.head()?, plan(held.map(LoadedVersion::id), history)? == Plan::StoreIsBehind)
    else {
        return Ok(None);
    };
    let from_nothing = LoadPath::to(head, None, history)?;
    verify_presence(store, dataset, &from_nothing).await?;
    let cache: Arc<dyn PageCache> = Arc::new(NoCache);
    if let Some(held) = held.filter(|_| !afresh) {
        let path = LoadPath::to(head, Some(held.id().digest), history)?;
        match load::load(store, dataset, &path, Some(held.table()), &cache).await {
            // A delta that only this reader needs may be broken.
            Err(Error::Corrupt(_)) if path != from_nothing => {}
            loaded => return Ok(Some(loaded?.content)),
        }
    }
    Ok(Some(load::load(store, dataset, &from_nothing, None, &cache).await?.content))
}

/// Counts the segments that lead to the head, which finds an evicted key without a download.
async fn verify_presence(
    store: &dyn VersionStore,
    dataset: &DatasetName,
    path: &LoadPath,
) -> Result<()> {
    for (kind, manifests) in
        [(SegmentKind::Snapshot, path.snapshot.as_slice()), (SegmentKind::Delta, &path.deltas)]
    {
        let (Some(first), Some(last)) = (manifests.first(), manifests.last()) else { continue };
        let listed = manifests
            .iter()
            .map(|manifest: &Manifest| u64::from(manifest.segment_stats(kind).segments));
        if store.count_segments(dataset, kind, first.version..=last.version).await?
            != listed.sum::<u64>()
        {
            return Err(Error::Corrupt(format!("{} segments are missing", kind.name())));
        }
    }
    Ok(())
}
