//! Lists the records of one version, one page at a time.

use std::sync::Arc;

use axum::{
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_ENCODING, VARY},
    },
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use snapsync_common::{KeyHash, VersionId, format::Entry, runtime::offload};
use utoipa::IntoParams;

use crate::{
    Node, Snapshot,
    http::{
        ApiError, MAX_RECORDS_PER_REQUEST,
        cursor::Cursor,
        openapi::{InDataset, Page},
        params::{Freshness, Params},
        response::{self, push_json_string},
    },
};

const DEFAULT_LIMIT: usize = 1000;
/// A page ends before its `limit` once it has this many bytes.
const MAX_PAGE_BYTES: usize = 16 << 20;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(in crate::http) struct Listing {
    /// The most records in the page; 1,000 by default.
    #[param(value_type = Option<u32>, minimum = 1, maximum = 10_000)]
    limit: Option<String>,
    /// The `next` of the page before.
    cursor: Option<String>,
    /// An indexed field. Repeat it, and `value`, with each cursor.
    index: Option<String>,
    /// The value that the records have in that field.
    value: Option<String>,
    #[param(ignore)]
    min_version: Option<u64>,
}

/// Selects the records that have `value` in the indexed `field`.
struct IndexFilter {
    field: String,
    value: String,
}

impl IndexFilter {
    fn from_params(index: Option<String>, value: Option<String>) -> Result<Option<Self>, ApiError> {
        match (index, value) {
            (Some(field), Some(value)) => Ok(Some(Self { field, value })),
            (None, None) => Ok(None),
            _ => Err(ApiError::bad_request("`index` and `value` go together")),
        }
    }

    /// Returns the hash that ties a cursor to this filter.
    fn hash(&self) -> u32 {
        let digest = KeyHash::of(self.field.as_bytes()).digest(self.value.as_bytes());
        u128::from(digest) as u32
    }
}

/// A page of one version's records: all of them, or those with a value in an indexed field.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/records", params(InDataset, Listing, Freshness),
    responses((status = OK, description = "The page, compressed if gzip is accepted", body = Page)),
)]
pub(in crate::http) async fn list(
    State(node): State<Node>,
    Params(dataset, listing): Params<String, Listing>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let Listing { limit, cursor, index, value, min_version } = listing;
    let limit = parse_limit(limit.as_deref())?;
    let filter = IndexFilter::from_params(index, value)?;
    let filter_hash = filter.as_ref().map_or(0, IndexFilter::hash);

    let current = Freshness { min_version }.snapshot(&node, &dataset).await?;
    let cursor = parse_cursor(cursor.as_deref(), filter_hash)?;
    let snapshot = match &cursor {
        Some(cursor) => find_listed_version(&node, &dataset, cursor.version_id)?,
        None => current,
    };

    let version = snapshot.version();
    let record_count = limit.min(snapshot.records() as usize);
    let estimated_bytes = MAX_PAGE_BYTES.min(record_count * snapshot.table().mean_record_bytes());
    let mut reservation = node.state.http.memory_budget.reserve(estimated_bytes)?;
    let use_gzip = response::accepts_gzip(&headers);
    let build_body = move || -> Result<Vec<u8>, ApiError> {
        let table = snapshot.table();
        let after = cursor.as_ref().map(|cursor| cursor.last_key.as_slice());
        let json = match &filter {
            Some(filter) => {
                let entries = snapshot.index(&filter.field)?.find(table, &filter.value, after);
                write_page(&snapshot, entries, filter_hash, limit)
            }
            None => write_page(&snapshot, table.entries_after(after), filter_hash, limit),
        };
        Ok(if use_gzip { response::gzip(&json) } else { json })
    };
    let body = offload(estimated_bytes, build_body).await?;
    reservation.grow_to(body.len())?;

    let encoding_header = use_gzip.then_some([(CONTENT_ENCODING, "gzip")]);
    let response = response::json(version, reservation.attach_to(body));
    Ok(([(VARY, "accept-encoding")], encoding_header, response).into_response())
}

/// Parses the `limit` parameter. An empty one counts as absent.
fn parse_limit(text: Option<&str>) -> Result<usize, ApiError> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(DEFAULT_LIMIT) };
    match text.parse() {
        Ok(limit @ 1..=MAX_RECORDS_PER_REQUEST) => Ok(limit),
        _ => {
            let message = format!("`limit` must be from 1 to {MAX_RECORDS_PER_REQUEST}");
            Err(ApiError::bad_request(message))
        }
    }
}

/// Parses the `cursor` parameter, which must belong to this filter. An empty one counts as absent.
fn parse_cursor(text: Option<&str>, filter_hash: u32) -> Result<Option<Cursor>, ApiError> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(None) };
    let Some(cursor) = Cursor::decode(text) else {
        return Err(ApiError::bad_request("this is not a cursor"));
    };
    if cursor.filter_hash != filter_hash {
        return Err(ApiError::bad_request("send the same `index` and `value` with each cursor"));
    }
    Ok(Some(cursor))
}

/// Returns the version on which a listing began, or 410 if it is no longer in memory.
fn find_listed_version(
    node: &Node,
    dataset: &str,
    id: VersionId,
) -> Result<Arc<Snapshot>, ApiError> {
    let datasets = node.state.datasets.load();
    let snapshot = datasets.get(dataset).and_then(|dataset| dataset.find_version(id));
    snapshot.ok_or_else(|| {
        let message =
            format!("this node does not hold version {}: start the listing again", id.version);
        ApiError::new(StatusCode::GONE, "version_gone", message)
    })
}

/// Returns the JSON of a page with up to `limit` of `entries`, and a cursor if more are left.
fn write_page<'a>(
    snapshot: &Snapshot,
    mut entries: impl Iterator<Item = Entry<'a>>,
    filter_hash: u32,
    limit: usize,
) -> Vec<u8> {
    let mut json = format!("{{\"version\":{},\"records\":[", snapshot.version()).into_bytes();
    let mut last_key = None;
    for entry in entries.by_ref().take(limit) {
        if last_key.is_some() {
            json.push(b',');
        }
        json.extend(b"{\"key\":");
        push_json_string(&mut json, &String::from_utf8_lossy(entry.key));
        json.extend(b",\"value\":");
        json.extend(entry.value());
        json.push(b'}');
        last_key = Some(entry.key);
        if json.len() >= MAX_PAGE_BYTES {
            break;
        }
    }

    json.extend(b"],\"next\":");
    let has_more = entries.next().is_some();
    match last_key {
        Some(key) if has_more => {
            snapshot.keep_for_listing();
            let cursor = Cursor { version_id: snapshot.stamp(), filter_hash, last_key: key.into() };
            push_json_string(&mut json, &cursor.encode());
        }
        _ => json.extend(b"null"),
    }
    json.push(b'}');
    json
}
