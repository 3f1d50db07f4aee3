use std::time::Duration;

use snapsync_common::format::Report;
use tokio::time::{sleep, timeout};

use crate::Node;

/// The least time between reports, however fast versions come.
const GAP: Duration = Duration::from_millis(50);

/// Reports every so often, and soon after anything changes.
pub(crate) async fn run(node: &Node) {
    loop {
        if let Err(error) = node.0.store.report(&node.report()).await {
            tracing::debug!("could not report: {error}");
        }
        sleep(GAP).await;
        let _woken_or_due = timeout(Report::EVERY - GAP, node.0.report_now.notified()).await;
    }
}
