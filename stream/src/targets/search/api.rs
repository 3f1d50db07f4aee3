//! Sends requests to a search server, and turns its refusals into errors.

use std::fmt;

use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use snapsync_common::net::http::describe_error;

use crate::{
    Error,
    config::{Endpoint, SearchConfig},
    error::Result,
};

pub(super) const INDEX_NOT_FOUND: &str = "index_not_found_exception";

/// The connection to the server of one index.
pub(super) struct SearchApi {
    client: Client,
    endpoint: Endpoint,
    /// The name in the config, which may be an alias.
    configured_name: String,
    /// The name that requests use. It differs from the configured one only during a reindex.
    pub(super) index: String,
    /// The field whose value decides a document's shard.
    pub(super) routing: Option<String>,
}

/// A response whose status is no success.
pub(super) struct Rejection {
    pub(super) status: StatusCode,
    error: Value,
}

impl Rejection {
    /// Returns true if this user or this server never allows such a request.
    pub(super) fn is_unsupported(&self) -> bool {
        match self.status {
            // An index that is read-only for a while also answers 403.
            StatusCode::FORBIDDEN => self.error["type"] != "cluster_block_exception",
            StatusCode::NOT_FOUND => self.error["type"] != INDEX_NOT_FOUND,
            StatusCode::METHOD_NOT_ALLOWED | StatusCode::GONE => true,
            _ => false,
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.status, error_reason(&self.error))
    }
}

impl SearchApi {
    pub(super) fn new(config: SearchConfig) -> Result<Self> {
        let SearchConfig { endpoint, index: configured_name, routing, pinned_index, .. } = config;
        let index = pinned_index.unwrap_or_else(|| configured_name.clone());
        Ok(Self { client: endpoint.client()?, endpoint, configured_name, index, routing })
    }

    /// Starts a request to `path` below the endpoint's URL.
    pub(super) fn request(
        &self,
        method: Method,
        path: &[&str],
        query: Option<&str>,
    ) -> RequestBuilder {
        let mut url = self.endpoint.url.0.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url.set_query(query);
        self.client.request(method, url)
    }

    /// Sends a request, and parses the response. The outer error means that there was no answer.
    pub(super) async fn try_send<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<Result<T, Rejection>> {
        let request_failed = |error| self.unavailable(describe_error(error));
        let response = request.send().await.map_err(request_failed)?;
        let status = response.status();
        if status.is_success() {
            return Ok(Ok(response.json().await.map_err(request_failed)?));
        }
        let body: Value = response.json().await.unwrap_or_default();
        Ok(Err(Rejection { status, error: body["error"].clone() }))
    }

    /// Sends a request, and parses the response. Returns `None` if a rejection `is_expected`.
    pub(super) async fn send<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        is_expected: fn(&Rejection) -> bool,
    ) -> Result<Option<T>> {
        match self.try_send(request).await? {
            Ok(body) => Ok(Some(body)),
            Err(rejection) if is_expected(&rejection) => Ok(None),
            Err(rejection) => Err(self.rejected(&rejection)),
        }
    }

    pub(super) fn rejected(&self, rejection: &Rejection) -> Error {
        match rejection.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Error::Setup(rejection.to_string()).context(&self.endpoint)
            }
            _ => self.unavailable(rejection.to_string()),
        }
    }

    pub(super) fn unavailable(&self, cause: impl Into<String>) -> Error {
        Error::Unavailable(cause.into()).context(&self.endpoint)
    }
}

/// Names the index. State tokens contain the text, so it must not change.
impl fmt::Display for SearchApi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the index {} in {}", self.configured_name, self.endpoint)
    }
}

pub(super) fn is_not_found(rejection: &Rejection) -> bool {
    rejection.status == StatusCode::NOT_FOUND
}

/// Describes the `error` object of a response.
pub(super) fn error_reason(error: &Value) -> String {
    let fields = [&error["type"], &error["reason"], &error["caused_by"]["reason"]];
    let texts: Vec<_> = fields.into_iter().filter_map(Value::as_str).collect();
    texts.join(": ")
}
