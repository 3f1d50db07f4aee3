//! Learns that something may have changed, by notice or by poll, and wakes the followers.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::StreamExt;
use snapsync_common::{DatasetName, Version, runtime::Backoff, store::Notice};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{Node, dataset::Dataset, follower::Follower};

/// How many heads a poll reads whatever the catalog says. The catalog is written after the
/// commit, so it can lag; reading every head would make an idle node cost a call per dataset.
const HEADS_PER_POLL: usize = 8;
/// The least time between polls, however many notices arrive by HTTP.
const POLL_GAP: Duration = Duration::from_millis(5);

/// Reads the catalog every so often, and runs a follower for each dataset.
pub(crate) async fn poll(node: &Node) {
    let mut followers = JoinSet::new();
    follow(node, &mut followers, node.0.config.datasets.iter());
    for round in 0.. {
        let catalog = node.0.store.catalog().await;
        node.0.store_reachable.store(catalog.is_ok(), Relaxed);
        let published = catalog.iter().flatten().filter(|(_, check)| check.id.version > Version(0));
        let mut names: BTreeSet<_> = published.map(|(name, _)| name.clone()).collect();
        if node.0.config.datasets.is_empty() && (round == 0 || !node.is_ready()) {
            names.extend(known_elsewhere(node).await);
        }
        follow(node, &mut followers, names.iter());
        if let Ok(catalog) = catalog {
            let datasets = node.0.datasets.load_full();
            let turns = datasets.len().div_ceil(HEADS_PER_POLL);
            for (index, dataset) in datasets.values().enumerate() {
                if let Some(check) = catalog.get(&dataset.name) {
                    dataset.observe(check);
                }
                if index % turns == round % turns {
                    dataset.wake.notify_one();
                }
            }
        }
        // A follower ends only by a panic, and a node that went on would serve stale data unseen.
        if let Some(Err(failure)) = followers.try_join_next() {
            std::panic::resume_unwind(failure.into_panic());
        }
        sleep(POLL_GAP).await;
        let _woken_or_due =
            timeout(node.0.config.poll.saturating_sub(POLL_GAP), node.0.poll_now.notified()).await;
    }
}

/// The datasets on the disk and at other nodes, which a store that is down or wiped does not list.
async fn known_elsewhere(node: &Node) -> Vec<DatasetName> {
    let mut names = match &node.0.folder {
        Some(folder) => folder.datasets().await,
        None => Vec::new(),
    };
    for report in &*node.0.neighbours.survey(node).await {
        let served = report.datasets.iter().filter(|(_, holding)| holding.serving.is_some());
        names.extend(served.map(|(name, _)| name.clone()));
    }
    names
}

/// Starts a follower for each of `names` that is wanted and has none yet.
fn follow<'a>(
    node: &Node,
    followers: &mut JoinSet<()>,
    names: impl Iterator<Item = &'a DatasetName>,
) {
    let known = node.0.datasets.load_full();
    let new: Vec<_> = (names
        .filter(|name| node.follows(name.as_str()) && !known.contains_key(*name)))
    .map(|name| Arc::new(Dataset::new(name.clone())))
    .collect();
    if new.is_empty() {
        return;
    }
    // All are listed before any loads, or the node would be ready after the first.
    let mut datasets = (*known).clone();
    datasets.extend(new.iter().map(|dataset| (dataset.name.clone(), dataset.clone())));
    node.0.datasets.store(datasets.into());
    node.0.discovered.notify_waiters();
    for (dataset, number) in new.into_iter().zip(known.len()..) {
        followers.spawn(Follower::new(node.clone(), dataset, number).run());
    }
}

/// Stays subscribed to notices.
pub(crate) async fn listen(node: &Node) {
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    loop {
        if let Ok(mut notices) = node.0.store.subscribe().await {
            // Notices were missed, and the store may have lost this node's report.
            node.0.poll_now.notify_one();
            node.0.report_now.notify_one();
            while let Some(notice) = notices.next().await {
                backoff.reset();
                hear(node, notice);
            }
        }
        sleep(backoff.next_wait()).await;
    }
}

fn hear(node: &Node, notice: Notice) {
    match notice {
        Notice::Published(name) => match node.0.datasets.load().get(&name) {
            Some(dataset) => dataset.wake.notify_one(),
            None if node.follows(name.as_str()) => node.0.poll_now.notify_one(),
            None => {}
        },
        _ => node.0.report_now.notify_one(),
    }
}
