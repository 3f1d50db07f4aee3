//! `--wait`: waits until every live node and client serves a version.

use std::{sync::Arc, time::Duration};

use snapsync_collector::{Outcome, PublishSummary};
use snapsync_common::{
    DatasetName, Version,
    clients::client_processes,
    format::{ClientReport, Report},
    store::{NodeRegistry, ReceivedReport, Store},
};
use tokio::time::{Instant, sleep};

use super::{App, wait_for_rollout};
use crate::{
    exit::Failure,
    output::{plural, printable},
};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until every live node and client of the dataset serves at least the `published` version.
///
/// A staged version is first driven through its rollout. `flag` is `--wait`, with its timeout if it
/// has one. Without the flag, this returns at once.
pub(super) async fn until_served(
    app: &App<'_>,
    store: &Arc<dyn Store>,
    published: &PublishSummary,
    flag: Option<Option<Duration>>,
) -> Result<(), Failure> {
    let Some(timeout) = flag else { return Ok(()) };
    let dataset = &published.dataset;
    let version = match published.outcome {
        Outcome::Staged { .. } => {
            wait_for_rollout::until_promoted(app, store, published, timeout).await?
        }
        _ => published.version,
    };
    app.interruptible(poll_reports(&**store, dataset, version, timeout.unwrap_or(DEFAULT_TIMEOUT)))
        .await
}

async fn poll_reports(
    registry: &dyn NodeRegistry,
    dataset: &DatasetName,
    version: Version,
    timeout: Duration,
) -> Result<(), Failure> {
    let deadline = Instant::now() + timeout;
    // A relay that has just restarted does not list its followers yet.
    let first_reports = registry.reports().await.unwrap_or_default();
    sleep(ReceivedReport::time_until_complete(&first_reports).min(timeout)).await;
    loop {
        let cause = match registry.reports().await {
            Ok(mut reports) => {
                ReceivedReport::retain_newest_processes(&mut reports);
                let readers = LiveReaders::new(&reports, dataset);
                if let Some(rejection) = readers.rejection_of(version) {
                    let message = format!("version {version} is published, but {rejection}");
                    return Err(Failure::service(message));
                }
                let lagging = readers.lagging(version);
                if lagging.is_empty() {
                    readers.warn_of_silent_clients(version);
                    tracing::info!("version {version} is served by {}", readers.count());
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

/// The live nodes and the clients that follow one dataset.
struct LiveReaders<'a> {
    dataset: &'a DatasetName,
    nodes: Vec<&'a Report>,
    clients: Vec<ClientReport>,
    /// These have ended without saying so, or are stuck in their own code.
    silent_clients: Vec<ClientReport>,
}

impl<'a> LiveReaders<'a> {
    fn new(reports: &'a [ReceivedReport], dataset: &'a DatasetName) -> Self {
        let live = reports.iter().filter(|received| received.is_live());
        let nodes = live
            .map(|received| &received.report)
            .filter(|report| report.follows_all || report.datasets.contains_key(dataset))
            .collect();
        let processes = client_processes(reports, dataset).into_iter();
        let (silent_clients, clients) = processes.partition(|client| client.silent);
        Self { dataset, nodes, clients, silent_clients }
    }

    fn warn_of_silent_clients(&self, version: Version) {
        for client in self.silent_clients.iter().filter(|client| client.version < Some(version)) {
            let name = printable(&client.name);
            tracing::warn!(
                "a process of the client {name} is silent, and may still serve older data"
            );
        }
    }

    /// Describes a client that will never serve `version`, so that waiting would not help.
    fn rejection_of(&self, version: Version) -> Option<String> {
        self.clients.iter().find_map(|client| {
            let rejection = client.rejected.as_ref()?;
            let is_final = rejection.version >= version && client.version < Some(version);
            is_final.then(|| printable(&format!("the client {} has {rejection}", client.name)))
        })
    }

    /// Names the readers that do not serve `version` yet, each with the cause.
    fn lagging(&self, version: Version) -> Vec<String> {
        let nodes = self.nodes.iter().filter_map(|node| describe_lag(node, self.dataset, version));
        let clients = self.clients.iter().filter(|client| client.version < Some(version));
        let clients = clients.map(|client| match client.version {
            Some(current) => format!("client {} (at version {current})", printable(&client.name)),
            None => format!("client {} (has no version)", printable(&client.name)),
        });
        nodes.chain(clients).collect()
    }

    fn count(&self) -> String {
        let nodes = plural(self.nodes.len() as u64, "live node");
        match self.clients.len() {
            0 => nodes,
            count => format!("{nodes} and {}", plural(count as u64, "client")),
        }
    }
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
    Some(printable(&format!("{} ({cause})", node.name)))
}
