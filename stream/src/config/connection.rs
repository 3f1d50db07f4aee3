//! The settings for connecting to other servers: HTTP endpoints, database addresses and secrets.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::{Client, header::HeaderMap};
use snapsync_collector::sql::Server;
use snapsync_common::net::http::{
    client_builder, describe_error, parse_headers, parse_url, redacted,
};
use url::Url;

use crate::Error;

const HTTP_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HTTP_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_MYSQL_PORT: u16 = 3306;
const DEFAULT_POSTGRES_PORT: u16 = 5432;

/// A setting that may contain a password. Its `Debug` output hides the value.
#[derive(Clone, PartialEq)]
pub(crate) struct Secret<T>(pub(crate) T);

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("…")
    }
}

/// The address of an HTTP service, and the credentials for it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    /// If the URL has a user and a password, reqwest sends them as basic authentication.
    pub(crate) url: Secret<Url>,
    headers: Secret<HeaderMap>,
    /// A PEM file with the only certificates to trust.
    ca: Option<PathBuf>,
}

impl Endpoint {
    pub(super) fn new(
        url: &str,
        headers: Option<BTreeMap<String, String>>,
        ca: Option<PathBuf>,
    ) -> Result<Self, String> {
        let headers = parse_headers(headers.unwrap_or_default())?;
        let url = parse_url(url)?;
        Ok(Self { url: Secret(url), headers: Secret(headers), ca })
    }

    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        self.ca = self.ca.as_ref().map(|ca| folder.join(ca));
    }

    /// Builds a client that sends the endpoint's headers with every request.
    ///
    /// The client follows no redirect, because that could carry the headers to another host.
    pub(crate) fn client(&self) -> Result<Client, Error> {
        let builder = client_builder(self.ca.as_deref())
            .map_err(Error::Setup)?
            .default_headers(self.headers.0.clone())
            .connect_timeout(HTTP_CONNECT_TIMEOUT)
            .timeout(HTTP_REQUEST_TIMEOUT);
        builder.build().map_err(|error| Error::Setup(describe_error(error)).context(self))
    }
}

/// Writes the URL without secrets. The text is part of a route's identity, so it must not change.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redacted(&self.url.0))
    }
}

/// Parses the URL of a database that rows are read from, which may be of any kind.
pub(super) fn parse_origin(url: &str, ca: Option<PathBuf>) -> Result<Server, &'static str> {
    if is_postgres_url(url) { Server::postgres(url, ca) } else { Server::mysql(url, ca) }
}

pub(super) fn is_postgres_url(url: &str) -> bool {
    url.starts_with("postgres")
}

/// Returns `HOST:PORT`. The text is part of a route's identity, so it must not change.
pub(super) fn server_address(server: &Server) -> String {
    let host = server.url.host_str().unwrap_or("");
    let default_port =
        if server.is_postgres() { DEFAULT_POSTGRES_PORT } else { DEFAULT_MYSQL_PORT };
    let port = server.url.port().unwrap_or(default_port);
    format!("{host}:{port}")
}

/// Resolves the path of the server's CA file against `folder`, if it is relative.
pub(super) fn resolve_ca_path(server: &mut Server, folder: &Path) {
    server.ca = server.ca.as_ref().map(|ca| folder.join(ca));
}
