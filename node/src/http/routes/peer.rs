//! The routes for other nodes and collectors: to copy what Redis has lost, and to follow this node.

use axum::{
    body::{Body, HttpBody, to_bytes},
    extract::State,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::TryStreamExt;
use snapsync_common::format::Document;

use crate::{
    Node, Unserved,
    http::{ApiError, access::Access, params::Params, relay},
};

/// Returns the node's report.
pub(in crate::http) async fn report(
    State(node): State<Node>,
    Params(namespace, _): Params<String>,
) -> Result<Response, ApiError> {
    require_namespace(&node, &namespace)?;
    Ok(([(CONTENT_TYPE, "application/json")], node.report().encode()).into_response())
}

/// Streams the current version of a dataset as an archive.
pub(in crate::http) async fn copy(
    State(node): State<Node>,
    Params((namespace, dataset), _): Params<(String, String)>,
) -> Result<Body, ApiError> {
    require_namespace(&node, &namespace)?;
    let Some(segments) = node.copy(&dataset) else {
        return Err(ApiError::unserved(&node, &dataset, &Unserved::NotHeld));
    };
    let Ok(permit) = node.state.http.copy_permits.clone().try_acquire_owned() else {
        return Err(ApiError::busy("this node is sending other copies"));
    };
    let chunks = segments.map_ok(move |segment| {
        // This moves the permit into the closure, so it is released only with the response body.
        let _permit = &permit;
        segment.bytes().clone()
    });
    Ok(Body::from_stream(chunks))
}

/// Answers a request of a node that follows this one.
pub(in crate::http) async fn follow(
    State(node): State<Node>,
    Params(namespace, _): Params<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<Bytes, ApiError> {
    require_namespace(&node, &namespace)?;
    let access = Access::of(&node.state.config, &headers).ok_or_else(ApiError::unauthorized)?;
    let limit = relay::max_report_bytes(access);
    let too_large = || {
        ApiError::too_large(format!("the request is cut short, or larger than {} MiB", limit >> 20))
    };
    let size = body.size_hint().exact().map_or(limit, |size| size as usize);
    if size > limit {
        return Err(too_large());
    }
    let _reservation = node.state.http.memory_budget.reserve(size)?;
    let request = to_bytes(body, limit).await.map_err(|_| too_large())?;
    relay::answer(&node, access, request).await
}

fn require_namespace(node: &Node, namespace: &str) -> Result<(), ApiError> {
    if node.state.services.source.namespace().as_str() == namespace {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::NOT_FOUND, "not_followed", "this node is in another namespace"))
}
