//! What a node holds of one dataset.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use snapsync_common::{
    DatasetName, Timestamp, Version, VersionId,
    format::{CatalogEntry, DatasetReport, Failure, Loading},
};
use tokio::{sync::Notify, time::Instant};

use crate::Snapshot;

/// How many replaced versions listings may keep.
const MAX_LISTED: usize = 16;

/// The meeting point of a dataset's follower, which alone replaces versions, and its readers.
#[derive(Debug)]
pub(crate) struct Dataset {
    pub(crate) name: DatasetName,
    pub(crate) current: ArcSwapOption<Snapshot>,
    /// Replaced versions that are still being read or listed.
    replaced: Mutex<Vec<Arc<Snapshot>>>,
    pub(crate) status: Mutex<Status>,
    /// Makes the follower look at the store.
    pub(crate) wake: Notify,
    /// Tells those who wait of a switch.
    pub(crate) switched: Notify,
}

#[derive(Debug, Default)]
pub(crate) struct Status {
    /// Whether the first attempt to load it has ended, well or not.
    pub(crate) tried: bool,
    /// The snapshot being loaded, and since when.
    pub(crate) loading: Option<(Version, Instant)>,
    pub(crate) failure: Option<Failure>,
    /// When the source was last seen to have the current records.
    pub(crate) checked: Timestamp,
    /// A newer version than the current one, and since when any has been known.
    behind: Option<(Version, Instant)>,
}

impl Dataset {
    pub(crate) fn new(name: DatasetName) -> Self {
        let (current, replaced, status, wake, switched) = Default::default();
        Self { name, current, replaced, status, wake, switched }
    }

    pub(crate) fn stamp(&self) -> Option<VersionId> {
        self.current.load().as_ref().map(|snapshot| snapshot.stamp())
    }

    /// Serves `snapshot` from now on.
    pub(crate) fn switch(&self, snapshot: Snapshot) {
        // Locked throughout, so that `find` always sees the old version in one place or the other.
        let (mut replaced, mut status) = (self.replaced.lock(), self.status.lock());
        if self.stamp().is_none_or(|old| old.digest != snapshot.stamp().digest) {
            status.checked = Timestamp::default();
        }
        status.checked = status.checked.max(snapshot.content.manifest().checked);
        status.behind.take_if(|(newer, _)| *newer <= snapshot.version());
        status.failure = None;
        replaced.extend(self.current.swap(Some(Arc::new(snapshot))));
        self.switched.notify_waiters();
    }

    /// For how long a newer version has been known.
    pub(crate) fn lag(&self) -> Duration {
        self.status.lock().behind.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }

    /// The version that a listing began on, if it is still here.
    #[cfg(feature = "http")]
    pub(crate) fn find(&self, stamp: VersionId) -> Option<Arc<Snapshot>> {
        self.versions().into_iter().find(|snapshot| snapshot.stamp() == stamp)
    }

    /// Every version that is held.
    pub(crate) fn versions(&self) -> Vec<Arc<Snapshot>> {
        let replaced = self.replaced.lock();
        self.current.load_full().into_iter().chain(replaced.iter().cloned()).collect()
    }

    /// Takes out the replaced versions that no one reads or lists, for the follower to drop.
    pub(crate) fn retire(&self) -> Vec<Arc<Snapshot>> {
        let mut replaced = self.replaced.lock();
        replaced.sort_by_cached_key(|snapshot| snapshot.last_listed());
        let mut surplus = replaced.len().saturating_sub(MAX_LISTED);
        let is_done = |snapshot: &mut Arc<Snapshot>| {
            let is_surplus = surplus > 0;
            surplus = surplus.saturating_sub(1);
            Arc::strong_count(snapshot) == 1 && (is_surplus || snapshot.last_listed().is_none())
        };
        replaced.extract_if(.., is_done).collect()
    }

    pub(crate) fn has_replaced(&self) -> bool {
        !self.replaced.lock().is_empty()
    }

    /// Takes note of the catalog's entry, and wakes the follower if it tells of something newer.
    pub(crate) fn observe(&self, check: &CatalogEntry) {
        let mut status = self.status.lock();
        let held = self.stamp();
        if held.is_some_and(|held| held.digest == check.id.digest) {
            status.checked = status.checked.max(check.time);
        }
        if held.is_none_or(|held| held.version < check.id.version) {
            status.behind.get_or_insert((check.id.version, Instant::now()));
            self.wake.notify_one();
        }
    }

    pub(crate) fn holding(&self) -> DatasetReport {
        let (status, current) = (self.status.lock(), self.current.load());
        let loading = |(version, since): (_, Instant)| Loading {
            version,
            seconds: since.elapsed().as_secs(),
        };
        DatasetReport {
            serving: current.as_ref().map(|snapshot| snapshot.stamp()),
            records: current.as_ref().map_or(0, |snapshot| snapshot.table().records()),
            controls: current
                .as_ref()
                .map(|snapshot| snapshot.content.manifest().controls.clone())
                .unwrap_or_default(),
            loading: status.loading.map(loading),
            failure: status.failure.clone(),
        }
    }
}
