//! Reads of particular records: by key, by unique value, or many keys at once.

use std::collections::HashSet;

use axum::{
    body::{Body, HttpBody, to_bytes},
    extract::State,
    http::{HeaderMap, StatusCode},
    response::Response,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use snapsync_common::runtime::offload;
use utoipa::ToSchema;

use super::{
    ApiError, MAX_KEYS, answer,
    budget::Share,
    openapi::{Found, InDataset, Json, Key},
    params::{Freshness, Params},
};
use crate::{Node, Snapshot};

/// The largest request body.
const MAX_BODY: usize = 4 << 20;
/// The largest answer to a lookup, which is built in memory.
const MAX_ANSWER: usize = 128 << 20;

/// The record with a key.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/records/{key}", operation_id = "get_record",
    params(InDataset, ("key" = String, Path, min_length = 1), Freshness),
    responses((status = OK, description = "The record", body = Json), (status = NOT_MODIFIED, description = "It still has the ETag in If-None-Match")),
)]
pub(super) async fn get(
    State(node): State<Node>,
    Params((dataset, key), freshness): Params<(String, String)>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let snapshot = freshness.snapshot(&node, &dataset).await?;
    let record = snapshot.get(&key).ok_or_else(|| ApiError::no_such_record(snapshot.version()))?;
    Ok(answer::record(snapshot.version(), record, &headers))
}

/// The record in which a unique field has a value.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/by/{field}/{value}", operation_id = "get_record_by",
    params(InDataset, ("field" = String, Path, min_length = 1), ("value" = String, Path, min_length = 1), Freshness),
    responses((status = OK, description = "The record", body = Json), (status = NOT_MODIFIED, description = "It still has the ETag in If-None-Match")),
)]
pub(super) async fn by(
    State(node): State<Node>,
    Params((dataset, field, value), freshness): Params<(String, String, String)>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let snapshot = freshness.snapshot(&node, &dataset).await?;
    let mut found = snapshot.find(&field, &value)?;
    if !snapshot.content.manifest().settings.indexes.unique.contains(&field.as_str().into()) {
        let message = "this index is not unique: list its records with ?index=FIELD&value=VALUE";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "no_such_index", message));
    }
    let record = found.next().ok_or_else(|| ApiError::no_such_record(snapshot.version()))?;
    Ok(answer::record(snapshot.version(), record, &headers))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Lookup<'a> {
    #[schema(max_items = 10_000, value_type = Vec<Key>)]
    #[serde(borrow)]
    keys: Vec<&'a RawValue>,
}

/// The records with some keys, all from one version.
#[utoipa::path(
    post, path = "/v1/datasets/{dataset}/lookup", params(InDataset, Freshness), request_body = Lookup,
    responses((status = OK, description = "Each key, with its record or null", body = Found)),
)]
pub(super) async fn lookup(
    State(node): State<Node>,
    Params(dataset, freshness): Params<String>,
    body: Body,
) -> Result<Response, ApiError> {
    let too_large =
        || ApiError::too_large("the body is cut short, or larger than the limit of 4 MiB");
    let (size, budget) =
        (body.size_hint().exact().map_or(MAX_BODY, |size| size as usize), &node.0.http.budget);
    if size > MAX_BODY {
        return Err(too_large());
    }
    let _for_the_body = budget.take(size)?;
    let body = to_bytes(body, MAX_BODY).await.map_err(|_| too_large())?;
    let keys = offload(body.len(), move || read_keys(&body)).await?;

    let snapshot = freshness.snapshot(&node, &dataset).await?;
    let (version, size) = (snapshot.version(), keys.len() * snapshot.table().mean_record_bytes());
    let share = budget.take(size)?;
    // Reading is several times lighter than the work for which `offload` is tuned.
    let json = offload(size / 4, move || look_up(&snapshot, &keys, size, share)).await?;
    Ok(answer::json(version, json))
}

fn read_keys(body: &[u8]) -> Result<Vec<String>, ApiError> {
    let Lookup { keys } = serde_json::from_slice(body).map_err(|error| {
        ApiError::bad_request(format!("the body must be {{\"keys\": [...]}}: {error}"))
    })?;
    if keys.len() > MAX_KEYS {
        return Err(ApiError::too_large(format!("a lookup is limited to {MAX_KEYS} keys")));
    }
    // An integer stands for its digits, as it did in the source, however many they are.
    let text = |key: &RawValue| match key.get() {
        digits if digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') => {
            Ok(digits.into())
        }
        json => serde_json::from_str(json)
            .map_err(|_| ApiError::bad_request("a key must be a string or an integer")),
    };
    keys.into_iter().map(text).collect()
}

fn look_up(
    snapshot: &Snapshot,
    keys: &[String],
    size: usize,
    mut share: Share,
) -> Result<Bytes, ApiError> {
    let (mut json, mut seen) =
        (Vec::with_capacity(size.min(MAX_ANSWER) + 64), HashSet::with_capacity(keys.len()));
    json.extend(format!("{{\"version\":{},\"records\":{{", snapshot.version()).as_bytes());
    for key in keys.iter().filter(|key| seen.insert(*key)) {
        answer::push_string(&mut json, key);
        json.push(b':');
        json.extend_from_slice(
            snapshot.get(key).map(|record| record.to_vec()).as_deref().unwrap_or(b"null"),
        );
        json.push(b',');
        share.cover(json.len())?;
        if json.len() > MAX_ANSWER {
            return Err(ApiError::too_large(
                "these records pass the limit of 128 MiB a lookup: ask for fewer",
            ));
        }
    }
    json.pop_if(|last| *last == b',');
    json.extend(b"}}");
    Ok(share.until_sent(json))
}
