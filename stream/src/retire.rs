//! Removes what a stream keeps in its database and in the store, once it is no longer needed.

use snapsync_common::store::Lease;

use crate::{
    Error,
    config::{Name, StreamConfig},
    context::StreamContext,
    error::Result,
    model::ColumnsSnapshot,
    sources,
    state::{Checkpoint, StateEntry, StreamStatus, StreamStore, status_store},
};

/// Drops a stream's replication slot and publication, and forgets its checkpoints and its status.
///
/// It leaves the targets and the dead letters alone. Returns a sentence for each step, and fails
/// while the stream runs.
pub async fn retire(
    context: &StreamContext,
    stream: &Name,
    config: &StreamConfig,
) -> Result<Vec<String>> {
    let stream_store = StreamStore::for_stream(context, stream);
    let lease = stream_store.lease();
    if !stream_store.store.acquire(&lease).await? {
        return Err(Error::Blocked(format!(
            "{stream} is running, or was until a few seconds ago: stop all its processes first"
        )));
    }
    let remove = async {
        let mut steps = sources::build(context, stream, config)?.changes.retire().await?;
        remove_all::<Checkpoint>(&stream_store, &lease).await?;
        remove_all::<ColumnsSnapshot>(&stream_store, &lease).await?;
        status_store(context).write::<StreamStatus>(None, [(stream.to_string(), None)]).await?;
        steps.push("removed its checkpoints and its status".into());
        Ok(steps)
    };
    let result = remove.await;
    // If the release fails, the lease expires by itself.
    let _ = stream_store.store.release(&lease).await;
    result
}

async fn remove_all<T: StateEntry>(stream_store: &StreamStore, lease: &Lease) -> Result<()> {
    let removals = stream_store.read::<T>().await?.into_keys().map(|name| (name, None));
    Ok(stream_store.write::<T>(Some(lease), removals).await?)
}
