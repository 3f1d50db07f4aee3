//! Reads the nodes' reports and the catalog, and shares each read among the datasets of a process.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use snapsync_common::{
    Result,
    runtime::SingleFlightCache,
    store::{Catalog, Notice, ReceivedReport, Store},
};
use tokio::time::{Instant, sleep};

/// How long a read of the reports or of the catalog is reused.
pub(crate) const REPORT_CACHE_TTL: Duration = Duration::from_secs(1);
/// The time that nodes need to reconnect to a store that has just started, and to report to it.
const NODE_RECONNECT_TIME: Duration = Duration::from_millis(1500);
/// The time within which a healthy node answers a request for reports.
const NODE_ANSWER_TIME: Duration = Duration::from_millis(50);
/// How long a request for reports waits for nodes that do not answer.
const REPORT_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// The shortest time between two reads while a request waits for answers.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The last report of every node.
pub(crate) type Reports = Arc<[ReceivedReport]>;

/// Caches the nodes' reports and the catalog, so that one read serves many datasets.
#[derive(Debug)]
pub(crate) struct ReportCache {
    store: Arc<dyn Store>,
    catalog: SingleFlightCache<Result<Arc<Catalog>>>,
    /// The last plain read of the stored reports.
    stored_reports: SingleFlightCache<Result<Reports>>,
    /// The answers to the last request for new reports.
    requested_reports: SingleFlightCache<Result<Reports>>,
    /// The answers to the last request that followed a loss of data.
    requested_after_loss: SingleFlightCache<Result<Reports>>,
}

/// Whether the stored reports can be expected to name every running node.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Registry {
    Intact,
    MaybeLost,
}

/// How far a request for reports has come.
#[derive(Clone, Copy)]
struct RequestProgress {
    /// The number of processes that got the request, if the store can count them.
    subscribers: Option<usize>,
    live_nodes: usize,
    answers: usize,
    waited: Duration,
    /// Whether the nodes have been asked more than once.
    was_repeated: bool,
}

impl RequestProgress {
    /// Returns true if no further answer is expected.
    fn is_complete(self, registry: Registry) -> bool {
        let have_all_answered = match self.subscribers {
            Some(subscribers) => self.answers >= subscribers.max(self.live_nodes),
            // Only the reports say which nodes exist. If they may not, the whole timeout must pass.
            None if registry == Registry::MaybeLost || self.live_nodes == 0 => false,
            None => self.answers >= self.live_nodes && self.waited >= NODE_ANSWER_TIME,
        };
        // On a slow link, the first poll can take the whole timeout. The store may have evicted the
        // answers by then, so one request alone does not prove that a node is silent.
        let has_timed_out = self.was_repeated && self.waited >= REPORT_REQUEST_TIMEOUT;
        have_all_answered || has_timed_out
    }
}

impl ReportCache {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            catalog: SingleFlightCache::default(),
            stored_reports: SingleFlightCache::default(),
            requested_reports: SingleFlightCache::default(),
            requested_after_loss: SingleFlightCache::default(),
        }
    }

    /// Returns the catalog, from a read that is at most [`REPORT_CACHE_TTL`] old.
    pub(crate) async fn catalog(&self) -> Result<Arc<Catalog>> {
        let read = async { self.store.catalog().await.map(Arc::new) };
        self.catalog.within(REPORT_CACHE_TTL, read).await
    }

    /// Returns the stored reports, from a read that is at most [`REPORT_CACHE_TTL`] old.
    pub(crate) async fn cached_reports(&self) -> Result<Reports> {
        self.stored_reports.within(REPORT_CACHE_TTL, self.read_reports()).await
    }

    /// Returns the stored reports, from a read that starts after this call.
    pub(crate) async fn fresh_reports(&self) -> Result<Reports> {
        self.stored_reports.since(Instant::now(), self.read_reports()).await
    }

    /// Returns reports that the running nodes have sent after `since`, asking them if necessary.
    /// This works even if the store has lost all earlier reports.
    pub(super) async fn request_reports(&self, since: Instant) -> Result<Reports> {
        let request = self.request_until_nodes_have_reconnected(Registry::Intact);
        self.requested_reports.since(since, request).await
    }

    /// Does the same as [`request_reports`](Self::request_reports), for a store that may have lost
    /// the reports of some nodes.
    pub(crate) async fn request_reports_after_loss(&self, since: Instant) -> Result<Reports> {
        sleep(NODE_ANSWER_TIME).await;
        let request = self.request_until_nodes_have_reconnected(Registry::MaybeLost);
        self.requested_after_loss.since(since, request).await
    }

    /// Requests reports, and repeats that while the store is too new for all nodes to be connected.
    async fn request_until_nodes_have_reconnected(&self, registry: Registry) -> Result<Reports> {
        loop {
            let requested_at = Instant::now();
            let reports = self.request_once(registry).await?;
            // The uptime is read afterwards, because the store may restart during the request.
            let uptime_at_request =
                self.store.uptime().await?.saturating_sub(requested_at.elapsed());
            if uptime_at_request >= NODE_RECONNECT_TIME {
                return Ok(reports);
            }
            let remaining = NODE_RECONNECT_TIME - uptime_at_request;
            sleep(remaining.min(NODE_RECONNECT_TIME / 4)).await;
        }
    }

    /// Asks all nodes to report, and polls the store until they have or the request times out.
    async fn request_once(&self, registry: Registry) -> Result<Reports> {
        let requested_at = Instant::now();
        // The reports of all polls are merged, because the store may evict one node's report while
        // another node has not answered yet.
        let mut by_node = BTreeMap::new();
        let mut subscribers = self.store.notify(&Notice::ReportRequest).await?;
        let mut was_repeated = false;
        loop {
            let reports = self.read_reports().await?;
            let waited = requested_at.elapsed();
            for received in reports.iter() {
                by_node.insert(received.report.key(), received.clone());
            }
            // A relay answers for its followers, from the reports that it has in memory.
            let is_direct = |received: &&ReceivedReport| {
                received.report.via.is_none() && !received.report.has_left
            };
            let live_nodes =
                by_node.values().filter(is_direct).filter(|node| node.is_live()).count();
            let answers =
                reports.iter().filter(is_direct).filter(|node| node.age <= waited).count();
            let progress =
                RequestProgress { subscribers, live_nodes, answers, waited, was_repeated };
            if progress.is_complete(registry) {
                return self.delete_expired(by_node.into_values()).await;
            }
            // A notice can be lost, so it is repeated if answers are slow.
            if waited >= REPORT_REQUEST_TIMEOUT / 4 {
                subscribers = self.store.notify(&Notice::ReportRequest).await?;
                was_repeated = true;
            }
            // Each sleep doubles the total wait, up to the timeout.
            let remaining = REPORT_REQUEST_TIMEOUT.saturating_sub(waited);
            sleep(waited.min(remaining).max(MIN_POLL_INTERVAL)).await;
        }
    }

    async fn read_reports(&self) -> Result<Reports> {
        self.store.trusted_reports().await.map(Reports::from)
    }

    /// Deletes the reports that are past their maximum age, and returns the others.
    async fn delete_expired(
        &self,
        reports: impl Iterator<Item = ReceivedReport>,
    ) -> Result<Reports> {
        let (expired, kept): (Vec<_>, _) =
            reports.partition(|received| received.age > received.report.retention());
        for received in expired.iter().filter(|received| received.report.via.is_none()) {
            self.store.delete_report(&received.report.key()).await?;
        }
        Ok(kept.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_count_of_subscribers_only_intact_reports_end_a_request_early() {
        let progress = |subscribers, nodes, waited| RequestProgress {
            subscribers,
            live_nodes: nodes,
            answers: nodes,
            waited,
            was_repeated: true,
        };
        assert!(progress(Some(0), 0, Duration::ZERO).is_complete(Registry::MaybeLost));
        assert!(!progress(Some(2), 1, NODE_ANSWER_TIME).is_complete(Registry::Intact));

        assert!(progress(None, 1, NODE_ANSWER_TIME).is_complete(Registry::Intact));
        assert!(!progress(None, 1, NODE_ANSWER_TIME).is_complete(Registry::MaybeLost));
        assert!(!progress(None, 0, NODE_ANSWER_TIME).is_complete(Registry::Intact));
        assert!(progress(None, 0, REPORT_REQUEST_TIMEOUT).is_complete(Registry::MaybeLost));
    }

    #[test]
    fn a_request_times_out_only_after_it_was_repeated() {
        let unanswered = |was_repeated| RequestProgress {
            subscribers: Some(2),
            live_nodes: 0,
            answers: 0,
            waited: 2 * REPORT_REQUEST_TIMEOUT,
            was_repeated,
        };
        assert!(!unanswered(false).is_complete(Registry::Intact));
        assert!(unanswered(true).is_complete(Registry::Intact));
    }
}
