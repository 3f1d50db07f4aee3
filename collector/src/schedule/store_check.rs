//! Checks between collections that the store still has a dataset's head.
//!
//! There are two levels of check. Counting the head's segments is cheap, and finds an evicted key.
//! Reloading the whole head is expensive, and also finds corrupt bytes. Each runs on its own timer,
//! and earlier if the catalog or a node's report suggests a problem.

use std::time::Duration;

use snapsync_common::{DatasetName, LoadedVersion, Result, VersionId, store::Catalog};
use tokio::time::Instant;

use crate::publish::{Publisher, REPORT_CACHE_TTL};

/// The time between two counts grows by this much for each dataset in the catalog. So at most about
/// 50 datasets are counted each second, however many there are.
const COUNT_INTERVAL_PER_DATASET: Duration = Duration::from_millis(20);
/// The average rate at which reloading one head may read from the store.
const MAX_RELOAD_BYTES_PER_SECOND: u64 = 1 << 20;
/// The average number of datasets that may be reloaded each second.
const MAX_RELOADS_PER_SECOND: u64 = 10;
/// The shortest time between two routine reloads of one head.
const MIN_RELOAD_INTERVAL: Duration = Duration::from_secs(5);

/// Decides when to check one dataset in the store, and runs the checks.
pub(super) struct StoreCheck {
    /// The time at which to count the head's segments.
    next_count: Instant,
    /// The time at which to reload the whole head.
    next_reload: Instant,
    /// The last head that was reloaded while a node reported it as corrupt. Further reports about
    /// this head do not cause an early reload.
    reloaded_as_corrupt: Option<VersionId>,
}

/// The result of a [`StoreCheck`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StoreHealth {
    /// No check was due.
    NotChecked,
    Healthy,
    NeedsRepair,
}

impl StoreCheck {
    pub(super) fn new() -> Self {
        Self {
            next_count: Instant::now(),
            next_reload: Instant::now() + MIN_RELOAD_INTERVAL,
            reloaded_as_corrupt: None,
        }
    }

    /// Checks the store if a check is due, or if there is a sign of a problem.
    pub(super) async fn run(
        &mut self,
        publisher: &mut Publisher,
        dataset: &DatasetName,
        catalog: &Catalog,
    ) -> Result<StoreHealth> {
        let now = Instant::now();
        let current = publisher.current().map(LoadedVersion::id);
        let in_catalog = catalog.get(dataset).map(|entry| entry.id);
        let catalog_matches = in_catalog.unwrap_or_default() == current.unwrap_or_default();
        let problems = publisher.reported_problems().await?;

        let is_newly_corrupt = problems.is_corrupt && self.reloaded_as_corrupt != current;
        let should_reload = now >= self.next_reload || is_newly_corrupt;
        let should_count = now >= self.next_count || !catalog_matches || problems.is_node_ahead;
        if !should_reload && !should_count {
            return Ok(StoreHealth::NotChecked);
        }
        if should_reload {
            self.reloaded_as_corrupt = if problems.is_corrupt { current } else { None };
            self.next_reload = now + reload_interval(publisher.current(), catalog.len());
            publisher.force_reload();
        }
        self.next_count = now + count_interval(catalog.len());

        let is_head_lost = publisher.needs_repair().await?;
        let is_catalog_entry_lost = in_catalog.is_none() && publisher.current().is_some();
        if is_head_lost || is_catalog_entry_lost {
            Ok(StoreHealth::NeedsRepair)
        } else {
            Ok(StoreHealth::Healthy)
        }
    }
}

/// Returns the time between two counts of a head's segments.
fn count_interval(dataset_count: usize) -> Duration {
    REPORT_CACHE_TTL.max(COUNT_INTERVAL_PER_DATASET * dataset_count as u32)
}

/// Returns the time between two reloads of `head`.
fn reload_interval(head: Option<&LoadedVersion>, dataset_count: usize) -> Duration {
    let bytes = head.map_or(0, |head| head.table().raw_bytes());
    let seconds_for_size = bytes / MAX_RELOAD_BYTES_PER_SECOND;
    let seconds_for_count = dataset_count as u64 / MAX_RELOADS_PER_SECOND;
    Duration::from_secs(seconds_for_size.max(seconds_for_count)).max(MIN_RELOAD_INTERVAL)
}
