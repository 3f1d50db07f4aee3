//! The report that each node writes, so that publishers and operators know what it serves.

use std::{collections::BTreeMap, fmt, time::Duration};

use serde::{Deserialize, Serialize};
use url::Url;

use super::{Controls, Document, settings::is_default};
use crate::{DatasetName, Timestamp, Version, VersionId};

/// What a node says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The node's name, which is unique within a namespace.
    pub name: String,
    /// The URL at which other processes reach the node.
    pub address: Option<Url>,
    /// Whether the node also follows datasets that are created later.
    #[serde(default)]
    pub follows_all: bool,
    /// The state of every dataset that the node follows.
    pub datasets: BTreeMap<DatasetName, DatasetReport>,
    /// The clients of the node's change feed that have given a name, by dataset.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub clients: BTreeMap<DatasetName, Vec<ClientReport>>,
}

impl Document for Report {
    const NAME: &str = "report";
}

impl Report {
    /// How often a node reports when nothing changes.
    pub const INTERVAL: Duration = Duration::from_secs(2);
}

/// The state of one dataset on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatasetReport {
    /// The version that the node serves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving: Option<VersionId>,
    /// How many records that version has.
    pub records: u64,
    /// When the source was last seen to have those records, or 0 if the node does not say.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checked: Timestamp,
    /// The operators' decisions, as that version's manifest has them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub controls: Controls,
    /// The snapshot that the node is loading, which a trim should not remove.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loading: Option<Loading>,
    /// Why the node does not serve the head.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// Why the node cannot write its disk cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_error: Option<String>,
}

impl DatasetReport {
    /// Returns true if the node will never switch to `head`, because it serves a higher version, or
    /// other records under the same number.
    pub fn is_ahead_of(&self, head: VersionId) -> bool {
        self.serving.is_some_and(|id| id.version >= head.version && id != head)
    }
}

/// A snapshot load in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loading {
    /// The snapshot's version.
    pub version: Version,
    /// How long the load has taken so far.
    pub seconds: u64,
}

/// A node's failed attempt to switch to a version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The head at the time of the attempt.
    pub version: Version,
    /// Whether the stored bytes are corrupt, so that publishing them again would help.
    pub damaged: bool,
    /// The error message.
    pub message: String,
}

/// One process that follows a dataset through a node's change feed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientReport {
    /// The name that the client gives.
    pub name: String,
    /// Tells the processes with the same name apart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub instance: String,
    /// The version that the client serves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Version>,
    /// A later version that the client refuses to serve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected: Option<Rejection>,
    /// Whether the client has stopped asking, without having said that it was leaving.
    #[serde(default, skip_serializing_if = "is_default")]
    pub silent: bool,
}

/// A client's refusal to serve a version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    /// The version that the client refuses.
    pub version: Version,
    /// The client's own words.
    pub reason: String,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rejected version {}", self.version)?;
        if !self.reason.is_empty() {
            write!(f, ": {}", self.reason)?;
        }
        Ok(())
    }
}
