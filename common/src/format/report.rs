//! The report that each node writes, so that publishers and operators know what it serves.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use url::Url;

use super::{Controls, Document, followers, settings::is_default};
use crate::{DatasetName, Timestamp, Version, VersionId};

/// A node counts as running until this many report intervals have passed without a report.
const MAX_MISSED_REPORTS: u32 = 5;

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
    /// The state of every dataset that the node follows. Followers in the same state share it.
    pub datasets: Arc<BTreeMap<DatasetName, DatasetReport>>,
    /// The clients of the node's change feed that have given a name, by dataset.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub clients: BTreeMap<DatasetName, Vec<ClientReport>>,
    /// The name of the upstream that received this report. A node that reports to the store has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<String>,
    /// Whether the report came with a reader's token. It is then only shown, and never acted on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restricted: bool,
    /// The reports of the nodes behind this one, at any depth. They list no followers themselves.
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "followers")]
    pub followers: Vec<ReceivedReport>,
}

impl Document for Report {
    const NAME: &str = "report";
}

impl Report {
    /// How often a node reports when nothing changes.
    pub const INTERVAL: Duration = Duration::from_secs(2);
    /// The age at which the report of a node that has stopped reporting is deleted.
    pub const MAX_AGE: Duration = Duration::from_secs(600);
}

/// A node's report and its age. The receiver's clock gives the age, so nodes' clocks do not matter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceivedReport {
    /// The time since the node sent it.
    pub age: Duration,
    /// The report.
    pub report: Report,
}

impl ReceivedReport {
    /// Returns whether the node has reported recently enough to count as running.
    pub fn is_live(&self) -> bool {
        self.age < MAX_MISSED_REPORTS * Report::INTERVAL
    }

    /// Returns `reports` together with those of their followers, sorted by name.
    ///
    /// A node that has moved to another upstream is listed by both, and its newer report counts. A
    /// restricted report never takes the place of another kind.
    pub fn flatten(reports: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut all = Vec::new();
        for mut received in reports {
            for follower in std::mem::take(&mut received.report.followers) {
                all.push(Self { age: follower.age.saturating_add(received.age), ..follower });
            }
            all.push(received);
        }
        all.sort_by(|a, b| (a.identity(), a.age).cmp(&(b.identity(), b.age)));
        all.dedup_by(|older, newer| older.identity() == newer.identity());
        all
    }

    fn identity(&self) -> (&str, bool) {
        (&self.report.name, self.report.restricted)
    }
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
