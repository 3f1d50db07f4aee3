//! The other nodes, which can stand in for a store that is down or empty.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use snapsync_common::{format::Report, runtime::SingleFlight, store::ReceivedReport};

use crate::Node;

/// How long one survey serves, so that a thousand datasets do not each make their own.
const FRESH: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) struct Neighbours {
    reports: SingleFlight<Arc<[Report]>>,
    has_warned: AtomicBool,
}

impl Neighbours {
    /// What the configured peers say, and what running nodes have told the store.
    pub(crate) async fn survey(&self, node: &Node) -> Arc<[Report]> {
        self.reports.within(FRESH, self.ask(node)).await
    }

    async fn ask(&self, node: &Node) -> Arc<[Report]> {
        let asked = join_all(node.0.config.peers.iter().map(|name| node.0.peers.reports(name)));
        let (asked, heard) = tokio::join!(biased; asked, node.0.store.reports());
        let asked: Vec<_> = asked.into_iter().flatten().collect();
        if let Some(Err(error)) = asked.first()
            && asked.iter().all(Result::is_err)
            && !self.has_warned.swap(true, Relaxed)
        {
            tracing::warn!("no peer answers: {error}");
        }
        let heard =
            heard.into_iter().flatten().filter(ReceivedReport::is_live).map(|heard| heard.report);
        let others = heard.filter(|report| report.name != node.0.name);
        asked.into_iter().flatten().chain(others).collect()
    }
}
