//! The index that matches one field exactly, or lists the records of each table.
//!
//! It is a sorted list of postings. There is no list for each value, so a change is cheap even if
//! half the records have the same value.

use std::sync::Arc;

use rayon::prelude::*;
use snapsync_common::{IndexSpec, KeyHash, PageTable, Result, ShortHash, format::Entry};

use super::{
    MIN_PAGES_PER_JOB, MIN_RECORDS_PER_JOB, Update,
    leaves::{Leaf, LeafChanges, Leaves, MAX_LEAF_ENTRIES, split_for_leaves},
    postings::{Posting, PostingList, for_each_value},
};
use crate::memory::PagePool;

#[derive(Clone, Debug)]
pub(in crate::memory) struct ExactIndex {
    spec: Arc<IndexSpec>,
    leaves: Leaves<Posting>,
}

impl ExactIndex {
    pub(super) fn build(
        spec: Arc<IndexSpec>,
        table: &PageTable,
        pool: &Arc<PagePool>,
    ) -> Result<Self> {
        let pages: Vec<_> = table.pages().collect();
        let groups =
            pages.par_iter().with_min_len(MIN_PAGES_PER_JOB).map(|(_, page)| page.entries());
        let list = PostingList::read(&spec, groups, table.records() as usize, pool)?;
        let leaves = Leaves::build(&list.postings, |postings| new_leaf(postings, pool))?;
        Ok(Self { spec, leaves })
    }

    pub(super) fn updated(&self, update: Update<'_>, pool: &Arc<PagePool>) -> Result<Self> {
        // This reads every record with a changed hash. Two such records can share a posting, which
        // must stay if only one of them loses the value.
        let changed_postings = |table: &PageTable| {
            let hashes = update.changed.par_iter().with_min_len(MIN_RECORDS_PER_JOB);
            let groups = hashes.map(|&hash| table.with_short_hash(hash));
            PostingList::read(&self.spec, groups, update.changed.len(), pool)
        };
        let mut removed = changed_postings(update.old)?;
        let mut added = changed_postings(update.new)?;
        removed.remove_common(&mut added);

        let leaves = self.leaves.updated(
            &removed.postings,
            &added.postings,
            |posting| posting.sort_key(),
            |changes| rewrite_leaf(changes, pool),
        )?;
        Ok(Self { spec: self.spec.clone(), leaves })
    }

    pub(super) fn is_sparse(&self) -> bool {
        self.leaves.is_sparse()
    }

    /// Returns the records of `table` in which the field has `value`, in hash order.
    ///
    /// With `after`, it returns only the records that come after that key.
    pub(in crate::memory) fn find<'a>(
        &'a self,
        table: &'a PageTable,
        value: String,
        after: Option<&'a [u8]>,
    ) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let after = after.map(|key| (KeyHash::of(key), key));
        let first_record = after.map_or_else(ShortHash::default, |(hash, _)| hash.short().bucket());
        let first = Posting::new(&value, first_record);
        let mut hashes = self
            .leaves
            .ascending_from(&first.sort_key())
            .flat_map(move |leaf| {
                &leaf.entries[leaf.entries.partition_point(|&other| other < first)..]
            })
            .take_while(move |posting| posting.has_value_of(first))
            .map(|posting| posting.record())
            .peekable();

        // Short hashes are in hash order only up to their bucket, so each bucket is sorted here.
        let buckets = std::iter::from_fn(move || {
            let bucket = hashes.peek()?.bucket();
            let mut entries = Vec::new();
            while let Some(hash) = hashes.next_if(|hash| hash.bucket() == bucket) {
                entries.extend(table.with_short_hash(hash));
            }
            entries.sort_by_key(Entry::sort_key);
            Some(entries)
        });
        buckets
            .flatten()
            .skip_while(move |entry| Some(entry.sort_key()) <= after)
            // Both hashes of a posting can collide, so the record itself must be checked.
            .filter(move |entry| has_value(&self.spec, entry, &value))
    }
}

fn new_leaf(postings: &[Posting], pool: &Arc<PagePool>) -> Result<Arc<Leaf<Posting>>> {
    Leaf::new(postings[0].sort_key().into(), 0, postings.into(), pool)
}

fn rewrite_leaf(
    changes: &LeafChanges<'_, Posting, Posting>,
    pool: &Arc<PagePool>,
) -> Result<Vec<Arc<Leaf<Posting>>>> {
    let mut postings = changes.leaf.map_or_else(Vec::new, |leaf| leaf.entries.to_vec());
    postings.retain(|posting| changes.removed.binary_search(posting).is_err());
    postings.extend(changes.added);
    // This sort notices that there are just two sorted runs, and merges them.
    postings.sort();
    if (1..=MAX_LEAF_ENTRIES).contains(&postings.len()) {
        return Ok(vec![new_leaf(&postings, pool)?]);
    }
    split_for_leaves(&postings).map(|part| new_leaf(part, pool)).collect()
}

fn has_value(spec: &IndexSpec, entry: &Entry<'_>, wanted: &str) -> bool {
    let mut found = false;
    for_each_value(spec, entry, &mut |value| found |= value == wanted);
    found
}
