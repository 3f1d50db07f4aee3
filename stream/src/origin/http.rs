//! Fetches a route's documents from an HTTP service.

use serde::Deserialize;
use serde_json::{json, value::RawValue};
use snapsync_collector::{CellType, sql::row_writer::write_cell};
use snapsync_common::net::http::describe_error;

use crate::{
    Error,
    config::Endpoint,
    error::Result,
    model::{Key, Row},
};

/// The limit for the body of an HTTP service's response.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// The keys that a response mentions, each with its document if it has one.
type Records = Vec<(Key, Option<Row>)>;

/// Asks an HTTP service for the documents of `keys`.
///
/// The request and the response have the same format as those of a node's `lookup` route.
pub(super) async fn fetch_by_http(
    client: &reqwest::Client,
    endpoint: &Endpoint,
    keys: &[Key],
) -> Result<Records> {
    let unavailable = |error| Error::Unavailable(describe_error(error));
    let request = client.post(endpoint.url.0.clone()).json(&json!({ "keys": keys }));
    let response = request.send().await.map_err(unavailable)?;
    let mut response = response.error_for_status().map_err(unavailable)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unavailable)? {
        body.extend(chunk);
        if body.len() > MAX_RESPONSE_BYTES {
            let cause = "the answer is larger than the limit of 256 MiB: lower `batch`";
            return Err(Error::Setup(cause.into()));
        }
    }
    parse_response(&body, keys).map_err(|cause| {
        Error::Setup(format!(r#"expected {{"records": {{KEY: object or null}}}}: {cause}"#))
    })
}

/// Returns the documents of those `keys` that the response mentions.
fn parse_response(body: &[u8], keys: &[Key]) -> Result<Records, String> {
    #[derive(Deserialize)]
    struct LookupResponse<'a> {
        #[serde(borrow)]
        records: std::collections::HashMap<String, Option<&'a RawValue>>,
    }
    let LookupResponse { records } =
        serde_json::from_slice(body).map_err(|error| error.to_string())?;
    let mut documents = Records::new();
    for key in keys {
        if let Some(record) = records.get(&**key) {
            let document = record.map(compact_object).transpose()?;
            documents.push((key.clone(), document));
        }
    }
    Ok(documents)
}

/// Returns `record` without whitespace. Fails unless it is a JSON object.
fn compact_object(record: &RawValue) -> Result<Row, String> {
    let mut compacted = Vec::new();
    write_cell(record.get(), CellType::Json, &mut compacted)?;
    match String::from_utf8(compacted) {
        Ok(json) if json.starts_with('{') => Row::parse(&json),
        _ => Err("a record is no object".into()),
    }
}
