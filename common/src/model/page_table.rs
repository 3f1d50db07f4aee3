use std::sync::Arc;

use rayon::prelude::*;

use crate::{
    Change, Digest, KeyHash, Result,
    format::{Coder, Entry, Page, Symbols},
    runtime::yield_cpu,
};

/// Pages per chunk. A delta copies the list of chunks, and the chunks that it touches.
const CHUNK: usize = 256;
/// The most raw bytes that the average page gets. Coded, that is about 3 KB.
const PAGE_BYTES: u64 = 8 << 10;
/// The most records that the average page gets, so that their tags stay distinct.
const PAGE_RECORDS: u64 = 64;

#[derive(Clone, Debug)]
struct Chunk(Arc<[Option<Page>]>);

/// Freeing a whole table in one go would keep reads waiting for milliseconds.
impl Drop for Chunk {
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) == 1 {
            yield_cpu();
        }
    }
}

/// Where pages are held, so that versions share the pages that they have in common.
pub trait PageCache: Send + Sync {
    /// The page with this digest, if it is held already.
    fn find(&self, digest: Digest) -> Option<Page>;

    /// Takes in a new page, if there is room for it.
    fn insert(&self, page: &Page) -> Result<()>;
}

/// Holds nothing, for a reader that has one version at a time.
#[derive(Debug)]
pub struct NoCache;

impl NoCache {
    /// Returns this cache in the form that the loading functions take.
    pub fn shared() -> Arc<dyn PageCache> {
        Arc::new(Self)
    }
}

impl PageCache for NoCache {
    fn find(&self, _: Digest) -> Option<Page> {
        None
    }

    fn insert(&self, _: &Page) -> Result<()> {
        Ok(())
    }
}

/// The records of one version: an immutable two-level table of pages. Clones share the pages.
#[derive(Clone, Debug)]
pub struct PageTable {
    bits: u8,
    symbols: Arc<Symbols>,
    chunks: Arc<[Chunk]>,
    totals: Totals,
}

impl PageTable {
    /// Enough pages for 128 GiB of records.
    pub(crate) const MAX_BITS: u8 = 24;

    /// How many top bits of a key's hash should choose its page, for a dataset of this size.
    pub fn bits_for(records: u64, raw_bytes: u64) -> u8 {
        let pages = (raw_bytes / PAGE_BYTES).max(records / PAGE_RECORDS).min(records);
        (pages.next_power_of_two().ilog2() as u8).min(Self::MAX_BITS)
    }

    /// A table of `2^bits` pages, of which those not listed are empty.
    pub fn from_pages(
        bits: u8,
        symbols: Arc<Symbols>,
        pages: impl IntoIterator<Item = (usize, Page)>,
    ) -> Self {
        let mut slots = vec![None; 1 << bits];
        for (index, page) in pages {
            slots[index] = Some(page);
        }
        let totals =
            slots.iter().flatten().fold(Totals::default(), |sum, page| sum.plus(Totals::of(page)));
        let chunk =
            |slots: &mut [Option<Page>]| Chunk(slots.iter_mut().map(Option::take).collect());
        Self { bits, symbols, chunks: slots.chunks_mut(CHUNK).map(chunk).collect(), totals }
    }

    /// Finds a record.
    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<Entry<'_>> {
        let hash = KeyHash::of(key);
        let page = self.page(hash.page(self.bits))?;
        page.warm(hash.place(self.bits));
        page.find(hash, key)
    }

    /// The records whose keys have this hash: one, none, or very rarely more.
    pub fn with_hash(&self, hash: KeyHash) -> impl Iterator<Item = Entry<'_>> {
        self.page(hash.page(self.bits)).into_iter().flat_map(move |page| page.with_hash(hash))
    }

    /// How it differs from `old`, in hash order. The pages that they share cost nothing.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = RecordDiff<'a>> {
        let own = |table: &'a Self, other| {
            table.pages_not_in([other]).flat_map(|page| page.entries()).peekable()
        };
        let (mut before, mut after) = (own(old, self), own(self, old));
        std::iter::from_fn(move || {
            loop {
                match (before.peek().copied(), after.peek().copied()) {
                    (Some(from), Some(to)) if from.key == to.key => {
                        _ = (before.next(), after.next());
                        if !from.has_value_of(&to) {
                            return Some(RecordDiff::Changed(from, to));
                        }
                    }
                    (Some(from), Some(to)) if to.order() < from.order() => {
                        return after.next().map(RecordDiff::Added);
                    }
                    (Some(_), _) => return before.next().map(RecordDiff::Removed),
                    (None, _) => return after.next().map(RecordDiff::Added),
                }
            }
        })
    }

    /// The records in hash order: all of them, or those that come after a key.
    pub fn entries_after<'a>(&'a self, key: Option<&'a [u8]>) -> impl Iterator<Item = Entry<'a>> {
        let start = key.map(|key| (KeyHash::of(key), key));
        (start.map_or(0, |(hash, _)| hash.page(self.bits))..1 << self.bits)
            .filter_map(|index| self.page(index))
            .flat_map(|page| page.entries())
            .skip_while(move |entry| Some(entry.order()) <= start)
    }

    /// The page at `index`, unless it is empty.
    #[inline]
    pub fn page(&self, index: usize) -> Option<&Page> {
        self.chunks[index / CHUNK].0[index % CHUNK].as_ref()
    }

    /// The pages that are not empty, with their indexes.
    pub fn pages(&self) -> impl Iterator<Item = (usize, &Page)> {
        (0..1 << self.bits).filter_map(|index| Some((index, self.page(index)?)))
    }

    /// The table that `changes`, in hash order, make of this one.
    pub fn apply(&self, changes: &[Change<'_>], cache: &dyn PageCache) -> Result<Self> {
        let coder = Coder::new(self.symbols.clone());
        let page_of = |change: &Change<'_>| change.hash.page(self.bits);
        let rewrite = |changes: &[Change<'_>]| {
            let number = page_of(&changes[0]) / CHUNK;
            let (mut slots, mut growth) = (self.chunks[number].0.to_vec(), Totals::default());
            for changes in changes.chunk_by(|a, b| page_of(a) == page_of(b)) {
                let slot = &mut slots[page_of(&changes[0]) % CHUNK];
                let old = slot.take();
                if let Some(new) = Page::merge(old.as_ref(), changes, &coder) {
                    growth = growth.plus(Totals::of(&new));
                    cache.insert(&new)?;
                    *slot = Some(new);
                }
                growth = old.map_or(growth, |old| growth.minus(Totals::of(&old)));
            }
            Ok((number, Chunk(slots.into()), growth))
        };
        let groups: Vec<_> =
            changes.chunk_by(|a, b| page_of(a) / CHUNK == page_of(b) / CHUNK).collect();
        // Equal shares, because each thread has a heap that stays as large as its greatest share.
        let share = groups.len().div_ceil(rayon::current_num_threads()).max(8);
        let shares = groups.par_chunks(share);
        let rewritten: Result<Vec<_>> =
            shares.flat_map_iter(|groups| groups.iter().copied().map(rewrite)).collect();

        let (mut chunks, mut totals) = (self.chunks.to_vec(), self.totals);
        for (number, chunk, growth) in rewritten? {
            chunks[number] = chunk;
            totals = totals.plus(growth);
        }
        Ok(Self { bits: self.bits, symbols: self.symbols.clone(), chunks: chunks.into(), totals })
    }

    /// The pages of this table that none of `others` has. Shared chunks cost nothing to skip.
    pub fn pages_not_in<'a>(
        &'a self,
        others: impl AsRef<[&'a Self]> + Copy,
    ) -> impl Iterator<Item = &'a Page> {
        let has_chunk = |other: &Self, number: usize, chunk: &Chunk| {
            other.chunks.get(number).is_some_and(|theirs| Arc::ptr_eq(&theirs.0, &chunk.0))
        };
        let has_page = |other: &Self, index: usize, page: &Page| {
            if other.bits != self.bits {
                return other.holds(page);
            }
            other.page(index) == Some(page)
        };
        (self.chunks.iter().enumerate())
            .filter(move |(number, chunk)| {
                !others.as_ref().iter().any(|o| has_chunk(o, *number, chunk))
            })
            .flat_map(|(number, chunk)| (number * CHUNK..).zip(chunk.0.iter()))
            .filter_map(|(index, slot)| Some((index, slot.as_ref()?)))
            .filter(move |(index, page)| {
                !others.as_ref().iter().any(|other| has_page(other, *index, page))
            })
            .map(|(_, page)| page)
    }

    /// Whether the table has a page with the same records.
    pub fn holds(&self, page: &Page) -> bool {
        let place = page.entries().next().map(|entry| KeyHash::of(entry.key).page(self.bits));
        place.and_then(|index| self.page(index)) == Some(page)
    }

    /// How many top bits of a key's hash choose its page.
    pub fn bits(&self) -> u8 {
        self.bits
    }

    /// The symbols that new pages are coded with.
    pub(crate) fn symbols(&self) -> &Arc<Symbols> {
        &self.symbols
    }

    /// The digest of all records.
    pub fn digest(&self) -> Digest {
        self.totals.digest
    }

    /// How many records there are.
    pub fn records(&self) -> u64 {
        self.totals.records
    }

    /// The size of all keys and decoded values.
    pub fn raw_bytes(&self) -> u64 {
        self.totals.raw_bytes
    }

    /// The size of the average record.
    pub fn mean_record_bytes(&self) -> usize {
        (self.raw_bytes() / self.records().max(1)) as usize
    }
}

/// How one record differs between two tables.
#[derive(Clone, Copy, Debug)]
pub enum RecordDiff<'a> {
    /// Only the later one has it.
    Added(Entry<'a>),
    /// What it was, and what it is.
    Changed(Entry<'a>, Entry<'a>),
    /// Only the earlier one has it.
    Removed(Entry<'a>),
}

impl<'a> RecordDiff<'a> {
    /// The record's key.
    pub fn key(&self) -> &'a [u8] {
        let (Self::Added(entry) | Self::Changed(entry, _) | Self::Removed(entry)) = self;
        entry.key
    }
}

/// Sums over pages. They wrap, so that a difference between two pages is one too.
#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    digest: Digest,
    records: u64,
    raw_bytes: u64,
}

impl Totals {
    fn of(page: &Page) -> Self {
        let records = page.entries().len() as u64;
        Self { digest: page.digest(), records, raw_bytes: page.raw_bytes() }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            digest: self.digest + other.digest,
            records: self.records.wrapping_add(other.records),
            raw_bytes: self.raw_bytes.wrapping_add(other.raw_bytes),
        }
    }

    fn minus(self, other: Self) -> Self {
        Self {
            digest: self.digest - other.digest,
            records: self.records.wrapping_sub(other.records),
            raw_bytes: self.raw_bytes.wrapping_sub(other.raw_bytes),
        }
    }
}
