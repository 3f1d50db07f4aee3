//! Writes documents with the bulk API, and decides whether a failure is the document's fault.

use std::{collections::HashMap, fmt::Write};

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::Value;

use super::{
    api::{INDEX_NOT_FOUND, SearchApi, error_reason},
    routing::{DocumentWrite, Routing},
};
use crate::{error::Result, model::Key, targets::KeyError};

/// Parts of the errors that the state of the index causes, whatever the document is.
const INDEX_FAULTS: [&str; 7] = [
    INDEX_NOT_FOUND,
    "index_closed",
    "invalid_index_name",
    "no write index",
    "routing_missing",
    "pipeline with id",
    "data stream",
];
/// Parts of the errors that a document's own fields cause, so that a retry would fail again.
const DOCUMENT_FAULTS: [&str; 9] = [
    "parsing_exception",
    "parse_exception",
    "mapper_exception",
    "strict_dynamic_mapping",
    "failed to parse",
    "immense term",
    "mapper [",
    "field [",
    "field name",
];
/// A part of the errors for a full mapping. They name a field, but an index setting ends them.
const MAPPING_LIMIT: &str = "Limit of ";

/// How a bulk request has ended.
pub(super) enum BulkOutcome {
    Answered {
        errors: Vec<KeyError>,
        /// The index that got the documents, which is never an alias.
        written_index: Option<String>,
    },
    /// The server takes no request of this size.
    TooLarge,
}

/// One item of a bulk request. Without a document, it is a delete.
struct Action<'a> {
    key: &'a Key,
    routing: &'a Routing,
    json: Option<&'a str>,
}

impl DocumentWrite<'_> {
    /// The deletes go first, because two routing values may select the same shard.
    fn actions(&self) -> impl Iterator<Item = Action<'_>> {
        let key = self.key;
        let deletes = self.deletes.iter().map(move |routing| Action { key, routing, json: None });
        let write =
            self.document.as_ref().map(|(routing, json)| Action { key, routing, json: Some(json) });
        deletes.chain(write)
    }
}

/// The response to `_bulk`. Each item maps the name of its action to the result.
#[derive(Deserialize)]
struct BulkResponse {
    items: Vec<HashMap<String, BulkItemResult>>,
}

/// The result of one action in a bulk request.
#[derive(Deserialize)]
struct BulkItemResult {
    #[serde(rename = "_index")]
    index: Option<String>,
    status: u16,
    error: Option<Value>,
}

/// What is to blame for an item that has failed.
#[derive(Debug, PartialEq)]
enum Fault {
    Document,
    Index,
    /// The item is tried again, because a parked change waits for a person.
    Unknown,
}

impl SearchApi {
    /// Sends one bulk request. It fails as a whole if the index takes no document at all.
    pub(super) async fn send_bulk(
        &self,
        writes: &[DocumentWrite<'_>],
        version: u64,
    ) -> Result<BulkOutcome> {
        let actions: Vec<_> = writes.iter().flat_map(DocumentWrite::actions).collect();
        let query = "filter_path=items.*._index,items.*.status,items.*.error";
        let request = self
            .request(Method::POST, &[&self.index, "_bulk"], Some(query))
            .header("content-type", "application/x-ndjson")
            .body(bulk_body(&actions, version));
        let response =
            self.send(request, |rejection| rejection.status == StatusCode::PAYLOAD_TOO_LARGE);
        let Some(BulkResponse { items }) = response.await? else {
            return Ok(BulkOutcome::TooLarge);
        };
        let results: Vec<_> = items.into_iter().flat_map(HashMap::into_values).collect();
        if results.len() != actions.len() {
            return Err(self.unavailable("the bulk call left items unanswered"));
        }

        let mut errors = Vec::new();
        let mut written_index = None;
        for (action, BulkItemResult { index, status, error }) in actions.iter().zip(results) {
            let is_already_deleted = status == StatusCode::NOT_FOUND && action.json.is_none();
            if (200..300).contains(&status) || is_already_deleted {
                written_index = index;
                continue;
            }
            let cause =
                format!("{status} {}", error.as_ref().map(error_reason).unwrap_or_default());
            match classify(status, &cause) {
                Fault::Document => errors.push(KeyError::permanent(action.key, cause)),
                Fault::Unknown => errors.push(KeyError::retryable(action.key, cause)),
                Fault::Index => return Err(self.unavailable(cause)),
            }
        }
        Ok(BulkOutcome::Answered { errors, written_index })
    }
}

/// Returns the body of a bulk request: a line for each action, followed by its document if any.
fn bulk_body(actions: &[Action<'_>], version: u64) -> String {
    let mut body = String::new();
    for &Action { key, routing, json } in actions {
        let action = if json.is_some() { "index" } else { "delete" };
        let id = Value::from(&**key);
        let to_field = |routing: &str| format!(r#","routing":{}"#, Value::from(routing));
        let routing = routing.as_deref().map(to_field).unwrap_or_default();
        // Writing to a `String` cannot fail.
        let _ = writeln!(
            body,
            r#"{{"{action}":{{"_id":{id}{routing},"version":{version},"version_type":"external_gte"}}}}"#
        );
        if let Some(json) = json {
            body.push_str(json);
            body.push('\n');
        }
    }
    body
}

/// The server answers 400 for faults of the index too, so only the message tells them apart.
///
/// The document's faults are tested first, because their messages quote the document's values.
fn classify(status: u16, cause: &str) -> Fault {
    let mentions = |parts: &[&str]| parts.iter().any(|part| cause.contains(part));
    if cause.contains(MAPPING_LIMIT) {
        Fault::Unknown
    } else if status == StatusCode::BAD_REQUEST && mentions(&DOCUMENT_FAULTS) {
        Fault::Document
    } else if mentions(&INDEX_FAULTS) {
        Fault::Index
    } else {
        Fault::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::{Fault::*, *};

    #[test]
    fn only_a_fault_of_the_document_is_permanent() {
        for (status, cause, expected) in [
            (400, "mapper_parsing_exception: Preview of field's value: 'data stream'", Document),
            (400, "document_parsing_exception: [1:9] failed to parse field [a]", Document),
            (
                400,
                "illegal_argument_exception: Document contains at least one immense term",
                Document,
            ),
            (400, "illegal_argument_exception: no write index is defined for alias [a]", Index),
            (400, "illegal_argument_exception: pipeline with id [p] does not exist", Index),
            (400, "index_closed_exception: closed", Index),
            (
                400,
                "document_parsing_exception: Limit of total fields [9] has been exceeded",
                Unknown,
            ),
            (400, "validation_exception: this action would add [2] total shards", Unknown),
            (429, "rejected_execution_exception", Unknown),
        ] {
            assert_eq!(classify(status, cause), expected, "{cause}");
        }
    }
}
