//! What `status`, `history` and the status page show: the datasets, and each node's progress.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, UNIX_EPOCH},
};

use serde::Serialize;
use url::Url;

use crate::{
    DatasetName, Digest, History, Result, Timestamp, Version,
    clients::ClientView,
    format::{CatalogEntry, ChangeCounts, DatasetReport, Manifest, Reason},
    problems::CollectionFailure,
    store::{NodeRegistry, ReceivedReport, VersionSource, held},
};

/// The last time that RFC 3339 can express, which is the end of the year 9999.
const MAX_RFC3339_TIME: Timestamp = Timestamp(253_402_300_799_000);

/// The state of a namespace at one moment.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    /// The head of each dataset.
    pub datasets: BTreeMap<DatasetName, HeadView>,
    /// The nodes that have reported, by name.
    pub nodes: Vec<NodeView>,
    /// The clients of the change feed that have given a name, by name.
    pub clients: Vec<ClientView>,
}

/// A dataset's newest version.
#[derive(Clone, Debug, Serialize)]
pub struct HeadView {
    /// The version's number, or 0 if every collection so far was held.
    pub version: Version,
    /// The number of records.
    pub records: u64,
    /// The digest of the records.
    pub digest: Digest,
    /// The time since the source was last seen to have these records.
    pub age_seconds: u64,
    /// Whether the dataset is paused, so that new collections are not published.
    pub paused: bool,
    /// Whether the version is a tombstone.
    pub deleted: bool,
    /// Why a collection is held, if one is.
    pub held: Option<String>,
    /// Why the last collection failed, if it did.
    pub collection_error: Option<String>,
    /// The newest version that a live node serves and that the store has lost, if there is one.
    pub lost_version: Option<Version>,
    /// When the source was last seen to have these records, unless that time is in the future.
    #[serde(skip)]
    last_checked: Option<Timestamp>,
}

/// A node, as its last report describes it.
#[derive(Clone, Debug, Serialize)]
pub struct NodeView {
    /// The node's name.
    pub name: String,
    /// The URL at which other processes reach the node.
    pub address: Option<Url>,
    /// The name of its upstream, if it follows a node and not Redis.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<String>,
    /// Whether the node has reported recently.
    pub live: bool,
    /// The age of the report.
    pub reported_seconds_ago: u64,
    /// The node's progress in each dataset that it follows.
    pub datasets: BTreeMap<DatasetName, NodeProgress>,
}

/// How a node's version of a dataset compares with the head.
#[derive(Clone, Debug, Serialize)]
pub struct NodeProgress {
    /// The version that the node serves.
    pub version: Option<Version>,
    /// `current`, `behind`, `loading`, `ahead` or `empty`.
    pub state: &'static str,
    /// The age of the oldest version that is newer than the node's.
    pub lag_seconds: u64,
    /// Why the node cannot switch to the head.
    pub error: Option<String>,
    /// Why the node cannot write its disk cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_error: Option<String>,
}

impl Overview {
    /// Reads every dataset's manifests, and every report.
    ///
    /// Ages are measured on the store's clock. `local_time` is for a store that has none.
    pub async fn read(
        source: &dyn VersionSource,
        registry: &dyn NodeRegistry,
        local_time: Timestamp,
    ) -> Result<Self> {
        let now = source.time().await?.unwrap_or(local_time);
        let catalog = source.catalog().await?;
        // The reports are read before the manifests, so that a node is ahead only after a loss.
        let reports = registry.reports().await?;
        let reported_names = reports.iter().flat_map(|received| received.report.datasets.keys());
        let names: BTreeSet<_> = catalog.keys().chain(reported_names).collect();

        let mut histories = BTreeMap::new();
        let mut datasets = BTreeMap::new();
        for name in names {
            let history = History::read(source, name, Version(0)).await?;
            let known = held::known_versions(history.manifests(), reports_on(name, &reports));
            let held = held::manifest(source, name).await.ok().flatten();
            let held = held.filter(|held| !held::is_obsolete(held, &known));
            // A dataset whose first collection is held has no head yet. It is listed anyway,
            // because it needs an operator's decision.
            let placeholder =
                held.as_ref().map(|held| Manifest { checked: held.time, ..Manifest::default() });
            let head = history.head().ok().flatten();
            if let Some(manifest) = head.or(placeholder.as_ref()) {
                let held_reason = held.and_then(|held| held.note);
                let mut view = HeadView::new(manifest, catalog.get(name), held_reason, now);
                let live = reports.iter().filter(|received| received.is_live());
                view.lost_version = reports_on(name, live)
                    .filter(|report| report.is_ahead_of(manifest.id()))
                    .filter_map(|report| Some(report.serving?.version))
                    .max();
                datasets.insert(name.clone(), view);
            }
            histories.insert(name.clone(), history);
        }
        let clients = ClientView::all(&reports, &histories, now);
        let nodes =
            reports.into_iter().map(|received| NodeView::new(received, &histories, now)).collect();
        Ok(Self { datasets, nodes, clients })
    }

    /// Removes everything about the datasets that `keep` refuses.
    pub fn retain_datasets(&mut self, keep: impl Fn(&DatasetName) -> bool) {
        self.datasets.retain(|name, _| keep(name));
        for node in &mut self.nodes {
            node.datasets.retain(|name, _| keep(name));
        }
        for client in &mut self.clients {
            client.datasets.retain(|name, _| keep(name));
        }
        self.clients.retain(|client| !client.datasets.is_empty());
    }

    /// Adds to each dataset why its last collection failed.
    ///
    /// A failure from before the last good check is left out. It can still be stored, because
    /// streams, `delete` and earlier releases do not remove it.
    pub fn add_collection_errors(&mut self, failures: &BTreeMap<DatasetName, CollectionFailure>) {
        for (name, head) in &mut self.datasets {
            let failure =
                failures.get(name).filter(|failure| Some(failure.time) >= head.last_checked);
            head.collection_error = failure.map(|failure| failure.error.clone());
        }
    }
}

/// Returns the part of each report that is about `dataset`, unless the report is restricted.
fn reports_on<'a>(
    dataset: &DatasetName,
    reports: impl IntoIterator<Item = &'a ReceivedReport>,
) -> impl Iterator<Item = &'a DatasetReport> {
    let trusted = reports.into_iter().filter(|received| !received.report.restricted);
    trusted.filter_map(move |received| received.report.datasets.get(dataset))
}

impl HeadView {
    fn new(
        manifest: &Manifest,
        catalog_entry: Option<&CatalogEntry>,
        held_reason: Option<String>,
        now: Timestamp,
    ) -> Self {
        let last_checked = match catalog_entry {
            Some(entry) if entry.id.digest == manifest.digest => entry.time.max(manifest.checked),
            _ => manifest.checked,
        };
        Self {
            version: manifest.version,
            records: manifest.records,
            digest: manifest.digest,
            age_seconds: now.since(last_checked).as_secs(),
            paused: manifest.controls.paused,
            deleted: manifest.controls.deleted,
            held: held_reason,
            collection_error: None,
            lost_version: None,
            last_checked: (last_checked <= now).then_some(last_checked),
        }
    }
}

impl NodeView {
    fn new(
        received: ReceivedReport,
        histories: &BTreeMap<DatasetName, History>,
        now: Timestamp,
    ) -> Self {
        let live = received.is_live();
        let ReceivedReport { age, report } = received;
        let mut datasets = BTreeMap::new();
        for (name, dataset_report) in report.datasets.iter() {
            datasets.insert(name.clone(), NodeProgress::new(dataset_report, &histories[name], now));
        }
        Self {
            name: report.name,
            address: report.address,
            via: report.via,
            live,
            reported_seconds_ago: age.as_secs(),
            datasets,
        }
    }
}

impl NodeProgress {
    fn new(report: &DatasetReport, history: &History, now: Timestamp) -> Self {
        let version = report.serving.map(|id| id.version);
        let first_missing = history.first_after(version);
        let state = if report.loading.is_some() {
            "loading"
        } else if report.serving.is_none() {
            "empty"
        } else if first_missing.is_some() {
            "behind"
        } else if report.serving == history.manifests().last().map(Manifest::id) {
            "current"
        } else {
            "ahead"
        };
        let lag_seconds = first_missing.map_or(0, |manifest| now.since(manifest.time).as_secs());
        let error = report.failure.as_ref().map(|failure| failure.message.clone());
        Self { version, state, lag_seconds, error, cache_error: report.cache_error.clone() }
    }
}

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
    /// Returns every version in `history`, the newest first.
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
        history.manifests().iter().rev().map(view).collect()
    }
}

fn format_rfc3339(time: Timestamp) -> String {
    let since_epoch = Duration::from_millis(time.min(MAX_RFC3339_TIME).0);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string()
}
