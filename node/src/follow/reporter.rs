//! Tells the node registry what this node serves. A node without a registry does not report.

use std::{sync::Arc, time::Duration};

use snapsync_common::{
    Error,
    format::{ReceivedReport, Report},
};
use tokio::time::{Instant, sleep, timeout};

use crate::Node;

/// The shortest time between two reports, however fast new versions arrive.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(20);
/// What each listed client or follower adds to that time, so that long reports are sent less often.
const INTERVAL_PER_ENTRY: Duration = Duration::from_micros(100);
/// The most that this time can become. A publisher waits only a second for a report that it asks for.
const MAX_REPORT_DELAY: Duration = Duration::from_millis(600);
/// The wait before a failed report is sent again. It is short, because publishers wait only
/// briefly for reports after the store has restarted.
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// So many failed reports in a row mean that the upstream refuses them, and is not just restarting.
const FAILURES_BEFORE_WARNING: u64 = 10;
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a node that shuts down tries to delete its report.
const DELETE_TIMEOUT: Duration = Duration::from_secs(1);

/// Sends the node's report at a fixed interval, and soon after each change.
pub(super) async fn run(node: &Node) {
    let Some(registry) = &node.state.services.registry else { return };
    let first_report = Instant::now();
    let mut is_on_replica = false;
    let mut failures = 0_u64;
    loop {
        let started = Instant::now();
        let report = Report {
            clients: node.client_reports(),
            followers: node.follower_reports(),
            starting_millis: starting_millis(node, first_report),
            ..node.report()
        };
        let interval = match registry.put_report(&report).await {
            Ok(()) => {
                node.state.last_report.send_replace(Some(started));
                failures = 0;
                if is_on_replica {
                    is_on_replica = false;
                    tracing::info!("Redis accepts this node's reports");
                }
                Report::INTERVAL
            }
            Err(error @ Error::ReadOnly(_)) if !is_on_replica => {
                is_on_replica = true;
                tracing::warn!("{error}, so `status` and `--wait` will not see this node");
                RETRY_DELAY
            }
            Err(error) if node.state.services.upstreams.is_some() => {
                // The upstream may be gone, and then the node must not wait for its next poll.
                node.state.poll_now.notify_one();
                failures += 1;
                if failures == FAILURES_BEFORE_WARNING && node.upstream_problem().is_none() {
                    tracing::warn!("`status` and `--wait` do not see this node: {error}");
                }
                RETRY_DELAY
            }
            Err(_) => RETRY_DELAY,
        };
        let min_interval = min_interval_after(&report).min(interval);
        sleep(min_interval).await;
        // Both a request and the timeout mean that the next report is due.
        let _ = timeout(interval - min_interval, node.state.report_now.notified()).await;
    }
}

/// Sends a report at once, and waits until it has arrived. It gives up after [`ARRIVAL_TIMEOUT`].
pub(super) async fn report_and_wait(node: &Node) {
    let requested = Instant::now();
    let mut last_report = node.state.last_report.subscribe();
    node.state.report_now.notify_one();
    let arrival =
        async { last_report.wait_for(|started| *started >= Some(requested)).await.is_ok() };
    // Without the report, the node goes on all the same.
    let _ = timeout(ARRIVAL_TIMEOUT, arrival).await;
}

/// Returns for how much longer followers may be finding this node. Only one that listens can have any.
fn starting_millis(node: &Node, first_report: Instant) -> u64 {
    let remaining = Report::STARTING_TIME.saturating_sub(first_report.elapsed());
    if node.state.advertised_url.is_some() { remaining.as_millis() as u64 } else { 0 }
}

fn min_interval_after(report: &Report) -> Duration {
    let client_count = |report: &Report| report.clients.values().map(Vec::len).sum::<usize>();
    let of_followers = report.followers.iter().map(|follower| 1 + client_count(&follower.report));
    let entries = client_count(report) + of_followers.sum::<usize>();
    MAX_REPORT_DELAY.min(MIN_REPORT_INTERVAL + INTERVAL_PER_ENTRY * entries as u32)
}

/// Deletes the node's report. A relay leaves a last one, so that its followers do not vanish with it.
pub(super) async fn delete_report(node: &Node) {
    let Some(registry) = &node.state.services.registry else { return };
    let leave = async {
        registry.delete_report(&node.report().key()).await?;
        match last_report_of_relay(node) {
            Some(report) => registry.put_report(&report).await,
            None => Ok(()),
        }
    };
    // A failure is harmless, because an old report soon stops counting as live.
    let _ = timeout(DELETE_TIMEOUT, leave).await;
}

fn last_report_of_relay(node: &Node) -> Option<Report> {
    let mut followers = node.follower_reports();
    // A live follower goes on elsewhere, so its silence here must not count as a death in a rollout.
    for ReceivedReport { report, .. } in followers.iter_mut().filter(|follower| follower.is_live())
    {
        if report.stage.is_some() {
            for dataset in Arc::make_mut(&mut report.datasets).values_mut() {
                dataset.staged.take_if(|staged| staged.objection.is_none());
            }
        }
    }
    let name = node.state.name.clone();
    let instance = Some(node.state.instance);
    (!followers.is_empty()).then(|| Report {
        name,
        instance,
        has_left: true,
        followers,
        ..Report::default()
    })
}
