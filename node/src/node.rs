use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::Stream;
use snapsync_common::{
    Clock, DatasetName, Services,
    format::{Manifest, Report, Segment, copy},
    peers::Peers,
    store::Store,
};
use tokio::{
    sync::{Notify, Semaphore},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::{
    NodeConfig, Snapshot, dataset::Dataset, disk::Folder, neighbours::Neighbours, pages::Pages,
    reporter, watcher,
};

/// How many snapshots a node loads at once, which bounds what it makes Redis buffer.
const SNAPSHOT_LOADS: usize = 2;
/// How many copies a node sends to others at once.
#[cfg(feature = "http")]
const COPIES: usize = 4;

/// A handle to a node. Clones share it.
#[derive(Clone, Debug)]
pub struct Node(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) config: NodeConfig,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) peers: Arc<dyn Peers>,
    pub(crate) clock: Clock,
    pub(crate) folder: Option<Arc<Folder>>,
    pub(crate) neighbours: Neighbours,
    #[cfg(feature = "http")]
    pub(crate) copies: Arc<Semaphore>,
    pub(crate) datasets: ArcSwap<BTreeMap<DatasetName, Arc<Dataset>>>,
    pub(crate) pages: Arc<Pages>,
    pub(crate) snapshot_loads: Semaphore,
    pub(crate) poll_now: Notify,
    pub(crate) report_now: Notify,
    pub(crate) store_reachable: AtomicBool,
    pub(crate) draining: AtomicBool,
    was_ready: AtomicBool,
    pub(crate) name: String,
    address: Option<Url>,
}

/// Why a node has no answer for a dataset.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unserved {
    /// Its settings leave the dataset out, so asking again will not help.
    #[error("this node does not follow that dataset")]
    NotFollowed,
    /// It has not loaded the dataset, or has not heard of it.
    #[error("this node does not hold that dataset")]
    NotHeld,
    /// An operator has deleted the dataset.
    #[error("that dataset is deleted")]
    Deleted,
}

impl Node {
    /// A node that holds nothing until it [runs](Self::run).
    pub fn new(config: NodeConfig, services: Services) -> Self {
        let Services { store, peers, clock, .. } = services;
        let folder = config.cache_dir.as_ref().map(|dir| dir.join(store.namespace().as_str()));
        Self(Arc::new(Shared {
            name: config.name(),
            address: config.address(),
            pages: Arc::new(Pages::new(config.max_memory)),
            folder: folder.map(|path| Arc::new(Folder::new(path))),
            neighbours: Neighbours::default(),
            #[cfg(feature = "http")]
            copies: Arc::new(Semaphore::new(COPIES)),
            config,
            store,
            peers,
            clock,
            datasets: ArcSwap::default(),
            snapshot_loads: Semaphore::new(SNAPSHOT_LOADS),
            poll_now: Notify::new(),
            report_now: Notify::new(),
            store_reachable: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            was_ready: AtomicBool::new(false),
        }))
    }

    /// Follows the store until `shutdown`. No fault of the store ends it.
    pub async fn run(&self, shutdown: CancellationToken) {
        let follow = async {
            tokio::join!(biased; watcher::poll(self), watcher::listen(self), reporter::run(self))
        };
        shutdown.run_until_cancelled(follow).await;
        let _report_ages_out =
            timeout(Duration::from_secs(1), self.0.store.withdraw(&self.0.name)).await;
    }

    /// The version of `dataset` that is served now.
    #[inline]
    pub fn snapshot(&self, dataset: &str) -> Result<Arc<Snapshot>, Unserved> {
        let current =
            self.0.datasets.load().get(dataset).and_then(|dataset| dataset.current.load_full());
        match current {
            Some(snapshot) if snapshot.is_deleted() => Err(Unserved::Deleted),
            Some(snapshot) => Ok(snapshot),
            None if self.follows(dataset) => Err(Unserved::NotHeld),
            None => Err(Unserved::NotFollowed),
        }
    }

    /// Whether it has the data that it is meant to serve. Once true, it stays so until shutdown.
    pub fn is_ready(&self) -> bool {
        self.0.was_ready.load(Relaxed) && !self.0.draining.load(Relaxed)
    }

    /// Called after every attempt to load a dataset.
    pub(crate) fn note_readiness(&self) {
        if self.is_ready() {
            return;
        }
        let (named, datasets) = (&self.0.config.datasets, self.0.datasets.load());
        let is_loaded = |dataset: &Arc<Dataset>| dataset.stamp().is_some();
        let has_enough = if named.is_empty() {
            datasets.values().any(is_loaded)
        } else {
            named.iter().all(|name| datasets.get(name).is_some_and(is_loaded))
        };
        let ready = has_enough && datasets.values().all(|dataset| dataset.status.lock().tried);
        self.0.was_ready.fetch_or(ready, Relaxed);
    }

    /// How long ago the source was last seen to have what is served of `dataset`.
    pub fn age(&self, dataset: &str) -> Option<Duration> {
        let datasets = self.0.datasets.load();
        let dataset = datasets.get(dataset).filter(|dataset| dataset.stamp().is_some())?;
        Some(self.0.clock.now().since(dataset.status.lock().checked))
    }

    /// What the node says about itself.
    pub fn report(&self) -> Report {
        let datasets = self.0.datasets.load();
        Report {
            name: self.0.name.clone(),
            address: self.0.address.clone(),
            follows_all: self.0.config.datasets.is_empty(),
            datasets: datasets
                .iter()
                .map(|(name, dataset)| (name.clone(), dataset.holding()))
                .collect(),
        }
    }

    /// A [`copy`] of what is served of `dataset`, for another node or a collector.
    pub fn copy(
        &self,
        dataset: &str,
    ) -> Option<impl Stream<Item = snapsync_common::Result<Segment>> + use<>> {
        let dataset = self.0.datasets.load().get(dataset)?.clone();
        let status = dataset.status.lock();
        let content = &dataset.current.load_full()?.content;
        let manifest = Manifest { checked: status.checked, ..content.manifest().clone() };
        Some(copy::write(content.table(), &manifest))
    }

    /// How many pages it holds, and the bytes that they take.
    pub fn page_usage(&self) -> (u64, u64) {
        self.0.pages.usage()
    }

    pub(crate) fn follows(&self, dataset: &str) -> bool {
        self.0.config.datasets.is_empty() || self.0.config.datasets.contains(dataset)
    }
}
