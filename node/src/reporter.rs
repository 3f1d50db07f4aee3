use std::time::Duration;

use snapsync_common::format::Report;
use tokio::time::{sleep, timeout};

use crate::Node;

/// The least time between reports, however fast versions come.
const GAP: Duration = Duration::from_millis(20);
/// How soon a failed report is sent again. Publishers wait only briefly on a restarted store.
const RETRY: Duration = Duration::from_millis(200);

/// Reports every so often, and soon after anything changes.
pub(crate) async fn run(node: &Node) {
    loop {
        let sent = node.0.store.put_report(&node.report()).await;
        let wait = if sent.is_ok() { Report::INTERVAL } else { RETRY };
        sleep(GAP).await;
        let _woken_or_due = timeout(wait - GAP, node.0.report_now.notified()).await;
    }
}
