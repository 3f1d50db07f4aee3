//! What `status`, `history` and the status page show: the datasets, and each node's progress.
//!
//! `versions` has the views for `history`, and `rollouts` those of a rollout.

mod rollouts;
mod versions;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use url::Url;

pub use self::{
    rollouts::{RolloutState, RolloutView},
    versions::VersionView,
};
use crate::{
    DatasetName, Digest, History, Result, Timestamp, Version,
    clients::ClientView,
    format::{Abort, CatalogEntry, DatasetReport, Manifest},
    problems::CollectionFailure,
    rollout::{BakeProgress, assess},
    store::{NodeRegistry, ReceivedReport, StateStore, VersionSource, held},
};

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
    /// The rollout in progress, if there is one.
    pub rollout: Option<RolloutView>,
    /// What that rollout is doing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout_state: Option<RolloutState>,
    /// The last rollout, if it was aborted recently, or if the source has not been good since.
    pub aborted: Option<Abort>,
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
    /// Its stage in rollouts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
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
    /// `current`, `staged`, `behind`, `loading`, `ahead` or `empty`.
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
        state_store: &dyn StateStore,
        local_time: Timestamp,
    ) -> Result<Self> {
        let now = source.time().await?.unwrap_or(local_time);
        let catalog = source.catalog().await?;
        // The reports are read before the manifests, so that a node is ahead only after a loss.
        let mut reports = registry.reports().await?;
        let bakes = BakeProgress::read_all(state_store).await?;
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
                    .filter(|report| report.is_ahead_of(manifest))
                    .filter_map(|report| Some(report.served_to_readers()?.version))
                    .max();
                if let Some(rollout) = &manifest.rollout {
                    let assessment =
                        assess(name, rollout, bakes.get(name.as_str()).copied(), &reports, now);
                    view.rollout = Some(RolloutView::new(manifest, rollout, &assessment));
                    view.rollout_state =
                        Some(RolloutState::new(rollout, &assessment, view.paused, &reports));
                }
                datasets.insert(name.clone(), view);
            }
            histories.insert(name.clone(), history);
        }
        ReceivedReport::retain_newest_processes(&mut reports);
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
        let is_current =
            |abort: &Abort| abort.is_current(last_checked, now) && manifest.rollout.is_none();
        Self {
            rollout: None,
            rollout_state: None,
            aborted: manifest.controls.aborted.clone().filter(is_current),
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
            stage: report.stage,
            live,
            reported_seconds_ago: age.as_secs(),
            datasets,
        }
    }
}

impl NodeProgress {
    fn new(report: &DatasetReport, history: &History, now: Timestamp) -> Self {
        let served = report.served_to_readers();
        let version = served.map(|id| id.version);
        let first_missing = history.first_after(version);
        let state = if report.loading.is_some() {
            "loading"
        } else if report.serving.is_none() {
            "empty"
        } else if first_missing.is_some() {
            "behind"
        } else if served == history.manifests().last().map(Manifest::id) {
            "current"
        } else if served == history.rollout().map(|rollout| rollout.staged.id()) {
            "staged"
        } else {
            "ahead"
        };
        let lag_seconds = first_missing.map_or(0, |manifest| now.since(manifest.time).as_secs());
        let error = report.failure.as_ref().map(|failure| failure.message.clone());
        Self { version, state, lag_seconds, error, cache_error: report.cache_error.clone() }
    }
}
