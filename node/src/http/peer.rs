//! What other nodes and collectors ask for when Redis has lost data.

use axum::{
    body::Body,
    extract::{Path, State, rejection::PathRejection},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::TryStreamExt;
use snapsync_common::format::Document;

use super::ApiError;
use crate::Node;

pub(super) async fn report(
    State(node): State<Node>,
    namespace: Result<Path<String>, PathRejection>,
) -> Result<Response, ApiError> {
    require_namespace(&node, &namespace?)?;
    Ok(([(CONTENT_TYPE, "application/json")], node.report().encode()).into_response())
}

pub(super) async fn copy(
    State(node): State<Node>,
    path: Result<Path<(String, String)>, PathRejection>,
) -> Result<Body, ApiError> {
    let Path((namespace, dataset)) = path?;
    require_namespace(&node, &namespace)?;
    let unavailable = |code, message| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, code, message);
    let segments = node.copy(&dataset);
    let segments = segments.ok_or_else(|| unavailable("not_held", "this node has no such copy"))?;
    let permit = node.0.copies.clone().try_acquire_owned();
    let permit = permit.map_err(|_| unavailable("busy", "this node is sending other copies"))?;
    Ok(Body::from_stream(segments.map_ok(move |segment| {
        let _until_the_end = &permit;
        segment.bytes().clone()
    })))
}

fn require_namespace(node: &Node, namespace: &str) -> Result<(), ApiError> {
    if node.0.store.namespace().as_str() == namespace {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::NOT_FOUND, "not_followed", "this node is in another namespace"))
}
