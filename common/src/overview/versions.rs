//! What `history` shows.

use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use crate::{
    Digest, History, Timestamp, Version,
    format::{ChangeCounts, Manifest, Reason},
};

/// The last time that RFC 3339 can express, which is the end of the year 9999.
const MAX_RFC3339_TIME: Timestamp = Timestamp(253_402_300_799_000);

/// One version in a dataset's history.
#[derive(Clone, Debug, Serialize)]
pub struct VersionView {
    /// The version's number.
    pub version: Version,
    /// When it was published, in RFC 3339.
    pub time: String,
    /// Why it was published.
    pub reason: Reason,
    /// Who published it, as they say themselves.
    pub by: Option<String>,
    /// The reason that they gave.
    pub why: Option<String>,
    /// Whether a config file changed the dataset's rules with this version.
    pub rules_changed: bool,
    /// How many records it has.
    pub records: u64,
    /// What it changed.
    #[serde(flatten)]
    pub counts: ChangeCounts,
    /// The digest of its records.
    pub digest: Digest,
    /// Whether the dataset was paused in this version.
    pub paused: bool,
    /// Whether a rollback can restore this version.
    pub restorable: bool,
    /// Whether an operator has rolled back from these records.
    pub rejected: bool,
}

impl VersionView {
    /// Returns every version in `history`, the newest first. That may be a staged one.
    pub fn all(history: &History) -> Vec<Self> {
        let head = history.manifests().last();
        let view = |manifest: &Manifest| Self {
            version: manifest.version,
            time: format_rfc3339(manifest.time),
            reason: manifest.reason,
            by: manifest.by.clone(),
            why: manifest.why.clone(),
            rules_changed: manifest.controls.rules_version == manifest.version,
            records: manifest.records,
            counts: manifest.counts,
            digest: manifest.digest,
            paused: manifest.controls.paused,
            restorable: !manifest.controls.deleted && history.can_restore(manifest.version),
            rejected: head.is_some_and(|head| head.controls.rejected.contains(&manifest.digest)),
        };
        let staged = history.rollout().map(|rollout| &rollout.staged);
        staged.into_iter().chain(history.manifests().iter().rev()).map(view).collect()
    }
}

fn format_rfc3339(time: Timestamp) -> String {
    let since_epoch = Duration::from_millis(time.min(MAX_RFC3339_TIME).0);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string()
}
