//! The status page, and the two routes from which it gets its data.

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
};
use tokio::time::timeout;

use super::{ApiError, error::unserved, params::Params, probes};
use crate::{Node, Unserved};

const PAGE: &str = concat!(
    "<!doctype html><html lang=\"en\">",
    include_str!("page/page.html"),
    "<style>",
    include_str!("page/page.css"),
    "</style>",
    "<script type=\"module\">",
    include_str!("page/page.js"),
    "</script>",
);
/// Nothing is loaded from outside, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
                      connect-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'";
/// However many pages are open, the store is read this often at most.
const FRESH: Duration = Duration::from_secs(1);
/// How long the page waits for the store.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) async fn page() -> Response {
    ([(CONTENT_TYPE, "text/html; charset=utf-8"), (CONTENT_SECURITY_POLICY, POLICY)], PAGE)
        .into_response()
}

pub(super) async fn status(State(node): State<Node>) -> Json<Value> {
    let read = async {
        Overview::read(&*node.0.store, &*node.0.store, node.0.clock.now()).await.map(Arc::new)
    };
    let overview = from_store(&node, node.0.http.overview.within(FRESH, read)).await;
    Json(json!({
        "name": node.0.name,
        "ready": node.is_ready(),
        "served": probes::served(&node),
        "overview": overview.as_deref().ok(),
        "error": overview.err().map(|error| error.to_string()),
    }))
}

pub(super) async fn history(
    State(node): State<Node>,
    Params(dataset, _): Params<DatasetName>,
) -> Result<Json<Value>, ApiError> {
    if !node.follows(dataset.as_str()) {
        return Err(unserved(&node, dataset.as_str(), &Unserved::NotFollowed));
    }
    let history = from_store(&node, History::read(&*node.0.store, &dataset, Version(0))).await;
    let history = history.map_err(|error| {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_redis", error.to_string())
    })?;
    Ok(Json(json!({ "dataset": dataset, "versions": VersionView::all(&history) })))
}

async fn from_store<T>(node: &Node, read: impl Future<Output = Result<T>>) -> Result<T> {
    if !node.0.store_reachable.load(Relaxed) {
        return Err(Error::Unavailable("Redis is unreachable".into()));
    }
    timeout(PATIENCE, read)
        .await
        .unwrap_or(Err(Error::Unavailable("Redis is slow to answer".into())))
}
