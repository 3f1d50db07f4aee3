//! What `status`, `history` and the status page show.
//!
//! - This file reads the whole state of a namespace from the store.
//! - `datasets`, `nodes`, `rollouts`: the views of its parts.
//! - `versions`: the views for `history`.

mod datasets;
mod nodes;
mod rollouts;
mod versions;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

pub use self::{
    datasets::{HeadView, HeldView, Loss},
    nodes::{NodeProgress, NodeView, ProgressByDataset, group_by_shared},
    rollouts::{RolloutState, RolloutView},
    versions::VersionView,
};
use crate::{
    DatasetName, Error, History, Namespace, Result, Timestamp, Version,
    clients::ClientView,
    failures::{CollectionFailure, RefusedConfig},
    format::{DatasetReport, Manifest},
    rollout::{BakeProgress, assess},
    store::{Catalog, NodeRegistry, ReceivedReport, StateStore, VersionSource, held},
    streams::StreamStatus,
};

/// How many datasets are read at the same time.
const MAX_CONCURRENT_READS: usize = 32;
/// How long the failure of a dataset that was never published is shown. No command removes such a
/// dataset, whose name may have been a typo.
const MAX_UNPUBLISHED_AGE: Duration = Duration::from_hours(24);

/// The state of a namespace at one moment.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Overview {
    /// The namespace.
    pub namespace: Namespace,
    /// Whether the store is part of the reading process, so that no command can reach it.
    #[serde(skip)]
    pub is_embedded: bool,
    /// Whether this is about some datasets only.
    #[serde(skip)]
    pub is_limited: bool,
    /// The head of each dataset.
    pub datasets: BTreeMap<DatasetName, HeadView>,
    /// The datasets whose newest version the store lacks, or cannot read.
    #[serde(skip)]
    pub losses: BTreeMap<DatasetName, Loss>,
    /// The datasets that have no version, because their collections fail.
    pub unpublished: BTreeMap<DatasetName, CollectionFailure>,
    /// The config files that running processes have refused.
    pub refused_configs: Vec<RefusedConfig>,
    /// The nodes that have reported, by name.
    pub nodes: Vec<NodeView>,
    /// The clients of the change feed that have given a name, by name.
    pub clients: Vec<ClientView>,
    /// The status of each stream, by name.
    pub streams: BTreeMap<String, StreamStatus>,
}

/// What the store says about all datasets together.
struct SharedState {
    now: Timestamp,
    catalog: Catalog,
    reports: Vec<ReceivedReport>,
    bakes: BTreeMap<String, BakeProgress>,
    failures: BTreeMap<DatasetName, CollectionFailure>,
}

/// What the store has of one dataset.
struct StoredDataset {
    name: DatasetName,
    history: History,
    held: Option<Manifest>,
}

/// What the nodes say about one dataset. Restricted reports are left out.
#[derive(Default)]
struct Served<'a> {
    all: Vec<&'a DatasetReport>,
    live: Vec<&'a DatasetReport>,
}

impl Overview {
    /// Reads every dataset's manifests, every report, and what collectors and streams have said.
    ///
    /// Ages are measured on the store's clock. `local_time` is for a store that has none.
    pub async fn read(
        source: &dyn VersionSource,
        registry: &dyn NodeRegistry,
        state_store: &dyn StateStore,
        local_time: Timestamp,
    ) -> Result<Self> {
        let store_time = source.time().await?;
        let now = store_time.unwrap_or(local_time);
        let mut overview = Self {
            namespace: source.namespace(),
            is_embedded: store_time.is_none(),
            refused_configs: RefusedConfig::read_all(state_store, now).await?,
            streams: StreamStatus::read_all(state_store, local_time).await?,
            ..Self::default()
        };
        // The reports are read before the manifests, so that a node is ahead only after a loss.
        let shared = SharedState {
            now,
            catalog: source.catalog().await?,
            reports: registry.reports().await?,
            bakes: BakeProgress::read_all(state_store).await?,
            failures: CollectionFailure::read_all(state_store).await?,
        };
        let reads = shared.dataset_names().into_iter().map(|name| read_dataset(source, name));
        let stored = stream::iter(reads).buffered(MAX_CONCURRENT_READS).try_collect().await?;
        overview.add_datasets_and_readers(stored, shared);
        Ok(overview)
    }

    /// Returns the part that is about the datasets in `names`.
    ///
    /// It has no streams and no refused configs, because their texts may name other datasets.
    pub fn limited_to(&self, names: &BTreeSet<DatasetName>) -> Self {
        let limit_client = |client: &ClientView| ClientView {
            name: client.name.clone(),
            datasets: pick(&client.datasets, names),
        };
        let clients = self.clients.iter().map(limit_client);
        Self {
            namespace: self.namespace.clone(),
            is_embedded: self.is_embedded,
            is_limited: true,
            datasets: pick(&self.datasets, names),
            losses: pick(&self.losses, names),
            unpublished: pick(&self.unpublished, names),
            refused_configs: Vec::new(),
            nodes: NodeView::limit_all(&self.nodes, names),
            clients: clients.filter(|client| !client.datasets.is_empty()).collect(),
            streams: BTreeMap::new(),
        }
    }

    fn add_datasets_and_readers(&mut self, stored: Vec<StoredDataset>, shared: SharedState) {
        let mut served_by_dataset = shared.served_by_dataset();
        let mut histories = BTreeMap::new();
        for dataset in stored {
            let name = &dataset.name;
            let served = served_by_dataset.remove(name).unwrap_or_default();
            let loss = Loss::find(&dataset.history, shared.catalog.get(name), &served.live);
            if let Some(mut head) = shared.head_view(&dataset, &served) {
                head.lost_version = loss.as_ref().and_then(|loss| loss.served);
                self.datasets.insert(name.clone(), head);
            }
            self.losses.extend(loss.map(|loss| (name.clone(), loss)));
            histories.insert(dataset.name, dataset.history);
        }

        let SharedState { now, mut reports, mut failures, .. } = shared;
        failures.retain(|name, failure| {
            !self.datasets.contains_key(name) && now.since(failure.time) < MAX_UNPUBLISHED_AGE
        });
        self.unpublished = failures;

        // Only a publisher deletes old reports, and there may be none.
        reports.retain(|received| received.age <= received.report.retention());
        ReceivedReport::retain_newest_processes(&mut reports);
        self.clients = ClientView::all(&reports, &histories, now);
        self.nodes = NodeView::all(&reports, &histories, now);
    }
}

impl SharedState {
    /// Returns the datasets that the catalog lists or that a node follows.
    fn dataset_names(&self) -> BTreeSet<DatasetName> {
        let groups = group_by_shared(&self.reports, |received| &received.report.datasets);
        let reported = groups.into_iter().flat_map(|(datasets, _)| datasets.keys());
        self.catalog.keys().chain(reported).cloned().collect()
    }

    fn served_by_dataset(&self) -> BTreeMap<&DatasetName, Served<'_>> {
        let trusted = self.reports.iter().filter(|received| !received.report.restricted);
        let mut by_dataset = BTreeMap::<_, Served<'_>>::new();
        for (datasets, nodes) in group_by_shared(trusted, |received| &received.report.datasets) {
            let has_live_node = nodes.iter().any(|received| received.is_live());
            for (name, report) in datasets {
                let served = by_dataset.entry(name).or_default();
                served.all.push(report);
                if has_live_node {
                    served.live.push(report);
                }
            }
        }
        by_dataset
    }

    /// Returns the view of a dataset that has a head or a held collection.
    fn head_view(&self, dataset: &StoredDataset, served: &Served<'_>) -> Option<HeadView> {
        let StoredDataset { name, history, held } = dataset;
        let held = held.as_ref().filter(|held| {
            let known = held::known_versions(history.manifests(), served.all.iter().copied());
            !held::is_obsolete(held, &known)
        });
        // A dataset whose first collection is held has no head yet. It is listed anyway, because it
        // needs an operator's decision.
        let placeholder = held.map(|held| Manifest { checked: held.time, ..Manifest::default() });
        let head = history.head().ok().flatten().or(placeholder.as_ref())?;

        let failure = self.failures.get(name);
        let mut view = HeadView::new(head, self.catalog.get(name), held, failure, self.now);
        if let Some(rollout) = &head.rollout {
            let bake = self.bakes.get(name.as_str()).copied();
            let assessment = assess(name, rollout, bake, &self.reports, self.now);
            view.rollout = Some(RolloutView::new(head, rollout, &assessment));
            view.rollout_state =
                Some(RolloutState::new(rollout, &assessment, view.paused, &self.reports, self.now));
        }
        Some(view)
    }
}

async fn read_dataset(source: &dyn VersionSource, name: DatasetName) -> Result<StoredDataset> {
    let history = History::read(source, &name, Version(0)).await?;
    let held = match held::manifest(source, &name).await {
        // Nobody can approve such a collection, and the next one replaces it.
        Err(Error::Corrupt(_) | Error::UnsupportedFormat(_)) => None,
        result => result?,
    };
    Ok(StoredDataset { name, history, held })
}

/// Returns the entries of `map` whose keys are in `names`.
fn pick<T: Clone>(
    map: &BTreeMap<DatasetName, T>,
    names: &BTreeSet<DatasetName>,
) -> BTreeMap<DatasetName, T> {
    names.iter().filter_map(|name| Some((name.clone(), map.get(name)?.clone()))).collect()
}
