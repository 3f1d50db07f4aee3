//! The report that each node writes, so that publishers and operators know what it serves.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;
use xxhash_rust::xxh3::xxh3_128;

use super::{Controls, Document, Manifest, Objection, followers, settings::is_default};
use crate::{DatasetName, Result, Timestamp, Version, VersionId};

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
    /// The node's stage in rollouts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// A random number that tells this process from others with the same name. A report has one
    /// only if a restart must not overwrite it: that of a node with a stage, and that of a relay
    /// that has left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<u32>,
    /// The name of the upstream that received this report. A node that reports to the store has
    /// none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<String>,
    /// Whether the report came with a reader's token. It is then only shown, and never acted on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restricted: bool,
    /// For how much longer followers may still be finding the node, which has just started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub starting_millis: u64,
    /// Whether the node has shut down, and has left this report only for its followers and its
    /// objections.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_left: bool,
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
    /// The time within which followers find an upstream that has restarted, and report to it.
    pub const STARTING_TIME: Duration = Duration::from_millis(1500);

    /// Decodes a stored report. If an earlier one had the same `datasets`, the two share them.
    ///
    /// Most nodes are in the same state, so this saves most of the time and the memory.
    pub(crate) fn decode_sharing(bytes: &[u8], shared: &mut SharedDatasets) -> Result<Self> {
        #[derive(Deserialize)]
        struct Part<'a> {
            #[serde(borrow)]
            datasets: &'a RawValue,
        }
        let Ok(Part { datasets }) = serde_json::from_slice(bytes) else {
            return Self::decode(bytes);
        };
        let text = datasets.get().as_bytes();
        let hash = xxh3_128(text);
        let Some(known) = shared.0.get(&hash) else {
            let report = Self::decode(bytes)?;
            shared.0.insert(hash, report.datasets.clone());
            return Ok(report);
        };
        // `text` is a part of `bytes`, so their addresses give its position.
        let start = text.as_ptr().addr() - bytes.as_ptr().addr();
        let without_datasets = [&bytes[..start], b"{}", &bytes[start + text.len()..]].concat();
        Ok(Self { datasets: known.clone(), ..Self::decode(&without_datasets)? })
    }

    /// Returns the name under which the report is stored.
    pub fn key(&self) -> String {
        match self.instance {
            Some(instance) => format!("{}#{instance}", self.name),
            None => self.name.clone(),
        }
    }

    /// Returns the age at which the report is deleted.
    ///
    /// A report with a staged version stays longer. It may show that its node died in a rollout,
    /// and a collector under cron reads it only on its next run.
    pub fn retention(&self) -> Duration {
        let has_staged =
            self.stage.is_some() && self.datasets.values().any(|dataset| dataset.staged.is_some());
        if has_staged { Duration::from_hours(25) } else { Duration::from_mins(10) }
    }
}

/// The `datasets` of the reports that were decoded so far, by the hash of their stored text.
#[derive(Default)]
pub(crate) struct SharedDatasets(HashMap<u128, Arc<BTreeMap<DatasetName, DatasetReport>>>);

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
        self.age < MAX_MISSED_REPORTS * Report::INTERVAL && !self.report.has_left
    }

    /// Returns how long to wait until `reports` can be trusted to list every node behind a relay.
    pub fn time_until_complete(reports: &[Self]) -> Duration {
        let remaining = |received: &Self| {
            Duration::from_millis(received.report.starting_millis)
                .min(Report::STARTING_TIME)
                .saturating_sub(received.age)
        };
        reports.iter().map(remaining).max().unwrap_or_default()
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

    fn identity(&self) -> (&str, bool, Option<u32>) {
        (&self.report.name, self.report.restricted, self.report.instance)
    }

    /// Removes the reports of processes that have left, or that a later one with the same name has
    /// replaced.
    pub fn retain_newest_processes(reports: &mut Vec<Self>) {
        reports.retain(|received| !received.report.has_left);
        reports.sort_by_cached_key(|received| {
            (received.report.name.clone(), received.report.restricted, received.age)
        });
        reports.dedup_by(|older, newer| {
            older.report.name == newer.report.name
                && older.report.restricted == newer.report.restricted
        });
    }
}

/// The state of one dataset on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatasetReport {
    /// The version that the node serves. It is never a staged one, but the stable one beneath that.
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
    /// The staged version that the node has taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staged: Option<Box<StagedReport>>,
}

impl DatasetReport {
    /// Returns the version that readers get from the node, which may be a staged one.
    pub fn served_to_readers(&self) -> Option<VersionId> {
        let staged = self.staged.as_ref().filter(|staged| staged.served_millis.is_some());
        staged.map(|staged| staged.id).or(self.serving)
    }

    /// Returns true if the node will never switch to `head`. It then serves a higher version, other
    /// records under the same number, or staged records that `head` knows nothing of.
    pub fn is_ahead_of(&self, head: &Manifest) -> bool {
        let is_ahead = |id: VersionId| id.version >= head.version && id != head.id();
        let staged_id = head.rollout.as_ref().map(|rollout| rollout.staged.id());
        self.serving.is_some_and(is_ahead)
            || self.served_to_readers().is_some_and(|id| is_ahead(id) && Some(id) != staged_id)
    }
}

/// A node's progress with a staged version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedReport {
    /// The rollout, by its first version number.
    pub rollout: Version,
    /// The staged version.
    pub id: VersionId,
    /// For how long the node has served it. Without this, it is loading or has failed.
    ///
    /// Unlike a time of day, this is not made longer by a wrong clock or by a report that was
    /// delayed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_millis: Option<u64>,
    /// The first objection of the node or of one of its clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objection: Option<Objection>,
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The last staged version that the node has sent to the client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_staged: Option<Version>,
    /// Whether the client has been sent a staged version, and has now had no request open for a
    /// moment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub absent: bool,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_with_equal_datasets_share_them_and_stay_whole() {
        let report = |name: &str, records| {
            let dataset = DatasetReport { records, ..DatasetReport::default() };
            let datasets = Arc::new([("plans".parse().unwrap(), dataset)].into());
            Report { name: name.into(), datasets, stage: Some(name.into()), ..Report::default() }
        };
        let reports = [report("a", 1), report("b", 2), report("c", 1)];
        let mut shared = SharedDatasets::default();
        let decode = |report: &Report| {
            Report::decode_sharing(report.encode().as_bytes(), &mut shared).unwrap()
        };
        let decoded = reports.each_ref().map(decode);
        assert_eq!(decoded, reports);
        assert!(Arc::ptr_eq(&decoded[0].datasets, &decoded[2].datasets));
    }
}
