//! A target that keeps an index in Elasticsearch or OpenSearch, with a document for each row.

use std::{
    collections::HashMap,
    fmt::Write,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};
use snapsync_common::{Clock, net::http::describe_error};

use super::{
    KeyError, Mutation, ScanContent, Target, TargetCapabilities, TargetRow, WriteBatch,
    remove_invalid,
};
use crate::{Error, config::Endpoint, context::StreamContext, error::Result, model::Key};

/// The longest id that an index accepts. A longer one would fail its whole bulk request.
const MAX_ID_BYTES: usize = 512;
/// How long the server keeps a scan open between two pages.
const SCROLL_TIMEOUT: &str = "5m";
/// The most documents in one page of a scan.
const SCROLL_PAGE_DOCUMENTS: usize = 2000;
/// Document versions follow the clock in microseconds, and the clock counts milliseconds.
const VERSIONS_PER_MILLISECOND: u64 = 1000;

pub(super) struct SearchTarget {
    client: Client,
    endpoint: Endpoint,
    index: String,
    clock: Clock,
    /// The lowest document version that the next write may use. Versions always rise, so that a
    /// request that timed out and is applied late cannot overwrite a newer write.
    next_version: AtomicU64,
}

/// The response to `_bulk`. Each item maps the name of its action to the result.
#[derive(Deserialize)]
struct BulkResponse {
    items: Vec<HashMap<String, BulkItemResult>>,
}

/// The result of one action in a bulk request.
#[derive(Deserialize)]
struct BulkItemResult {
    status: u16,
    error: Option<Value>,
}

/// One page of the response to a scrolling `_search`.
#[derive(Deserialize)]
struct ScrollPage {
    #[serde(rename = "_scroll_id")]
    scroll_id: Option<String>,
    #[serde(rename = "_shards")]
    shards: Value,
    hits: HitList,
}

/// The documents in the response to `_search`, or to `_mget`, which calls them `docs`.
#[derive(Deserialize)]
struct HitList {
    #[serde(alias = "docs")]
    hits: Vec<SearchHit>,
}

/// One document of a response. Only `_mget` sets `found` and `error`.
#[derive(Deserialize)]
struct SearchHit {
    #[serde(rename = "_id")]
    id: String,
    #[serde(rename = "_source")]
    source: Option<Box<RawValue>>,
    found: Option<bool>,
    error: Option<Value>,
}

impl From<SearchHit> for TargetRow {
    fn from(hit: SearchHit) -> Self {
        Self::new(hit.id, hit.source.as_deref().map_or("", RawValue::get))
    }
}

impl SearchTarget {
    pub(super) fn new(context: &StreamContext, endpoint: Endpoint, index: String) -> Result<Self> {
        Ok(Self {
            client: endpoint.client()?,
            endpoint,
            index,
            clock: context.clock.clone(),
            next_version: AtomicU64::new(0),
        })
    }

    /// Starts a request to `path` below the endpoint's URL.
    fn request(&self, method: Method, path: &[&str], query: Option<&str>) -> RequestBuilder {
        let mut url = self.endpoint.url.0.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url.set_query(query);
        self.client.request(method, url)
    }

    /// Sends a request, and parses the response. Returns `None` if the status is `allowed_failure`.
    async fn send<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        allowed_failure: Option<StatusCode>,
    ) -> Result<Option<T>> {
        let request_failed = |error| self.unavailable(describe_error(error));
        let response = request.send().await.map_err(request_failed)?;
        let status = response.status();
        if Some(status) == allowed_failure {
            return Ok(None);
        }
        if status.is_success() {
            let body = response.json().await.map_err(request_failed)?;
            return Ok(Some(body));
        }
        let body: Value = response.json().await.unwrap_or_default();
        let cause = format!("{status} {}", error_reason(&body["error"]));
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(Error::Setup(cause).context(&self.endpoint))
            }
            _ => Err(self.unavailable(cause)),
        }
    }

    fn unavailable(&self, cause: impl Into<String>) -> Error {
        Error::Unavailable(cause.into()).context(&self.endpoint)
    }

    /// Returns a document version that is higher than all earlier ones.
    fn take_version(&self) -> u64 {
        self.next_version.fetch_max(self.clock.now().0 * VERSIONS_PER_MILLISECOND, Relaxed);
        self.next_version.fetch_add(1, Relaxed)
    }

    /// Sends one bulk request, and returns the result of each mutation.
    ///
    /// Returns `None` if the request is too large for the server.
    async fn send_bulk(&self, mutations: &[Mutation<'_>]) -> Result<Option<Vec<BulkItemResult>>> {
        let query = "filter_path=items.*.status,items.*.error";
        let request = self
            .request(Method::POST, &[&self.index, "_bulk"], Some(query))
            .header("content-type", "application/x-ndjson")
            .body(bulk_body(mutations, self.take_version()));
        let response = self.send(request, Some(StatusCode::PAYLOAD_TOO_LARGE)).await?;
        let Some(BulkResponse { items }) = response else { return Ok(None) };
        let results: Vec<_> = items.into_iter().flat_map(HashMap::into_values).collect();
        if results.len() != mutations.len() {
            return Err(self.unavailable("the bulk call left items unanswered"));
        }
        Ok(Some(results))
    }

    /// Starts a scan, and returns its first page. Returns `None` if the index does not exist.
    async fn first_page(&self, content: ScanContent) -> Result<Option<ScrollPage>> {
        // A search sees recent writes only after a refresh.
        let refresh = self.request(Method::POST, &[&self.index, "_refresh"], None);
        self.send::<Value>(refresh, Some(StatusCode::NOT_FOUND)).await?;

        let query = format!("scroll={SCROLL_TIMEOUT}");
        let with_source = content == ScanContent::Rows;
        let search = self.request(Method::POST, &[&self.index, "_search"], Some(&query)).json(
            &json!({ "size": SCROLL_PAGE_DOCUMENTS, "sort": ["_doc"], "_source": with_source }),
        );
        self.send(search, Some(StatusCode::NOT_FOUND)).await
    }

    async fn next_page(&self, scroll_id: &str) -> Result<Option<ScrollPage>> {
        let request = self
            .request(Method::POST, &["_search", "scroll"], None)
            .json(&json!({ "scroll": SCROLL_TIMEOUT, "scroll_id": scroll_id }));
        self.send(request, None).await
    }

    async fn clear_scroll(&self, scroll_id: &str) {
        let request = self
            .request(Method::DELETE, &["_search", "scroll"], None)
            .json(&json!({ "scroll_id": scroll_id }));
        // A failure does no harm, because the scroll expires by itself.
        let _ = request.send().await;
    }
}

/// Returns the body of a bulk request: a line for each action, followed by its document if any.
fn bulk_body(mutations: &[Mutation<'_>], version: u64) -> String {
    let mut body = String::new();
    for &Mutation { key, ref json, .. } in mutations {
        let action = if json.is_some() { "index" } else { "delete" };
        let id = Value::from(&**key);
        // Writing to a `String` cannot fail.
        let _ = writeln!(
            body,
            r#"{{"{action}":{{"_id":{id},"version":{version},"version_type":"external_gte"}}}}"#
        );
        if let Some(json) = json {
            body.push_str(json);
            body.push('\n');
        }
    }
    body
}

/// Describes the `error` object of a response.
fn error_reason(error: &Value) -> String {
    let fields = [&error["type"], &error["reason"], &error["caused_by"]["reason"]];
    let texts: Vec<_> = fields.into_iter().filter_map(Value::as_str).collect();
    texts.join(": ")
}

/// Returns the error for a mutation that the server did not apply, or `None` if it succeeded.
fn to_key_error(mutation: &Mutation<'_>, result: &BulkItemResult) -> Option<KeyError> {
    let is_success = (200..300).contains(&result.status);
    let is_already_deleted = result.status == StatusCode::NOT_FOUND && mutation.json.is_none();
    if is_success || is_already_deleted {
        return None;
    }
    let reason = result.error.as_ref().map(error_reason).unwrap_or_default();
    let cause = format!("{} {reason}", result.status);
    // A closed index is the only cause of a 400 that has nothing to do with the document.
    if result.status == StatusCode::BAD_REQUEST && !cause.contains("index_closed") {
        Some(KeyError::permanent(mutation.key, cause))
    } else {
        Some(KeyError::retryable(mutation.key, cause))
    }
}

#[async_trait]
impl Target for SearchTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        static CAPABILITIES: TargetCapabilities = TargetCapabilities::KEY_VALUE;
        &CAPABILITIES
    }

    /// Splits a request that is too large into halves, until the server accepts them.
    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let mut mutations = batch.mutations;
        let mut key_errors = remove_invalid(
            &mut mutations,
            |mutation| (1..=MAX_ID_BYTES).contains(&mutation.key.len()),
            "an id must have 1 to 512 bytes",
        );
        if mutations.is_empty() {
            return Ok(key_errors);
        }
        let mut unsent = vec![&mutations[..]];
        while let Some(chunk) = unsent.pop() {
            if let Some(results) = self.send_bulk(chunk).await? {
                for (mutation, result) in chunk.iter().zip(&results) {
                    key_errors.extend(to_key_error(mutation, result));
                }
            } else if let [mutation] = chunk {
                let cause = "the document is too large for the server";
                key_errors.push(KeyError::permanent(mutation.key, cause));
            } else {
                let (first_half, second_half) = chunk.split_at(chunk.len() / 2);
                unsent.extend([first_half, second_half]);
            }
        }
        Ok(key_errors)
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let request =
            self.request(Method::POST, &[&self.index, "_mget"], None).json(&json!({ "ids": keys }));
        let Some(HitList { hits }) = self.send(request, Some(StatusCode::NOT_FOUND)).await? else {
            return Ok(Vec::new());
        };
        let mut rows = Vec::new();
        for hit in hits {
            if let Some(error) = &hit.error
                && error["type"] != "index_not_found_exception"
            {
                return Err(self.unavailable(error_reason(error)));
            }
            if hit.found == Some(true) {
                rows.push(TargetRow::from(hit));
            }
        }
        Ok(rows)
    }

    fn scan(&self, content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        let read_page = move |scroll_id: Option<String>| async move {
            let page = match scroll_id {
                None => self.first_page(content).await?,
                Some(scroll_id) => self.next_page(&scroll_id).await?,
            };
            let Some(ScrollPage { scroll_id, shards, hits: HitList { hits } }) = page else {
                return Ok(None);
            };
            if shards["successful"] != shards["total"] {
                return Err(self.unavailable("some shards of the index do not answer"));
            }
            let Some(scroll_id) = scroll_id else { return Ok(None) };
            if hits.is_empty() {
                self.clear_scroll(&scroll_id).await;
                return Ok(None);
            }
            let rows = hits.into_iter().map(TargetRow::from).collect();
            Ok(Some((rows, Some(scroll_id))))
        };
        stream::try_unfold(None, read_page).boxed()
    }

    /// Reads an arbitrary id, which tests the address and the credentials.
    async fn check(&self) -> Result<()> {
        self.get(&["0".into()]).await?;
        Ok(())
    }
}
