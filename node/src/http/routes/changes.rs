//! The change feed, from which a client keeps its own copy of a dataset.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::{
    extract::State,
    http::{
        HeaderMap, HeaderName, HeaderValue, StatusCode,
        header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, VARY},
    },
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use snapsync_common::{
    DatasetName, VersionId,
    format::{AbortCause, Objection, Rejection},
};
use tokio::time::{Instant, sleep_until};
use utoipa::IntoParams;

use crate::{
    Node, Snapshot, Unserved,
    http::{
        ApiError, cursor,
        feed::{Answer, ClientId, Position, Staleness},
        openapi::InDataset,
        params::{Freshness, Params},
        response::{self, VERSION_HEADER},
    },
    memory::Dataset,
};

const CURSOR_HEADER: HeaderName = HeaderName::from_static("snapsync-cursor");
const AGE_HEADER: HeaderName = HeaderName::from_static("snapsync-age");
const STALE_HEADER: HeaderName = HeaderName::from_static("snapsync-stale");

const MAX_WAIT: Duration = Duration::from_secs(60);
/// How often a waiting request checks whether the node has become stale.
const STALE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How much of a rejection's reason the node keeps.
const MAX_REASON_BYTES: usize = 300;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(in crate::http) struct ChangesQuery {
    /// The cursor of the version that the client has. Without it, the answer has all records.
    since: Option<String>,
    /// How long to wait for a newer version, such as `30s`: none by default, and 60 s at most.
    wait: Option<String>,
    /// The client's name in `status`, of up to 128 bytes.
    client: Option<String>,
    /// Up to 32 bytes that tell processes with the same name apart.
    instance: Option<String>,
    /// The cursor of a version that the client refuses to serve.
    rejected: Option<String>,
    /// Why it refuses that version.
    reason: Option<String>,
    #[param(ignore)]
    min_version: Option<u64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(in crate::http) struct LeaveQuery {
    /// The name that the client has sent to the change feed.
    client: String,
    /// The `instance` that it has sent there.
    instance: Option<String>,
}

/// The changes that lead from the cursor's version to the newest one.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/changes", params(InDataset, ChangesQuery, Freshness),
    responses(
        (status = OK, description = "A line about the version, one for each key, and one that counts those", content_type = "application/x-ndjson", body = String),
        (status = NO_CONTENT, description = "Nothing newer came within `wait`"),
    ),
)]
pub(in crate::http) async fn changes(
    State(node): State<Node>,
    Params(name, query): Params<String, ChangesQuery>,
    request_headers: HeaderMap,
) -> Result<Response, ApiError> {
    let position = Position {
        since: parse_cursor("since", query.since.as_deref())?,
        rejected: parse_cursor("rejected", query.rejected.as_deref())?,
    };
    let wait = parse_wait(query.wait.as_deref())?;
    if query.min_version.is_some() {
        Freshness { min_version: query.min_version }.snapshot(&node, &name).await?;
    }
    let dataset = loaded_dataset(&node, &name)?;

    let client = query.client.filter(|client| !client.is_empty());
    let rejection = position.rejected.map(|id| rejection(id, query.reason));
    let mut open_request = None;
    if let Some(client) = client.clone() {
        let id = ClientId::new(dataset.name.clone(), client, query.instance.unwrap_or_default())?;
        let version = position.since.map(|id| id.version);
        let rejection = rejection.clone();
        let clients = &node.state.http.clients;
        open_request =
            Some(clients.begin_request(id, version, rejection, &node.state.report_now)?);
    }

    if let (Some(rejected), Some(rejection)) = (position.rejected, rejection) {
        object_to_rollout(&node, &dataset, rejected, client.as_deref(), &rejection.reason);
    }

    let (snapshot, age) = wait_for_newer_version(&node, &dataset, position, wait).await;
    let mut headers = version_headers(snapshot.stamp(), age);
    if let Some(reason) = stale_reason(&node, &dataset, position, snapshot.stamp()) {
        headers.insert(STALE_HEADER, HeaderValue::from_static(reason));
    }
    if !position.needs(snapshot.stamp()) {
        return Ok((headers, StatusCode::NO_CONTENT).into_response());
    }
    if snapshot.is_deleted() {
        return Ok((headers, ApiError::unserved(&node, &name, &Unserved::Deleted)).into_response());
    }

    if let (Some(request), Some(_)) = (&open_request, &snapshot.stable) {
        request.mark_staged(snapshot.version());
    }

    let use_gzip = response::accepts_gzip(&request_headers);
    let since = position.since.map(|id| id.digest);
    let answer = Answer::start(&node, &dataset, &snapshot, since, use_gzip).await?;
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-ndjson"));
    headers.insert(VARY, HeaderValue::from_static("accept-encoding"));
    if use_gzip {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    Ok((headers, answer.into_body(&snapshot, age, open_request)).into_response())
}

/// Says that a client of the change feed is leaving, so that nothing waits for it.
#[utoipa::path(
    delete, path = "/v1/datasets/{dataset}/clients", params(InDataset, LeaveQuery),
    operation_id = "remove_client",
    responses((status = NO_CONTENT, description = "The node does not list the client")),
)]
pub(in crate::http) async fn leave(
    State(node): State<Node>,
    Params(dataset, query): Params<DatasetName, LeaveQuery>,
) -> Result<StatusCode, ApiError> {
    let id = ClientId::new(dataset, query.client, query.instance.unwrap_or_default())?;
    node.state.http.clients.remove(&id);
    node.state.report_now.notify_one();
    Ok(StatusCode::NO_CONTENT)
}

/// Parses a parameter that has a cursor. An empty one counts as absent.
fn parse_cursor(parameter: &str, text: Option<&str>) -> Result<Option<VersionId>, ApiError> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(None) };
    match cursor::decode_for_feed(text) {
        Some(id) => Ok(Some(id)),
        None => Err(ApiError::bad_request(format!("`{parameter}` is not a cursor of this route"))),
    }
}

/// Parses the `wait` parameter. An empty one counts as absent.
fn parse_wait(text: Option<&str>) -> Result<Duration, ApiError> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(Duration::ZERO) };
    match humantime::parse_duration(text) {
        Ok(wait) if wait <= MAX_WAIT => Ok(wait),
        _ => Err(ApiError::bad_request("`wait` must be a time with a unit, from `0s` to `60s`")),
    }
}

/// If `rejected` is the staged version, notes an objection, which stays even if the client leaves.
fn object_to_rollout(
    node: &Node,
    dataset: &Dataset,
    rejected: VersionId,
    client: Option<&str>,
    reason: &str,
) {
    let who = client.map_or("a client without a name".into(), |name| format!("the client {name}"));
    let separator = if reason.is_empty() { "" } else { ": " };
    let objection =
        Objection::new(AbortCause::ClientRejected, format!("{who} rejected it{separator}{reason}"));
    if dataset.object(rejected, objection) {
        node.state.report_now.notify_one();
    }
}

fn rejection(id: VersionId, reason: Option<String>) -> Rejection {
    let reason = reason.unwrap_or_default();
    let kept = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
    Rejection { version: id.version, reason: kept.replace(char::is_control, " ") }
}

/// Returns the dataset if the node has a version of it, which may be a tombstone.
fn loaded_dataset(node: &Node, name: &str) -> Result<Arc<Dataset>, ApiError> {
    match node.state.datasets.load().get(name) {
        Some(dataset) if dataset.is_loaded() => Ok(dataset.clone()),
        _ if node.follows(name) => Err(ApiError::unserved(node, name, &Unserved::NotHeld)),
        _ => Err(ApiError::unserved(node, name, &Unserved::NotFollowed)),
    }
}

/// Waits until the client needs the current version, the node becomes stale, or `wait` is over.
/// Returns the version that is current then, and its age.
async fn wait_for_newer_version(
    node: &Node,
    dataset: &Dataset,
    position: Position,
    wait: Duration,
) -> (Arc<Snapshot>, Duration) {
    let deadline = Instant::now() + wait;
    let mut first_reason = None;
    loop {
        // This future exists before the check, so a switch just after the check still ends it.
        let switched = dataset.switched.notified();
        let (snapshot, source_checked) =
            dataset.current_with_check_time().expect("a loaded dataset stays loaded");
        let reason = stale_reason(node, dataset, position, snapshot.stamp());
        let has_become_stale = *first_reason.get_or_insert(reason) != reason && reason.is_some();
        let now = Instant::now();
        if position.needs(snapshot.stamp())
            || has_become_stale
            || node.state.draining.is_cancelled()
            || now >= deadline
        {
            return (snapshot, node.state.store_clock.now().since(source_checked));
        }
        // The version must not stay in memory because this request waits.
        drop(snapshot);
        tokio::select! {
            () = switched => {}
            () = node.state.draining.cancelled() => {}
            () = sleep_until(deadline.min(now + STALE_CHECK_INTERVAL)) => {}
        }
    }
}

fn stale_reason(
    node: &Node,
    dataset: &Dataset,
    position: Position,
    current: VersionId,
) -> Option<&'static str> {
    let staleness = Staleness {
        is_draining: node.state.draining.is_cancelled(),
        reaches_store: node.state.store_reachable.load(Relaxed),
        has_failed_load: node.is_stuck(dataset),
        lag: dataset.lag(),
        is_behind_client: position.is_ahead_of(current),
    };
    staleness.reason()
}

fn version_headers(id: VersionId, age: Duration) -> HeaderMap {
    let header_value = |text: String| HeaderValue::try_from(text).expect("the text is plain ASCII");
    HeaderMap::from_iter([
        (VERSION_HEADER, id.version.0.into()),
        (CURSOR_HEADER, header_value(cursor::encode_for_feed(id))),
        (AGE_HEADER, header_value(format!("{:.3}", age.as_secs_f64()))),
        // A proxy that repeated a 204 would hide new versions from the client.
        (CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ])
}
