//! What a node holds of one dataset.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use snapsync_common::{
    Content, DatasetName, Stamp, Table, Timestamp, Version,
    format::{Check, Failure, Holding, Loading},
};
use tokio::{sync::Notify, time::Instant};

/// How long a replaced version stays after a listing last asked for more of it.
const LISTING_PATIENCE: Duration = Duration::from_secs(30);
/// How many replaced versions listings may keep.
const MAX_LISTED: usize = 16;

/// One whole version of a dataset. It does not change while it is held.
#[derive(Debug)]
pub struct Snapshot {
    pub(crate) content: Content,
    listed: Mutex<Option<Instant>>,
}

impl Snapshot {
    /// Its number and digest.
    pub fn stamp(&self) -> Stamp {
        self.content.stamp()
    }

    /// The record with this key, as JSON.
    #[inline]
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.table().get(key.as_bytes()).map(|entry| entry.value())
    }

    /// Its records.
    #[inline]
    pub fn table(&self) -> &Table {
        self.content.table()
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.content.manifest().controls.deleted
    }

    /// Keeps this version for a while after it is replaced, so that a listing can finish.
    #[cfg(feature = "http")]
    pub(crate) fn keep_for_listing(&self) {
        *self.listed.lock() = Some(Instant::now());
    }

    fn last_listed(&self) -> Option<Instant> {
        self.listed.lock().filter(|at| at.elapsed() < LISTING_PATIENCE)
    }
}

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
}

impl Dataset {
    pub(crate) fn new(name: DatasetName) -> Self {
        let (current, replaced, status, wake) = Default::default();
        Self { name, current, replaced, status, wake }
    }

    pub(crate) fn stamp(&self) -> Option<Stamp> {
        self.current.load().as_ref().map(|snapshot| snapshot.stamp())
    }

    /// Serves `content` from now on.
    pub(crate) fn switch(&self, content: Content) {
        // Locked throughout, so that `find` always sees the old version in one place or the other.
        let (mut replaced, mut status) = (self.replaced.lock(), self.status.lock());
        if self.stamp().is_none_or(|old| old.digest != content.stamp().digest) {
            status.checked = Timestamp::default();
        }
        status.checked = status.checked.max(content.manifest().checked);
        status.failure = None;
        let snapshot = Snapshot { content, listed: Mutex::default() };
        replaced.extend(self.current.swap(Some(Arc::new(snapshot))));
    }

    /// The version that a listing began on, if it is still here.
    #[cfg(feature = "http")]
    pub(crate) fn find(&self, stamp: Stamp) -> Option<Arc<Snapshot>> {
        self.versions().into_iter().find(|snapshot| snapshot.stamp() == stamp)
    }

    /// Every version that is held.
    pub(crate) fn versions(&self) -> Vec<Arc<Snapshot>> {
        let replaced = self.replaced.lock();
        self.current.load_full().into_iter().chain(replaced.iter().cloned()).collect()
    }

    /// Takes out the replaced versions that no one reads or lists, for the follower to drop.
    pub(crate) fn retire(&self) -> Vec<Table> {
        let mut replaced = self.replaced.lock();
        replaced.sort_by_cached_key(|snapshot| snapshot.last_listed());
        let mut surplus = replaced.len().saturating_sub(MAX_LISTED);
        let is_done = |snapshot: &mut Arc<Snapshot>| {
            let is_surplus = surplus > 0;
            surplus = surplus.saturating_sub(1);
            Arc::strong_count(snapshot) == 1 && (is_surplus || snapshot.last_listed().is_none())
        };
        replaced.extract_if(.., is_done).map(|snapshot| snapshot.table().clone()).collect()
    }

    pub(crate) fn has_replaced(&self) -> bool {
        !self.replaced.lock().is_empty()
    }

    /// Takes note of the catalog's entry, and wakes the follower if it tells of something newer.
    pub(crate) fn observe(&self, check: &Check) {
        let mut status = self.status.lock();
        let held = self.stamp();
        if held.is_some_and(|held| held.digest == check.stamp.digest) {
            status.checked = status.checked.max(check.time);
        }
        if held.is_none_or(|held| held.version < check.stamp.version) {
            self.wake.notify_one();
        }
    }

    pub(crate) fn holding(&self) -> Holding {
        let (status, current) = (self.status.lock(), self.current.load());
        let loading = |(version, since): (_, Instant)| Loading {
            version,
            seconds: since.elapsed().as_secs(),
        };
        Holding {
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
