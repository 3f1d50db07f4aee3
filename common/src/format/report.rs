use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use url::Url;

use super::{Controls, Document, settings::is_default};
use crate::{DatasetName, Version, VersionId};

/// What a node says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Unique among the nodes of a namespace.
    pub name: String,
    /// Where others reach it over HTTP.
    pub address: Option<Url>,
    /// Whether it will follow datasets that it has not heard of yet.
    #[serde(default)]
    pub follows_all: bool,
    /// Every dataset that it follows.
    pub datasets: BTreeMap<DatasetName, DatasetReport>,
}

impl Document for Report {
    const NAME: &str = "report";
}

impl Report {
    /// How often a node reports when nothing changes.
    pub const INTERVAL: Duration = Duration::from_secs(2);
}

/// Where a node stands with one dataset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatasetReport {
    /// The version that it serves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving: Option<VersionId>,
    /// How many records that version has.
    pub records: u64,
    /// What operators had decided as of that version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub controls: Controls,
    /// The snapshot that it is loading, which a trim should spare.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loading: Option<Loading>,
    /// Why it does not serve the head.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
}

/// A snapshot load in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loading {
    /// The snapshot's version.
    pub version: Version,
    /// How long the load has taken so far.
    pub seconds: u64,
}

/// A version that a node could not switch to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The head at the time.
    pub version: Version,
    /// Whether the stored bytes are at fault, so that publishing them again would help.
    pub damaged: bool,
    /// The cause, for people.
    pub message: String,
}
