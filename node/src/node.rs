use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::Stream;
use snapsync_common::{
    Clock, DatasetName, Services, Version,
    format::{Manifest, Report, Segment, archive},
    load::peers::Peers,
    store::Store,
};
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::{
    NodeConfig, Snapshot, dataset::Dataset, disk::Folder, metrics::Metrics, neighbours::Neighbours,
    pages::Pages, reporter, watcher,
};

/// How many snapshots a node loads at once, which bounds what it makes Redis buffer.
const SNAPSHOT_LOADS: usize = 2;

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
    pub(crate) http: crate::http::Shared,
    pub(crate) metrics: Metrics,
    pub(crate) datasets: ArcSwap<BTreeMap<DatasetName, Arc<Dataset>>>,
    pub(crate) pages: Arc<Pages>,
    pub(crate) snapshot_loads: Semaphore,
    pub(crate) poll_now: Notify,
    pub(crate) report_now: Notify,
    pub(crate) store_reachable: AtomicBool,
    /// Tells those who wait that there are more datasets.
    pub(crate) discovered: Notify,
    /// Fires when it is told to stop, or at the latest with `stopped`.
    pub(crate) draining: CancellationToken,
    /// Fires when it no longer follows, for whatever reason.
    stopped: CancellationToken,
    was_ready: watch::Sender<bool>,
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
    /// The node follows no more, so no newer version will come.
    #[error("this node has stopped following")]
    Stopped,
}

impl Node {
    /// A node that holds nothing until it [runs](Self::run).
    #[doc(hidden)]
    pub fn new(config: NodeConfig, services: Services) -> Self {
        let Services { store, peers, clock, .. } = services;
        let folder = config.cache_dir.as_ref().map(|dir| dir.join(store.namespace().as_str()));
        let stopped = CancellationToken::new();
        Self(Arc::new(Shared {
            name: config.name(),
            address: config.address(),
            pages: Arc::new(Pages::new(config.max_memory)),
            folder: folder.map(|path| Arc::new(Folder::new(path))),
            neighbours: Neighbours::default(),
            #[cfg(feature = "http")]
            http: Default::default(),
            metrics: Metrics::new(),
            discovered: Notify::new(),
            config,
            store,
            peers,
            clock,
            datasets: ArcSwap::default(),
            snapshot_loads: Semaphore::new(SNAPSHOT_LOADS),
            poll_now: Notify::new(),
            report_now: Notify::new(),
            store_reachable: AtomicBool::new(false),
            draining: stopped.child_token(),
            stopped,
            was_ready: watch::Sender::new(false),
        }))
    }

    /// Follows the store until `shutdown`. No fault of the store ends it.
    #[doc(hidden)]
    pub async fn run(&self, shutdown: CancellationToken) {
        let _even_at_a_panic = self.0.stopped.drop_guard_ref();
        let follow = async {
            tokio::join!(biased; watcher::poll(self), watcher::listen(self), reporter::run(self))
        };
        shutdown.run_until_cancelled(follow).await;
        let _report_ages_out =
            timeout(Duration::from_secs(1), self.0.store.delete_report(&self.0.name)).await;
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
        *self.0.was_ready.borrow() && !self.0.draining.is_cancelled()
    }

    /// Waits until it has the data that it is meant to serve, however long that takes.
    pub async fn ready(&self) {
        let mut readiness = self.0.was_ready.subscribe();
        let _the_sender_is_in_self = readiness.wait_for(|ready| *ready).await;
    }

    /// Waits for a version of `dataset` above `after`. If several have come, it gives the newest.
    pub async fn next(&self, dataset: &str, after: Version) -> Result<Arc<Snapshot>, Unserved> {
        if !self.follows(dataset) {
            return Err(Unserved::NotFollowed);
        }
        self.0
            .stopped
            .run_until_cancelled(self.arrival(dataset, after))
            .await
            .ok_or(Unserved::Stopped)
            .and_then(|snapshot| {
                Some(snapshot).filter(|snapshot| !snapshot.is_deleted()).ok_or(Unserved::Deleted)
            })
    }

    /// The same, for a dataset that is followed, and with tombstones.
    pub(crate) async fn arrival(&self, name: &str, after: Version) -> Arc<Snapshot> {
        // Each future is made before the look, so that it catches a change just after that.
        let dataset = loop {
            let discovered = self.0.discovered.notified();
            let known = self.0.datasets.load().get(name).cloned();
            match known {
                Some(dataset) => break dataset,
                None => discovered.await,
            }
        };
        loop {
            let switched = dataset.switched.notified();
            match dataset.current.load_full().filter(|snapshot| snapshot.version() > after) {
                Some(snapshot) => return snapshot,
                None => switched.await,
            }
        }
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
        if ready {
            self.0.was_ready.send_replace(true);
        }
    }

    /// How long ago the source was last seen to have what is served of `dataset`.
    pub fn age(&self, dataset: &str) -> Option<Duration> {
        let datasets = self.0.datasets.load();
        let dataset = datasets.get(dataset).filter(|dataset| dataset.stamp().is_some())?;
        Some(self.0.clock.now().since(dataset.status.lock().checked))
    }

    /// What the node says about itself.
    #[doc(hidden)]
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

    /// A [`archive`] of what is served of `dataset`, for another node or a collector.
    #[doc(hidden)]
    pub fn copy(
        &self,
        dataset: &str,
    ) -> Option<impl Stream<Item = snapsync_common::Result<Segment>> + use<>> {
        let dataset = self.0.datasets.load().get(dataset)?.clone();
        let status = dataset.status.lock();
        let content = &dataset.current.load_full()?.content;
        let manifest = Manifest { checked: status.checked, ..content.manifest().clone() };
        Some(archive::write(content.table(), &manifest))
    }

    /// How many pages it holds, and the bytes that they take.
    #[doc(hidden)]
    pub fn page_usage(&self) -> (u64, u64) {
        self.0.pages.usage()
    }

    pub(crate) fn follows(&self, dataset: &str) -> bool {
        self.0.config.datasets.is_empty() || self.0.config.datasets.contains(dataset)
    }
}
