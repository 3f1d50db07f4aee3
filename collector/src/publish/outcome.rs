//! The result of a publish that did not fail. The CLI and `/version` show it as JSON.

use serde::Serialize;
use snapsync_common::{DatasetName, Digest, Version, format::ChangeCounts};

/// A summary of what a publish did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PublishSummary {
    /// The dataset's name.
    pub dataset: DatasetName,
    /// The newest version after the publish, or 0 if there is none.
    pub version: Version,
    /// The number of records in that version.
    pub records: u64,
    /// What the publish changed. For a held collection, this is what it would have changed.
    #[serde(flatten)]
    pub counts: ChangeCounts,
    /// Whether there is a new version, and if not, why not.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// How a publish ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// There is a new version.
    Published,
    /// The head already had these records.
    Unchanged,
    /// The guard stopped the collection, which waits for a person to approve it.
    Held {
        /// A description of the rule that the collection violates.
        reason: String,
        /// The collection's digest. An operator can pass it to approve exactly this collection.
        digest: Digest,
    },
    /// The dataset is paused.
    Paused,
    /// The records are being rolled out. The summary describes their version, and not the head.
    Staged {
        /// The last stage that they have reached.
        stage: String,
    },
    /// Other records are being rolled out, so nothing is published until that ends.
    Waiting,
}
