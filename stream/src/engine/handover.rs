//! Ends the reindexes whose aliases have moved, before a leader opens its routes.
//!
//! The route takes over the state of the second route that has filled the new index. It then goes
//! on writing that index through the alias, with no resync.

use snapsync_common::store::Lease;

use crate::{
    config::Name,
    error::Result,
    model::ColumnsSnapshot,
    state::{Checkpoint, DeadLetter, ReindexState, Reindexes, StateEntry, StreamStore},
};

/// Returns the reindexes that are still running. Each step is safe to repeat after a crash.
pub(super) async fn finish_moved_reindexes(
    store: &StreamStore,
    lease: &Lease,
) -> Result<Reindexes> {
    let mut reindexes = store.read::<ReindexState>().await?;
    let moved: Vec<_> = reindexes.extract_if(.., |_, reindex| reindex.has_moved).collect();
    for (route, reindex) in moved {
        rename_entry::<ColumnsSnapshot>(store, lease, &reindex.route, &route).await?;
        rename_entry::<Checkpoint>(store, lease, &reindex.route, &route).await?;
        for (id, dead_letter) in store.read::<DeadLetter>().await? {
            if dead_letter.route.as_ref() == Some(&reindex.route) {
                let renamed = DeadLetter { route: route.parse().ok(), ..dead_letter };
                store.write(Some(lease), [(renamed.id(), Some(renamed)), (id, None)]).await?;
            }
        }
        store.write::<ReindexState>(Some(lease), [(route, None)]).await?;
    }
    Ok(reindexes)
}

/// Replaces the entry `to` with the entry `from` in one step, if that exists.
async fn rename_entry<T: StateEntry>(
    store: &StreamStore,
    lease: &Lease,
    from: &Name,
    to: &str,
) -> Result<()> {
    if let Some(entry) = store.read::<T>().await?.remove(from.as_str()) {
        store.write(Some(lease), [(to.into(), Some(entry)), (from.to_string(), None)]).await?;
    }
    Ok(())
}
