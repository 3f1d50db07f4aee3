//! Reads by key: one record, or many.

use std::collections::HashSet;

use axum::{
    RequestExt,
    body::{Body, HttpBody, to_bytes},
    extract::{Path, Request, State, rejection::PathRejection},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{ETAG, IF_NONE_MATCH},
    },
    response::Response,
};
use serde::Deserialize;
use snapsync_common::{Record, task::offload};

use super::{
    MAX_KEYS, answer,
    error::{ApiError, served},
    push_string,
};
use crate::{Node, Snapshot};

/// The largest request body.
const MAX_BODY: usize = 4 << 20;
/// The largest answer to a lookup, which is built in memory.
const MAX_ANSWER: usize = 128 << 20;

pub(super) async fn get(
    State(node): State<Node>,
    mut request: Request,
) -> Result<Response, ApiError> {
    let Path((dataset, key)) = request.extract_parts::<Path<(String, String)>>().await?;
    let snapshot = served(&node, &dataset)?;
    let version = snapshot.stamp().version;
    let value = snapshot.get(&key).ok_or_else(|| ApiError::no_such_record(version))?;

    // The record's own hash, so that the tag outlives versions which leave the record alone.
    let tag = format!("\"{:016x}\"", u128::from(Record::new(key.as_bytes(), &value).digest) as u64);
    let mut response = answer(version, value);
    if client_has(request.headers(), &tag) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        *response.body_mut() = Body::empty();
    }
    response.headers_mut().insert(ETAG, HeaderValue::try_from(tag).expect("hex digits are valid"));
    Ok(response)
}

fn client_has(headers: &HeaderMap, tag: &str) -> bool {
    (headers.get_all(IF_NONE_MATCH).iter())
        .flat_map(|header| header.to_str().unwrap_or_default().split(','))
        .map(|theirs| theirs.trim().trim_start_matches("W/"))
        .any(|theirs| theirs == tag || theirs == "*")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Lookup {
    keys: Vec<Key>,
}

/// A key as clients have it. An integer stands for its digits, as it did in the source.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a key must be a string or an integer")]
enum Key {
    Text(String),
    Unsigned(u64),
    Signed(i64),
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        match key {
            Key::Text(text) => text,
            Key::Unsigned(number) => number.to_string(),
            Key::Signed(number) => number.to_string(),
        }
    }
}

pub(super) async fn lookup(
    State(node): State<Node>,
    dataset: Result<Path<String>, PathRejection>,
    body: Body,
) -> Result<Response, ApiError> {
    let too_large =
        || ApiError::too_large("the body is cut short, or larger than the limit of 4 MiB");
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    let body = to_bytes(body, MAX_BODY).await.map_err(|_| too_large())?;
    let snapshot = served(&node, &dataset?)?;
    offload(body.len(), move || look_up(&snapshot, &body)).await
}

fn look_up(snapshot: &Snapshot, body: &[u8]) -> Result<Response, ApiError> {
    let Lookup { keys } = serde_json::from_slice(body).map_err(|error| {
        ApiError::bad_request(format!("the body must be {{\"keys\": [...]}}: {error}"))
    })?;
    if keys.len() > MAX_KEYS {
        return Err(ApiError::too_large(format!("a lookup is limited to {MAX_KEYS} keys")));
    }
    let keys: Vec<_> = keys.into_iter().map(String::from).collect();
    let (version, mut seen) = (snapshot.stamp().version, HashSet::with_capacity(keys.len()));
    let mut json = format!("{{\"version\":{version},\"records\":{{").into_bytes();
    for key in keys.iter().filter(|key| seen.insert(*key)) {
        push_string(&mut json, key);
        json.push(b':');
        json.extend_from_slice(snapshot.get(key).as_deref().unwrap_or(b"null"));
        json.push(b',');
        if json.len() > MAX_ANSWER {
            return Err(ApiError::too_large(
                "these records pass the limit of 128 MiB a lookup: ask for fewer",
            ));
        }
    }
    json.pop_if(|last| *last == b',');
    json.extend(b"}}");
    Ok(answer(version, json))
}
