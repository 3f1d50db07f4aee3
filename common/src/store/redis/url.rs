use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use percent_encoding::percent_decode_str;
use serde::Deserialize;

/// Why a Redis URL cannot be used. It never repeats the URL, which may hold a password.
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
    shown: String,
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
    /// Takes a relative `ca` path to start at `folder`.
    pub fn relative_to(mut self, folder: &Path) -> Self {
        self.ca = self.ca.map(|ca| folder.join(ca));
        self
    }

    pub(super) fn database(&self) -> i64 {
        self.database
    }
}

impl FromStr for RedisUrl {
    type Err = InvalidUrl;

    // By hand, because a list of hosts is no valid URL.
    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        const SCHEMES: &str =
            "it must start with redis://, rediss://, redis+sentinel:// or redis+cluster://";
        let (scheme, rest) = text.trim().split_once("://").ok_or(InvalidUrl(SCHEMES))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (credentials, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (hosts, path) = place.split_once('/').unwrap_or((place, ""));

        let (mut ca, mut sentinel) = (None, Login::default());
        for option in query.split('&').filter(|option| !option.is_empty()) {
            match option.split_once('=') {
                Some(("ca", path)) => ca = decoded(path).map(PathBuf::from),
                Some(("sentinel_user", user)) => sentinel.user = decoded(user),
                Some(("sentinel_password", password)) => sentinel.password = decoded(password),
                _ => {
                    return Err(InvalidUrl(
                        "its options are ca, sentinel_user and sentinel_password; write a `?` in a password as %3F",
                    ));
                }
            }
        }

        let (protocol, variant) = scheme.split_once('+').unwrap_or((scheme, ""));
        let (topology, default_port, database) = match (protocol, variant) {
            ("redis" | "rediss", "") => (Topology::Single, 6379, path),
            ("redis" | "rediss", "cluster") => (Topology::Cluster, 6379, path),
            ("redis" | "rediss", "sentinel") => {
                let (master, database) = path.split_once('/').unwrap_or((path, ""));
                let master =
                    decoded(master).ok_or(InvalidUrl("add the master's name: HOST:PORT/MASTER"))?;
                (Topology::Sentinel { master, login: sentinel }, 26379, database)
            }
            _ => return Err(InvalidUrl(SCHEMES)),
        };
        let database = if database.is_empty() { Ok(0) } else { database.parse::<u16>() };
        let url = Self {
            hosts: hosts
                .split(',')
                .map(|host| address(host, default_port))
                .collect::<Result<_, _>>()?,
            login: Login { user: decoded(user), password: decoded(password) },
            tls: protocol == "rediss",
            database: database.map_err(|_| InvalidUrl("the database must be a number"))?.into(),
            shown: format!("{scheme}://{place}"),
            topology,
            ca,
        };
        match url.topology {
            Topology::Single if url.hosts.len() > 1 => {
                Err(InvalidUrl("several hosts need redis+sentinel:// or redis+cluster://"))
            }
            Topology::Cluster if url.database != 0 => {
                Err(InvalidUrl("a Cluster has only database 0"))
            }
            _ if url.ca.is_some() && !url.tls => Err(InvalidUrl("`ca` needs TLS: write rediss")),
            _ => Ok(url),
        }
    }
}

fn address(text: &str, default_port: u16) -> Result<Address, InvalidUrl> {
    let invalid = || InvalidUrl("a host must be written as HOST or HOST:PORT");
    let url = url::Url::parse(&format!("redis://{text}")).map_err(|_| invalid())?;
    let host = url.host_str().ok_or_else(invalid)?.trim_matches(['[', ']']);
    Ok((host.into(), url.port().unwrap_or(default_port)))
}

fn decoded(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned())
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
        f.write_str(&self.shown)
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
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
    fn refuses_what_it_cannot_use_without_repeating_it() {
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
