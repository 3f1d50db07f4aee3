//! The status page, and the two routes that supply its data.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Json,
    extract::State,
    http::{
        StatusCode,
        header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use snapsync_common::{
    DatasetName, Error, History, Result, Version,
    overview::{Overview, VersionView},
    problems::CollectionFailure,
};
use tokio::time::timeout;

use super::probes;
use crate::{
    Node, Unserved,
    http::{ApiError, params::Params},
};

const PAGE_HTML: &str = concat!(
    "<!doctype html><html lang=\"en\">",
    include_str!("../page/page.html"),
    "<style>",
    include_str!("../page/page.css"),
    "</style>",
    "<script type=\"module\">",
    include_str!("../page/page.js"),
    "</script>",
);
/// The content security policy. The page loads nothing from other servers, and no string can
/// become markup.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";
/// How long an overview is reused, so that many open pages do not add load to the store.
const OVERVIEW_CACHE_TTL: Duration = Duration::from_secs(1);
/// How long these routes wait for the store.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);

pub(in crate::http) async fn page() -> Response {
    let headers =
        [(CONTENT_TYPE, "text/html; charset=utf-8"), (CONTENT_SECURITY_POLICY, PAGE_POLICY)];
    (headers, PAGE_HTML).into_response()
}

/// Returns what this node serves, and an overview of its datasets if the store can be read.
pub(in crate::http) async fn status(State(node): State<Node>) -> Json<Value> {
    let cached_read = node.state.http.overview.within(OVERVIEW_CACHE_TTL, read_overview(&node));
    let overview = read_from_store(&node, cached_read).await;
    Json(json!({
        "name": node.state.name,
        "ready": node.is_ready(),
        "served": probes::served_datasets(&node),
        "overview": overview.as_deref().ok(),
        "error": overview.err().map(|error| error.to_string()),
    }))
}

async fn read_overview(node: &Node) -> Result<Arc<Overview>> {
    let services = &node.state.services;
    let Some(registry) = &services.registry else {
        return Err(Error::Unavailable("This node cannot read the reports of other nodes".into()));
    };
    let mut overview = Overview::read(&*services.source, &**registry, services.clock.now()).await?;
    if let Some(state_store) = &services.state_store {
        overview.add_collection_errors(&CollectionFailure::read_all(&**state_store).await?);
    }
    overview.datasets.retain(|name, _| node.follows(name.as_str()));
    for other_node in &mut overview.nodes {
        other_node.datasets.retain(|name, _| node.follows(name.as_str()));
    }
    for client in &mut overview.clients {
        client.datasets.retain(|name, _| node.follows(name.as_str()));
    }
    overview.clients.retain(|client| !client.datasets.is_empty());
    Ok(Arc::new(overview))
}

/// Returns the versions of a dataset that the store has.
pub(in crate::http) async fn history(
    State(node): State<Node>,
    Params(dataset, _): Params<DatasetName>,
) -> Result<Json<Value>, ApiError> {
    if !node.follows(dataset.as_str()) {
        return Err(ApiError::unserved(&node, dataset.as_str(), &Unserved::NotFollowed));
    }
    let read = History::read(&*node.state.services.source, &dataset, Version(0));
    let history = read_from_store(&node, read).await.map_err(|error| {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_redis", error.to_string())
    })?;
    Ok(Json(json!({ "dataset": dataset, "versions": VersionView::all(&history) })))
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
