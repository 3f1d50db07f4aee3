//! The error responses of all routes.

use std::fmt;

use axum::{
    Json,
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use snapsync_common::Version;
use utoipa::ToSchema;

use super::response::VERSION_HEADER;
use crate::{Node, QueryError, Unserved};

/// The most served datasets that an error message lists.
const MAX_LISTED_DATASETS: usize = 50;
/// How long a client is asked to wait after a 503.
const RETRY_AFTER_SECONDS: u32 = 1;

/// An answer of the form `{"error": {"code", "message"}}`.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub(super) struct ApiError {
    #[schema(inline)]
    error: ErrorDetail,
    #[serde(skip)]
    status: StatusCode,
    #[serde(skip)]
    version: Option<Version>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
struct ErrorDetail {
    /// For programs.
    code: &'static str,
    /// For people.
    message: String,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, error: ErrorDetail { code, message: message.into() }, version: None }
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    pub(super) fn unauthorized() -> Self {
        let message = "this needs the header `Authorization: Bearer TOKEN`";
        Self::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    }

    pub(super) fn forbidden(message: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    /// Returns the error for a request that only the store could answer.
    pub(super) fn no_redis(cause: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "no_redis", cause.to_string())
    }

    pub(super) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    pub(super) fn busy(cause: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "busy", format!("{cause}: try again"))
    }

    /// Returns a 404 that names its version, because a record's absence is a fact about a version.
    pub(super) fn no_such_record(version: Version) -> Self {
        let error = Self::new(StatusCode::NOT_FOUND, "no_such_record", "no record matches");
        Self { version: Some(version), ..error }
    }

    /// Explains why the node cannot serve `dataset`, and lists the datasets that it does serve.
    ///
    /// A dataset that is not loaded yet gets 503, so that no client caches a 404 for it.
    pub(super) fn unserved(node: &Node, dataset: &str, cause: &Unserved) -> Self {
        let (status, code) = match cause {
            Unserved::NotFollowed => (StatusCode::NOT_FOUND, "not_followed"),
            Unserved::Deleted => (StatusCode::NOT_FOUND, "deleted"),
            Unserved::NotHeld | Unserved::Stopped => (StatusCode::SERVICE_UNAVAILABLE, "not_held"),
        };
        let datasets = node.state.datasets.load();
        let served: Vec<_> = datasets
            .keys()
            .map(|name| name.as_str())
            .filter(|name| node.uncounted_snapshot(name).is_ok())
            .take(MAX_LISTED_DATASETS)
            .collect();

        let mut message = cause.to_string();
        if let Some(dataset) = datasets.get(dataset)
            && let Some(failure) = &dataset.status.lock().failure
        {
            message += &format!(" ({})", failure.message);
        }
        // A reader must not learn the names of other datasets.
        if node.state.config.readers.is_empty() {
            message += &format!("; this node holds [{}]", served.join(", "));
            if served.len() == MAX_LISTED_DATASETS {
                message += ", and those under /version";
            }
        }
        Self::new(status, code, message)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.error.message)
    }
}

impl From<QueryError> for ApiError {
    fn from(error: QueryError) -> Self {
        let message = match error {
            QueryError::Invalid(message) => return Self::bad_request(message),
            QueryError::NoSuchTable(message) => {
                return Self::new(StatusCode::BAD_REQUEST, "no_such_table", message);
            }
            QueryError::NoSuchIndex(_) => error.to_string(),
            QueryError::NotUnique => {
                format!("{error}: list its records with ?index=FIELD&value=VALUE")
            }
        };
        Self::new(StatusCode::BAD_REQUEST, "no_such_index", message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let is_temporary = self.status == StatusCode::SERVICE_UNAVAILABLE;
        let retry_header = is_temporary.then_some([(RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        let version_header = self.version.map(|version| [(VERSION_HEADER, version.0)]);
        (self.status, retry_header, version_header, Json(self)).into_response()
    }
}
