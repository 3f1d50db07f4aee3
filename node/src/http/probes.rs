//! What operators, load balancers and collectors ask of a node.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed};

use axum::{
    Json,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use serde::Serialize;
use snapsync_common::net::metrics;
use utoipa::ToSchema;

use super::ApiError;
use crate::Node;

#[derive(Serialize, ToSchema)]
pub(super) struct Versions {
    /// The program's version.
    snapsync: &'static str,
    datasets: BTreeMap<String, Served>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Served {
    version: u64,
    records: u64,
    digest: String,
    /// Since the collector's last good check of the source.
    age_seconds: u64,
    /// Only there if the dataset is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    paused: Option<bool>,
    /// Why the node cannot switch to a newer version.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Health {
    status: &'static str,
    /// `reachable` or `unreachable`.
    redis: &'static str,
}

pub(super) fn served(node: &Node) -> BTreeMap<String, Served> {
    let served = node.report().datasets.into_iter().filter_map(|(name, holding)| {
        let stamp = holding.serving.filter(|_| !holding.controls.deleted)?;
        let served = Served {
            version: stamp.version.0,
            records: holding.records,
            digest: stamp.digest.to_string(),
            age_seconds: node.age(name.as_str())?.as_secs(),
            paused: holding.controls.paused.then_some(true),
            error: holding.failure.map(|failure| failure.message),
        };
        Some((name.to_string(), served))
    });
    served.collect()
}

/// What the node serves of each dataset.
#[utoipa::path(get, path = "/version", responses((status = OK, description = "The versions", body = Versions)))]
pub(super) async fn version(State(node): State<Node>) -> Json<Versions> {
    Json(Versions { snapsync: env!("CARGO_PKG_VERSION"), datasets: served(&node) })
}

/// Whether the process can answer.
#[utoipa::path(get, path = "/health", security(()), responses((status = OK, description = "It can", body = Health)))]
pub(super) async fn health(State(node): State<Node>) -> Json<Health> {
    let redis = if node.0.store_reachable.load(Relaxed) { "reachable" } else { "unreachable" };
    Json(Health { status: "ok", redis })
}

/// Whether the node has its data, and is not shutting down.
#[utoipa::path(get, path = "/ready", security(()), responses((status = OK, description = "It is ready", body = Health)))]
pub(super) async fn ready(State(node): State<Node>) -> Result<Json<Health>, ApiError> {
    let Json(health) = health(State(node.clone())).await;
    if node.is_ready() {
        return Ok(Json(Health { status: "ready", ..health }));
    }
    let datasets = node.report().datasets.into_iter();
    // This route needs no token, so a node that has tokens keeps names and causes to itself.
    let missing: Vec<_> = (datasets.filter(|(_, holding)| holding.serving.is_none()))
        .map(|(name, holding)| {
            holding.failure.map_or(name.to_string(), |f| format!("{name} ({})", f.message))
        })
        .collect();
    let cause = match &missing[..] {
        _ if node.0.draining.is_cancelled() => "is shutting down".into(),
        [] => "knows of no dataset yet".into(),
        _ if !node.0.config.tokens.is_empty() => "has not loaded its datasets".into(),
        _ => format!("has not loaded {}", missing.join(", ")),
    };
    let message = format!("this node {cause}; Redis is {}", health.redis);
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", message))
}

/// Metrics for Prometheus.
#[utoipa::path(get, path = "/metrics", responses((status = OK, description = "The metrics", content_type = "application/openmetrics-text", body = String)))]
pub(super) async fn metrics(State(node): State<Node>) -> impl IntoResponse {
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], node.metrics())
}

/// Makes the node look at Redis.
#[utoipa::path(post, path = "/v1/notify", responses((status = NO_CONTENT, description = "It will")))]
pub(super) async fn notify(State(node): State<Node>) -> StatusCode {
    node.0.poll_now.notify_one();
    StatusCode::NO_CONTENT
}
