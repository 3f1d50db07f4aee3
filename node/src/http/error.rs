use std::sync::Arc;

use axum::{
    Json,
    extract::rejection::{PathRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;
use snapsync_common::Version;

use super::VERSION_HEADER;
use crate::{Node, Snapshot, Unserved};

/// How many of the datasets that a node holds an error names.
const LISTED_DATASETS: usize = 50;

/// An answer of the form `{"error": {"code", "message"}}`.
#[derive(Debug)]
pub(super) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    version: Option<Version>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), version: None }
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    pub(super) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    /// That a key is absent is an answer too, so it names its version.
    pub(super) fn no_such_record(version: Version) -> Self {
        let error = Self::new(StatusCode::NOT_FOUND, "no_such_record", "no record has this key");
        Self { version: Some(version), ..error }
    }
}

/// The version that is served of `dataset`. Not holding it is 503, so that no client caches a 404.
#[inline]
pub(super) fn served(node: &Node, dataset: &str) -> Result<Arc<Snapshot>, ApiError> {
    node.snapshot(dataset).map_err(|cause| {
        let datasets = node.0.datasets.load();
        let held = datasets.values().filter(|dataset| node.snapshot(dataset.name.as_str()).is_ok());
        let held: Vec<_> =
            held.map(|dataset| dataset.name.as_str()).take(LISTED_DATASETS).collect();
        let more = if held.len() == LISTED_DATASETS { ", and those under /version" } else { "" };
        let message = format!("{cause}; it holds [{}]{more}", held.join(", "));
        match cause {
            Unserved::NotFollowed => ApiError::new(StatusCode::NOT_FOUND, "not_followed", message),
            Unserved::Deleted => ApiError::new(StatusCode::NOT_FOUND, "deleted", message),
            Unserved::NotHeld => {
                ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_held", message)
            }
        }
    })
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        Self::bad_request(rejection.body_text())
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self::bad_request(rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let body = Json(json!({ "error": { "code": self.code, "message": self.message } }));
        let mut response = (self.status, body).into_response();
        if let Some(version) = self.version {
            response.headers_mut().insert(VERSION_HEADER, version.0.into());
        }
        response
    }
}
