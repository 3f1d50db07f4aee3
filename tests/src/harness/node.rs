//! Sends HTTP requests to a running node.

use std::collections::BTreeMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, RequestBuilder, StatusCode, header::HeaderMap};
use serde_json::Value;
use snapsync_common::net::http::init_tls;

use super::{Process, wait_until};

/// A node's process, and an HTTP client for it.
#[derive(Debug)]
pub struct Node {
    /// The running node.
    pub process: Process,
    /// The node's URL, with no slash at the end.
    pub url: String,
    /// A client that keeps its connections open.
    pub client: Client,
}

impl Node {
    /// Waits until `process` logs the address that it listens on.
    pub async fn from_process(process: Process) -> Self {
        let url = process.wait_for_url("listening on ").await;
        init_tls();
        let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { process, url, client }
    }

    /// Returns the port on which the node listens.
    pub fn port(&self) -> u16 {
        self.url.rsplit(':').next().unwrap().parse().unwrap()
    }

    /// Returns the flag that makes another node follow this one.
    pub fn upstream_flag(&self) -> String {
        format!("--upstream {}", self.url)
    }

    /// Sends a GET request for `path`.
    pub async fn get(&self, path: &str) -> HttpResponse {
        HttpResponse::fetch(self.client.get(format!("{}{path}", self.url))).await.unwrap()
    }

    /// Posts `body` to `path`.
    pub async fn post(&self, path: &str, body: impl ToString) -> HttpResponse {
        let request = self.client.post(format!("{}{path}", self.url)).body(body.to_string());
        HttpResponse::fetch(request).await.unwrap()
    }

    /// Requests one record.
    pub async fn record(&self, dataset: &str, key: &str) -> HttpResponse {
        let key = utf8_percent_encode(key, NON_ALPHANUMERIC);
        self.get(&format!("/v1/datasets/{dataset}/records/{key}")).await
    }

    /// Lists a whole dataset in pages of `limit` records, and returns its version and its records.
    ///
    /// Returns `None` if the node dropped that version before the last page.
    pub async fn list(
        &self,
        dataset: &str,
        limit: usize,
    ) -> Option<(u64, BTreeMap<String, Value>)> {
        let mut records = BTreeMap::new();
        let mut cursor = String::new();
        let mut first_version = None;
        loop {
            let path = format!("/v1/datasets/{dataset}/records?limit={limit}&cursor={cursor}");
            let response = self.get(&path).await;
            if response.status == StatusCode::GONE {
                return None;
            }
            assert_eq!(response.status, 200, "{}", response.text);

            let page = response.json();
            let version = *first_version.get_or_insert(response.version());
            assert_eq!(response.version(), version);
            assert_eq!(page["version"], version);
            for record in page["records"].as_array().unwrap() {
                let key = record["key"].as_str().unwrap().to_owned();
                let duplicate = records.insert(key, record["value"].clone());
                assert_eq!(duplicate, None, "listed twice");
            }
            match page["next"].as_str() {
                Some(next) => cursor = next.into(),
                None => return Some((version, records)),
            }
        }
    }

    /// Returns the version of `dataset` that the node serves.
    pub async fn version(&self, dataset: &str) -> Option<u64> {
        self.get("/version").await.json()["datasets"][dataset]["version"].as_u64()
    }

    /// Waits until `/ready` returns 200.
    pub async fn wait_until_ready(self) -> Self {
        wait_until("the node is ready", async || self.get("/ready").await.status == 200).await;
        self
    }
}

/// An HTTP response whose body has been read.
#[derive(Debug)]
pub struct HttpResponse {
    /// The status code.
    pub status: u16,
    /// The headers.
    pub headers: HeaderMap,
    /// The body.
    pub text: String,
}

impl HttpResponse {
    /// Sends `request` and reads the whole response.
    pub async fn fetch(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        Ok(Self { status, headers, text: response.text().await? })
    }

    /// Parses the body as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    /// Returns the version in the `snapsync-version` header.
    #[track_caller]
    pub fn version(&self) -> u64 {
        self.headers["snapsync-version"].to_str().unwrap().parse().unwrap()
    }
}
