//! Tracks every page in memory in one moka cache, to reuse pages and to enforce the memory limit.
//!
//! A page's key is the digest of its records. The load of a snapshot or a rollback therefore finds
//! the pages that the node already has, and memory does not double. Reads do not use this cache.
//!
//! The cache has no maximum capacity, because moka would then evict pages that are in use. The
//! follower removes a page when it frees the last version that uses it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytesize::ByteSize;
use foldhash::{HashSet, quality::RandomState};
use moka::sync::Cache;
use parking_lot::Mutex;
use snapsync_common::{
    Digest, Error, PageCache, PageTable, Result,
    format::{Page, ScratchGuard},
    runtime::yield_cpu,
};

use super::reservation::Reservation;

/// The memory that a page takes in addition to its data: its header, and moka's entry for it.
const PAGE_OVERHEAD_BYTES: usize = 400;

/// How far moka's total weight may lag. It misses a few dozen pages until its pending tasks run.
const MAX_WEIGHT_LAG_BYTES: u64 = 4 << 20;

/// The pages of all datasets of a node.
#[derive(Debug)]
pub(crate) struct PagePool {
    cache: Cache<PageKey, Page, RandomState>,
    /// The memory of indexes, scratch space and pending pages, which also counts against the limit.
    reserved_bytes: AtomicU64,
    limit: Option<ByteSize>,
}

/// Datasets do not share keys, so only one follower ever inserts or removes a given entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct PageKey {
    dataset_number: usize,
    digest: Digest,
}

/// The number of pages in the cache, and the memory that they take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageUsage {
    pub(crate) pages: u64,
    pub(crate) bytes: u64,
}

impl PagePool {
    pub(crate) fn new(limit: Option<ByteSize>) -> Self {
        let weigher = |_: &PageKey, page: &Page| weight(page).try_into().unwrap_or(u32::MAX);
        Self {
            cache: Cache::builder().weigher(weigher).build_with_hasher(RandomState::default()),
            reserved_bytes: AtomicU64::new(0),
            limit,
        }
    }

    /// Changes a reservation for memory outside the cache from `old_bytes` to `new_bytes`.
    ///
    /// Fails, and changes nothing, if the growth would exceed the limit.
    pub(super) fn resize_reservation(&self, old_bytes: u64, new_bytes: u64) -> Result<()> {
        if new_bytes > old_bytes {
            self.check_limit(new_bytes - old_bytes)?;
        }
        // The difference wraps if the reservation shrinks, which makes this a subtraction.
        self.reserved_bytes.fetch_add(new_bytes.wrapping_sub(old_bytes), Relaxed);
        Ok(())
    }

    pub(super) fn has_limit(&self) -> bool {
        self.limit.is_some()
    }

    /// Fails unless `extra_bytes` more fit within the limit.
    fn check_limit(&self, extra_bytes: u64) -> Result<()> {
        let Some(limit) = self.limit else { return Ok(()) };
        let fits = |used_bytes: u64| used_bytes + extra_bytes <= limit.0;
        // The exact total is slow to get, so it is used only near the limit.
        let upper_bound =
            self.cache.weighted_size() + self.reserved_bytes.load(Relaxed) + MAX_WEIGHT_LAG_BYTES;
        if fits(upper_bound) || fits(self.total_bytes()) {
            return Ok(());
        }
        Err(Error::TooLarge(format!(
            "this version does not fit beside what the node holds, within `--max-memory` {limit}"
        )))
    }

    /// Returns the memory that pages, indexes and the scratch space of loads take.
    pub(crate) fn total_bytes(&self) -> u64 {
        self.usage().bytes + self.reserved_bytes.load(Relaxed)
    }

    /// Returns the exact usage of the cache, without reservations.
    pub(crate) fn usage(&self) -> PageUsage {
        self.cache.run_pending_tasks();
        PageUsage { pages: self.cache.entry_count(), bytes: self.cache.weighted_size() }
    }
}

/// One dataset's part of the [`PagePool`].
#[derive(Debug)]
pub(crate) struct DatasetPages {
    pool: Arc<PagePool>,
    dataset_number: usize,
    /// New pages that are not in the cache yet. They are inserted after the switch to their
    /// version, so that the switch does not wait for moka.
    pending: Mutex<Vec<Page>>,
}

impl DatasetPages {
    /// Creates a dataset's part of `pool`. Each dataset must have its own `dataset_number`.
    pub(crate) fn new(pool: Arc<PagePool>, dataset_number: usize) -> Self {
        Self { pool, dataset_number, pending: Mutex::default() }
    }

    /// Moves the pending pages into the cache, where the load of a snapshot can find them.
    pub(crate) fn flush_pending(&self) {
        self.flush_pending_except(&HashSet::default());
    }

    fn flush_pending_except(&self, unwanted: &HashSet<Digest>) {
        let pending = std::mem::take(&mut *self.pending.lock());
        for page in pending {
            yield_cpu();
            self.pool.reserved_bytes.fetch_sub(weight(&page), Relaxed);
            if !unwanted.contains(&page.digest()) {
                self.pool.cache.insert(self.key(page.digest()), page);
            }
        }
    }

    /// Returns `table` with some of its patches folded, and puts the new pages in their place.
    pub(crate) fn fold_some_patches(&self, table: &PageTable) -> PageTable {
        self.flush_pending();
        // A patch has the digest and the weight of its folded page, so this cannot pass the limit.
        table.fold_some_patches(|page| {
            yield_cpu();
            self.pool.cache.insert(self.key(page.digest()), page.clone());
        })
    }

    /// Removes the pages of `unused` that no table in `live` has.
    pub(crate) fn release(&self, unused: &PageTable, live: &[&PageTable]) {
        let mut released = HashSet::default();
        for page in unused.pages_not_in(live) {
            yield_cpu();
            self.pool.cache.invalidate(&self.key(page.digest()));
            released.insert(page.digest());
        }
        self.pool.cache.run_pending_tasks();
        // The new entries come last, so that they can take the memory of the old ones.
        self.flush_pending_except(&released);
        self.pool.cache.run_pending_tasks();
    }

    /// Removes all this dataset's pages that no table in `live` has, such as those of a failed
    /// load. This scans the whole cache.
    pub(crate) fn release_orphans(&self, live: &[&PageTable]) {
        self.flush_pending();
        for (key, page) in &self.pool.cache {
            yield_cpu();
            let is_ours = key.dataset_number == self.dataset_number;
            if is_ours && !live.iter().any(|table| table.contains_page(&page)) {
                self.pool.cache.invalidate(&*key);
            }
        }
        self.pool.cache.run_pending_tasks();
    }

    fn key(&self, digest: Digest) -> PageKey {
        PageKey { dataset_number: self.dataset_number, digest }
    }
}

impl PageCache for DatasetPages {
    fn find(&self, digest: Digest) -> Option<Page> {
        yield_cpu();
        self.pool.cache.get(&self.key(digest))
    }

    fn insert(&self, page: &Page) -> Result<()> {
        yield_cpu();
        self.pool.resize_reservation(0, weight(page))?;
        self.pending.lock().push(page.clone());
        Ok(())
    }

    fn accepts_patches(&self) -> bool {
        true
    }

    fn reserve_scratch(&self, bytes: usize) -> Result<ScratchGuard> {
        let reservation = Reservation::for_scratch(&self.pool, bytes as u64)?;
        Ok(reservation.map(|reservation| Box::new(reservation) as _))
    }
}

/// Returns the memory that `page` takes, in bytes.
fn weight(page: &Page) -> u64 {
    (page.size() + PAGE_OVERHEAD_BYTES) as u64
}

#[cfg(test)]
mod tests {
    use snapsync_common::NoCache;

    use super::*;
    use crate::testing::{apply, empty_table};

    /// Returns a table with several pages.
    fn table(cache: &dyn PageCache) -> PageTable {
        let changes = ["a", "b", "c", "d", "e", "f"].map(|key| (key, Some("{}")));
        let table = apply(&empty_table(), &changes, cache);
        assert!(table.pages().count() > 2);
        table
    }

    fn table_weight(table: &PageTable) -> u64 {
        table.pages().map(|(_, page)| weight(page)).sum()
    }

    fn cached_pages(pages: &DatasetPages, table: &PageTable) -> usize {
        table.pages().filter(|(_, page)| pages.find(page.digest()).is_some()).count()
    }

    #[test]
    fn new_pages_count_at_once_and_can_be_reused_after_a_flush() {
        let pool = Arc::new(PagePool::new(None));
        let pages = DatasetPages::new(pool.clone(), 0);
        let table = table(&pages);
        assert_eq!(pool.total_bytes(), table_weight(&table));
        assert_eq!(cached_pages(&pages, &table), 0);

        pages.flush_pending();
        assert_eq!(pool.total_bytes(), table_weight(&table));
        assert_eq!(cached_pages(&pages, &table), table.pages().count());
    }

    #[test]
    fn versions_share_unchanged_pages_and_a_release_keeps_those() {
        let pool = Arc::new(PagePool::new(None));
        let pages = DatasetPages::new(pool.clone(), 0);
        let old = table(&pages);
        let new = apply(&old, &[("a", Some(r#"{"n":1}"#))], &pages);
        let page_count = new.pages().count();
        pages.flush_pending();
        assert_eq!(pool.usage().pages, page_count as u64 + 1);

        pages.release(&old, &[&new]);
        assert_eq!(cached_pages(&pages, &new), page_count);
        assert_eq!(pool.total_bytes(), table_weight(&new));
    }

    #[test]
    fn a_large_change_makes_patches_that_fold_into_the_pages_of_a_plain_merge() {
        let keys: Vec<_> = (0..6000).map(|key| key.to_string()).collect();
        let records: Vec<_> = keys[..5900].iter().map(|key| (&**key, Some("{}"))).collect();
        let pool = Arc::new(PagePool::new(None));
        let pages = DatasetPages::new(pool.clone(), 0);
        let old = apply(&empty_table(), &records, &pages);
        let value = |position: usize| (!position.is_multiple_of(3)).then_some(r#"{"n":1}"#);
        let changed_keys = keys.iter().step_by(15).enumerate();
        let changes: Vec<_> =
            changed_keys.map(|(position, key)| (&**key, value(position))).collect();

        let patched = apply(&old, &changes, &pages);
        assert!(patched.has_patches());
        pages.release(&old, &[&patched]);
        let folded = pages.fold_some_patches(&patched);
        assert!(!folded.has_patches());

        let plain = apply(&old, &changes, &NoCache);
        let records_of = |table: &PageTable| -> Vec<_> {
            table.entries_after(None).map(|entry| (entry.key.to_vec(), entry.value())).collect()
        };
        for table in [&patched, &folded, &apply(&patched, &changes, &pages)] {
            assert_eq!(records_of(table), records_of(&plain));
            assert_eq!(table_weight(table), table_weight(&plain));
            for key in &keys {
                let value_in = |table: &PageTable| Some(table.get(key.as_bytes())?.value());
                assert_eq!(value_in(table), value_in(&plain));
            }
        }
    }

    #[test]
    fn releasing_orphans_keeps_live_pages_and_other_datasets() {
        let pool = Arc::new(PagePool::new(None));
        let other_pages = DatasetPages::new(pool.clone(), 0);
        let other = apply(&empty_table(), &[("other", Some("{}"))], &other_pages);
        other_pages.flush_pending();
        let pages = DatasetPages::new(pool.clone(), 1);
        let live = table(&pages);
        apply(&live, &[("orphan", Some("{}"))], &pages);

        pages.release_orphans(&[&live]);
        assert_eq!(pool.total_bytes(), table_weight(&live) + table_weight(&other));
        assert_eq!(cached_pages(&other_pages, &other), 1);
        assert_eq!(cached_pages(&pages, &other), 0);
    }

    #[test]
    fn pages_and_reservations_share_one_exact_limit() {
        let table = table(&NoCache);
        let (_, page) = table.pages().next().unwrap();
        let pool = Arc::new(PagePool::new(Some(ByteSize(weight(page) + 100))));
        let pages = DatasetPages::new(pool.clone(), 0);

        pool.resize_reservation(0, 101).unwrap();
        assert!(matches!(pages.insert(page), Err(Error::TooLarge(_))));
        assert_eq!(pool.total_bytes(), 101);

        pool.resize_reservation(101, 100).unwrap();
        pages.insert(page).unwrap();
        pages.flush_pending();
        assert!(matches!(pool.resize_reservation(100, 101), Err(Error::TooLarge(_))));
    }
}
