//! The HTTP client that talks to nodes.

use std::{error::Error as _, iter::successors, sync::OnceLock, time::Duration};

use url::Url;

use crate::{Error, Result};

/// Selects the TLS implementation, unless the embedding program has chosen one.
#[allow(
    deprecated,
    reason = "`ring` lacks post-quantum ciphers, but builds far quicker than AWS-LC"
)]
pub fn init_tls() {
    let _already_chosen = rustls::crypto::ring::default_provider().install_default();
}

/// A client for nodes, built on first use because reading the system's certificates is slow.
#[derive(Debug, Default)]
pub struct NodeClient(OnceLock<Result<reqwest::Client>>);

impl NodeClient {
    /// Sends a notice, which makes the node at `node` look at Redis.
    pub async fn notify(&self, node: &Url) -> Result<()> {
        let request = self.client()?.post(route(node, "v1/notify"));
        let response = request.send().await.and_then(reqwest::Response::error_for_status);
        response.map(drop).map_err(|error| unavailable(node, error))
    }

    fn client(&self) -> Result<&reqwest::Client> {
        let client = self.0.get_or_init(|| {
            init_tls();
            reqwest::Client::builder()
                .no_proxy()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(Duration::from_secs(1))
                .read_timeout(Duration::from_secs(3))
                .build()
                .map_err(|error| Error::Unavailable(describe(error)))
        });
        client.as_ref().map_err(Clone::clone)
    }
}

/// A URL without the parts that can hold secrets: credentials, query and fragment.
pub fn redacted(url: &Url) -> String {
    use url::Position::{AfterPath, BeforeHost};
    format!("{}://{}", url.scheme(), &url[BeforeHost..AfterPath])
}

/// What went wrong with a request, down to the root cause, without the URL.
pub fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let root = successors(error.source(), |&cause| cause.source()).last();
    root.map_or_else(|| error.to_string(), |root| format!("{error}: {root}"))
}

/// Appends to the node's own path, since it may be mounted under a prefix.
fn route(node: &Url, path: &str) -> Url {
    let mut url = node.clone();
    url.set_path(&format!("{}/{path}", node.path().trim_end_matches('/')));
    url
}

fn unavailable(node: &Url, error: reqwest::Error) -> Error {
    Error::Unavailable(format!("node {}: {}", redacted(node), describe(error)))
}
