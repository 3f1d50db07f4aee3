//! Reads a request's path and query, and finds the version that the request asks for.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{FromRequestParts, Path, Query},
    http::{StatusCode, request::Parts},
};
use serde::{Deserialize, de::DeserializeOwned};
use snapsync_common::Version;
use tokio::time::timeout;
use utoipa::IntoParams;

use super::ApiError;
use crate::{Node, Record, Snapshot};

/// How long a read waits for `min_version`.
const MIN_VERSION_TIMEOUT: Duration = Duration::from_secs(2);
/// The most fields that a request may select.
const MAX_SELECTED_FIELDS: usize = 100;

/// Extracts the path's and the query's parameters. Unlike axum's extractors, it rejects bad
/// parameters with an [`ApiError`].
pub(super) struct Params<P, Q = Freshness>(pub(super) P, pub(super) Q);

impl<P: DeserializeOwned + Send, Q: DeserializeOwned> FromRequestParts<Node> for Params<P, Q> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, node: &Node) -> Result<Self, ApiError> {
        let Path(path) = Path::from_request_parts(parts, node)
            .await
            .map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
        let Query(query) = Query::try_from_uri(&parts.uri)
            .map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
        Ok(Self(path, query))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Freshness {
    /// Wait up to 2 s until the node has this version or a later one, or else answer 503.
    #[param(maximum = 9007199254740991_u64)]
    pub(super) min_version: Option<u64>,
}

impl Freshness {
    /// Returns the version to answer from. Waits for `min_version` if the node is behind it.
    pub(super) async fn snapshot(
        &self,
        node: &Node,
        dataset: &str,
    ) -> Result<Arc<Snapshot>, ApiError> {
        let current = node.uncounted_snapshot(dataset);
        let current_version = current.as_ref().map_or(0, |current| current.version().0);
        match self.min_version {
            Some(min_version) if min_version > current_version => {
                // The old version must not stay in memory while this request waits.
                drop(current);
                wait_for_min_version(node, dataset, min_version).await
            }
            _ => current.map_err(|cause| ApiError::unserved(node, dataset, &cause)),
        }
    }
}

/// The parameters of the routes that return particular records.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct ReadParams {
    /// Return only these fields of each record, such as `name,address.city`.
    pub(super) fields: Option<String>,
    /// In a dataset with tables, the table to list, or whose unique field to use.
    pub(super) table: Option<String>,
    /// This is only read so that a lookup can say where it belongs.
    #[param(ignore)]
    pub(super) by: Option<String>,
    #[param(ignore)]
    min_version: Option<u64>,
}

impl ReadParams {
    pub(super) fn freshness(&self) -> Freshness {
        Freshness { min_version: self.min_version }
    }
}

/// The fields that a request selects. Without any, it gets whole records.
#[derive(Default)]
pub(super) struct Selection<'a>(Vec<&'a str>);

impl<'a> Selection<'a> {
    /// Parses the `fields` parameter. An empty one counts as absent.
    pub(super) fn parse(fields: Option<&'a str>) -> Result<Self, ApiError> {
        let names = fields.unwrap_or_default().split(',').map(str::trim);
        let fields: Vec<_> = names.filter(|name| !name.is_empty()).collect();
        if fields.len() > MAX_SELECTED_FIELDS {
            let message = format!("`fields` is limited to {MAX_SELECTED_FIELDS} fields");
            return Err(ApiError::bad_request(message));
        }
        Ok(Self(fields))
    }

    /// Returns the JSON of the selected fields of `record`.
    #[inline]
    pub(super) fn json_of(&self, record: Record<'_>) -> Vec<u8> {
        if self.0.is_empty() { record.to_vec() } else { record.select(&self.0) }
    }
}

/// Makes the node poll, and waits until it has `min_version`, which must be above 0.
async fn wait_for_min_version(
    node: &Node,
    dataset: &str,
    min_version: u64,
) -> Result<Arc<Snapshot>, ApiError> {
    if min_version > Version::MAX.0 {
        return Err(ApiError::bad_request("`min_version` is higher than any version can be"));
    }
    let Ok(_permit) = node.state.http.wait_permits.try_acquire() else {
        return Err(ApiError::busy("too many requests wait for a version"));
    };
    node.state.poll_now.notify_one();
    match timeout(MIN_VERSION_TIMEOUT, node.next(dataset, Version(min_version - 1))).await {
        Ok(result) => result.map_err(|cause| ApiError::unserved(node, dataset, &cause)),
        Err(_) => {
            let message = format!(
                "this node did not get version {min_version} within {MIN_VERSION_TIMEOUT:?}"
            );
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "version_not_reached", message))
        }
    }
}
