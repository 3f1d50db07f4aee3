//! The routes that other nodes and collectors use when Redis has lost data.

use axum::{
    body::Body,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::TryStreamExt;
use snapsync_common::format::Document;

use crate::{
    Node, Unserved,
    http::{ApiError, params::Params},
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

fn require_namespace(node: &Node, namespace: &str) -> Result<(), ApiError> {
    if node.state.services.source.namespace().as_str() == namespace {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::NOT_FOUND, "not_followed", "this node is in another namespace"))
}
