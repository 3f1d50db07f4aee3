//! `--wait`: waits until every live node serves a version.

use std::time::Duration;

use snapsync_collector::PublishSummary;
use snapsync_common::{DatasetName, Version, format::Report, store::NodeRegistry};
use tokio::time::{Instant, sleep};

use super::App;
use crate::{exit::Failure, output::plural};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until every live node that follows the dataset serves at least the `published` version.
///
/// `timeout` is the value of `--wait`. Without it, this returns at once.
pub(super) async fn until_served(
    app: &App<'_>,
    registry: &dyn NodeRegistry,
    published: &PublishSummary,
    timeout: Option<Duration>,
) -> Result<(), Failure> {
    let Some(timeout) = timeout else { return Ok(()) };
    app.interruptible(poll_nodes(registry, &published.dataset, published.version, timeout)).await
}

async fn poll_nodes(
    registry: &dyn NodeRegistry,
    dataset: &DatasetName,
    version: Version,
    timeout: Duration,
) -> Result<(), Failure> {
    let deadline = Instant::now() + timeout;
    loop {
        let cause = match live_followers(registry, dataset).await {
            Ok(nodes) => {
                let lagging: Vec<_> =
                    nodes.iter().filter_map(|node| describe_lag(node, dataset, version)).collect();
                if lagging.is_empty() {
                    let served_by = plural(nodes.len() as u64, "live node");
                    tracing::info!("version {version} is served by {served_by}");
                    return Ok(());
                }
                lagging.join(", ")
            }
            Err(error) => error.to_string(),
        };
        if Instant::now() >= deadline {
            return Err(Failure::service(format!(
                "version {version} is published, but after {timeout:?} not served by all: {cause}"
            )));
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns the reports of the live nodes that follow `dataset`.
async fn live_followers(
    registry: &dyn NodeRegistry,
    dataset: &DatasetName,
) -> snapsync_common::Result<Vec<Report>> {
    let mut followers = Vec::new();
    for received in registry.reports().await? {
        let report = &received.report;
        let follows_dataset = report.follows_all || report.datasets.contains_key(dataset);
        if received.is_live() && follows_dataset {
            followers.push(received.report);
        }
    }
    Ok(followers)
}

/// Returns the node's name and why it does not serve `version` yet, or `None` if it does.
fn describe_lag(node: &Report, dataset: &DatasetName, version: Version) -> Option<String> {
    let dataset_report = node.datasets.get(dataset).cloned().unwrap_or_default();
    let cause = match (dataset_report.serving, dataset_report.failure) {
        (Some(current), _) if current.version >= version => return None,
        (_, Some(failure)) => failure.message,
        (Some(current), None) => format!("at version {}", current.version),
        (None, None) => "has no version".into(),
    };
    Some(format!("{} ({cause})", node.name))
}
