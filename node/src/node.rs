//! The public handle to a node, and the state that all its parts share.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::Stream;
use snapsync_common::{
    DatasetName, Version,
    format::{
        ClientReport, DatasetReport, Failure, Manifest, ReceivedReport, Report, Segment, archive,
    },
    store::StoreClock,
};
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::{
    NodeConfig, NodeServices, Snapshot,
    follow::{self, CacheDir, PeerDiscovery},
    memory::{Dataset, DatasetMap, PagePool},
    metrics::Metrics,
    readiness,
    switch_counter::SwitchCounter,
    upstream::protocol::Hop,
};

/// The most snapshots that a node loads at once. This bounds the replies that Redis must buffer.
const MAX_CONCURRENT_SNAPSHOT_LOADS: usize = 2;

/// A handle to a node. All clones refer to the same node.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) state: Arc<NodeState>,
}

/// The state that a node's followers, routes and handles share.
#[derive(Debug)]
pub(crate) struct NodeState {
    pub(crate) config: NodeConfig,
    pub(crate) services: NodeServices,
    pub(crate) store_clock: StoreClock,
    pub(crate) name: String,
    /// A random number that tells this process from others with the same name.
    pub(crate) instance: u32,
    pub(crate) advertised_url: Option<Url>,
    pub(crate) metrics: Metrics,
    #[cfg(feature = "http")]
    pub(crate) http: crate::http::HttpState,

    /// The datasets that have a follower. Datasets are added, and never removed.
    pub(crate) datasets: ArcSwap<DatasetMap>,
    pub(crate) switches: SwitchCounter,
    /// Notified after `datasets` has grown.
    pub(crate) datasets_added: Notify,
    pub(crate) page_pool: Arc<PagePool>,

    pub(crate) cache_dir: Option<Arc<CacheDir>>,
    pub(crate) peer_discovery: PeerDiscovery,
    pub(crate) snapshot_load_permits: Semaphore,
    /// Makes the node poll the store before the interval has passed.
    pub(crate) poll_now: Notify,
    /// Makes the node send its report before the interval has passed.
    pub(crate) report_now: Notify,
    /// When the node began to send the last report that arrived.
    pub(crate) last_report: watch::Sender<Option<Instant>>,
    /// Whether the last poll reached the store, directly or through upstreams.
    pub(crate) store_reachable: AtomicBool,

    has_been_ready: watch::Sender<bool>,
    /// Cancelled when the server starts to shut down, or at the latest together with `stopped`.
    pub(crate) draining: CancellationToken,
    /// Cancelled when the node stops following, for any reason.
    stopped: CancellationToken,
}

/// Why a node cannot serve a dataset.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unserved {
    /// The node's config excludes the dataset, so a retry will not help.
    #[error("this node does not follow that dataset")]
    NotFollowed,
    /// The node has not loaded the dataset yet, or does not know that it exists.
    #[error("this node does not hold that dataset")]
    NotHeld,
    /// An operator has deleted the dataset.
    #[error("that dataset is deleted")]
    Deleted,
    /// The node has stopped following, so no newer version will come.
    #[error("this node has stopped following")]
    Stopped,
}

impl Node {
    /// Creates a node. It has no data until it [runs](Self::run).
    #[doc(hidden)]
    pub fn new(config: NodeConfig, services: impl Into<NodeServices>) -> Self {
        let hop = Hop { name: config.node_name(), instance: fastrand::u32(..) };
        let services = services.into().with_upstreams(&config, &hop);
        let cache_dir = config.cache_dir.as_ref().map(|root| {
            let namespace = services.source.namespace();
            Arc::new(CacheDir::new(root.join(namespace.as_str())))
        });
        let stopped = CancellationToken::new();
        let state = NodeState {
            store_clock: StoreClock::new(services.source.clone(), services.clock.clone()),
            services,
            name: hop.name,
            instance: hop.instance,
            advertised_url: config.advertised_url(),
            metrics: Metrics::new(),
            #[cfg(feature = "http")]
            http: Default::default(),
            datasets: ArcSwap::default(),
            switches: SwitchCounter::default(),
            datasets_added: Notify::new(),
            page_pool: Arc::new(PagePool::new(config.max_memory)),
            cache_dir,
            peer_discovery: PeerDiscovery::default(),
            snapshot_load_permits: Semaphore::new(MAX_CONCURRENT_SNAPSHOT_LOADS),
            poll_now: Notify::new(),
            report_now: Notify::new(),
            last_report: watch::Sender::new(None),
            store_reachable: AtomicBool::new(false),
            has_been_ready: watch::Sender::new(false),
            draining: stopped.child_token(),
            stopped,
            config,
        };
        Self { state: Arc::new(state) }
    }

    /// Follows the store until `shutdown` is cancelled. A failure of the store never ends it.
    #[doc(hidden)]
    pub async fn run(&self, shutdown: CancellationToken) {
        // The guard cancels `stopped` on every exit, including a panic.
        let _stopped_guard = self.state.stopped.drop_guard_ref();
        #[cfg(feature = "http")]
        tokio::join!(
            biased;
            follow::run(self, shutdown.clone()),
            shutdown.run_until_cancelled(crate::http::clean_up_regularly(self)),
        );
        #[cfg(not(feature = "http"))]
        follow::run(self, shutdown).await;
    }

    /// Returns the version of `dataset` that the node serves now.
    ///
    /// Each call counts as one read in the node's [metrics](Self::metrics).
    #[inline]
    pub fn snapshot(&self, dataset: &str) -> Result<Arc<Snapshot>, Unserved> {
        let datasets = self.state.datasets.load();
        let found = datasets.get(dataset).inspect(|found| found.count_read());
        self.snapshot_of(dataset, found)
    }

    /// Does the same as [`snapshot`](Self::snapshot), but counts no read.
    #[inline]
    pub(crate) fn uncounted_snapshot(&self, dataset: &str) -> Result<Arc<Snapshot>, Unserved> {
        self.snapshot_of(dataset, self.state.datasets.load().get(dataset))
    }

    /// Counts an HTTP request that reads `dataset`. A name that the node does not know is ignored.
    #[cfg(feature = "http")]
    #[inline]
    pub(crate) fn count_read(&self, dataset: &str) {
        if let Some(dataset) = self.state.datasets.load().get(dataset) {
            dataset.count_read();
        }
    }

    #[inline]
    fn snapshot_of(
        &self,
        name: &str,
        dataset: Option<&Arc<Dataset>>,
    ) -> Result<Arc<Snapshot>, Unserved> {
        match dataset.and_then(|dataset| dataset.current.load_full()) {
            Some(snapshot) if snapshot.is_deleted() => Err(Unserved::Deleted),
            Some(snapshot) => Ok(snapshot),
            None if self.follows(name) => Err(Unserved::NotHeld),
            None => Err(Unserved::NotFollowed),
        }
    }

    /// Returns true if the node has the data that it is meant to serve.
    ///
    /// A node that is ready stays ready until it shuts down.
    pub fn is_ready(&self) -> bool {
        *self.state.has_been_ready.borrow() && !self.state.draining.is_cancelled()
    }

    /// Waits until the node has the data that it is meant to serve. There is no timeout.
    pub async fn ready(&self) {
        let mut readiness = self.state.has_been_ready.subscribe();
        // The wait fails only if the sender is dropped, and `self` owns the sender.
        let _ = readiness.wait_for(|is_ready| *is_ready).await;
    }

    /// Waits for a version of `dataset` above `after`. If there are several, returns the newest.
    pub async fn next(&self, dataset: &str, after: Version) -> Result<Arc<Snapshot>, Unserved> {
        if !self.follows(dataset) {
            return Err(Unserved::NotFollowed);
        }
        let newer = self.wait_for_version(dataset, after);
        match self.state.stopped.run_until_cancelled(newer).await {
            Some(snapshot) if snapshot.is_deleted() => Err(Unserved::Deleted),
            Some(snapshot) => Ok(snapshot),
            None => Err(Unserved::Stopped),
        }
    }

    /// Waits for a version above `after`, which may be a tombstone.
    ///
    /// This never returns if the node does not follow the dataset.
    pub(crate) async fn wait_for_version(&self, name: &str, after: Version) -> Arc<Snapshot> {
        // Both loops create their `notified` future before they check the state. A change just
        // after the check then still wakes them.
        let dataset = loop {
            let added = self.state.datasets_added.notified();
            let known = self.state.datasets.load().get(name).cloned();
            match known {
                Some(dataset) => break dataset,
                None => added.await,
            }
        };
        loop {
            let switched = dataset.switched.notified();
            let newer = dataset.current.load_full().filter(|snapshot| snapshot.version() > after);
            match newer {
                Some(snapshot) => return snapshot,
                None => switched.await,
            }
        }
    }

    /// Marks the node as ready if it has enough data. Followers call this after each attempt.
    pub(crate) fn update_readiness(&self) {
        if self.is_ready() {
            return;
        }
        let datasets = self.state.datasets.load();
        if readiness::has_required_data(&self.state.config.datasets, &datasets) {
            self.state.has_been_ready.send_replace(true);
        }
    }

    /// Returns how long ago the source of `dataset` was last seen to have the served records.
    pub fn age(&self, dataset: &str) -> Option<Duration> {
        let datasets = self.state.datasets.load();
        let (_, source_checked) = datasets.get(dataset)?.current_with_check_time()?;
        Some(self.state.store_clock.now().since(source_checked))
    }

    /// Returns the node's report, which says what it serves of each dataset. It lists no clients or
    /// followers.
    #[doc(hidden)]
    pub fn report(&self) -> Report {
        let datasets = self.state.datasets.load();
        let dataset_reports = datasets
            .iter()
            .map(|(name, dataset)| (name.clone(), self.dataset_report(dataset)))
            .collect();
        Report {
            name: self.state.name.clone(),
            address: self.state.advertised_url.clone(),
            follows_all: self.follows_all(),
            datasets: Arc::new(dataset_reports),
            stage: self.state.config.stage.clone(),
            instance: self.state.config.stage.is_some().then_some(self.state.instance),
            ..Report::default()
        }
    }

    fn dataset_report(&self, dataset: &Dataset) -> DatasetReport {
        let mut report = dataset.report();
        if report.failure.is_none()
            && let Some(upstreams) = &self.state.services.upstreams
            && let Some(message) = upstreams.dataset_problem(&dataset.name)
        {
            report.failure =
                Some(Failure { version: Version(0), damaged: false, message: message.into() });
        }
        report
    }

    /// Returns the named clients of the node's change feed, by dataset.
    pub(crate) fn client_reports(&self) -> BTreeMap<DatasetName, Vec<ClientReport>> {
        #[cfg(feature = "http")]
        return self.state.http.client_reports();
        #[cfg(not(feature = "http"))]
        BTreeMap::new()
    }

    /// Returns the reports of the nodes that follow this one, at any depth.
    pub(crate) fn follower_reports(&self) -> Vec<ReceivedReport> {
        #[cfg(feature = "http")]
        return self.state.http.follower_reports(&self.state.name);
        #[cfg(not(feature = "http"))]
        Vec::new()
    }

    /// Returns true if this node, or one between it and the store, cannot load the newest version.
    #[cfg(feature = "http")]
    pub(crate) fn is_stuck(&self, dataset: &Dataset) -> bool {
        let has_failure = dataset.status.lock().failure.is_some();
        let upstreams = self.state.services.upstreams.as_ref();
        has_failure
            || upstreams.is_some_and(|upstreams| upstreams.dataset_problem(&dataset.name).is_some())
    }

    /// Returns why new versions do not reach the node through its upstreams, if it has any.
    pub(crate) fn upstream_problem(&self) -> Option<String> {
        self.state.services.upstreams.as_ref()?.problem()
    }

    /// Returns the stable version of `dataset` as an [`archive`], for another node or a collector.
    #[doc(hidden)]
    pub fn copy(
        &self,
        dataset: &str,
    ) -> Option<impl Stream<Item = snapsync_common::Result<Segment>> + use<>> {
        let (current, checked) =
            self.state.datasets.load().get(dataset)?.stable_with_check_time()?;
        let manifest = Manifest { checked, ..current.manifest().clone() };
        Some(archive::write(current.table(), &manifest))
    }

    /// Returns the number of pages in memory, and the bytes that they take.
    #[doc(hidden)]
    pub fn page_usage(&self) -> (u64, u64) {
        let usage = self.state.page_pool.usage();
        (usage.pages, usage.bytes)
    }

    pub(crate) fn follows(&self, dataset: &str) -> bool {
        self.follows_all() || self.state.config.datasets.contains(dataset)
    }

    pub(crate) fn follows_all(&self) -> bool {
        self.state.config.datasets.is_empty()
    }
}
