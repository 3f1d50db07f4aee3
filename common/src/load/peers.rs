//! Talking to nodes directly: they remember what Redis may have lost.

use std::{
    cmp::Reverse,
    fmt::Debug,
    io,
    net::SocketAddr,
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
    net::http::{describe, init_tls, redacted},
};

/// How long a node may take to connect, or stay silent in an answer.
const DEADLINE: Duration = Duration::from_secs(3);
/// How many addresses of one name are asked for their reports.
const ASKED_PER_NAME: usize = 32;
/// How many nodes are tried for one version, before older copies get their turn.
const TRIED_PER_VERSION: usize = 3;

/// The nodes of a namespace, by address.
#[async_trait]
pub trait Peers: Debug + Send + Sync {
    /// Makes a node look at the store.
    async fn notify(&self, node: &Url) -> Result<()>;

    /// The report of each node that `name` resolves to, with the address that it answered on.
    async fn reports(&self, name: &Url) -> Vec<Result<Report>>;

    /// The segments of a [`archive`] of what a node serves.
    async fn archive(
        &self,
        node: &Url,
        dataset: &DatasetName,
    ) -> Result<BoxStream<'static, Result<Segment>>>;
}

/// The newest copy of `dataset` that is `wanted`, from among the nodes that made `reports`.
///
/// `None` if no node claims to have one.
pub async fn fetch_newest(
    peers: &dyn Peers,
    reports: Vec<&Report>,
    dataset: &DatasetName,
    wanted: impl Fn(VersionId) -> bool,
    cache: &Arc<dyn PageCache>,
) -> Result<Option<LoadedVersion>> {
    let mut offers: Vec<_> = (reports.into_iter())
        .filter_map(|report| {
            Some((report.datasets.get(dataset)?.serving?, report.address.as_ref()?))
        })
        .filter(|(stamp, _)| wanted(*stamp))
        .collect();
    fastrand::shuffle(&mut offers);
    offers.sort_by_key(|(stamp, _)| Reverse(stamp.version));
    let nodes: Vec<_> = (offers.chunk_by(|a, b| a.0 == b.0))
        .flat_map(|equal| equal.iter().take(TRIED_PER_VERSION).map(|(_, node)| *node))
        .collect();
    let mut failure = None;
    for node in nodes {
        match async { archive::read(peers.archive(node, dataset).await?, cache).await }.await {
            Ok(copied) if wanted(copied.content.id()) => return Ok(Some(copied.content)),
            Ok(_) => {}
            Err(error @ Error::TooLarge(_)) => return Err(error),
            Err(error) => failure = Some(error),
        }
    }
    failure.map_or(Ok(None), Err)
}

/// Nodes as they really are: HTTP servers.
#[derive(Debug)]
pub struct HttpPeers {
    /// Part of each route, so that a node of another installation is never copied by mistake.
    namespace: Namespace,
    token: Option<Token>,
    /// Built on first use, because reading the system's certificates is slow.
    client: OnceLock<Result<Client>>,
}

impl HttpPeers {
    /// A client for the nodes of `namespace`.
    pub fn new(namespace: Namespace, token: Option<Token>) -> Self {
        Self { namespace, token, client: OnceLock::new() }
    }

    /// `route` goes after the node's own path, since the node may be mounted under a prefix.
    async fn request(&self, method: Method, node: &Url, route: &str) -> Result<Response> {
        let client = self.client.get_or_init(|| {
            init_tls();
            let builder = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
            let built = builder.connect_timeout(DEADLINE).read_timeout(DEADLINE).build();
            built.map_err(|error| Error::Unavailable(describe(error)))
        });
        let mut url = node.clone();
        url.set_path(&format!("{}/v1/{route}", node.path().trim_end_matches('/')));
        let request = client.as_ref().map_err(Clone::clone)?.request(method, url);
        let response = self
            .token
            .iter()
            .fold(request, |request, token| request.bearer_auth(token.reveal()))
            .send()
            .await;
        response.and_then(Response::error_for_status).map_err(|e| unavailable(node, describe(e)))
    }

    async fn report(&self, node: Url) -> Result<Report> {
        let route = format!("peer/{}/report", self.namespace);
        let body = self.request(Method::GET, &node, &route).await?.bytes().await;
        let report = Report::decode(&body.map_err(|error| unavailable(&node, describe(error)))?)?;
        Ok(Report { address: Some(node), ..report })
    }
}

#[async_trait]
impl Peers for HttpPeers {
    async fn notify(&self, node: &Url) -> Result<()> {
        self.request(Method::POST, node, "notify").await.map(drop)
    }

    async fn reports(&self, name: &Url) -> Vec<Result<Report>> {
        match resolve(name).await {
            Ok(nodes) => join_all(nodes.into_iter().map(|node| self.report(node))).await,
            Err(error) => vec![Err(unavailable(name, error))],
        }
    }

    async fn archive(
        &self,
        node: &Url,
        dataset: &DatasetName,
    ) -> Result<BoxStream<'static, Result<Segment>>> {
        let route = format!("peer/{}/copies/{dataset}", self.namespace);
        let body = self.request(Method::GET, node, &route).await?.bytes_stream();
        let bytes = StreamReader::new(body.map_err(|error| io::Error::other(describe(error))));
        Ok(archive::segments(bytes).boxed())
    }
}

/// One URL for each address of the host. Under TLS the name stays, as the certificate is for it.
async fn resolve(name: &Url) -> io::Result<Vec<Url>> {
    let Some(domain) = name.domain().filter(|_| name.scheme() == "http") else {
        return Ok(vec![name.clone()]);
    };
    let addresses: Vec<_> = timeout(DEADLINE, lookup_host((domain, 0))).await??.collect();
    let at = |address: SocketAddr| {
        let mut url = name.clone();
        url.set_ip_host(address.ip()).ok().map(|()| url)
    };
    Ok(fastrand::choose_multiple(addresses.into_iter().filter_map(at), ASKED_PER_NAME))
}

fn unavailable(node: &Url, cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("node {}: {cause}", redacted(node)))
}
