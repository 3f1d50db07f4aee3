use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error as _};
use snapsync_common::{DatasetName, duration};
use url::Url;

/// How a node runs: the `[node]` section of the config file, whose keys are the command's flags.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeConfig {
    /// Where it serves HTTP.
    pub listen: SocketAddr,
    /// The datasets to follow. If empty, all of them, new ones too.
    #[serde(rename = "dataset")]
    pub datasets: BTreeSet<DatasetName>,
    /// How often to look for a version whose notice was lost.
    #[serde(deserialize_with = "duration::read")]
    pub poll: Duration,
    /// How long to go on serving, unready, after being told to stop.
    #[serde(deserialize_with = "read_duration")]
    pub drain: Duration,
    /// Its name in reports. The default is the host's name and the port.
    pub name: Option<String>,
    /// Where others reach it. The default is `listen`, with the host's name for `0.0.0.0`.
    pub advertise: Option<Url>,
    /// Where to keep a copy of each dataset, to start from while Redis is down.
    #[serde(alias = "cache-dir")]
    pub cache_dir: Option<PathBuf>,
    /// Nodes to copy from while Redis is down. A name may resolve to many.
    #[serde(rename = "peer")]
    pub peers: Vec<Url>,
    /// The most that its pages may take. A version that would pass this is refused.
    #[serde(alias = "max-memory")]
    pub max_memory: Option<ByteSize>,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8080).into(),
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
        self.name.clone().unwrap_or_else(|| self.host_and_port())
    }

    pub(crate) fn address(&self) -> Option<Url> {
        let place = if self.listen.ip().is_unspecified() {
            self.host_and_port()
        } else {
            self.listen.to_string()
        };
        self.advertise.clone().or_else(|| format!("http://{place}").parse().ok())
    }

    fn host_and_port(&self) -> String {
        format!("{}:{}", gethostname::gethostname().to_string_lossy(), self.listen.port())
    }
}

fn read_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}
