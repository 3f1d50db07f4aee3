//! Direct requests to nodes, which may still have the versions that Redis has lost.

use std::{
    cmp::Reverse,
    fmt::Debug,
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream::BoxStream};
use reqwest::{Client, Method, Response};
use tokio::{net::lookup_host, time::timeout};
use tokio_util::io::StreamReader;
use url::Url;

use crate::{
    DatasetName, Error, LoadedVersion, Namespace, PageCache, Result, Token, VersionId,
    format::{Document, Report, Segment, archive},
    net::http::{client_builder, describe_error, redacted},
};

/// The timeout for resolving a node's name, for connecting, and for each read of a response.
const PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a node may take to begin its report. A starting node waits this long for a frozen peer.
const REPORT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The most addresses of one host name that are asked for their reports.
const MAX_ADDRESSES_PER_HOST: usize = 32;
/// The most nodes that are tried for one version, before an older version is tried.
const MAX_ATTEMPTS_PER_VERSION: usize = 3;

/// A client for the nodes of a namespace.
#[async_trait]
pub trait Peers: Debug + Send + Sync {
    /// Tells a node to check the store for new versions.
    async fn notify(&self, node: &Url) -> Result<()>;

    /// Fetches the report of each node that the host name in `url` resolves to.
    ///
    /// The address in each report is replaced by the one at which the node answered.
    async fn reports(&self, url: &Url) -> Vec<Result<Report>>;

    /// Fetches the version of `dataset` that a node serves, as the segments of an [`archive`].
    async fn archive(
        &self,
        node: &Url,
        dataset: &DatasetName,
    ) -> Result<BoxStream<'static, Result<Segment>>>;
}

/// Fetches the newest version of `dataset` that `is_wanted` accepts, from the nodes in `reports`.
///
/// Returns `None` if no node has such a version.
pub async fn fetch_newest(
    peers: &dyn Peers,
    reports: Vec<&Report>,
    dataset: &DatasetName,
    is_wanted: impl Fn(VersionId) -> bool,
    cache: &Arc<dyn PageCache>,
) -> Result<Option<LoadedVersion>> {
    let mut last_error = None;
    for node in nodes_to_try(reports, dataset, &is_wanted) {
        match fetch_version(peers, node, dataset, cache).await {
            Ok(version) if is_wanted(version.id()) => return Ok(Some(version)),
            // The node has switched to another version since its report.
            Ok(_) => {}
            Err(error @ Error::TooLarge(_)) => return Err(error),
            Err(error) => last_error = Some(error),
        }
    }
    last_error.map_or(Ok(None), Err)
}

/// A node that reports a wanted version.
struct PeerCandidate<'a> {
    serving: VersionId,
    address: &'a Url,
}

/// Returns a few random nodes for each wanted version, with the newest version first.
fn nodes_to_try<'a>(
    reports: Vec<&'a Report>,
    dataset: &DatasetName,
    is_wanted: impl Fn(VersionId) -> bool,
) -> Vec<&'a Url> {
    let mut candidates = Vec::new();
    for report in reports {
        if let Some(dataset_report) = report.datasets.get(dataset)
            && let Some(serving) = dataset_report.serving
            && let Some(address) = &report.address
            && is_wanted(serving)
        {
            candidates.push(PeerCandidate { serving, address });
        }
    }
    fastrand::shuffle(&mut candidates);
    candidates.sort_by_key(|candidate| Reverse(candidate.serving.version));
    candidates
        .chunk_by(|a, b| a.serving == b.serving)
        .flat_map(|same_version| same_version.iter().take(MAX_ATTEMPTS_PER_VERSION))
        .map(|candidate| candidate.address)
        .collect()
}

async fn fetch_version(
    peers: &dyn Peers,
    node: &Url,
    dataset: &DatasetName,
    cache: &Arc<dyn PageCache>,
) -> Result<LoadedVersion> {
    let segments = peers.archive(node, dataset).await?;
    let archive = archive::read(segments, cache).await?;
    Ok(archive.version)
}

/// The implementation of [`Peers`] that reaches real nodes over HTTP.
#[derive(Debug)]
pub struct HttpPeers {
    /// The namespace is part of the peer routes, so that data is never copied from a node of
    /// another installation by mistake.
    namespace: Namespace,
    token: Option<Token>,
    /// The client is built on first use, because reading the system's certificates is slow.
    client: OnceLock<Result<Client>>,
}

impl HttpPeers {
    /// Creates a client for the nodes of `namespace`.
    pub fn new(namespace: Namespace, token: Option<Token>) -> Self {
        Self { namespace, token, client: OnceLock::new() }
    }

    /// Sends a request to a node. A response with an error status is an error.
    ///
    /// `route` is appended to the path of `node`, because a node may be mounted under a prefix.
    async fn request(&self, method: Method, node: &Url, route: &str) -> Result<Response> {
        let client = self.client.get_or_init(build_client).as_ref().map_err(Error::clone)?;
        let mut url = node.clone();
        url.set_path(&format!("{}/v1/{route}", node.path().trim_end_matches('/')));
        let mut request = client.request(method, url);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.reveal());
        }
        let response = request.send().await.and_then(Response::error_for_status);
        response.map_err(|error| unavailable(node, describe_error(error)))
    }

    async fn report(&self, node: Url) -> Result<Report> {
        let route = format!("peer/{}/report", self.namespace);
        let response =
            timeout(REPORT_TIMEOUT, self.request(Method::GET, &node, &route)).await.map_err(
                |_| unavailable(&node, format_args!("no answer in {REPORT_TIMEOUT:?}")),
            )??;
        let body =
            response.bytes().await.map_err(|error| unavailable(&node, describe_error(error)))?;
        let report = Report::decode(&body)?;
        Ok(Report { address: Some(node), ..report })
    }
}

#[async_trait]
impl Peers for HttpPeers {
    async fn notify(&self, node: &Url) -> Result<()> {
        self.request(Method::POST, node, "notify").await.map(drop)
    }

    async fn reports(&self, url: &Url) -> Vec<Result<Report>> {
        match resolve(url).await {
            Ok(nodes) => join_all(nodes.into_iter().map(|node| self.report(node))).await,
            Err(error) => vec![Err(unavailable(url, error))],
        }
    }

    async fn archive(
        &self,
        node: &Url,
        dataset: &DatasetName,
    ) -> Result<BoxStream<'static, Result<Segment>>> {
        let route = format!("peer/{}/copies/{dataset}", self.namespace);
        let body = self.request(Method::GET, node, &route).await?.bytes_stream();
        let bytes =
            StreamReader::new(body.map_err(|error| io::Error::other(describe_error(error))));
        Ok(archive::segments(bytes).boxed())
    }
}

fn build_client() -> Result<Client> {
    client_builder(None)
        .map_err(Error::Unavailable)?
        .no_proxy()
        .connect_timeout(PEER_TIMEOUT)
        .read_timeout(PEER_TIMEOUT)
        .build()
        .map_err(|error| Error::Unavailable(describe_error(error)))
}

/// Returns one URL for each IP address of the host in `url`.
///
/// An `https` URL is returned unchanged, because the certificate is valid only for the host name.
async fn resolve(url: &Url) -> io::Result<Vec<Url>> {
    let domain = match url.domain() {
        Some(domain) if url.scheme() == "http" => domain,
        _ => return Ok(vec![url.clone()]),
    };
    let addresses = timeout(PEER_TIMEOUT, lookup_host((domain, 0))).await??;
    let mut nodes = Vec::new();
    for address in addresses {
        let mut node = url.clone();
        if node.set_ip_host(address.ip()).is_ok() {
            nodes.push(node);
        }
    }
    Ok(fastrand::choose_multiple(nodes, MAX_ADDRESSES_PER_HOST))
}

fn unavailable(node: &Url, cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("node {}: {cause}", redacted(node)))
}
