//! The `[node]` section of the config file.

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

/// A node's settings: the `[node]` section of the config file. Each key is also a flag.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeConfig {
    /// The address on which the node serves HTTP, if it does.
    pub listen: Option<SocketAddr>,
    /// The datasets to follow. If this is empty, the node follows all, including new ones.
    #[serde(rename = "dataset", deserialize_with = "one_or_many")]
    pub datasets: BTreeSet<DatasetName>,
    /// How often the node checks the store for new versions, in case a notice was lost.
    #[serde(deserialize_with = "duration::read")]
    pub poll: Duration,
    /// How long the node keeps serving after it is told to stop. It is not ready in that time.
    #[serde(deserialize_with = "read_duration_allowing_zero")]
    pub drain: Duration,
    /// The node's name in reports. The default is `HOSTNAME:PORT`, or else `HOSTNAME:PID`.
    pub name: Option<String>,
    /// The URL at which other processes reach the node. The default is `listen`, with the
    /// hostname in place of `0.0.0.0`.
    #[serde(deserialize_with = "read_url")]
    pub advertise: Option<Url>,
    /// A directory for a copy of each dataset, so that the node can start while Redis is down.
    #[serde(alias = "cache-dir")]
    pub cache_dir: Option<PathBuf>,
    /// Other nodes to copy from while Redis is down. One hostname may resolve to many nodes.
    #[serde(rename = "peer", deserialize_with = "read_urls")]
    pub peers: Vec<Url>,
    /// The memory limit for pages and indexes. The node refuses a version that would exceed it.
    #[serde(alias = "max-memory")]
    pub max_memory: Option<ByteSize>,
    /// The limit on HTTP connections. Further connections can only use the probes.
    #[serde(alias = "max-connections")]
    pub max_connections: NonZeroUsize,
    /// The bearer tokens that the node accepts. It sends the first one in requests to its peers.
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
    /// Returns `name`, or its default.
    pub(crate) fn node_name(&self) -> String {
        if let Some(name) = &self.name {
            return name.clone();
        }
        match self.listen {
            Some(listen) => format!("{}:{}", hostname(), listen.port()),
            None => format!("{}:{}", hostname(), std::process::id()),
        }
    }

    /// Returns `advertise`, or its default. A node that does not listen has no default.
    pub(crate) fn advertised_url(&self) -> Option<Url> {
        if let Some(url) = &self.advertise {
            return Some(url.clone());
        }
        let listen = self.listen?;
        let url = if listen.ip().is_unspecified() {
            format!("http://{}:{}", hostname(), listen.port())
        } else {
            format!("http://{listen}")
        };
        url.parse().ok()
    }
}

fn hostname() -> String {
    gethostname::gethostname().to_string_lossy().into()
}

fn read_url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Url>, D::Error> {
    let text = String::deserialize(deserializer)?;
    parse_url(&text).map(Some).map_err(D::Error::custom)
}

fn read_duration_allowing_zero<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    humantime::parse_duration(&text).map_err(D::Error::custom)
}
