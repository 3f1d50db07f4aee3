use std::{
    collections::BTreeSet, net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration,
};

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error as _};
use snapsync_common::{
    DatasetName, Token,
    config::{duration, one_or_many},
    net::http::{parse_url, read_urls},
};
use url::Url;

/// How a node runs: the `[node]` section of the config file, whose keys are the command's flags.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeConfig {
    /// Where it serves HTTP, if it does.
    pub listen: Option<SocketAddr>,
    /// The datasets to follow. If empty, all of them, new ones too.
    #[serde(rename = "dataset", deserialize_with = "one_or_many")]
    pub datasets: BTreeSet<DatasetName>,
    /// How often to look for a version whose notice was lost.
    #[serde(deserialize_with = "duration::read")]
    pub poll: Duration,
    /// How long to go on serving, unready, after being told to stop.
    #[serde(deserialize_with = "read_duration")]
    pub drain: Duration,
    /// Its name in reports. The default is the host's name, and the port or else the process id.
    pub name: Option<String>,
    /// Where others reach it. The default is `listen`, with the host's name for `0.0.0.0`.
    #[serde(deserialize_with = "read_url")]
    pub advertise: Option<Url>,
    /// Where to keep a copy of each dataset, to start from while Redis is down.
    #[serde(alias = "cache-dir")]
    pub cache_dir: Option<PathBuf>,
    /// Nodes to copy from while Redis is down. A name may resolve to many.
    #[serde(rename = "peer", deserialize_with = "read_urls")]
    pub peers: Vec<Url>,
    /// The most that its pages and indexes may take. A version that would pass this is refused.
    #[serde(alias = "max-memory")]
    pub max_memory: Option<ByteSize>,
    /// The most HTTP connections. Past that, only the probes are answered.
    #[serde(alias = "max-connections")]
    pub max_connections: NonZeroUsize,
    /// The bearer tokens that it accepts. It shows the first to its peers.
    #[serde(rename = "token", deserialize_with = "one_or_many")]
    pub tokens: Vec<Token>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            listen: None,
            tokens: Vec::new(),
            max_connections: const { NonZeroUsize::new(10_000).unwrap() },
            datasets: BTreeSet::new(),
            poll: Duration::from_secs(1),
            drain: Duration::from_secs(1),
            name: None,
            advertise: None,
            cache_dir: None,
            peers: Vec::new(),
            max_memory: None,
        }
    }
}

impl NodeConfig {
    pub(crate) fn name(&self) -> String {
        let number = self.listen.map_or(std::process::id(), |listen| listen.port().into());
        self.name.clone().unwrap_or_else(|| format!("{}:{number}", host()))
    }

    pub(crate) fn address(&self) -> Option<Url> {
        let place = |listen: SocketAddr| {
            if listen.ip().is_unspecified() {
                format!("{}:{}", host(), listen.port())
            } else {
                listen.to_string()
            }
        };
        self.advertise.clone().or_else(|| format!("http://{}", place(self.listen?)).parse().ok())
    }
}

fn host() -> String {
    gethostname::gethostname().to_string_lossy().into()
}

fn read_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Url>, D::Error> {
    parse_url(&String::deserialize(deserializer)?).map(Some).map_err(D::Error::custom)
}

fn read_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}
