//! Lists the records of one version, one page at a time.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_ENCODING, VARY},
    },
    response::{IntoResponse, Response},
};
use snapsync_common::{KeyHash, VersionId, runtime::offload};

use super::listing_query::Listing;
use crate::{
    Node, Query, Record, Snapshot,
    http::{
        ApiError,
        cursor::Cursor,
        openapi::{InDataset, Page},
        params::{Freshness, Params, ReadParams, Selection},
        response::{self, push_json_string},
    },
    memory::Match,
};

/// How long a replaced version stays in memory after a listing last read a page of it.
const KEEP_TIME: Duration = Duration::from_secs(30);
/// The same for a search for one first or last record. Such searches are frequent, and hardly ever
/// go on, so they would keep many versions for nothing.
const SEARCH_KEEP_TIME: Duration = Duration::from_secs(5);
/// A page ends before its `limit` once it has this many bytes.
const MAX_PAGE_BYTES: usize = 16 << 20;

/// A page of one version's records: all of them, or those that an index finds.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/records", params(InDataset, Listing, ReadParams, Freshness),
    responses((status = OK, description = "The page, compressed if gzip is accepted", body = Page)),
)]
pub(in crate::http) async fn list(
    State(node): State<Node>,
    Params(dataset, parameters): Params<String, Vec<(String, String)>>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let listing = Listing::new(parameters)?;
    let limit = listing.limit()?;
    let min_version = listing.min_version()?;
    let query = listing.query()?;
    let filter_hash = query.as_ref().map_or(0, hash_query);

    let current = Freshness { min_version }.snapshot(&node, &dataset).await?;
    let cursor = parse_cursor(listing.cursor.as_deref(), filter_hash)?;
    let snapshot = match &cursor {
        Some(cursor) => find_listed_version(&node, &dataset, cursor.version_id)?,
        None => current,
    };

    let version = snapshot.version();
    let record_count = limit.min(snapshot.records() as usize);
    let estimated_bytes = MAX_PAGE_BYTES.min(record_count * snapshot.table().mean_record_bytes());
    let mut reservation = node.state.http.memory_budget.reserve(estimated_bytes)?;
    let is_search =
        limit == 1 && cursor.is_none() && query.as_ref().is_some_and(Query::needs_order);
    let keep_time = if is_search { SEARCH_KEEP_TIME } else { KEEP_TIME };
    let use_gzip = response::accepts_gzip(&headers);
    let build_body = move || -> Result<Vec<u8>, ApiError> {
        let selection = Selection::parse(listing.fields.as_deref())?;
        let after = cursor.as_ref().map(|cursor| cursor.position.as_slice());
        let json = match &query {
            Some(query) => write_page(
                &snapshot,
                snapshot.matches(query, after)?,
                &selection,
                filter_hash,
                limit,
                keep_time,
            ),
            None => {
                let entries = snapshot.table().entries_after(after);
                let matches = entries.map(|entry| Match { entry, ordinal: None });
                write_page(&snapshot, matches, &selection, filter_hash, limit, keep_time)
            }
        };
        Ok(if use_gzip { response::gzip(&json) } else { json })
    };
    let body = offload(estimated_bytes, build_body).await?;
    reservation.grow_to(body.len())?;

    let encoding_header = use_gzip.then_some([(CONTENT_ENCODING, "gzip")]);
    let response = response::json(version, reservation.attach_to(body));
    Ok(([(VARY, "accept-encoding")], encoding_header, response).into_response())
}

/// Returns the hash that ties a cursor to its query. It is the same on every node.
fn hash_query(query: &Query) -> u32 {
    let Query { table, index, values, prefix, from, to, is_descending } = query;
    let conditions = match &values[..] {
        // Nodes of the first release know only this kind of query, and hash it in this way.
        [value] if !query.needs_order() && table.is_none() => value.clone(),
        _ => serde_json::json!([table, values, prefix, from, to, is_descending]).to_string(),
    };
    u128::from(KeyHash::of(index.as_bytes()).digest(conditions.as_bytes())) as u32
}

/// Parses the `cursor` parameter, which must belong to this filter. An empty one counts as absent.
fn parse_cursor(text: Option<&str>, filter_hash: u32) -> Result<Option<Cursor>, ApiError> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(None) };
    let Some(cursor) = Cursor::decode(text) else {
        return Err(ApiError::bad_request("this is not a cursor"));
    };
    if cursor.filter_hash != filter_hash {
        return Err(ApiError::bad_request(
            "send the same `index`, `value` and other conditions with each cursor",
        ));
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

/// Returns the JSON of a page with up to `limit` of `matches`, and a cursor if more are left.
fn write_page<'a>(
    snapshot: &Snapshot,
    mut matches: impl Iterator<Item = Match<'a>>,
    selection: &Selection<'_>,
    filter_hash: u32,
    limit: usize,
    keep_time: Duration,
) -> Vec<u8> {
    let mut json = format!("{{\"version\":{},\"records\":[", snapshot.version()).into_bytes();
    let mut last_match = None;
    for found in matches.by_ref().take(limit) {
        if last_match.is_some() {
            json.push(b',');
        }
        json.extend(b"{\"key\":");
        push_json_string(&mut json, &String::from_utf8_lossy(found.entry.key));
        json.extend(b",\"value\":");
        json.extend(selection.json_of(Record(found.entry)));
        json.push(b'}');
        last_match = Some(found);
        if json.len() >= MAX_PAGE_BYTES {
            break;
        }
    }

    json.extend(b"],\"next\":");
    let has_more = matches.next().is_some();
    match last_match {
        Some(last) if has_more => {
            snapshot.keep_for_listing(keep_time);
            let cursor =
                Cursor { version_id: snapshot.stamp(), filter_hash, position: last.position() };
            push_json_string(&mut json, &cursor.encode());
        }
        _ => json.extend(b"null"),
    }
    json.push(b'}');
    json
}
