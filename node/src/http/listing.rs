//! Every record of one version, a page at a time.

use std::sync::Arc;

use axum::{
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_ENCODING, VARY},
    },
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::Deserialize;
use snapsync_common::{KeyHash, Version, VersionId, format::Entry, runtime::offload};
use utoipa::IntoParams;

use super::{
    ApiError, MAX_KEYS,
    answer::{
        push_string, {self},
    },
    openapi::{InDataset, Page},
    params::{Freshness, Params},
};
use crate::{Node, Snapshot};

const DEFAULT_LIMIT: usize = 1000;
/// A page ends early once it is this large.
const PAGE_BYTES: usize = 16 << 20;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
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

/// A page of one version's records: all of them, or those with a value in an indexed field.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/records", params(InDataset, Listing, Freshness),
    responses((status = OK, description = "The page, compressed if gzip is accepted", body = Page)),
)]
pub(super) async fn list(
    State(node): State<Node>,
    Params(dataset, listing): Params<String, Listing>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let Listing { limit, cursor, index, value, min_version } = listing;
    let limit =
        limit.filter(|text| !text.is_empty()).map_or(Some(DEFAULT_LIMIT), |text| text.parse().ok());
    let limit = (limit.filter(|limit| (1..=MAX_KEYS).contains(limit)))
        .ok_or_else(|| ApiError::bad_request(format!("`limit` must be from 1 to {MAX_KEYS}")))?;
    if index.is_some() != value.is_some() {
        return Err(ApiError::bad_request("`index` and `value` go together"));
    }
    let filter = index.zip(value);
    let current = Freshness { min_version }.snapshot(&node, &dataset).await?;
    let mark = filter.as_ref().map_or(0, |(field, value)| {
        u128::from(KeyHash::of(field.as_bytes()).digest(value.as_bytes())) as u32
    });
    let (snapshot, after) = match cursor.filter(|text| !text.is_empty()) {
        None => (current, None),
        Some(text) => {
            let cursor = Cursor::decode(&text)
                .ok_or_else(|| ApiError::bad_request("this is not a cursor"))?;
            if cursor.filter != mark {
                return Err(ApiError::bad_request(
                    "send the same `index` and `value` with each cursor",
                ));
            }
            (resume(&node, &dataset, cursor.stamp)?, Some(cursor.after))
        }
    };

    let (version, records) = (snapshot.version(), limit.min(snapshot.records() as usize));
    let size = PAGE_BYTES.min(records * snapshot.table().mean_record_bytes());
    let (mut share, compress) = (node.0.http.budget.take(size)?, answer::accepts_gzip(&headers));
    let body = offload(size, move || {
        let (table, after) = (snapshot.table(), after.as_deref());
        let json = match &filter {
            Some((field, value)) => {
                page(&snapshot, snapshot.index(field)?.find(table, value, after), mark, limit)
            }
            None => page(&snapshot, table.entries_after(after), mark, limit),
        };
        Ok::<_, ApiError>(if compress { answer::gzip(&json) } else { json })
    });
    let body = body.await?;
    share.cover(body.len())?;
    let answer = answer::json(version, share.until_sent(body));
    Ok(([(VARY, "accept-encoding")], compress.then_some([(CONTENT_ENCODING, "gzip")]), answer)
        .into_response())
}

fn resume(node: &Node, dataset: &str, stamp: VersionId) -> Result<Arc<Snapshot>, ApiError> {
    node.0.datasets.load().get(dataset).and_then(|dataset| dataset.find(stamp)).ok_or_else(|| {
        let message =
            format!("this node does not hold version {}: start the listing again", stamp.version);
        ApiError::new(StatusCode::GONE, "version_gone", message)
    })
}

fn page<'a>(
    snapshot: &Snapshot,
    mut entries: impl Iterator<Item = Entry<'a>>,
    filter: u32,
    limit: usize,
) -> Vec<u8> {
    let stamp = snapshot.stamp();
    let mut json = format!("{{\"version\":{},\"records\":[", stamp.version).into_bytes();
    let mut last = None;
    for entry in entries.by_ref().take(limit) {
        json.extend(if last.is_some() { &b",{\"key\":"[..] } else { b"{\"key\":" });
        push_string(&mut json, &String::from_utf8_lossy(entry.key));
        json.extend(b",\"value\":");
        json.extend(entry.value());
        json.push(b'}');
        last = Some(entry.key);
        if json.len() >= PAGE_BYTES {
            break;
        }
    }
    json.extend(b"],\"next\":");
    match entries.next().and(last) {
        Some(key) => {
            snapshot.keep_for_listing();
            push_string(&mut json, &Cursor { stamp, filter, after: key.into() }.encode());
        }
        None => json.extend(b"null"),
    }
    json.push(b'}');
    json
}

/// A place in a listing. It names a key, so it means the same on a node with other page sizes.
#[derive(Debug, PartialEq)]
struct Cursor {
    stamp: VersionId,
    /// A hash of the index and the value, or 0.
    filter: u32,
    after: Vec<u8>,
}

impl Cursor {
    fn encode(&self) -> String {
        let (version, digest) = (self.stamp.version.0, u128::from(self.stamp.digest));
        URL_SAFE_NO_PAD.encode(
            [
                &version.to_be_bytes()[..],
                &digest.to_be_bytes(),
                &self.filter.to_be_bytes(),
                &self.after,
            ]
            .concat(),
        )
    }

    fn decode(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (version, rest) = bytes.split_first_chunk()?;
        let (digest, rest) = rest.split_first_chunk()?;
        let (filter, after) = rest.split_first_chunk()?;
        let (version, digest) =
            (Version(u64::from_be_bytes(*version)), u128::from_be_bytes(*digest).into());
        Some(Self {
            stamp: VersionId { version, digest },
            filter: u32::from_be_bytes(*filter),
            after: after.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_is_refused_or_is_exactly_one_cursor(text in "[A-Za-z0-9_-]{0,60}|.{0,60}") {
            prop_assert!(Cursor::decode(&text).is_none_or(|cursor| cursor.encode() == text));
        }
    }
}
