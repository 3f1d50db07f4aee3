//! What `status`, `history` and the status page show: the datasets, and where each node stands.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, UNIX_EPOCH},
};

use serde::Serialize;
use url::Url;

use crate::{
    DatasetName, Digest, History, Result, Timestamp, Version,
    format::{CatalogEntry, ChangeCounts, Controls, DatasetReport, Manifest, Reason},
    store::{NodeRegistry, ReceivedReport, VersionSource, held},
};

/// A namespace at one moment.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    /// The head of each dataset.
    pub datasets: BTreeMap<DatasetName, HeadView>,
    /// The nodes that have reported, by name.
    pub nodes: Vec<NodeView>,
}

/// A dataset's newest version.
#[derive(Clone, Debug, Serialize)]
pub struct HeadView {
    /// Its number; 0 if all collections so far were held.
    pub version: Version,
    /// How many records it has.
    pub records: u64,
    /// Their digest.
    pub digest: Digest,
    /// Since the source was last seen to have these records.
    pub age_seconds: u64,
    /// Whether collections are turned away.
    pub paused: bool,
    /// Whether it is a tombstone.
    pub deleted: bool,
    /// Why a collection is held, if one is.
    pub held: Option<String>,
}

/// A node, by its last report.
#[derive(Clone, Debug, Serialize)]
pub struct NodeView {
    /// Its name.
    pub name: String,
    /// Where others reach it.
    pub address: Option<Url>,
    /// Whether it has reported lately.
    pub live: bool,
    /// The age of the report.
    pub reported_seconds_ago: u64,
    /// Each dataset that it follows.
    pub datasets: BTreeMap<DatasetName, NodeProgress>,
}

/// Where a node stands against the head.
#[derive(Clone, Debug, Serialize)]
pub struct NodeProgress {
    /// What it serves.
    pub version: Option<Version>,
    /// `current`, `behind`, `loading`, `ahead` or `empty`.
    pub state: &'static str,
    /// Since the first version that the node lacks was published.
    pub lag_seconds: u64,
    /// Why it cannot switch.
    pub error: Option<String>,
}

impl Overview {
    /// Reads every dataset's manifests, and every report.
    pub async fn read(
        source: &dyn VersionSource,
        registry: &dyn NodeRegistry,
        now: Timestamp,
    ) -> Result<Self> {
        let catalog = source.catalog().await?;
        let reports = registry.reports().await?;
        let reported = reports.iter().flat_map(|heard| heard.report.datasets.keys());
        let (mut histories, mut datasets) = (BTreeMap::new(), BTreeMap::new());
        for name in catalog.keys().chain(reported).collect::<BTreeSet<_>>() {
            let history = History::read(source, name, Version(0)).await?;
            let held = held::manifest(source, name).await.ok().flatten();
            // A dataset whose first collection is held has no head yet, and needs a person all the same.
            let none_yet =
                held.as_ref().map(|held| Manifest { checked: held.time, ..Manifest::default() });
            if let Some(manifest) = history.head().ok().flatten().or(none_yet.as_ref()) {
                let held = held.and_then(|held| held.note);
                datasets
                    .insert(name.clone(), HeadView::new(manifest, catalog.get(name), held, now));
            }
            histories.insert(name.clone(), history);
        }
        let nodes =
            reports.into_iter().map(|heard| NodeView::new(heard, &histories, now)).collect();
        Ok(Self { datasets, nodes })
    }
}

impl HeadView {
    fn new(
        manifest: &Manifest,
        check: Option<&CatalogEntry>,
        held: Option<String>,
        now: Timestamp,
    ) -> Self {
        let Manifest {
            version,
            records,
            digest,
            checked,
            controls: Controls { paused, deleted, .. },
            ..
        } = *manifest;
        let check = check.filter(|check| check.id.digest == digest);
        let age_seconds =
            now.since(check.map_or(checked, |check| check.time.max(checked))).as_secs();
        Self { version, records, digest, age_seconds, paused, deleted, held }
    }
}

impl NodeView {
    fn new(
        heard: ReceivedReport,
        histories: &BTreeMap<DatasetName, History>,
        now: Timestamp,
    ) -> Self {
        let (live, ReceivedReport { age, report }) = (heard.is_live(), heard);
        let place = |(name, holding)| {
            let position = NodeProgress::new(holding, &histories[&name], now);
            (name, position)
        };
        let datasets = report.datasets.into_iter().map(place).collect();
        Self {
            name: report.name,
            address: report.address,
            live,
            reported_seconds_ago: age.as_secs(),
            datasets,
        }
    }
}

impl NodeProgress {
    fn new(holding: DatasetReport, history: &History, now: Timestamp) -> Self {
        let version = holding.serving.map(|stamp| stamp.version);
        let lacking = history.manifests().iter().find(|manifest| Some(manifest.version) > version);
        let state = match (holding.serving, lacking) {
            _ if holding.loading.is_some() => "loading",
            (None, _) => "empty",
            (_, Some(_)) => "behind",
            (serving, _) if serving == history.manifests().last().map(Manifest::id) => "current",
            _ => "ahead",
        };
        let lag_seconds = lacking.map_or(0, |manifest| now.since(manifest.time).as_secs());
        Self { version, state, lag_seconds, error: holding.failure.map(|failure| failure.message) }
    }
}

/// One version in a dataset's history.
#[derive(Clone, Debug, Serialize)]
pub struct VersionView {
    /// Its number.
    pub version: Version,
    /// When it was published, in RFC 3339.
    pub time: String,
    /// Why it was published.
    pub reason: Reason,
    /// How many records it has.
    pub records: u64,
    /// What it changed.
    #[serde(flatten)]
    pub counts: ChangeCounts,
    /// The digest of its records.
    pub digest: Digest,
    /// Whether the dataset was paused with it.
    pub paused: bool,
    /// Whether a rollback can reach it.
    pub restorable: bool,
    /// Whether its content was rolled back.
    pub rejected: bool,
}

impl VersionView {
    /// Every version in `history`, the newest first.
    pub fn all(history: &History) -> Vec<Self> {
        /// The last moment that RFC 3339 can write, in milliseconds.
        const END_OF_9999: u64 = 253_402_300_799_000;
        let head = history.manifests().last();
        let view = |manifest: &Manifest| Self {
            version: manifest.version,
            time: humantime::format_rfc3339_seconds(
                UNIX_EPOCH + Duration::from_millis(manifest.time.0.min(END_OF_9999)),
            )
            .to_string(),
            reason: manifest.reason,
            records: manifest.records,
            counts: manifest.counts,
            digest: manifest.digest,
            paused: manifest.controls.paused,
            restorable: !manifest.controls.deleted && history.can_restore(manifest.version),
            rejected: head.is_some_and(|head| head.controls.rejected.contains(&manifest.digest)),
        };
        history.manifests().iter().rev().map(view).collect()
    }
}
