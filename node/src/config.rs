use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, Deserializer, de::Error as _};
use snapsync_common::{DatasetName, task::interval};
use url::Url;

/// How a node runs: the `[node]` section of the config file, whose keys are the command's flags.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeConfig {
    /// Where it serves HTTP.
    pub listen: SocketAddr,
    /// The datasets to follow. If empty, all of them, new ones too.
    #[serde(rename = "dataset")]
    pub datasets: BTreeSet<DatasetName>,
    /// How often to look for a version whose notice was lost.
    #[serde(deserialize_with = "read_interval")]
    pub poll: Duration,
    /// How long to go on serving, unready, after being told to stop.
    #[serde(deserialize_with = "read_duration")]
    pub drain: Duration,
    /// Its name in reports. The default is the host's name and the port.
    pub name: Option<String>,
    /// Where others reach it. The default is `listen`, with the host's name for `0.0.0.0`.
    pub advertise: Option<Url>,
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

fn read_interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    interval(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

fn read_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}
