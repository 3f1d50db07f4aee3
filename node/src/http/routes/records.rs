//! Reads particular records: by key, by unique value, or many keys at once.

use std::collections::HashSet;

use axum::{
    body::{Body, HttpBody, to_bytes},
    extract::State,
    http::HeaderMap,
    response::Response,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use snapsync_common::runtime::offload;
use utoipa::ToSchema;

use crate::{
    Node, Snapshot,
    http::{
        ApiError, MAX_RECORDS_PER_REQUEST,
        budget::Reservation,
        openapi::{Found, InDataset, Json, Key},
        params::{Freshness, Params, ReadParams, Selection},
        response,
    },
};

/// The largest request body of a lookup.
const MAX_BODY_BYTES: usize = 4 << 20;
/// The largest response to a lookup. The whole response is built in memory.
const MAX_RESPONSE_BYTES: usize = 128 << 20;
/// Room for the JSON around the records of a lookup's response.
const RESPONSE_OVERHEAD_BYTES: usize = 64;
/// Reading records is about this many times cheaper than the work that `offload` is tuned for.
const READ_COST_DIVISOR: usize = 4;

/// The record with a key.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/records/{key}", operation_id = "get_record",
    params(InDataset, ("key" = String, Path, min_length = 1), ReadParams, Freshness),
    responses((status = OK, description = "The record", body = Json), (status = NOT_MODIFIED, description = "It still has the ETag in If-None-Match")),
)]
pub(in crate::http) async fn get(
    State(node): State<Node>,
    Params((dataset, key), params): Params<(String, String), ReadParams>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let selection = Selection::parse(params.fields.as_deref())?;
    let snapshot = params.freshness().snapshot(&node, &dataset).await?;
    refuse_table_with_keys(&snapshot, &params)?;
    let record = snapshot.get(&key).ok_or_else(|| ApiError::no_such_record(snapshot.version()))?;
    Ok(response::record(snapshot.version(), record, &selection, &headers))
}

/// The record in which a unique field has a value.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/by/{field}/{value}", operation_id = "get_record_by",
    params(InDataset, ("field" = String, Path, min_length = 1), ("value" = String, Path, min_length = 1), ReadParams, Freshness),
    responses((status = OK, description = "The record", body = Json), (status = NOT_MODIFIED, description = "It still has the ETag in If-None-Match")),
)]
pub(in crate::http) async fn by(
    State(node): State<Node>,
    Params((dataset, field, value), params): Params<(String, String, String), ReadParams>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let selection = Selection::parse(params.fields.as_deref())?;
    let snapshot = params.freshness().snapshot(&node, &dataset).await?;
    let found = snapshot.get_by_in(params.table.as_deref(), &field, &value)?;
    let record = found.ok_or_else(|| ApiError::no_such_record(snapshot.version()))?;
    Ok(response::record(snapshot.version(), record, &selection, &headers))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Lookup<'a> {
    #[schema(max_items = 10_000, value_type = Vec<Key>)]
    #[serde(borrow)]
    keys: Vec<&'a RawValue>,
    /// A unique field. With it, `keys` are values of that field.
    by: Option<String>,
}

/// What a lookup asks for.
struct Wanted {
    keys: Vec<String>,
    unique_field: Option<String>,
    /// The table that has the unique field.
    table: Option<String>,
}

/// The records with some keys, or with some values of a unique field, all from one version.
#[utoipa::path(
    post, path = "/v1/datasets/{dataset}/lookup", params(InDataset, ReadParams, Freshness), request_body = Lookup,
    responses((status = OK, description = "Each key, with its record or null", body = Found)),
)]
pub(in crate::http) async fn lookup(
    State(node): State<Node>,
    Params(dataset, params): Params<String, ReadParams>,
    body: Body,
) -> Result<Response, ApiError> {
    if params.by.is_some() {
        return Err(ApiError::bad_request("`by` belongs in the body, beside `keys`"));
    }
    let too_large =
        || ApiError::too_large("the body is cut short, or larger than the limit of 4 MiB");
    let budget = &node.state.http.memory_budget;
    let body_bytes = body.size_hint().exact().map_or(MAX_BODY_BYTES, |size| size as usize);
    if body_bytes > MAX_BODY_BYTES {
        return Err(too_large());
    }
    let _body_reservation = budget.reserve(body_bytes)?;
    let body = to_bytes(body, MAX_BODY_BYTES).await.map_err(|_| too_large())?;
    let table = params.table.clone();
    let wanted = offload(body.len(), move || parse_lookup(&body, table)).await?;

    let snapshot = params.freshness().snapshot(&node, &dataset).await?;
    if wanted.unique_field.is_none() {
        refuse_table_with_keys(&snapshot, &params)?;
    }
    let version = snapshot.version();
    let estimated_bytes = wanted.keys.len() * snapshot.table().mean_record_bytes();
    let reservation = budget.reserve(estimated_bytes)?;
    let build_body = move || {
        let selection = Selection::parse(params.fields.as_deref())?;
        write_lookup_response(&snapshot, &wanted, &selection, estimated_bytes, reservation)
    };
    let json = offload(estimated_bytes / READ_COST_DIVISOR, build_body).await?;
    Ok(response::json(version, json))
}

/// Fails if a read by key names a table, because it would look as if the records were missing.
fn refuse_table_with_keys(snapshot: &Snapshot, params: &ReadParams) -> Result<(), ApiError> {
    if params.table.is_some() && !snapshot.manifest().settings.rules.tables.is_empty() {
        return Err(ApiError::bad_request(
            "a read by key takes no `table`: write the key as TABLE:KEY",
        ));
    }
    Ok(())
}

fn parse_lookup(body: &[u8], table: Option<String>) -> Result<Wanted, ApiError> {
    let Lookup { keys, by } = serde_json::from_slice(body).map_err(|error| {
        ApiError::bad_request(format!("the body must be {{\"keys\": [...]}}: {error}"))
    })?;
    if keys.len() > MAX_RECORDS_PER_REQUEST {
        let message = format!("a lookup is limited to {MAX_RECORDS_PER_REQUEST} keys");
        return Err(ApiError::too_large(message));
    }
    let keys = keys.into_iter().map(parse_key).collect::<Result<_, _>>()?;
    Ok(Wanted { keys, unique_field: by, table })
}

/// Parses one key. An integer of any length stands for its digits, as it does in a source.
fn parse_key(key: &RawValue) -> Result<String, ApiError> {
    let json = key.get();
    let is_integer = json.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    if is_integer {
        return Ok(json.into());
    }
    serde_json::from_str(json)
        .map_err(|_| ApiError::bad_request("a key must be a string or an integer"))
}

/// Returns the JSON with the record, or null, for each distinct key.
fn write_lookup_response(
    snapshot: &Snapshot,
    Wanted { keys, unique_field, table }: &Wanted,
    selection: &Selection<'_>,
    estimated_bytes: usize,
    mut reservation: Reservation,
) -> Result<Bytes, ApiError> {
    let find = |key: &str| match unique_field {
        Some(field) => snapshot.get_by_in(table.as_deref(), field, key),
        None => Ok(snapshot.get(key)),
    };
    // A wrong field is an error even if there are no keys.
    find("")?;

    let capacity = estimated_bytes.min(MAX_RESPONSE_BYTES) + RESPONSE_OVERHEAD_BYTES;
    let mut json = Vec::with_capacity(capacity);
    let mut seen = HashSet::with_capacity(keys.len());
    json.extend(format!("{{\"version\":{},\"records\":{{", snapshot.version()).as_bytes());
    for key in keys {
        let is_repeat = !seen.insert(key);
        if is_repeat {
            continue;
        }
        response::push_json_string(&mut json, key);
        json.push(b':');
        match find(key)? {
            Some(record) => json.extend_from_slice(&selection.json_of(record)),
            None => json.extend_from_slice(b"null"),
        }
        json.push(b',');
        reservation.grow_to(json.len())?;
        if json.len() > MAX_RESPONSE_BYTES {
            let message = "these records pass the limit of 128 MiB a lookup: ask for fewer";
            return Err(ApiError::too_large(message));
        }
    }
    if json.ends_with(b",") {
        json.pop();
    }
    json.extend(b"}}");
    Ok(reservation.attach_to(json))
}
