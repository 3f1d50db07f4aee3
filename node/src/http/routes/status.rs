//! The routes that supply the data of the status page.

use std::{
    collections::{BTreeSet, HashSet},
    sync::atomic::Ordering::Relaxed,
};

use axum::{
    Json,
    extract::{Query, State, rejection::QueryRejection},
    http::HeaderMap,
    response::Response,
};
use serde::Deserialize;
use serde_json::{Value, json};
use snapsync_common::{
    DatasetName, IndexKind, IndexSpec, Result,
    problems::{self, Problem},
};

use super::probes;
use crate::{
    Node, Snapshot, Unserved,
    http::{ApiError, fleet, params::Params, response::compressible_json},
};

#[derive(Deserialize)]
pub(in crate::http) struct StatusParams {
    dataset: Option<DatasetName>,
}

/// Returns the problems, and a row for each dataset, node and client if the store can be read.
pub(in crate::http) async fn summary(State(node): State<Node>, headers: HeaderMap) -> Response {
    let fleet = fleet::summary(&node, BTreeSet::new()).await;
    let body = json!({
        "name": node.state.name,
        "namespace": node.state.services.source.namespace(),
        "ready": node.is_ready(),
        "connected": node.state.store_reachable.load(Relaxed),
        "follows": node.state.config.datasets,
        "served": probes::served_datasets(&node),
        "own_problems": own_problems(&node, &fleet),
        "fleet": fleet.ok(),
    });
    compressible_json(&body, &headers)
}

/// Returns the problems that only this node knows. The store may be down or lack its report, and a
/// relay may show only its own datasets.
fn own_problems(node: &Node, fleet: &Result<Value>) -> Vec<Problem> {
    let namespace = node.state.services.source.namespace();
    let mut own = problems::of_node(&namespace, node.report());
    match fleet {
        Ok(fleet) => {
            let listed = fleet["problems"].as_array().into_iter().flatten();
            let listed: HashSet<_> =
                listed.map(|listed| (&listed["kind"], &listed["dataset"])).collect();
            own.retain(|own| !listed.contains(&(&json!(own.kind), &json!(own.dataset))));
        }
        Err(error) => own.insert(0, problems::unknown(&namespace, &error.to_string())),
    }
    own
}

/// Returns what this node serves, and an overview of its datasets if the store can be read.
///
/// With the parameter `dataset`, it is about that one only, and also says how it can be queried.
pub(in crate::http) async fn status(
    State(node): State<Node>,
    params: Result<Query<StatusParams>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let Query(StatusParams { dataset }) =
        params.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    if let Some(dataset) = &dataset {
        require_followed(&node, dataset)?;
    }
    let overview = fleet::overview(&node, dataset.iter().cloned().collect()).await;
    let mut served = probes::served_datasets(&node);
    served.retain(|name, _| dataset.as_ref().is_none_or(|dataset| dataset.as_str() == name));
    let snapshot = dataset.and_then(|dataset| node.uncounted_snapshot(dataset.as_str()).ok());
    let body = json!({
        "name": node.state.name,
        "ready": node.is_ready(),
        "connected": node.state.store_reachable.load(Relaxed),
        "served": served,
        "queries": snapshot.as_deref().map(queries),
        "overview": overview.as_ref().ok(),
        "error": overview.as_ref().err().map(ToString::to_string),
    });
    Ok(compressible_json(&body, &headers))
}

/// Returns the tables and the indexes of `snapshot`.
fn queries(snapshot: &Snapshot) -> Value {
    let settings = &snapshot.manifest().settings;
    let describe = |spec: &IndexSpec| {
        let fields: Vec<_> = spec.fields.iter().map(|field| field.field.as_str()).collect();
        json!({ "table": spec.table, "fields": fields, "ordered": spec.kind == IndexKind::Ordered })
    };
    json!({
        "tables": Vec::from_iter(settings.rules.tables.keys()),
        "indexes": Vec::from_iter(settings.indexes.all().iter().map(describe)),
    })
}

/// Returns the versions of a dataset that the store has.
pub(in crate::http) async fn history(
    State(node): State<Node>,
    Params(dataset, _): Params<DatasetName>,
) -> Result<Json<Value>, ApiError> {
    require_followed(&node, &dataset)?;
    fleet::history(&node, dataset).await.map(Json).map_err(ApiError::no_redis)
}

fn require_followed(node: &Node, dataset: &DatasetName) -> Result<(), ApiError> {
    if node.follows(dataset.as_str()) {
        return Ok(());
    }
    Err(ApiError::unserved(node, dataset.as_str(), &Unserved::NotFollowed))
}
