//! The address and credentials of a database server.

use std::{fmt, path::PathBuf};

use snapsync_common::net::http::redacted;
use url::{Position, Url};

/// A database server. `Display` and `Debug` leave out the credentials.
#[derive(Clone, PartialEq)]
pub struct Server {
    /// The server's address, with the credentials.
    pub url: Url,
    /// A file of certificates to trust. Setting it turns TLS on.
    pub ca: Option<PathBuf>,
}

impl Server {
    /// Parses the URL of a MySQL or MariaDB server.
    ///
    /// The error never repeats the URL, which may contain a password.
    pub fn mysql(url: &str, ca: Option<PathBuf>) -> Result<Self, &'static str> {
        let server = match url.split_once("://") {
            Some(("mysql" | "mariadb", _)) => Self::parse(url, ca),
            _ => None,
        };
        server.ok_or(
            "this must be a URL like mysql://USER:PASSWORD@HOST; \
             percent-encode any / ? # @ in the password",
        )
    }

    /// Parses the URL of a PostgreSQL server. The error never repeats the URL.
    pub fn postgres(url: &str, ca: Option<PathBuf>) -> Result<Self, &'static str> {
        Self::parse(url, ca).filter(Self::is_postgres).ok_or(
            "this must be a URL like postgres://USER:PASSWORD@HOST/DATABASE; \
             percent-encode any / ? # @ in the password",
        )
    }

    /// Returns true if the URL names a PostgreSQL server.
    pub fn is_postgres(&self) -> bool {
        matches!(self.url.scheme(), "postgres" | "postgresql")
    }

    /// Parses a URL with any scheme. Returns `None` if it is not valid.
    pub(crate) fn parse(url: &str, ca: Option<PathBuf>) -> Option<Self> {
        let url = Url::parse(url).ok()?;
        // An unescaped `/` or `#` in a password ends the host early. The rest of the password would
        // then count as the path, which messages show.
        if url[Position::BeforePath..].contains('@') {
            return None;
        }
        Some(Self { url, ca })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redacted(&self.url))
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
