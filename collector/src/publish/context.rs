use std::sync::Arc;

use futures_util::future::join_all;
use indicatif::ProgressBar;
use snapsync_common::{
    Clock, DatasetName, Services,
    format::CatalogEntry,
    load::peers::Peers,
    store::{Notice, Store},
};
use url::Url;

use super::report_cache::Lookout;

/// What the publishers of one process share.
#[derive(Clone, Debug)]
pub struct PublishContext {
    /// Nodes that get notices by HTTP as well.
    pub notify: Vec<Url>,
    /// Shows how far a publish has come. Hidden by default.
    pub progress: ProgressBar,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) peers: Arc<dyn Peers>,
    pub(crate) clock: Clock,
    pub(crate) lookout: Arc<Lookout>,
    /// The name of this collector, if it runs on a schedule.
    pub(crate) collector: Option<String>,
}

impl PublishContext {
    /// Publishing through `services`.
    pub fn new(Services { store, peers, clock, .. }: Services) -> Self {
        let (lookout, progress) = (Arc::new(Lookout::new(store.clone())), ProgressBar::hidden());
        Self { notify: Vec::new(), progress, store, peers, clock, lookout, collector: None }
    }

    /// Tells the nodes of a new head. They poll too, so a failure only delays them.
    pub(super) async fn announce(&self, dataset: &DatasetName, check: &CatalogEntry) {
        let notice = Notice::Published(dataset.clone());
        let listed = self.store.put_catalog_entry(dataset, check);
        let by_pubsub = async { self.store.notify(&notice).await.map(drop) };
        let by_http = join_all(self.notify.iter().map(|node| self.peers.notify(node)));
        let (listed, by_pubsub, by_http) = tokio::join!(biased; listed, by_pubsub, by_http);
        for error in [listed, by_pubsub].into_iter().chain(by_http).filter_map(Result::err) {
            tracing::warn!(%dataset, "a notice was not delivered: {error}");
        }
    }
}
