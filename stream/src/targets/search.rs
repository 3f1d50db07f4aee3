//! An index in Elasticsearch or OpenSearch.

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
use snapsync_common::{Clock, net::http::describe};

use super::{Delivery, Held, Order, Setback, Target};
use crate::{Error, Host, config::Endpoint, error::Result, row::Key};

/// The longest id that an index takes, in bytes. A longer one would fail its whole bulk call.
const LONGEST_ID: usize = 512;
/// How long a scan may pause.
const SCROLL: &str = "5m";

pub(super) struct Index {
    client: Client,
    endpoint: Endpoint,
    name: String,
    clock: Clock,
    /// The version of the last write. A call that timed out may land later, and must then lose.
    version: AtomicU64,
}

#[derive(Deserialize)]
struct Item {
    status: u16,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Hit {
    #[serde(rename = "_id")]
    id: String,
    #[serde(rename = "_source")]
    source: Option<Box<RawValue>>,
    found: Option<bool>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Page {
    #[serde(rename = "_scroll_id")]
    scroll: Option<String>,
    #[serde(rename = "_shards")]
    shards: Value,
    hits: Hits,
}

#[derive(Deserialize)]
struct Hits {
    #[serde(alias = "docs")]
    hits: Vec<Hit>,
}

impl From<Hit> for Held {
    fn from(hit: Hit) -> Self {
        Self::new(hit.id, hit.source.as_deref().map_or("", RawValue::get))
    }
}

impl Index {
    pub(super) fn new(host: &Host, endpoint: Endpoint, name: String) -> Result<Self> {
        Ok(Self {
            client: endpoint.client()?,
            endpoint,
            name,
            clock: host.clock.clone(),
            version: 0.into(),
        })
    }

    fn request(&self, method: Method, path: &[&str], query: &str) -> RequestBuilder {
        let mut url = self.endpoint.url.0.clone();
        url.path_segments_mut()
            .iter_mut()
            .for_each(|segments| _ = segments.pop_if_empty().extend(path));
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        self.client.request(method, url)
    }

    /// The answer; `None` if its status is `expected`.
    async fn call<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        expected: StatusCode,
    ) -> Result<Option<T>> {
        let failed = |error| Error::Unavailable(describe(error)).about(&self.endpoint);
        let response = request.send().await.map_err(failed)?;
        match response.status() {
            status if status == expected => Ok(None),
            status if status.is_success() => Ok(Some(response.json().await.map_err(failed)?)),
            status => {
                let cause = format!(
                    "{status} {}",
                    reason(&response.json::<Value>().await.unwrap_or_default()["error"])
                );
                let is_login = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
                Err(if is_login { Error::Setup(cause) } else { Error::Unavailable(cause) }
                    .about(&self.endpoint))
            }
        }
    }

    /// The result of each order; `None` if they are too large for one call.
    async fn bulk(&self, orders: &[Order<'_>]) -> Result<Option<Vec<Item>>> {
        #[derive(Deserialize)]
        struct Answer {
            items: Vec<HashMap<String, Item>>,
        }
        self.version.fetch_max(self.clock.now().0 * 1000, Relaxed);
        let (version, mut body) = (self.version.fetch_add(1, Relaxed), String::new());
        for Order { key, json, .. } in orders {
            let (verb, id) =
                (if json.is_some() { "index" } else { "delete" }, Value::from(&***key));
            let _never_fails = writeln!(
                body,
                r#"{{"{verb}":{{"_id":{id},"version":{version},"version_type":"external_gte"}}}}"#
            );
            body.extend(json.iter().flat_map(|json| [json, "\n"]));
        }
        let request = self.request(
            Method::POST,
            &[&self.name, "_bulk"],
            "filter_path=items.*.status,items.*.error",
        );
        let request = request.header("content-type", "application/x-ndjson").body(body);
        let Some(Answer { items }) = self.call(request, StatusCode::PAYLOAD_TOO_LARGE).await?
        else {
            return Ok(None);
        };
        let items: Vec<_> = items.into_iter().flat_map(HashMap::into_values).collect();
        if items.len() != orders.len() {
            return Err(Error::Unavailable("the bulk call left items unanswered".into())
                .about(&self.endpoint));
        }
        Ok(Some(items))
    }

    /// The page that follows `scroll`, or the first; `None` if there is no index.
    async fn page(&self, scroll: Option<String>, values: bool) -> Result<Option<Page>> {
        let page = if let Some(id) = scroll {
            let next = self
                .request(Method::POST, &["_search", "scroll"], "")
                .json(&json!({ "scroll": SCROLL, "scroll_id": id }));
            self.call(next, StatusCode::CONTINUE).await?
        } else {
            let refresh = self.request(Method::POST, &[&self.name, "_refresh"], "");
            self.call::<Value>(refresh, StatusCode::NOT_FOUND).await?;
            let search =
                self.request(Method::POST, &[&self.name, "_search"], &format!("scroll={SCROLL}"));
            let search = search.json(&json!({ "size": 2000, "sort": ["_doc"], "_source": values }));
            self.call::<Page>(search, StatusCode::NOT_FOUND).await?
        };
        if page
            .as_ref()
            .is_some_and(|page: &Page| page.shards["successful"] != page.shards["total"])
        {
            return Err(Error::Unavailable("some shards of the index do not answer".into())
                .about(&self.endpoint));
        }
        Ok(page)
    }
}

fn reason(error: &Value) -> String {
    let parts = [&error["type"], &error["reason"], &error["caused_by"]["reason"]];
    parts.iter().filter_map(|part| part.as_str()).collect::<Vec<_>>().join(": ")
}

fn judge((order, item): (&Order<'_>, Item)) -> Option<Setback> {
    let cause =
        || format!("{} {}", item.status, item.error.as_ref().map(reason).unwrap_or_default());
    match item.status {
        200..300 => None,
        404 if order.json.is_none() => None,
        // A closed index is the one cause of a 400 that has nothing to do with the document.
        400 if !cause().contains("index_closed") => Some(Setback::refusal(order.key, cause())),
        _ => Some(Setback::delay(order.key, cause())),
    }
}

#[async_trait]
impl Target for Index {
    async fn deliver(&self, Delivery { mut orders, .. }: Delivery<'_>) -> Result<Vec<Setback>> {
        let unfit =
            orders.extract_if(.., |order| order.key.is_empty() || order.key.len() > LONGEST_ID);
        let refuse = |order: Order<'_>| {
            order.json.map(|_| Setback::refusal(order.key, "an id must have 1 to 512 bytes"))
        };
        let mut setbacks: Vec<_> = unfit.filter_map(refuse).collect();
        let mut parts = vec![&orders[..]];
        while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
            match (self.bulk(part).await?, part) {
                (Some(items), _) => setbacks.extend(part.iter().zip(items).filter_map(judge)),
                (None, [order]) => setbacks
                    .push(Setback::refusal(order.key, "the document is too large for the server")),
                (None, _) => parts.extend(<[_; 2]>::from(part.split_at(part.len() / 2))),
            }
        }
        Ok(setbacks)
    }

    async fn read(&self, keys: &[Key]) -> Result<Vec<Held>> {
        let request =
            self.request(Method::POST, &[&self.name, "_mget"], "").json(&json!({ "ids": keys }));
        let hits = self
            .call::<Hits>(request, StatusCode::NOT_FOUND)
            .await?
            .map_or(Vec::new(), |hits| hits.hits);
        match hits
            .iter()
            .filter_map(|hit| hit.error.as_ref())
            .find(|error| error["type"] != "index_not_found_exception")
        {
            Some(error) => Err(Error::Unavailable(reason(error)).about(&self.endpoint)),
            None => {
                Ok(hits.into_iter().filter(|hit| hit.found == Some(true)).map(Held::from).collect())
            }
        }
    }

    fn scan(&self, values: bool) -> BoxStream<'_, Result<Vec<Held>>> {
        let step = move |scroll: Option<String>| async move {
            let Some(Page { scroll: Some(scroll), hits, .. }) = self.page(scroll, values).await?
            else {
                return Ok(None);
            };
            if hits.hits.is_empty() {
                let clear = self
                    .request(Method::DELETE, &["_search", "scroll"], "")
                    .json(&json!({ "scroll_id": scroll }));
                let _expires_anyway = clear.send().await;
                return Ok(None);
            }
            Ok(Some((hits.hits.into_iter().map(Held::from).collect(), Some(scroll))))
        };
        stream::try_unfold(None, step).boxed()
    }

    async fn probe(&self) -> Result<()> {
        self.read(&["0".into()]).await.map(drop)
    }
}
