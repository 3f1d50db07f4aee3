//! What operators, load balancers and collectors ask of a node.

use std::sync::atomic::Ordering::Relaxed;

use axum::{Json, extract::State, http::StatusCode};
use serde_json::{Map, Value, json};

use super::ApiError;
use crate::Node;

pub(super) async fn version(State(node): State<Node>) -> Json<Value> {
    let held = node.report().datasets.into_iter().filter_map(|(name, holding)| {
        let (stamp, age) =
            (holding.serving.filter(|_| !holding.controls.deleted)?, node.age(name.as_str())?);
        let mut entry = json!({
            "version": stamp.version,
            "digest": stamp.digest,
            "records": holding.records,
            "age_seconds": age.as_secs(),
        });
        if let Some(failure) = holding.failure {
            entry["error"] = failure.message.into();
        }
        Some((name.to_string(), entry))
    });
    Json(json!({ "snapsync": env!("CARGO_PKG_VERSION"), "datasets": held.collect::<Map<_, _>>() }))
}

pub(super) async fn health(State(node): State<Node>) -> Json<Value> {
    let redis = if node.0.store_reachable.load(Relaxed) { "reachable" } else { "unreachable" };
    Json(json!({ "status": "ok", "redis": redis }))
}

pub(super) async fn ready(State(node): State<Node>) -> Result<Json<Value>, ApiError> {
    if node.is_ready() {
        return Ok(Json(json!({ "status": "ready" })));
    }
    let datasets = node.report().datasets.into_iter();
    let missing: Vec<_> = (datasets.filter(|(_, holding)| holding.serving.is_none()))
        .map(|(name, holding)| match holding.failure {
            Some(failure) => format!("{name} ({})", failure.message),
            None => name.to_string(),
        })
        .collect();
    let message = if node.0.draining.load(Relaxed) {
        "this node is shutting down".into()
    } else if missing.is_empty() {
        "this node knows of no dataset yet".into()
    } else {
        format!("this node has not loaded {}", missing.join(", "))
    };
    let cause = if node.0.store_reachable.load(Relaxed) { "" } else { "; Redis is unreachable" };
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", message + cause))
}

pub(super) async fn notify(State(node): State<Node>) -> StatusCode {
    node.0.poll_now.notify_one();
    StatusCode::NO_CONTENT
}
