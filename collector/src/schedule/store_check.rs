//! Watches the store between collections. It looks closely only when it has cause to, or it is time.

use std::time::Duration;

use snapsync_common::{DatasetName, LoadedVersion, Result, VersionId, store::Catalog};
use tokio::time::Instant;

use crate::{Publisher, publish::report_cache::FRESH};

/// What reading the head back may cost the store, on average.
const BYTES_PER_SECOND: u64 = 1 << 20;

pub(super) struct Audit {
    /// When to count the head's segments, and when to read them back.
    next_count: Instant,
    next_read: Instant,
    /// The last head that was read back because a node found it damaged.
    doubted: Option<VersionId>,
}

/// What an audit found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Finding {
    NotLooked,
    Sound,
    NeedsRepair,
}

impl Audit {
    pub(super) fn new() -> Self {
        Self {
            next_count: Instant::now(),
            next_read: Instant::now() + read_gap(None, 1),
            doubted: None,
        }
    }

    pub(super) async fn run(
        &mut self,
        publisher: &mut Publisher,
        dataset: &DatasetName,
        catalog: &Catalog,
    ) -> Result<Finding> {
        let (head, now) = (publisher.remembered().map(LoadedVersion::id), Instant::now());
        let (listed, rumours) =
            (catalog.get(dataset).map(|check| check.id), publisher.rumours().await?);
        let is_listed = listed.unwrap_or_default() == head.unwrap_or_default();
        if now >= self.next_read || rumours.finds_damage && self.doubted != head {
            self.doubted = head.filter(|_| rumours.finds_damage);
            self.next_read = now + read_gap(publisher.remembered(), catalog.len());
            publisher.distrust();
        } else if now < self.next_count && is_listed && !rumours.is_past {
            return Ok(Finding::NotLooked);
        }
        // However many datasets there are, about fifty are counted each second.
        self.next_count = now + FRESH.max(Duration::from_millis(20 * catalog.len() as u64));
        let is_broken =
            publisher.needs_repair().await? || listed.is_none() && publisher.remembered().is_some();
        Ok(if is_broken { Finding::NeedsRepair } else { Finding::Sound })
    }
}

/// How long to wait between two read-backs of `head`, in a namespace with this many datasets.
fn read_gap(head: Option<&LoadedVersion>, datasets: usize) -> Duration {
    let by_size = head.map_or(0, |head| head.table().raw_bytes() / BYTES_PER_SECOND);
    Duration::from_secs(by_size.max(datasets as u64 / 10).max(5))
}
