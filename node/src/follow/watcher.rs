//! Learns from notices and polls that a dataset may have changed, and wakes its follower.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::StreamExt;
use snapsync_common::{
    DatasetName, Version,
    runtime::{Backoff, propagate_panic},
    store::{Catalog, Notice},
};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::follower::Follower;
use crate::{Node, memory::Dataset};

/// The most datasets whose head one poll checks although the catalog shows nothing new.
///
/// The catalog is written after the commit, so it can be out of date. Checking every head would
/// cost an idle node one call for each dataset in each poll.
const MAX_HEAD_CHECKS_PER_POLL: usize = 8;
/// The shortest time between two polls, however many HTTP requests ask for one.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The longest wait before the node subscribes to notices again.
const MAX_RESUBSCRIBE_DELAY: Duration = Duration::from_secs(1);

/// Reads the catalog at the configured interval, and runs one follower for each dataset.
pub(super) async fn poll(node: &Node) {
    let mut followers = JoinSet::new();
    start_followers(node, &mut followers, &node.state.config.datasets);
    let mut has_last_poll_failed = false;
    for round in 0.. {
        // If the store's clock cannot be read, ages go on from the last reading.
        let (_, catalog) = tokio::join!(
            biased;
            node.state.store_clock.refresh(),
            node.state.services.source.catalog(),
        );
        let catalog = catalog.ok();
        // A relay that has restarted has lost this node's report, and publishers wait only briefly
        // for it. The next subscription would send it too, but that may be another second away.
        if has_last_poll_failed && catalog.is_some() {
            node.state.report_now.notify_one();
        }
        has_last_poll_failed = catalog.is_none();
        // An upstream may have a catalog although it is cut off itself.
        let is_reachable = catalog.is_some() && node.upstream_problem().is_none();
        node.state.store_reachable.store(is_reachable, Relaxed);

        let mut names = catalog.as_ref().map(published_datasets).unwrap_or_default();
        if node.follows_all() && (round == 0 || !node.is_ready()) {
            names.extend(datasets_outside_store(node).await);
        }
        start_followers(node, &mut followers, &names);
        if let Some(catalog) = catalog {
            wake_followers(node, &catalog, round);
        }

        // A follower ends only if it panics. The node must then stop too, or it would serve stale
        // data without anyone noticing.
        if let Some(ended) = followers.try_join_next() {
            propagate_panic(ended);
        }

        sleep(MIN_POLL_INTERVAL).await;
        let rest_of_interval = node.state.config.poll.saturating_sub(MIN_POLL_INTERVAL);
        // Both a request and the timeout mean that the next poll is due.
        let _ = timeout(rest_of_interval, node.state.poll_now.notified()).await;
    }
}

/// Returns the datasets that have a version. One whose collections were all held has none.
fn published_datasets(catalog: &Catalog) -> BTreeSet<DatasetName> {
    let published = catalog.iter().filter(|(_, entry)| entry.id.version > Version(0));
    published.map(|(name, _)| name.clone()).collect()
}

/// Returns the datasets in the disk cache and on other nodes. A store that is down or has lost its
/// data does not list them.
async fn datasets_outside_store(node: &Node) -> Vec<DatasetName> {
    let mut names = match &node.state.cache_dir {
        Some(cache_dir) => cache_dir.datasets().await,
        None => Vec::new(),
    };
    let reports = node.state.peer_discovery.peer_reports(node).await;
    for report in reports.iter() {
        let served = report.datasets.iter().filter(|(_, dataset)| dataset.serving.is_some());
        names.extend(served.map(|(name, _)| name.clone()));
    }
    names
}

/// Starts a follower for each of `names` that the config includes and that has none yet.
fn start_followers(node: &Node, followers: &mut JoinSet<()>, names: &BTreeSet<DatasetName>) {
    let known = node.state.datasets.load_full();
    let added: Vec<_> = names
        .iter()
        .filter(|name| node.follows(name.as_str()) && !known.contains_key(*name))
        .map(|name| Arc::new(Dataset::new(name.clone())))
        .collect();
    if added.is_empty() {
        return;
    }

    // All new datasets enter the map before any follower starts. Otherwise the node would become
    // ready as soon as the first one had loaded.
    let mut datasets = (*known).clone();
    for dataset in &added {
        datasets.insert(dataset.name.clone(), dataset.clone());
    }
    node.state.datasets.store(Arc::new(datasets));
    node.state.datasets_added.notify_waiters();

    // Datasets are never removed, so these numbers are unique.
    for (dataset, dataset_number) in added.into_iter().zip(known.len()..) {
        followers.spawn(Follower::new(node.clone(), dataset, dataset_number).run());
    }
}

/// Wakes the followers that are behind the catalog, and those whose head check is due.
fn wake_followers(node: &Node, catalog: &Catalog, round: usize) {
    let datasets = node.state.datasets.load_full();
    for (position, dataset) in datasets.values().enumerate() {
        if let Some(entry) = catalog.get(&dataset.name) {
            dataset.observe_catalog_entry(entry);
        }
        if is_head_check_due(position, datasets.len(), round) {
            dataset.wake_follower.notify_one();
        }
    }
}

/// Returns true if this round of polling checks the head of the dataset at `position`.
fn is_head_check_due(position: usize, dataset_count: usize, round: usize) -> bool {
    let rounds_per_cycle = dataset_count.div_ceil(MAX_HEAD_CHECKS_PER_POLL);
    position % rounds_per_cycle == round % rounds_per_cycle
}

/// Handles notices, and subscribes again whenever the subscription ends.
pub(super) async fn listen(node: &Node) {
    let mut backoff = Backoff::up_to(MAX_RESUBSCRIBE_DELAY);
    loop {
        if let Ok(mut notices) = node.state.services.source.subscribe().await {
            // While the node was not subscribed, it may have missed notices, and the store may
            // have lost its report.
            node.state.poll_now.notify_one();
            node.state.report_now.notify_one();
            while let Some(notice) = notices.next().await {
                backoff.reset();
                handle_notice(node, notice);
            }
            // A node with upstreams finds another one only by a poll.
            node.state.poll_now.notify_one();
        }
        sleep(backoff.next_wait()).await;
    }
}

fn handle_notice(node: &Node, notice: Notice) {
    match notice {
        Notice::Published(name) => match node.state.datasets.load().get(&name) {
            Some(dataset) => dataset.wake_follower.notify_one(),
            // The dataset is new, and the next poll starts its follower.
            None if node.follows(name.as_str()) => node.state.poll_now.notify_one(),
            None => {}
        },
        _ => node.state.report_now.notify_one(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn head_checks_are_limited_in_each_poll_and_reach_every_dataset() {
        for count in [1_usize, 8, 9, 100] {
            let mut checked = BTreeSet::new();
            for round in 0..count.div_ceil(MAX_HEAD_CHECKS_PER_POLL) {
                let due: Vec<_> = (0..count)
                    .filter(|&position| is_head_check_due(position, count, round))
                    .collect();
                assert!(due.len() <= MAX_HEAD_CHECKS_PER_POLL);
                checked.extend(due);
            }
            assert_eq!(checked.len(), count);
        }
    }
}
