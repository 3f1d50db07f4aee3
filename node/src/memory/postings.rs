//! Reads the members of an index from records, within the memory limit.

use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;
use snapsync_common::{Field, KeyHash, Result, format::Entry, runtime::yield_cpu};

use super::{PagePool, reservation::Reservation};

/// The memory that one posting takes in a [`PostingList`].
const BYTES_PER_LISTED_POSTING: u64 = size_of::<Posting>() as u64;
/// How many postings a thread collects before it checks the memory limit.
const POSTINGS_PER_BATCH: usize = 4096;

/// One member of an index. It says that the record with this key has this value in the field.
///
/// Postings sort by value first, so the keys for one value are next to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Posting {
    pub(super) value: KeyHash,
    pub(super) key: KeyHash,
}

/// Sorted postings without duplicates, whose memory counts against the limit.
#[derive(Default)]
pub(super) struct PostingList {
    pub(super) postings: Vec<Posting>,
    scratch: Option<Reservation>,
}

impl PostingList {
    /// Returns one posting for each value that `field` has in each of `entries`.
    ///
    /// It fails as soon as the list does not fit, together with `later_bytes_per_posting`. That is
    /// what the caller will need next, so a list that is of no use is not read to its end.
    pub(super) fn read<'a>(
        field: &Field,
        entries: impl ParallelIterator<Item = Entry<'a>>,
        pool: &Arc<PagePool>,
        later_bytes_per_posting: u64,
    ) -> Result<Self> {
        let shared_list = Mutex::new(Self::default());
        let append = |batch: &mut Vec<Posting>| -> Result<()> {
            let mut list = shared_list.lock();
            let count = list.postings.len() + batch.len();
            list.reserve(pool, count, BYTES_PER_LISTED_POSTING + later_bytes_per_posting)?;
            list.postings.append(batch);
            Ok(())
        };
        let read_entry = |mut batch: Vec<Posting>, entry: Entry<'a>| {
            yield_cpu();
            let key = KeyHash::of(entry.key);
            let mut result = Ok(());
            // One record can have millions of values, so a batch may end in the middle of it.
            field.values(&entry.value(), &mut |value| {
                if result.is_ok() {
                    batch.push(Posting { value: KeyHash::of(value.as_bytes()), key });
                    if batch.len() == POSTINGS_PER_BATCH {
                        result = append(&mut batch);
                    }
                }
            });
            result.map(|()| batch)
        };
        entries.try_fold(Vec::new, read_entry).try_for_each(|batch| append(&mut batch?))?;

        let mut list = shared_list.into_inner();
        list.reserve(pool, list.postings.len(), BYTES_PER_LISTED_POSTING)?;
        list.postings.par_sort_unstable();
        list.postings.dedup();
        Ok(list)
    }

    /// Replaces the reservation by one for `count` postings.
    fn reserve(&mut self, pool: &Arc<PagePool>, count: usize, bytes_each: u64) -> Result<()> {
        self.scratch = None;
        self.scratch = Reservation::for_scratch(pool, count as u64 * bytes_each)?;
        Ok(())
    }

    /// Removes the postings that both lists have from both of them.
    pub(super) fn remove_common(&mut self, other: &mut Self) {
        let mut others_read = 0;
        let mut others_kept = 0;
        let others = &mut other.postings;
        self.postings.retain(|posting| {
            while others.get(others_read).is_some_and(|other| other < posting) {
                others[others_kept] = others[others_read];
                others_kept += 1;
                others_read += 1;
            }
            let is_common = others.get(others_read) == Some(posting);
            others_read += usize::from(is_common);
            !is_common
        });
        others.drain(others_kept..others_read);
    }
}
