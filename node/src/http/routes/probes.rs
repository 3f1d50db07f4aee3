//! The routes for operators, load balancers and collectors: probes, versions and metrics.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use axum::{
    Json,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use serde::Serialize;
use snapsync_common::net::metrics;
use utoipa::ToSchema;

use crate::{Node, http::ApiError};

#[derive(Serialize, ToSchema)]
pub(in crate::http) struct Versions {
    /// The program's version.
    snapsync: &'static str,
    datasets: BTreeMap<String, Served>,
    /// Why new versions do not reach the node through its upstreams.
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_error: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(in crate::http) struct Served {
    version: u64,
    records: u64,
    /// The size of their keys and values.
    bytes: u64,
    digest: String,
    /// Since the collector's last good check of the source.
    age_seconds: u64,
    /// Only there if the dataset is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    paused: Option<bool>,
    /// Only there if the version is staged, so that other nodes do not serve it yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    staged: Option<bool>,
    /// Why the node cannot switch to a newer version.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// Why the node cannot write its disk cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_error: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(in crate::http) struct Health {
    status: &'static str,
    /// `reachable` or `unreachable`, directly or through upstreams.
    redis: &'static str,
    /// Why the upstreams do not reach it. A node with tokens says that only under `/version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_error: Option<String>,
}

/// Returns the datasets that are loaded and not deleted, by name.
pub(super) fn served_datasets(node: &Node) -> BTreeMap<String, Served> {
    let mut datasets = BTreeMap::new();
    for (name, report) in Arc::unwrap_or_clone(node.report().datasets) {
        let Ok(snapshot) = node.uncounted_snapshot(name.as_str()) else { continue };
        let id = snapshot.stamp();
        let Some(age) = node.age(name.as_str()) else { continue };
        let served = Served {
            version: id.version.0,
            records: snapshot.records(),
            bytes: snapshot.table().raw_bytes(),
            digest: id.digest.to_string(),
            age_seconds: age.as_secs(),
            paused: report.controls.paused.then_some(true),
            staged: snapshot.stable.is_some().then_some(true),
            error: report.failure.map(|failure| failure.message),
            cache_error: report.cache_error,
        };
        datasets.insert(name.to_string(), served);
    }
    datasets
}

/// What the node serves of each dataset.
#[utoipa::path(get, path = "/version", responses((status = OK, description = "The versions", body = Versions)))]
pub(in crate::http) async fn version(State(node): State<Node>) -> Json<Versions> {
    Json(Versions {
        snapsync: env!("CARGO_PKG_VERSION"),
        datasets: served_datasets(&node),
        upstream_error: node.upstream_problem(),
    })
}

/// Whether the process can answer.
#[utoipa::path(get, path = "/health", security(()), responses((status = OK, description = "It can", body = Health)))]
pub(in crate::http) async fn health(State(node): State<Node>) -> Json<Health> {
    let redis = if node.state.store_reachable.load(Relaxed) { "reachable" } else { "unreachable" };
    let upstream_error = node.upstream_problem().filter(|_| !node.state.config.requires_token());
    Json(Health { status: "ok", redis, upstream_error })
}

/// Whether the node has its data, and is not shutting down.
#[utoipa::path(get, path = "/ready", security(()), responses((status = OK, description = "It is ready", body = Health)))]
pub(in crate::http) async fn ready(State(node): State<Node>) -> Result<Json<Health>, ApiError> {
    let Json(health) = health(State(node.clone())).await;
    if node.is_ready() {
        return Ok(Json(Health { status: "ready", ..health }));
    }
    let connection = health.upstream_error.unwrap_or_else(|| format!("Redis is {}", health.redis));
    let message = format!("this node {}; {connection}", not_ready_reason(&node));
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", message))
}

/// Returns why the node is not ready, as the words that follow "this node".
fn not_ready_reason(node: &Node) -> String {
    if node.state.draining.is_cancelled() {
        return "is shutting down".into();
    }
    let mut missing = Vec::new();
    for (name, report) in Arc::unwrap_or_clone(node.report().datasets) {
        if report.serving.is_none() {
            missing.push(match report.failure {
                Some(failure) => format!("{name} ({})", failure.message),
                None => name.to_string(),
            });
        }
    }
    if missing.is_empty() {
        "knows of no dataset yet".into()
    } else if !node.state.config.requires_token() {
        format!("has not loaded {}", missing.join(", "))
    } else {
        // `/ready` needs no token, so a node that has tokens does not reveal names or causes.
        "has not loaded its datasets".into()
    }
}

/// Metrics for Prometheus.
#[utoipa::path(get, path = "/metrics", responses((status = OK, description = "The metrics", content_type = "application/openmetrics-text", body = String)))]
pub(in crate::http) async fn metrics(State(node): State<Node>) -> impl IntoResponse {
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], node.metrics())
}

/// Makes the node look at Redis.
#[utoipa::path(post, path = "/v1/notify", responses((status = NO_CONTENT, description = "It will")))]
pub(in crate::http) async fn notify(State(node): State<Node>) -> StatusCode {
    node.state.poll_now.notify_one();
    StatusCode::NO_CONTENT
}
