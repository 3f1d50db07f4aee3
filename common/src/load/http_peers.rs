//! Reaches nodes over HTTP.

use std::{io, path::PathBuf, sync::OnceLock, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream::BoxStream};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;
use tokio::{net::lookup_host, time::timeout};
use tokio_util::io::StreamReader;
use url::Url;

use super::peers::Peers;
use crate::{
    DatasetName, Error, Namespace, Result, Token,
    format::{Document, Report, Segment, archive},
    net::http::{client_builder, describe_error, redacted},
};

/// The timeout for resolving a node's name, for connecting, and for each read of a response.
const PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a node may take to begin its report. A starting node waits this long for a frozen peer.
const REPORT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The most addresses of one host name that are asked for their reports.
const MAX_ADDRESSES_PER_HOST: usize = 32;
/// The timeout for each read of an upstream's answer, which may first wait behind those of others.
const UPSTREAM_READ_TIMEOUT: Duration = Duration::from_secs(20);

/// What to add to the libraries' messages about common mistakes with HTTPS.
const CURES: [(&str, &str); 4] = [
    ("UnknownIssuer", "; pass the authority of its certificate with --ca"),
    ("CaUsedAsEndEntity", "; make its certificate with `-addext basicConstraints=CA:FALSE`"),
    ("invalid HTTP version", "; if it serves HTTPS, write https://"),
    ("InvalidContentType", "; if it serves plain HTTP, write http://"),
];

/// What a process needs in order to be accepted by nodes, and to trust them.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// The token to send with each request.
    pub token: Option<Token>,
    /// A PEM file with the only certificates to trust. The default is the system's certificates.
    pub ca: Option<PathBuf>,
}

/// The implementation of [`Peers`] that reaches real nodes over HTTP.
#[derive(Debug)]
pub struct HttpPeers {
    /// The namespace is part of the peer routes, so that data is never copied from a node of
    /// another installation by mistake.
    namespace: Namespace,
    credentials: Credentials,
    /// The clients are built on first use, because reading the system's certificates is slow.
    peer_client: OnceLock<Result<Client>>,
    upstream_client: OnceLock<Result<Client>>,
}

impl HttpPeers {
    /// Creates a client for the nodes of `namespace`.
    pub fn new(namespace: Namespace, credentials: Credentials) -> Self {
        Self {
            namespace,
            credentials,
            peer_client: OnceLock::new(),
            upstream_client: OnceLock::new(),
        }
    }

    fn build_client(&self, read_timeout: Duration) -> Result<Client> {
        client_builder(self.credentials.ca.as_deref())
            .map_err(Error::Unavailable)?
            .no_proxy()
            .connect_timeout(PEER_TIMEOUT)
            .read_timeout(read_timeout)
            .build()
            .map_err(|error| Error::Unavailable(describe_error(error)))
    }

    /// Sends a request without a body to a node.
    async fn request(&self, method: Method, node: &Url, route: &str) -> Result<Response> {
        let client = self.peer_client.get_or_init(|| self.build_client(PEER_TIMEOUT)).clone()?;
        self.send(node, client.request(method, route_url(node, route))).await
    }

    /// Sends `request` with the token. A response with an error status is an error.
    async fn send(&self, node: &Url, mut request: RequestBuilder) -> Result<Response> {
        if let Some(token) = &self.credentials.token {
            request = request.bearer_auth(token.reveal());
        }
        let response =
            request.send().await.map_err(|error| unavailable(node, describe_error(error)))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        // A proxy in front of the node sends errors in another form.
        let body: Value = response.json().await.unwrap_or_default();
        Err(match body["error"]["message"].as_str() {
            Some(message) => unavailable(node, format_args!("{status}: {message}")),
            None => unavailable(node, status),
        })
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

    async fn ask_upstream(&self, node: &Url, request: Vec<u8>) -> Result<Bytes> {
        let build_client = || self.build_client(UPSTREAM_READ_TIMEOUT);
        let client = self.upstream_client.get_or_init(build_client).clone()?;
        let url = route_url(node, &format!("peer/{}/follow", self.namespace));
        let response = self.send(node, client.post(url).body(request)).await?;
        response.bytes().await.map_err(|error| unavailable(node, describe_error(error)))
    }
}

/// Appends `route` to the path of `node`, because a node may be mounted under a prefix.
fn route_url(node: &Url, route: &str) -> Url {
    let mut url = node.clone();
    url.set_path(&format!("{}/v1/{route}", node.path().trim_end_matches('/')));
    url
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

fn unavailable(node: &Url, cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let cure =
        CURES.iter().find(|(symptom, _)| cause.contains(symptom)).map_or("", |(_, cure)| cure);
    Error::Unavailable(format!("node {}: {cause}{cure}", redacted(node)))
}
