//! What other nodes and collectors ask for when Redis has lost data.

use axum::{
    body::Body,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::TryStreamExt;
use snapsync_common::format::Document;

use super::{ApiError, error::unserved, params::Params};
use crate::{Node, Unserved};

pub(super) async fn report(
    State(node): State<Node>,
    Params(namespace, _): Params<String>,
) -> Result<Response, ApiError> {
    require_namespace(&node, &namespace)?;
    Ok(([(CONTENT_TYPE, "application/json")], node.report().encode()).into_response())
}

pub(super) async fn copy(
    State(node): State<Node>,
    Params((namespace, dataset), _): Params<(String, String)>,
) -> Result<Body, ApiError> {
    require_namespace(&node, &namespace)?;
    let segments = node.copy(&dataset);
    let segments = segments.ok_or_else(|| unserved(&node, &dataset, &Unserved::NotHeld))?;
    let permit = node.0.http.copies.clone().try_acquire_owned();
    let permit = permit.map_err(|_| ApiError::busy("this node is sending other copies"))?;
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
