//! Finds the other nodes, from which this one can copy while the store is down or empty.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use snapsync_common::{format::Report, runtime::SingleFlightCache};

use crate::Node;

/// How long fetched reports are reused, so that a thousand datasets do not each fetch their own.
const REPORT_CACHE_TTL: Duration = Duration::from_millis(500);

/// Fetches and caches the reports of other nodes.
#[derive(Debug, Default)]
pub(crate) struct PeerDiscovery {
    reports: SingleFlightCache<Arc<[Report]>>,
    has_warned: AtomicBool,
}

impl PeerDiscovery {
    /// Returns the reports of the configured peers, and those of the live nodes in the registry.
    pub(super) async fn peer_reports(&self, node: &Node) -> Arc<[Report]> {
        self.reports.within(REPORT_CACHE_TTL, self.fetch_reports(node)).await
    }

    async fn fetch_reports(&self, node: &Node) -> Arc<[Report]> {
        let (configured, registered) =
            tokio::join!(biased; self.ask_configured_peers(node), read_registry(node));
        configured.into_iter().chain(registered).collect()
    }

    /// Returns the reports of the configured peers that answer. Warns once if none does.
    async fn ask_configured_peers(&self, node: &Node) -> Vec<Report> {
        let client = &node.state.services.peers;
        let requests = node.state.config.peers.iter().map(|url| client.reports(url));
        let results: Vec<_> = join_all(requests).await.into_iter().flatten().collect();
        if let Some(Err(error)) = results.first()
            && results.iter().all(Result::is_err)
        {
            let has_warned = self.has_warned.swap(true, Relaxed);
            if !has_warned {
                tracing::warn!("no peer answers: {error}");
            }
        }
        results.into_iter().filter_map(Result::ok).collect()
    }
}

/// Returns the reports of the other live nodes, or none if the registry cannot be read.
async fn read_registry(node: &Node) -> Vec<Report> {
    let Some(registry) = &node.state.services.registry else { return Vec::new() };
    let received = registry.reports().await.unwrap_or_default();
    received
        .into_iter()
        .filter(|received| received.is_live() && received.report.name != node.state.name)
        .map(|received| received.report)
        .collect()
}
