//! Finds records by the value of a field.
//!
//! An index is a persistent ordered set. Each member pairs the hash of a value with the hash of a
//! key whose record has that value. Two versions share every part of the set that did not change.
//! This is true even if half the records have the same value, because there is no list per value.

use std::sync::Arc;

use imbl::OrdSet;
use rayon::prelude::*;
use snapsync_common::{Field, KeyHash, PageTable, Result, format::Entry, runtime::yield_cpu};

use super::{
    PagePool,
    postings::{Posting, PostingList},
    reservation::Reservation,
};

/// The memory that one posting takes, including the unused space in the tree's nodes.
const BYTES_PER_POSTING: u64 = 50;
/// The memory of the tree's nodes that a change to one posting copies: a leaf and a branch.
const COPIED_BYTES_PER_CHANGE: u64 = 768;
/// The fewest pages that one rayon job reads when an index is built.
const MIN_PAGES_PER_JOB: usize = 16;
/// The fewest changed keys that one rayon job reads when an index is updated.
const MIN_KEYS_PER_JOB: usize = 256;

/// The index on one field of one version.
#[derive(Debug)]
pub(crate) struct Index {
    pub(super) field: Field,
    postings: OrdSet<Posting>,
    /// The memory that two versions share is counted only in the reservation of one of them.
    reservation: Reservation,
}

impl Index {
    /// Indexes every record of `table`. Fails before it would exceed the memory limit.
    pub(super) fn build(field: &Field, table: &PageTable, pool: &Arc<PagePool>) -> Result<Self> {
        let pages: Vec<_> = table.pages().collect();
        let entries = pages
            .par_iter()
            .with_min_len(MIN_PAGES_PER_JOB)
            .flat_map_iter(|(_, page)| page.entries());
        let list = PostingList::read(field, entries, pool, BYTES_PER_POSTING)?;
        let reservation = Reservation::new(pool, list.postings.len() as u64 * BYTES_PER_POSTING)?;

        // Sorted inserts are faster, because each one finds its path through the tree in the CPU
        // cache.
        let mut postings = OrdSet::new();
        for &posting in &list.postings {
            yield_cpu();
            postings.insert(posting);
        }
        Ok(Self { field: field.clone(), postings, reservation })
    }

    /// Returns the index of `new`. `self` must be the index of `old`, and `changed` must list the
    /// keys in which the two tables differ. Fails before it would exceed the memory limit.
    pub(super) fn updated(
        &self,
        old: &PageTable,
        new: &PageTable,
        changed: &[KeyHash],
        pool: &Arc<PagePool>,
    ) -> Result<Self> {
        // This reads every record with a key's hash. Two keys with the same hash can share a
        // posting, which must stay if only one of them loses the value.
        let changed_postings = |table: &PageTable| {
            let keys = changed.par_iter().with_min_len(MIN_KEYS_PER_JOB);
            let entries = keys.flat_map_iter(|&key| table.with_hash(key));
            PostingList::read(&self.field, entries, pool, 0)
        };
        let mut removed = changed_postings(old)?;
        let mut added = changed_postings(new)?;
        removed.remove_common(&mut added);

        let added_count = added.postings.len() as u64;
        let removed_count = removed.postings.len() as u64;
        let kept_bytes = self.estimated_bytes() - removed_count * BYTES_PER_POSTING;
        let copied_bytes = kept_bytes.min((added_count + removed_count) * COPIED_BYTES_PER_CHANGE);
        let reservation = Reservation::new(pool, copied_bytes + added_count * BYTES_PER_POSTING)?;

        let mut postings = self.postings.clone();
        for posting in &removed.postings {
            yield_cpu();
            postings.remove(posting);
        }
        for &posting in &added.postings {
            yield_cpu();
            postings.insert(posting);
        }
        Ok(Self { field: self.field.clone(), postings, reservation })
    }

    /// Takes over the reservation for the memory that this index shares with `other`.
    pub(super) fn take_over_shared_memory(&self, other: &Self) {
        self.reservation.take_from(&other.reservation, self.estimated_bytes());
    }

    /// Returns the records of `table` in which the field has `value`, in hash order.
    ///
    /// With `after`, it returns only the records that come after that key.
    pub(crate) fn find<'a>(
        &'a self,
        table: &'a PageTable,
        value: &'a str,
        after: Option<&'a [u8]>,
    ) -> impl Iterator<Item = Entry<'a>> {
        let value_hash = KeyHash::of(value.as_bytes());
        let after = after.map(|key| (KeyHash::of(key), key));
        let first_key = after.map_or_else(KeyHash::default, |(hash, _)| hash);
        self.postings
            .range(Posting { value: value_hash, key: first_key }..)
            .take_while(move |posting| posting.value == value_hash)
            .flat_map(|posting| table.with_hash(posting.key))
            .skip_while(move |entry| Some(entry.sort_key()) <= after)
            // Hashes can collide, so the record itself must be checked.
            .filter(move |entry| has_value(&self.field, entry, value))
    }

    fn estimated_bytes(&self) -> u64 {
        self.postings.len() as u64 * BYTES_PER_POSTING
    }
}

fn has_value(field: &Field, entry: &Entry<'_>, wanted: &str) -> bool {
    let mut found = false;
    field.values(&entry.value(), &mut |value| found |= value == wanted);
    found
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;
    use snapsync_common::{Error, NoCache};

    use super::*;
    use crate::testing::{apply, first_version};

    fn table() -> PageTable {
        let records = [
            ("a", r#"{"tag":"x"}"#),
            ("b", r#"{"tag":["x","y"]}"#),
            ("c", r#"{"tag":7.50}"#),
            ("d", r#"{"tag":null}"#),
            ("e", r#"{"tag":"x"}"#),
        ];
        first_version(&records, &[]).table().clone()
    }

    fn unlimited() -> Arc<PagePool> {
        Arc::new(PagePool::new(None))
    }

    fn build(table: &PageTable) -> Index {
        Index::build(&"tag".into(), table, &unlimited()).unwrap()
    }

    fn find(index: &Index, table: &PageTable, value: &str, after: Option<&str>) -> Vec<String> {
        let entries = index.find(table, value, after.map(str::as_bytes));
        entries.map(|entry| String::from_utf8(entry.key.to_vec()).unwrap()).collect()
    }

    #[test]
    fn finds_strings_array_elements_and_numbers_as_written() {
        let table = table();
        let index = build(&table);
        let sorted_keys = |value| {
            let mut keys = find(&index, &table, value, None);
            keys.sort();
            keys
        };
        assert_eq!(sorted_keys("x"), ["a", "b", "e"]);
        assert_eq!(sorted_keys("y"), ["b"]);
        assert_eq!(sorted_keys("7.50"), ["c"]);
        assert!(sorted_keys("7.5").is_empty());
        assert!(sorted_keys("null").is_empty());
    }

    #[test]
    fn a_search_resumes_after_a_key() {
        let table = table();
        let index = build(&table);
        let all = find(&index, &table, "x", None);
        assert_eq!(all.len(), 3);
        for (position, key) in all.iter().enumerate() {
            assert_eq!(find(&index, &table, "x", Some(key)), all[position + 1..]);
        }
    }

    #[test]
    fn an_updated_index_equals_one_that_is_built_from_all_records() {
        let old = table();
        let changes = [
            ("a", None),
            ("b", Some(r#"{"tag":["y","z"]}"#)),
            ("e", Some(r#"{"tag":"x","other":1}"#)),
            ("f", Some(r#"{"tag":"x"}"#)),
        ];
        let new = apply(&old, &changes, &NoCache);
        let changed = changes.map(|(key, _)| KeyHash::of(key.as_bytes()));

        let updated = build(&old).updated(&old, &new, &changed, &unlimited()).unwrap();
        assert_eq!(updated.postings, build(&new).postings);
    }

    #[test]
    fn a_hash_collision_does_not_return_the_wrong_record() {
        let table = table();
        let mut index = build(&table);
        index.postings.insert(Posting { value: KeyHash::of(b"y"), key: KeyHash::of(b"a") });
        assert_eq!(find(&index, &table, "y", None), ["b"]);
    }

    #[test]
    fn an_index_that_does_not_fit_is_refused_and_leaves_nothing_reserved() {
        let pool = Arc::new(PagePool::new(Some(ByteSize::kb(100))));
        let old = table();
        let old_index = Index::build(&"tag".into(), &old, &pool).unwrap();
        assert_eq!(pool.total_bytes(), 5 * BYTES_PER_POSTING);

        // The first index is too large for the limit. For the second, even the list is too large.
        for count in [5000, 500_000] {
            let record = format!(r#"{{"tag":{:?}}}"#, Vec::from_iter(0..count));
            let new = apply(&old, &[("a", Some(&record))], &NoCache);
            let built = Index::build(&"tag".into(), &new, &pool);
            assert!(matches!(built, Err(Error::TooLarge(_))));
            let updated = old_index.updated(&old, &new, &[KeyHash::of(b"a")], &pool);
            assert!(matches!(updated, Err(Error::TooLarge(_))));
            assert_eq!(pool.total_bytes(), 5 * BYTES_PER_POSTING);
        }
    }
}
