//! The status page, and the two routes that supply its data.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed};

use axum::{
    Json,
    extract::State,
    http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use snapsync_common::DatasetName;

use super::probes;
use crate::{
    Node, Unserved,
    http::{ApiError, fleet, params::Params},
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

pub(in crate::http) async fn page() -> Response {
    let headers =
        [(CONTENT_TYPE, "text/html; charset=utf-8"), (CONTENT_SECURITY_POLICY, PAGE_POLICY)];
    (headers, PAGE_HTML).into_response()
}

/// Returns what this node serves, and an overview of its datasets if the store can be read.
pub(in crate::http) async fn status(State(node): State<Node>) -> Json<Value> {
    let overview = fleet::overview(&node, BTreeSet::new()).await;
    Json(json!({
        "name": node.state.name,
        "ready": node.is_ready(),
        "connected": node.state.store_reachable.load(Relaxed),
        "served": probes::served_datasets(&node),
        "overview": overview.as_ref().ok(),
        "error": overview.as_ref().err().map(ToString::to_string),
    }))
}

/// Returns the versions of a dataset that the store has.
pub(in crate::http) async fn history(
    State(node): State<Node>,
    Params(dataset, _): Params<DatasetName>,
) -> Result<Json<Value>, ApiError> {
    if !node.follows(dataset.as_str()) {
        return Err(ApiError::unserved(&node, dataset.as_str(), &Unserved::NotFollowed));
    }
    fleet::history(&node, dataset).await.map(Json).map_err(ApiError::no_redis)
}
