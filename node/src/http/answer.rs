//! Answers that come from one version.

use std::io::Write;

use axum::{
    body::Body,
    http::{
        HeaderMap, HeaderName, HeaderValue, StatusCode,
        header::{ACCEPT_ENCODING, CONTENT_TYPE, ETAG, IF_NONE_MATCH},
    },
    response::Response,
};
use flate2::{Compression, write::GzEncoder};
use snapsync_common::{KeyHash, Version};

use crate::Record;

pub(super) const VERSION_HEADER: HeaderName = HeaderName::from_static("snapsync-version");

/// JSON that names its version.
#[inline]
pub(super) fn json(version: Version, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(VERSION_HEADER, version.0.into());
    response
}

/// One record, or 304 if the `request` shows that the client has it.
#[inline]
pub(super) fn record(version: Version, record: Record<'_>, request: &HeaderMap) -> Response {
    // The record's own hash, so that the tag outlives versions which leave the record alone.
    let (value, mut tag) = (record.to_vec(), [b'"'; 18]);
    let hash = u128::from(KeyHash::of(record.0.key).digest(&value)) as u64;
    hex::encode_to_slice(hash.to_be_bytes(), &mut tag[1..17])
        .expect("eight bytes make sixteen digits");

    let mut response = json(version, value);
    if client_has(request, &tag) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        *response.body_mut() = Body::empty();
    }
    response
        .headers_mut()
        .insert(ETAG, HeaderValue::from_bytes(&tag).expect("hex digits are valid"));
    response
}

fn client_has(request: &HeaderMap, tag: &[u8]) -> bool {
    let mut theirs = items(request, IF_NONE_MATCH).map(|theirs| theirs.trim_start_matches("W/"));
    theirs.any(|theirs| theirs.as_bytes() == tag || theirs == "*")
}

pub(super) fn accepts_gzip(request: &HeaderMap) -> bool {
    items(request, ACCEPT_ENCODING).any(|item| {
        let (coding, weight) = item.split_once(';').unwrap_or((item, ""));
        let is_refused = weight.trim().strip_prefix("q=").is_some_and(|q| q.parse() == Ok(0.0));
        coding.trim().eq_ignore_ascii_case("gzip") && !is_refused
    })
}

pub(super) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes every write")
}

/// The items of a header that is a list.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

/// Appends `text` as a JSON string.
pub(super) fn push_string(json: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(json, text).expect("a vector takes every write");
}
