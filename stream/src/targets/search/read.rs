//! Reads documents by their ids, and scans a whole index.
//!
//! A document that was written with its own `routing` may be in another shard than its id says. A
//! write or a read by id then misses it, and only a search finds it.

use async_stream::try_stream;
use futures_util::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    api::{INDEX_NOT_FOUND, Rejection, SearchApi, error_reason, is_not_found},
    index::Resolution,
};
use crate::{
    Error,
    error::Result,
    model::Key,
    targets::{ScanContent, TargetRow},
};

/// How long the server keeps a scan open between two pages.
const SCROLL_TIMEOUT: &str = "5m";
/// The most documents in the response to one search.
const PAGE_DOCUMENTS: usize = 2000;
/// The most ids in one search. An id may have several documents, which must all fit in the page.
const MAX_IDS_PER_SEARCH: usize = 500;

/// The response to `_search`.
#[derive(Deserialize)]
struct SearchPage {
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
    hits: Vec<Hit>,
}

/// One document of a response. Only `_mget` sets `found` and `error`.
#[derive(Deserialize)]
pub(super) struct Hit {
    #[serde(rename = "_index")]
    index: Option<String>,
    #[serde(rename = "_id")]
    pub(super) id: String,
    #[serde(rename = "_routing")]
    pub(super) routing: Option<String>,
    #[serde(rename = "_source")]
    source: Option<Box<RawValue>>,
    found: Option<bool>,
    error: Option<Value>,
}

impl Hit {
    fn into_row(self, is_misplaced: bool) -> TargetRow {
        let json = self.source.as_deref().map_or("", RawValue::get);
        TargetRow { is_misplaced, ..TargetRow::new(self.id, json) }
    }

    /// Returns true if this is one of the documents that were `found_by_id`.
    fn is_among(&self, found_by_id: &[Hit]) -> bool {
        found_by_id.iter().any(|found| found.id == self.id && found.routing == self.routing)
    }
}

/// The ids of the scrolls that no scan reads any more. A server allows only 500 open ones.
#[derive(Default)]
pub(super) struct AbandonedScrolls(Mutex<Vec<String>>);

/// Adds a scroll to the abandoned ones when its scan ends, even if the scan is dropped half-way.
struct OpenScroll<'a> {
    id: Option<String>,
    abandoned: &'a AbandonedScrolls,
}

impl Drop for OpenScroll<'_> {
    fn drop(&mut self) {
        self.abandoned.0.lock().extend(self.id.take());
    }
}

impl SearchApi {
    /// Finds out which index the configured name stands for, by reading an arbitrary id.
    pub(super) async fn resolve(&self) -> Result<Resolution> {
        let request = self.request(Method::POST, &[&self.index, "_mget"], Some("_source=false"));
        // A mapping may require routing, and an alias with a fixed one refuses any other.
        let body = match self.routing {
            Some(_) => json!({ "docs": [{ "_id": "0", "routing": "0" }] }),
            None => json!({ "ids": ["0"] }),
        };
        let hit = match self.try_send(request.json(&body)).await? {
            Ok(HitList { mut hits }) => hits.pop(),
            Err(rejection) if is_not_found(&rejection) => return Ok(Resolution::Missing),
            Err(rejection) if rejection.is_unsupported() => None,
            Err(rejection) => return Err(self.rejected(&rejection)),
        };
        let Some(Hit { index, error, .. }) = hit else { return Ok(Resolution::Unknown) };
        match error {
            Some(error) if error["type"] == INDEX_NOT_FOUND => Ok(Resolution::Missing),
            // The other shards can still be written while the one with this id is down.
            Some(error) if error["type"] != "no_shard_available_action_exception" => {
                Err(self.read_error(&error))
            }
            _ => Ok(index.map_or(Resolution::Unknown, Resolution::Index)),
        }
    }

    /// Returns the documents that a write to `keys` would replace.
    pub(super) async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let hits = self.find_by_id(keys).await?;
        Ok(hits.into_iter().map(|hit| hit.into_row(false)).collect())
    }

    /// Returns all documents with these ids, including those that routing has put in other shards.
    pub(super) async fn get_all_copies(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let found = self.find_by_id(keys).await?;
        let mut routed = self.find_routed(json!({ "ids": { "values": keys } })).await?;
        routed.retain(|hit| !hit.is_among(&found));
        let misplaced = routed.into_iter().map(|hit| hit.into_row(true));
        Ok(found.into_iter().map(|hit| hit.into_row(false)).chain(misplaced).collect())
    }

    /// Returns all documents with these ids, whatever their routing. Only a search can find them,
    /// so the index is refreshed first.
    pub(super) async fn search_by_id(
        &self,
        keys: &[Key],
        content: ScanContent,
    ) -> Result<Vec<Hit>> {
        let mut hits = Vec::new();
        if !keys.is_empty() {
            self.refresh(is_not_found).await?;
        }
        for ids in keys.chunks(MAX_IDS_PER_SEARCH) {
            let query = json!({ "ids": { "values": ids } });
            let with_source = content == ScanContent::Rows;
            let body = json!({ "size": PAGE_DOCUMENTS, "query": query, "_source": with_source });
            let request = self.request(Method::POST, &[&self.index, "_search"], None).json(&body);
            if let Some(page) = self.send(request, is_not_found).await? {
                hits.extend(self.complete_hits(page)?);
            }
        }
        Ok(hits)
    }

    fn complete_hits(&self, page: SearchPage) -> Result<Vec<Hit>> {
        if page.shards["successful"] != page.shards["total"] {
            return Err(self.unavailable("some shards of the index do not answer"));
        }
        Ok(page.hits.hits)
    }

    /// Converts a document that a search has found.
    ///
    /// Without `routing`, only a read by id can tell whether a routed document is misplaced, so all
    /// of them are suspect.
    pub(super) fn to_target_row(&self, hit: Hit) -> TargetRow {
        let source = hit.source.as_deref().map(RawValue::get);
        let expected_routing = source.and_then(|json| self.routing_of(json).ok()?);
        let is_misplaced = hit.routing.as_deref() != expected_routing.as_deref();
        hit.into_row(is_misplaced)
    }

    /// Fails if the index has documents that a write by id would duplicate instead of replace.
    pub(super) async fn check_routing(&self) -> Result<()> {
        if self.routing.is_some() {
            return Ok(());
        }
        self.refresh(is_missing_or_unsupported).await?;
        let routed = self.find_routed(json!({ "match_all": {} })).await?;
        if routed.is_empty() {
            return Ok(());
        }
        let keys: Vec<Key> = routed.iter().map(|hit| hit.id.as_str().into()).collect();
        let found = self.find_by_id(&keys).await?;
        let Some(Hit { id, .. }) = routed.iter().find(|hit| !hit.is_among(&found)) else {
            return Ok(());
        };
        Err(Error::Setup(format!(
            "{self} has documents with custom routing, such as {id:?}, and a route would duplicate \
             them: set `routing`, delete those that have `_routing`, or give the route a new index"
        )))
    }

    async fn find_by_id(&self, keys: &[Key]) -> Result<Vec<Hit>> {
        let request =
            self.request(Method::POST, &[&self.index, "_mget"], None).json(&json!({ "ids": keys }));
        let Some(HitList { mut hits }) = self.send(request, is_not_found).await? else {
            return Ok(Vec::new());
        };
        let mut errors = hits.iter().filter_map(|hit| hit.error.as_ref());
        if let Some(error) = errors.find(|error| error["type"] != INDEX_NOT_FOUND) {
            return Err(self.read_error(error));
        }
        hits.retain(|hit| hit.found == Some(true));
        Ok(hits)
    }

    /// Returns one page of the documents that match `filter` and have their own routing.
    async fn find_routed(&self, filter: Value) -> Result<Vec<Hit>> {
        let filters = [filter, json!({ "exists": { "field": "_routing" } })];
        let body = json!({ "size": PAGE_DOCUMENTS, "query": { "bool": { "filter": filters } } });
        let request = self.request(Method::POST, &[&self.index, "_search"], None).json(&body);
        let page: Option<SearchPage> = self.send(request, is_missing_or_unsupported).await?;
        let hits = page.into_iter().flat_map(|page| page.hits.hits);
        Ok(hits.filter(|hit| hit.routing.is_some()).collect())
    }

    /// Converts the error of one document in the response to `_mget`.
    fn read_error(&self, error: &Value) -> Error {
        let cause = error_reason(error);
        match error["type"].as_str() {
            // The alias has several indexes, or the mapping requires routing.
            Some("illegal_argument_exception" | "routing_missing_exception") => {
                Error::Setup(cause).context(self)
            }
            _ => self.unavailable(cause),
        }
    }

    /// Makes recent writes visible to searches.
    pub(super) async fn refresh(&self, is_expected: fn(&Rejection) -> bool) -> Result<()> {
        let request = self.request(Method::POST, &[&self.index, "_refresh"], None);
        self.send::<Value>(request, is_expected).await?;
        Ok(())
    }

    pub(super) fn scan<'a>(
        &'a self,
        content: ScanContent,
        abandoned: &'a AbandonedScrolls,
    ) -> BoxStream<'a, Result<Vec<TargetRow>>> {
        let chunks = try_stream! {
            let mut scroll = OpenScroll { id: None, abandoned };
            let result = loop {
                match self.next_rows(content, &mut scroll.id).await {
                    Ok(rows) if rows.is_empty() => break Ok(()),
                    Ok(rows) => yield rows,
                    Err(error) => break Err(error),
                }
                if scroll.id.is_none() {
                    break Ok(());
                }
            };
            drop(scroll);
            self.clear_scrolls(abandoned).await;
            result?;
        };
        chunks.boxed()
    }

    /// Reads the next page of a scroll, or starts one. There are no rows after the last page.
    async fn next_rows(
        &self,
        content: ScanContent,
        scroll_id: &mut Option<String>,
    ) -> Result<Vec<TargetRow>> {
        let page: Option<SearchPage> = match scroll_id {
            Some(id) => {
                let body = json!({ "scroll": SCROLL_TIMEOUT, "scroll_id": id });
                self.send(self.scroll_request(Method::POST, &body), |_| false).await?
            }
            None => {
                self.refresh(is_not_found).await?;
                let query = format!("scroll={SCROLL_TIMEOUT}");
                let with_source = content == ScanContent::Rows;
                let body =
                    json!({ "size": PAGE_DOCUMENTS, "sort": ["_doc"], "_source": with_source });
                let request = self.request(Method::POST, &[&self.index, "_search"], Some(&query));
                self.send(request.json(&body), is_not_found).await?
            }
        };
        let Some(mut page) = page else { return Ok(Vec::new()) };
        *scroll_id = page.scroll_id.take();
        Ok(self.complete_hits(page)?.into_iter().map(|hit| self.to_target_row(hit)).collect())
    }

    pub(super) async fn clear_scrolls(&self, abandoned: &AbandonedScrolls) {
        let ids = std::mem::take(&mut *abandoned.0.lock());
        for id in ids {
            // If this fails, the scroll expires by itself.
            let _ = self.scroll_request(Method::DELETE, &json!({ "scroll_id": id })).send().await;
        }
    }

    fn scroll_request(&self, method: Method, body: &Value) -> RequestBuilder {
        self.request(method, &["_search", "scroll"], None).json(body)
    }
}

fn is_missing_or_unsupported(rejection: &Rejection) -> bool {
    is_not_found(rejection) || rejection.is_unsupported()
}
