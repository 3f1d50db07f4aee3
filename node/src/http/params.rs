//! Reading a request's path and query, and finding the version that it asks for.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{FromRequestParts, Path, Query},
    http::{StatusCode, request::Parts},
};
use serde::{Deserialize, de::DeserializeOwned};
use snapsync_common::Version;
use tokio::time::timeout;
use utoipa::IntoParams;

use super::error::{ApiError, unserved};
use crate::{Node, Snapshot};

/// How long a read waits for `min_version`.
const PATIENCE: Duration = Duration::from_secs(2);

/// The parameters in the path and in the query. A mistake in them is an error of our own form.
pub(super) struct Params<P, Q = Freshness>(pub(super) P, pub(super) Q);

impl<P: DeserializeOwned + Send, Q: DeserializeOwned> FromRequestParts<Node> for Params<P, Q> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, node: &Node) -> Result<Self, ApiError> {
        let Path(path) = Path::from_request_parts(parts, node)
            .await
            .map_err(|r| ApiError::bad_request(r.body_text()))?;
        let Query(query) =
            Query::try_from_uri(&parts.uri).map_err(|r| ApiError::bad_request(r.body_text()))?;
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
    /// The version to answer from.
    pub(super) async fn snapshot(
        &self,
        node: &Node,
        dataset: &str,
    ) -> Result<Arc<Snapshot>, ApiError> {
        let current = node.snapshot(dataset);
        let is_lacking =
            |wanted: &u64| *wanted > current.as_ref().map_or(0, |current| current.version().0);
        let Some(wanted) = self.min_version.filter(is_lacking) else {
            return current.map_err(|cause| unserved(node, dataset, &cause));
        };
        drop(current);
        if wanted > Version::MAX.0 {
            return Err(ApiError::bad_request("`min_version` is higher than any version can be"));
        }
        let _place = node
            .0
            .http
            .waiting
            .try_acquire()
            .map_err(|_| ApiError::busy("too many requests wait for a version"))?;
        node.0.poll_now.notify_one();
        match timeout(PATIENCE, node.next(dataset, Version(wanted - 1))).await {
            Ok(arrived) => arrived.map_err(|cause| unserved(node, dataset, &cause)),
            Err(_) => {
                let message = format!("this node did not get version {wanted} within {PATIENCE:?}");
                Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "version_not_reached", message))
            }
        }
    }
}
