use serde::Serialize;
use snapsync_common::{DatasetName, Digest, Version, format::ChangeCounts};

/// What a publish did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Published {
    /// The dataset.
    pub dataset: DatasetName,
    /// The newest version afterwards; 0 if there is none.
    pub version: Version,
    /// How many records that version has.
    pub records: u64,
    /// What this publish changed or, if it was held, would have changed.
    #[serde(flatten)]
    pub counts: ChangeCounts,
    /// Whether there is a new version.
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
    /// The head already had this content.
    Unchanged,
    /// A guard objects, and the collection waits for a person.
    Held {
        /// The objection.
        reason: String,
        /// The collection's digest, by which to approve exactly it.
        digest: Digest,
    },
    /// The dataset is paused.
    Paused,
}
