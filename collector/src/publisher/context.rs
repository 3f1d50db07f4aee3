use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use indicatif::ProgressBar;
use snapsync_common::{
    Clock, DatasetName, Result,
    format::Check,
    http::NodeClient,
    store::{Heard, Notice, Store},
};
use url::Url;

/// How long the report of a node that fell silent is kept.
const FORGET_NODES_AFTER: Duration = Duration::from_secs(600);

/// What the publishers of one process share.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Context {
    /// Where to publish.
    pub store: Arc<dyn Store>,
    /// Stamps and numbers versions.
    pub clock: Clock,
    /// Nodes that get notices by HTTP as well.
    pub notify: Vec<Url>,
    /// Shows how far a publish has come. Hidden by default.
    pub progress: ProgressBar,
    /// The name of this collector, if it runs on a schedule.
    pub(crate) collector: Option<String>,
    client: Arc<NodeClient>,
}

impl Context {
    /// Publishing to `store`, with the machine's clock.
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            clock: Clock::system(),
            notify: Vec::new(),
            progress: ProgressBar::hidden(),
            collector: None,
            client: Arc::default(),
        }
    }

    /// The nodes' reports. Those of nodes that are long gone are removed on the way.
    pub(super) async fn reports(&self) -> Result<Vec<Heard>> {
        let mut reports = self.store.reports().await?;
        for gone in
            reports.extract_if(.., |heard| heard.age > FORGET_NODES_AFTER).collect::<Vec<_>>()
        {
            self.store.withdraw(&gone.report.name).await?;
        }
        Ok(reports)
    }

    /// Tells the nodes of a new head. They poll too, so a failure only delays them.
    pub(super) async fn announce(&self, dataset: &DatasetName, check: &Check) {
        let notice = Notice::Published(dataset.clone());
        let listed = self.store.record_check(dataset, check).await;
        let by_pubsub = async { self.store.notify(&notice).await.map(drop) };
        let by_http = join_all(self.notify.iter().map(|node| self.client.notify(node)));
        let (by_pubsub, by_http) = tokio::join!(biased; by_pubsub, by_http);
        for error in [listed, by_pubsub].into_iter().chain(by_http).filter_map(Result::err) {
            tracing::warn!(%dataset, "a notice was not delivered: {error}");
        }
    }
}
