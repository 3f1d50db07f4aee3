//! What all publishers of one process share, and how they tell nodes about a new version.

use std::sync::Arc;

use indicatif::ProgressBar;
use snapsync_common::{
    Clock, DatasetName, Services,
    format::CatalogEntry,
    load::peers::Peers,
    store::{Notice, Store, StoreClock},
};
use tokio::sync::Semaphore;
use url::Url;

use super::{notifier::HttpNotifier, recovery::ReportCache};

/// How many datasets of one process may be compressed and written at the same time. Even a tiny
/// dataset needs about 160 KB meanwhile, and thousands can be due at once.
const MAX_CONCURRENT_WRITES: usize = 64;

/// How many collections and repairs of one process may start together. Each takes about 70 KB and a
/// thread, however small its dataset is.
const MAX_STARTING_JOBS: usize = 128;

/// Who makes versions, and why, in their own words. Each manifest records both.
#[derive(Clone, Debug, Default)]
pub struct Author {
    /// The user and the host, unless the user has given another name.
    pub by: Option<String>,
    /// The user's reason.
    pub why: Option<String>,
}

/// The services and caches that all publishers of one process share.
#[derive(Clone, Debug)]
pub struct PublishContext {
    /// The nodes that get notices over HTTP, in addition to the store's pub/sub.
    pub notify: Vec<Url>,
    /// The progress bar of a publish. It is hidden by default.
    pub progress: ProgressBar,
    /// Who publishes, and why.
    pub author: Author,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) peers: Arc<dyn Peers>,
    /// The local clock, which only schedules use.
    pub(crate) clock: Clock,
    /// The clock for version numbers, and for every time that is written to the store.
    pub(crate) store_clock: Arc<StoreClock>,
    pub(crate) report_cache: Arc<ReportCache>,
    pub(super) write_permits: Arc<Semaphore>,
    pub(crate) job_permits: Arc<Semaphore>,
    /// The random id of this collector, or `None` if the process does not collect on a schedule.
    pub(crate) collector_id: Option<String>,
    /// Whether the versions come from a stream of changes.
    pub(super) is_streaming: bool,
    notifier: Arc<HttpNotifier>,
}

impl PublishContext {
    /// Creates a context that publishes through the given services.
    pub fn new(Services { store, peers, clock, .. }: Services) -> Self {
        Self {
            notify: Vec::new(),
            progress: ProgressBar::hidden(),
            author: Author::default(),
            report_cache: Arc::new(ReportCache::new(store.clone())),
            store_clock: Arc::new(StoreClock::new(store.clone(), clock.clone())),
            notifier: Arc::new(HttpNotifier::new(peers.clone())),
            store,
            peers,
            clock,
            write_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_WRITES)),
            job_permits: Arc::new(Semaphore::new(MAX_STARTING_JOBS)),
            collector_id: None,
            is_streaming: false,
        }
    }

    /// Tells the nodes about a new head, through the catalog, pub/sub and HTTP.
    ///
    /// A failure is only logged. Nodes also poll the store, so a lost notice only delays them.
    pub(super) async fn announce(&self, dataset: &DatasetName, entry: &CatalogEntry) {
        let (result, ()) = tokio::join!(biased; self.store.put_catalog_entry(dataset, entry), self.send_notices(dataset));
        if let Err(error) = result {
            tracing::warn!(%dataset, "a notice was not delivered: {error}");
        }
    }

    /// Makes the nodes read the head, through pub/sub and HTTP. A failure is only logged.
    pub(super) async fn send_notices(&self, dataset: &DatasetName) {
        let notice = Notice::Published(dataset.clone());
        let (result, ()) = tokio::join!(biased; self.store.notify(&notice), self.notify_by_http());
        if let Err(error) = result {
            tracing::warn!(%dataset, "a notice was not delivered: {error}");
        }
    }

    /// A process that publishes only once must wait for its notices, because it then exits. In any
    /// other process, a slow node would delay the next version.
    async fn notify_by_http(&self) {
        if self.is_streaming || self.collector_id.is_some() {
            self.notifier.notify(&self.notify).await;
        } else {
            self.notifier.notify_and_wait(&self.notify).await;
        }
    }
}
