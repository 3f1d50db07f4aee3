//! Getting the head's records, and making sure that a starting node could get them too.

use std::sync::Arc;

use snapsync_common::{
    Content, DatasetName, Error, History, NoCache, PageCache, Plan, Result, Route,
    format::{Kind, Manifest},
    load, plan,
    store::Store,
};

/// The head, reached from `held` as a node would. `None` if the store has nothing as new as `held`.
pub(super) async fn load(
    store: &dyn Store,
    dataset: &DatasetName,
    history: &History,
    held: Option<&Content>,
) -> Result<Option<Content>> {
    let route = match plan(held.map(Content::stamp), history)? {
        Plan::StoreIsBehind => return Ok(None),
        Plan::UpToDate => None,
        Plan::Load(route) => Some(route),
    };
    verify_presence(store, dataset, history).await?;
    let Some(route) = route else { return Ok(held.cloned()) };
    let cache: Arc<dyn PageCache> = Arc::new(NoCache);
    Ok(Some(load::load(store, dataset, &route, held.map(Content::table), &cache).await?.content))
}

/// Counts the segments that lead to the head, which finds an evicted key without a download.
pub(super) async fn verify_presence(
    store: &dyn Store,
    dataset: &DatasetName,
    history: &History,
) -> Result<()> {
    let Some(head) = history.head()? else { return Ok(()) };
    let route = Route::to(head, None, history)?;
    for (kind, manifests) in
        [(Kind::Snapshot, route.snapshot.as_slice()), (Kind::Delta, &route.deltas)]
    {
        let (Some(first), Some(last)) = (manifests.first(), manifests.last()) else { continue };
        let listed =
            manifests.iter().map(|manifest: &Manifest| u64::from(manifest.run(kind).segments));
        if store.count(dataset, kind, first.version..=last.version).await? != listed.sum::<u64>() {
            return Err(Error::Damaged(format!("{} segments are missing", kind.name())));
        }
    }
    Ok(())
}
