//! Parses the URL of a single Redis, of a set of Sentinels, or of a Cluster.
//!
//! `slots` chooses the names of keys where the URL is a Cluster's.

mod slots;

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use percent_encoding::percent_decode_str;
use serde::Deserialize;

const DEFAULT_PORT: u16 = 6379;
const DEFAULT_SENTINEL_PORT: u16 = 26379;
const UNKNOWN_SCHEME: InvalidUrl =
    InvalidUrl("it must start with redis://, rediss://, redis+sentinel:// or redis+cluster://");
const UNKNOWN_OPTION: InvalidUrl = InvalidUrl(
    "its options are ca, sentinel_user and sentinel_password; write a `?` in a password as %3F",
);

/// Why a Redis URL cannot be used. It never repeats the URL, which may contain a password.
#[derive(Debug, thiserror::Error)]
#[error("invalid Redis URL: {0}")]
pub struct InvalidUrl(&'static str);

/// Where Redis is and how to log in. It prints without credentials.
///
/// ```text
/// redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]
/// redis+sentinel://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT/MASTER[/DATABASE]
/// redis+cluster://[[USER]:PASSWORD@]HOST:PORT,HOST:PORT
/// ```
///
/// `rediss` in place of `redis` selects TLS. The query takes `ca`, a PEM file of certificates to
/// trust instead of the system's, and `sentinel_user` and `sentinel_password`.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct RedisUrl {
    pub(super) topology: Topology,
    pub(super) hosts: Vec<Address>,
    pub(super) login: Login,
    pub(super) tls: bool,
    pub(super) ca: Option<PathBuf>,
    database: i64,
    /// The URL without its credentials and query, for messages.
    redacted: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Topology {
    Single,
    Sentinel { master: String, login: Login },
    Cluster,
}

/// A host and a port.
pub(super) type Address = (String, u16);

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Login {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
}

impl RedisUrl {
    /// Resolves a relative `ca` path against `folder`.
    pub fn relative_to(mut self, folder: &Path) -> Self {
        self.ca = self.ca.map(|ca| folder.join(ca));
        self
    }

    pub(super) fn database(&self) -> i64 {
        self.database
    }

    /// Checks that the parts of the URL fit together.
    fn validate(&self) -> Result<(), InvalidUrl> {
        if self.topology == Topology::Single && self.hosts.len() > 1 {
            return Err(InvalidUrl("several hosts need redis+sentinel:// or redis+cluster://"));
        }
        if self.topology == Topology::Cluster && self.database != 0 {
            return Err(InvalidUrl("a Cluster has only database 0"));
        }
        if self.ca.is_some() && !self.tls {
            return Err(InvalidUrl("`ca` needs TLS: write rediss"));
        }
        Ok(())
    }
}

impl FromStr for RedisUrl {
    type Err = InvalidUrl;

    // The URL is parsed by hand, because the `url` crate does not accept a list of hosts.
    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(UNKNOWN_SCHEME)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (credentials, location) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (hosts, path) = location.split_once('/').unwrap_or((location, ""));
        let options = QueryOptions::parse(query)?;

        let (protocol, variant) = scheme.split_once('+').unwrap_or((scheme, ""));
        let (topology, database) = match (protocol, variant) {
            ("redis" | "rediss", "") => (Topology::Single, path),
            ("redis" | "rediss", "cluster") => (Topology::Cluster, path),
            ("redis" | "rediss", "sentinel") => {
                let (master, database) = path.split_once('/').unwrap_or((path, ""));
                let master = percent_decode(master)
                    .ok_or(InvalidUrl("add the master's name: HOST:PORT/MASTER"))?;
                (Topology::Sentinel { master, login: options.sentinel_login }, database)
            }
            _ => return Err(UNKNOWN_SCHEME),
        };
        let default_port = match topology {
            Topology::Sentinel { .. } => DEFAULT_SENTINEL_PORT,
            Topology::Single | Topology::Cluster => DEFAULT_PORT,
        };
        let addresses = hosts.split(',').map(|host| parse_address(host, default_port));
        let url = Self {
            topology,
            hosts: addresses.collect::<Result<_, _>>()?,
            login: Login { user: percent_decode(user), password: percent_decode(password) },
            tls: protocol == "rediss",
            ca: options.ca,
            database: parse_database(database)?,
            redacted: format!("{scheme}://{location}"),
        };
        url.validate()?;
        Ok(url)
    }
}

/// The options after the `?` of a URL.
#[derive(Default)]
struct QueryOptions {
    ca: Option<PathBuf>,
    sentinel_login: Login,
}

impl QueryOptions {
    fn parse(query: &str) -> Result<Self, InvalidUrl> {
        let mut options = Self::default();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').ok_or(UNKNOWN_OPTION)?;
            let value = percent_decode(value);
            match name {
                "ca" => options.ca = value.map(PathBuf::from),
                "sentinel_user" => options.sentinel_login.user = value,
                "sentinel_password" => options.sentinel_login.password = value,
                _ => return Err(UNKNOWN_OPTION),
            }
        }
        Ok(options)
    }
}

fn parse_database(text: &str) -> Result<i64, InvalidUrl> {
    if text.is_empty() {
        return Ok(0);
    }
    let number: u16 = text.parse().map_err(|_| InvalidUrl("the database must be a number"))?;
    Ok(number.into())
}

fn parse_address(text: &str, default_port: u16) -> Result<Address, InvalidUrl> {
    let invalid = || InvalidUrl("a host must be written as HOST or HOST:PORT");
    let url = url::Url::parse(&format!("redis://{text}")).map_err(|_| invalid())?;
    let host = url.host_str().ok_or_else(invalid)?.trim_matches(['[', ']']);
    Ok((host.into(), url.port().unwrap_or(default_port)))
}

/// Decodes a part of a URL. Returns `None` if the part is empty.
fn percent_decode(text: &str) -> Option<String> {
    if text.is_empty() {
        return None;
    }
    Some(percent_decode_str(text).decode_utf8_lossy().into_owned())
}

impl TryFrom<String> for RedisUrl {
    type Error = InvalidUrl;

    fn try_from(text: String) -> Result<Self, InvalidUrl> {
        text.parse()
    }
}

impl Default for RedisUrl {
    fn default() -> Self {
        "redis://127.0.0.1:6379".parse().expect("the default is valid")
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.redacted)
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.redacted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_part_and_prints_no_secret() {
        let text = "rediss+sentinel://app:p%3Fa@s/s@a:1,[::1]/main/2?ca=ca.pem&sentinel_password=x";
        let url = text.parse::<RedisUrl>().unwrap().relative_to(Path::new("/etc"));
        assert_eq!(url.hosts, [("a".into(), 1), ("::1".into(), 26379)]);
        assert_eq!(url.login.user.as_deref(), Some("app"));
        assert_eq!(url.login.password.as_deref(), Some("p?a@s/s"));
        assert_eq!((url.tls, url.database, url.ca.clone()), (true, 2, Some("/etc/ca.pem".into())));
        let login = Login { user: None, password: Some("x".into()) };
        assert!(url.topology == Topology::Sentinel { master: "main".into(), login });
        assert_eq!(format!("{url:?}"), "rediss+sentinel://a:1,[::1]/main/2");
    }

    #[test]
    fn an_invalid_url_is_refused_without_showing_its_password() {
        for text in [
            "secret",
            "http://:secret@a",
            "redis://:secret@a,b",
            "redis://:secret@a:port",
            "redis://:secret@a/main",
            "redis://:secret?@a",
            "redis://:secret@a?ca=x",
            "redis://:secret@",
            "redis+sentinel://:secret@a",
            "redis+cluster://:secret@a/1",
        ] {
            let error = text.parse::<RedisUrl>().unwrap_err().to_string();
            assert!(!error.contains("secret"), "{error}");
        }
    }
}
