//! Every page that the node holds, in one moka cache.
//!
//! A page is keyed by the digest of its records, so a snapshot or a rollback finds the pages
//! that the node has already and memory does not double. The cache has no capacity, because a
//! bounded one would evict; a page leaves when the last version that uses it retires.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytesize::ByteSize;
use foldhash::quality::RandomState;
use moka::sync::Cache;
use parking_lot::Mutex;
use snapsync_common::{
    Digest, Error, PageCache, PageTable, Result, format::Page, runtime::yield_cpu,
};

/// What a page costs beside its bytes: its header, and moka's entry.
const PAGE_OVERHEAD: usize = 400;

/// How near the limit the cache's weight is counted exactly.
const LAG: u64 = 4 << 20;

/// The node's cache. Each dataset has its own keys, so that one follower alone changes them.
#[derive(Debug)]
pub(crate) struct Pages {
    cache: Cache<(usize, Digest), Page, RandomState>,
    /// What indexes and pages on their way in take, which counts against the limit too.
    other_bytes: AtomicU64,
    limit: Option<ByteSize>,
}

impl Pages {
    pub(crate) fn new(limit: Option<ByteSize>) -> Self {
        let weigh = |_: &_, page: &Page| weight(page).try_into().unwrap_or(u32::MAX);
        Self {
            cache: Cache::builder().weigher(weigh).build_with_hasher(RandomState::default()),
            other_bytes: AtomicU64::new(0),
            limit,
        }
    }

    /// Fails unless `more` bytes fit. moka's sum lags by a few dozen pages until its tasks have run.
    fn require_room(&self, more: u64) -> Result<()> {
        let at_most = || self.cache.weighted_size() + self.other_bytes.load(Relaxed) + LAG;
        match self.limit {
            Some(limit) if at_most() + more > limit.0 && self.bytes() + more > limit.0 => {
                Err(Error::TooLarge(format!(
                    "this version does not fit beside what the node holds, within `--max-memory` {limit}"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Counts something outside the cache as `new` bytes instead of `old`, if that fits.
    pub(crate) fn resize(&self, old: u64, new: u64) -> Result<()> {
        if new > old {
            self.require_room(new - old)?;
        }
        self.other_bytes.fetch_add(new.wrapping_sub(old), Relaxed);
        Ok(())
    }

    /// What pages and indexes take.
    pub(crate) fn bytes(&self) -> u64 {
        self.usage().1 + self.other_bytes.load(Relaxed)
    }

    /// How many pages there are, and their weight in bytes.
    pub(crate) fn usage(&self) -> (u64, u64) {
        self.cache.run_pending_tasks();
        (self.cache.entry_count(), self.cache.weighted_size())
    }
}

/// One dataset's part of the cache.
#[derive(Debug)]
pub(crate) struct Shelf {
    pages: Arc<Pages>,
    number: usize,
    /// New pages. They enter the cache after the switch, which would otherwise wait for moka.
    arriving: Mutex<Vec<Page>>,
}

impl Shelf {
    pub(crate) fn new(pages: Arc<Pages>, number: usize) -> Self {
        Self { pages, number, arriving: Mutex::default() }
    }

    /// Puts the new pages into the cache, where a snapshot can find them.
    pub(crate) fn stock(&self) {
        let arrived = std::mem::take(&mut *self.arriving.lock());
        for page in arrived {
            yield_cpu();
            self.pages.other_bytes.fetch_sub(weight(&page), Relaxed);
            self.pages.cache.insert((self.number, page.digest()), page);
        }
    }

    /// Lets go of the pages of `retired` that no `live` version uses.
    pub(crate) fn release(&self, retired: &PageTable, live: &[&PageTable]) {
        self.stock();
        for page in retired.pages_not_in(live) {
            yield_cpu();
            self.pages.cache.invalidate(&(self.number, page.digest()));
        }
        self.pages.cache.run_pending_tasks();
    }

    /// Lets go of every page that no `live` version uses, such as those of a load that failed.
    pub(crate) fn release_strays(&self, live: &[&PageTable]) {
        self.stock();
        for (key, page) in &self.pages.cache {
            yield_cpu();
            if key.0 == self.number && !live.iter().any(|table| table.holds(&page)) {
                self.pages.cache.invalidate(&*key);
            }
        }
        self.pages.cache.run_pending_tasks();
    }
}

impl PageCache for Shelf {
    fn find(&self, digest: Digest) -> Option<Page> {
        yield_cpu();
        self.pages.cache.get(&(self.number, digest))
    }

    fn insert(&self, page: &Page) -> Result<()> {
        yield_cpu();
        self.pages.resize(0, weight(page))?;
        self.arriving.lock().push(page.clone());
        Ok(())
    }
}

fn weight(page: &Page) -> u64 {
    (page.size() + PAGE_OVERHEAD) as u64
}
