use axum::{
    Json,
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use snapsync_common::Version;
use utoipa::ToSchema;

use super::answer::VERSION_HEADER;
use crate::{NoSuchIndex, Node, Unserved};

/// How many of the datasets that a node holds an error names.
const LISTED_DATASETS: usize = 50;

/// An answer of the form `{"error": {"code", "message"}}`.
#[derive(Debug, Serialize, ToSchema)]
pub(super) struct ApiError {
    #[schema(inline)]
    error: Cause,
    #[serde(skip)]
    status: StatusCode,
    #[serde(skip)]
    version: Option<Version>,
}

#[derive(Debug, Serialize, ToSchema)]
struct Cause {
    /// For programs.
    code: &'static str,
    /// For people.
    message: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, error: Cause { code, message: message.into() }, version: None }
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    pub(super) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    pub(super) fn busy(cause: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "busy", format!("{cause}: try again"))
    }

    /// That a record is absent is an answer too, so it names its version.
    pub(super) fn no_such_record(version: Version) -> Self {
        let error = Self::new(StatusCode::NOT_FOUND, "no_such_record", "no record matches");
        Self { version: Some(version), ..error }
    }
}

/// Why there is no answer for a dataset. Not holding it is 503, so that no client caches a 404.
pub(super) fn unserved(node: &Node, dataset: &str, cause: &Unserved) -> ApiError {
    let datasets = node.0.datasets.load();
    let held = datasets.keys().map(|name| name.as_str()).filter(|name| node.snapshot(name).is_ok());
    let held: Vec<_> = held.take(LISTED_DATASETS).collect();
    let more = if held.len() == LISTED_DATASETS { ", and those under /version" } else { "" };
    let (status, code) = match cause {
        Unserved::NotFollowed => (StatusCode::NOT_FOUND, "not_followed"),
        Unserved::Deleted => (StatusCode::NOT_FOUND, "deleted"),
        Unserved::NotHeld | Unserved::Stopped => (StatusCode::SERVICE_UNAVAILABLE, "not_held"),
    };
    let failure = datasets.get(dataset).and_then(|dataset| dataset.status.lock().failure.clone());
    let why = failure.map(|failure| format!(" ({})", failure.message)).unwrap_or_default();
    ApiError::new(status, code, format!("{cause}{why}; it holds [{}]{more}", held.join(", ")))
}

impl From<NoSuchIndex> for ApiError {
    fn from(error: NoSuchIndex) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "no_such_index", error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::SERVICE_UNAVAILABLE).then_some([(RETRY_AFTER, 1)]);
        let version = self.version.map(|version| [(VERSION_HEADER, version.0)]);
        (self.status, retry, version, Json(self)).into_response()
    }
}
