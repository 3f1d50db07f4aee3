//! Keeps the datasets in memory up to date. Everything here reads versions through the
//! `VersionSource` trait, which this module calls the store. It may also be other nodes.
//!
//! - `watcher`: polls the catalog, listens for notices, and starts and wakes the followers.
//! - `follower/`: loads the next version of one dataset, and switches to it.
//! - `decisions`: the follower's decisions, as pure functions.
//! - `disk_cache`: keeps a copy of each dataset on disk, to start from while the store is down.
//! - `peers`: finds other nodes to copy from while the store is down, empty or behind.
//! - `reporter`: tells the node registry what this node serves.

mod decisions;
mod disk_cache;
mod follower;
mod peers;
mod reporter;
#[cfg(test)]
mod tests;
mod watcher;

use tokio_util::sync::CancellationToken;

pub(crate) use self::{disk_cache::CacheDir, peers::PeerDiscovery};
use crate::Node;

/// Follows the store until `shutdown` is cancelled, and then deletes the node's report.
pub(crate) async fn run(node: &Node, shutdown: CancellationToken) {
    let follow = async {
        tokio::join!(
            biased;
            watcher::poll(node),
            watcher::listen(node),
            reporter::run(node),
            peers::check_after_start(node),
        )
    };
    shutdown.run_until_cancelled(follow).await;
    reporter::delete_report(node).await;
}
