//! Every record of one version, a page at a time.

use std::sync::Arc;

use axum::{
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::StatusCode,
    response::Response,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::Deserialize;
use snapsync_common::{Stamp, Version, task::offload};

use super::{
    MAX_KEYS, answer,
    error::{ApiError, served},
    push_string,
};
use crate::{Node, Snapshot};

const DEFAULT_LIMIT: usize = 1000;
/// A page ends early once it is this large.
const PAGE_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Params {
    limit: Option<String>,
    cursor: Option<String>,
}

pub(super) async fn list(
    State(node): State<Node>,
    dataset: Result<Path<String>, PathRejection>,
    params: Result<Query<Params>, QueryRejection>,
) -> Result<Response, ApiError> {
    let (Path(dataset), Query(Params { limit, cursor })) = (dataset?, params?);
    let limit = match limit.filter(|text| !text.is_empty()) {
        None => DEFAULT_LIMIT,
        Some(text) => (text.parse().ok().filter(|limit| (1..=MAX_KEYS).contains(limit)))
            .ok_or_else(|| {
                ApiError::bad_request(format!("`limit` must be from 1 to {MAX_KEYS}"))
            })?,
    };
    let current = served(&node, &dataset)?;
    let (snapshot, after) = match cursor.filter(|text| !text.is_empty()) {
        None => (current, None),
        Some(text) => {
            let cursor = Cursor::decode(&text)
                .ok_or_else(|| ApiError::bad_request("this is not a cursor"))?;
            (resume(&node, &dataset, cursor.stamp)?, Some(cursor.after))
        }
    };
    let record_size = snapshot.table().raw_bytes() / snapshot.table().records().max(1);
    Ok(offload(limit * record_size as usize, move || page(&snapshot, after.as_deref(), limit))
        .await)
}

fn resume(node: &Node, dataset: &str, stamp: Stamp) -> Result<Arc<Snapshot>, ApiError> {
    node.0.datasets.load().get(dataset).and_then(|dataset| dataset.find(stamp)).ok_or_else(|| {
        let message =
            format!("this node does not hold version {}: start the listing again", stamp.version);
        ApiError::new(StatusCode::GONE, "version_gone", message)
    })
}

fn page(snapshot: &Snapshot, after: Option<&[u8]>, limit: usize) -> Response {
    let stamp = snapshot.stamp();
    let mut json = format!("{{\"version\":{},\"records\":[", stamp.version).into_bytes();
    let (mut entries, mut last) = (snapshot.table().entries_after(after), None);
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
            push_string(&mut json, &Cursor { stamp, after: key.into() }.encode());
        }
        None => json.extend(b"null"),
    }
    json.push(b'}');
    answer(stamp.version, json)
}

/// A place in a listing. It names a key, so it means the same on a node with other page sizes.
#[derive(Debug, PartialEq)]
struct Cursor {
    stamp: Stamp,
    after: Vec<u8>,
}

impl Cursor {
    fn encode(&self) -> String {
        let (version, digest) = (self.stamp.version.0, u128::from(self.stamp.digest));
        URL_SAFE_NO_PAD
            .encode([&version.to_be_bytes()[..], &digest.to_be_bytes(), &self.after].concat())
    }

    fn decode(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (version, rest) = bytes.split_first_chunk()?;
        let (digest, after) = rest.split_first_chunk()?;
        let (version, digest) =
            (Version(u64::from_be_bytes(*version)), u128::from_be_bytes(*digest).into());
        Some(Self { stamp: Stamp { version, digest }, after: after.into() })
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
