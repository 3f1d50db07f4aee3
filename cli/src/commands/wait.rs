//! `--wait`: returns when every live node serves a version.

use std::time::Duration;

use snapsync_collector::Published;
use snapsync_common::store::{NodeRegistry, ReceivedReport};
use tokio::time::{Instant, sleep};

use super::App;
use crate::{exit::Failure, output::plural};

const POLL: Duration = Duration::from_millis(50);

pub(super) async fn until_served(
    app: &App<'_>,
    store: &dyn NodeRegistry,
    published: &Published,
    patience: Option<Duration>,
) -> Result<(), Failure> {
    let Some(patience) = patience else { return Ok(()) };
    let (Published { dataset, version, .. }, deadline) = (published, Instant::now() + patience);
    let is_concerned = |heard: &ReceivedReport| {
        heard.is_live() && (heard.report.follows_all || heard.report.datasets.contains_key(dataset))
    };
    let lag = |ReceivedReport { report, .. }: &ReceivedReport| {
        let holding = report.datasets.get(dataset).cloned().unwrap_or_default();
        let cause = match (holding.serving, holding.failure) {
            (Some(stamp), _) if stamp.version >= *version => return None,
            (_, Some(failure)) => failure.message,
            (Some(stamp), None) => format!("at version {}", stamp.version),
            (None, None) => "has no version".into(),
        };
        Some(format!("{} ({cause})", report.name))
    };
    let wait = async {
        loop {
            let nodes = store
                .reports()
                .await
                .map(|all| all.into_iter().filter(is_concerned).collect::<Vec<_>>());
            let cause = match &nodes {
                Ok(nodes) => nodes.iter().filter_map(lag).collect::<Vec<_>>().join(", "),
                Err(error) => error.to_string(),
            };
            if let (Ok(nodes), "") = (nodes, &*cause) {
                tracing::info!(
                    "version {version} is served by {}",
                    plural(nodes.len() as u64, "live node")
                );
                return Ok(());
            }
            if Instant::now() >= deadline {
                let message = format!(
                    "version {version} is published, but after {patience:?} not served by all: {cause}"
                );
                return Err(Failure::service(message));
            }
            sleep(POLL).await;
        }
    };
    app.interruptible(wait).await
}
