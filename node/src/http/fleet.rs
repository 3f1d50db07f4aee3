//! Reads what the status page shows from the store. Behind a relay, it asks the upstream for that.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use serde_json::{Value, json};
use snapsync_common::{
    DatasetName, Error, History, Result, Version,
    overview::{Overview, VersionView},
    problems::CollectionFailure,
};
use tokio::time::timeout;

use crate::{Node, upstream::protocol::StoreRequest};

/// How long an overview is reused, so that many open pages do not add load to the store.
const OVERVIEW_CACHE_TTL: Duration = Duration::from_secs(1);
/// How long a read waits for the store.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the overview of `datasets`. An empty set stands for those that the node follows.
pub(super) async fn overview(node: &Node, mut datasets: BTreeSet<DatasetName>) -> Result<Value> {
    if datasets.is_empty() {
        datasets.clone_from(&node.state.config.datasets);
    }
    if let Some(upstreams) = &node.state.services.upstreams {
        return upstreams.forward(StoreRequest::Overview { datasets }).await;
    }
    let cached_read = node.state.http.overview.within(OVERVIEW_CACHE_TTL, read_overview(node));
    let mut overview = Overview::clone(&*read_from_store(node, cached_read).await?);
    overview.retain_datasets(|name| {
        node.follows(name.as_str()) && (datasets.is_empty() || datasets.contains(name))
    });
    Ok(json!(overview))
}

async fn read_overview(node: &Node) -> Result<Arc<Overview>> {
    let services = &node.state.services;
    let (Some(registry), Some(state_store)) = (&services.registry, &services.state_store) else {
        return Err(Error::Unavailable("This node cannot read the reports of other nodes".into()));
    };
    let mut overview =
        Overview::read(&*services.source, &**registry, &**state_store, services.clock.now())
            .await?;
    overview.add_collection_errors(&CollectionFailure::read_all(&**state_store).await?);
    Ok(Arc::new(overview))
}

/// Returns the versions of `dataset` that the store has.
pub(super) async fn history(node: &Node, dataset: DatasetName) -> Result<Value> {
    if let Some(upstreams) = &node.state.services.upstreams {
        return upstreams.forward(StoreRequest::History { dataset }).await;
    }
    let read = History::read(&*node.state.services.source, &dataset, Version(0));
    let history = read_from_store(node, read).await?;
    Ok(json!({ "dataset": dataset, "versions": VersionView::all(&history) }))
}

/// Runs `read` with a timeout. Fails at once if the last poll did not reach the store.
async fn read_from_store<T>(node: &Node, read: impl Future<Output = Result<T>>) -> Result<T> {
    if !node.state.store_reachable.load(Relaxed) {
        return Err(Error::Unavailable("Redis is unreachable".into()));
    }
    match timeout(STORE_TIMEOUT, read).await {
        Ok(result) => result,
        Err(_) => Err(Error::Unavailable("Redis is slow to answer".into())),
    }
}
