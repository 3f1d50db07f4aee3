use std::collections::BTreeMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, RequestBuilder, header::HeaderMap};
use serde_json::Value;

use super::{Process, until};

/// A node's process, and a client for it.
#[derive(Debug)]
pub struct Node {
    /// The running node.
    pub process: Process,
    /// Its address, with no slash at the end.
    pub url: String,
    /// Keeps its connections open.
    pub client: Client,
}

/// An HTTP response.
#[derive(Debug)]
pub struct Answer {
    /// Its status code.
    pub status: u16,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub text: String,
}

impl Node {
    /// Waits for `process` to say where it listens.
    pub async fn of(process: Process) -> Self {
        let (_, line) = process.says("listening on ").await;
        snapsync_common::net::http::init_tls();
        let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { url: line.rsplit(' ').next().unwrap().into(), process, client }
    }

    /// Requests a path.
    pub async fn get(&self, path: &str) -> Answer {
        Answer::to(self.client.get(format!("{}{path}", self.url))).await.unwrap()
    }

    /// Posts `body` to a path.
    pub async fn post(&self, path: &str, body: impl ToString) -> Answer {
        let request = self.client.post(format!("{}{path}", self.url)).body(body.to_string());
        Answer::to(request).await.unwrap()
    }

    /// Requests one record.
    pub async fn record(&self, dataset: &str, key: &str) -> Answer {
        let key = utf8_percent_encode(key, NON_ALPHANUMERIC);
        self.get(&format!("/v1/datasets/{dataset}/records/{key}")).await
    }

    /// A whole version, read `limit` records at a time. `None` if the node let go of it midway.
    pub async fn list(
        &self,
        dataset: &str,
        limit: usize,
    ) -> Option<(u64, BTreeMap<String, Value>)> {
        let (mut records, mut cursor, mut first) = (BTreeMap::new(), String::new(), None);
        loop {
            let path = format!("/v1/datasets/{dataset}/records?limit={limit}&cursor={cursor}");
            let answer = Some(self.get(&path).await).filter(|answer| answer.status != 410)?;
            assert_eq!(answer.status, 200, "{}", answer.text);
            let (page, version) = (answer.json(), *first.get_or_insert(answer.version()));
            assert_eq!((page["version"].as_u64(), answer.version()), (Some(version), version));
            for record in page["records"].as_array().unwrap() {
                let key = record["key"].as_str().unwrap().to_owned();
                assert_eq!(records.insert(key, record["value"].clone()), None, "listed twice");
            }
            match page["next"].as_str() {
                Some(next) => cursor = next.into(),
                None => return Some((version, records)),
            }
        }
    }

    /// The version that it serves of a dataset.
    pub async fn version(&self, dataset: &str) -> Option<u64> {
        self.get("/version").await.json()["datasets"][dataset]["version"].as_u64()
    }

    /// Waits until `/ready` says so.
    pub async fn ready(self) -> Self {
        until("the node is ready", async || self.get("/ready").await.status == 200).await;
        self
    }
}

impl Answer {
    /// Sends `request`.
    pub async fn to(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Self { status, headers, text: response.text().await? })
    }

    /// Its body as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    /// The version that it names.
    #[track_caller]
    pub fn version(&self) -> u64 {
        self.headers["snapsync-version"].to_str().unwrap().parse().unwrap()
    }
}
