//! Finds records by the value of a field.
//!
//! An index is a persistent ordered set. Each member pairs the hash of a value with the hash of a
//! key whose record has that value. Two versions share every part of the set that did not change.
//! This is true even if half the records have the same value, because there is no list per value.

use imbl::OrdSet;
use rayon::prelude::*;
use snapsync_common::{Field, KeyHash, PageTable, format::Entry, runtime::yield_cpu};

/// The memory that one posting takes, including the unused space in the tree's nodes.
const BYTES_PER_POSTING: u64 = 50;
/// The fewest pages that one rayon job reads when an index is built.
const MIN_PAGES_PER_JOB: usize = 16;
/// The fewest changed keys that one rayon job reads when an index is updated.
const MIN_KEYS_PER_JOB: usize = 256;

/// One member of an index. It says that the record with this key has this value in the field.
///
/// Postings sort by value first, so the keys for one value are next to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Posting {
    value: KeyHash,
    key: KeyHash,
}

/// The postings of one key, before and after a change.
struct PostingChange {
    before: Vec<Posting>,
    after: Vec<Posting>,
}

/// The index on one field of one version.
#[derive(Clone, Debug)]
pub(crate) struct Index {
    pub(super) field: Field,
    postings: OrdSet<Posting>,
}

impl Index {
    /// Indexes every record of `table`.
    pub(super) fn build(field: &Field, table: &PageTable) -> Self {
        let pages: Vec<_> = table.pages().collect();
        let mut sorted: Vec<_> = pages
            .par_iter()
            .with_min_len(MIN_PAGES_PER_JOB)
            .flat_map_iter(|(_, page)| page.entries())
            .flat_map_iter(|entry| postings_of(field, [entry]))
            .collect();
        // Sorted inserts are faster, because each one finds its path through the tree in the CPU
        // cache.
        sorted.par_sort_unstable();

        let mut postings = OrdSet::new();
        for posting in sorted {
            yield_cpu();
            postings.insert(posting);
        }
        Self { field: field.clone(), postings }
    }

    /// Returns the index of `new`. `self` must be the index of `old`, and `changed` must list the
    /// keys in which the two tables differ.
    pub(super) fn updated(&self, old: &PageTable, new: &PageTable, changed: &[KeyHash]) -> Self {
        // This reads every record with the key's hash. Two keys with the same hash can share a
        // posting, which must stay if only one of them loses the value.
        let change_of = |&key: &KeyHash| PostingChange {
            before: postings_of(&self.field, old.with_hash(key)),
            after: postings_of(&self.field, new.with_hash(key)),
        };
        let changes: Vec<_> = changed
            .par_iter()
            .with_min_len(MIN_KEYS_PER_JOB)
            .map(change_of)
            .filter(|change| change.before != change.after)
            .collect();

        let mut index = self.clone();
        for change in changes {
            yield_cpu();
            for posting in &change.before {
                index.postings.remove(posting);
            }
            index.postings.extend(change.after);
        }
        index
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

    pub(super) fn estimated_bytes(&self) -> u64 {
        self.postings.len() as u64 * BYTES_PER_POSTING
    }
}

fn has_value(field: &Field, entry: &Entry<'_>, wanted: &str) -> bool {
    let mut found = false;
    field.values(&entry.value(), &mut |value| found |= value == wanted);
    found
}

/// Returns one posting for each value that `field` has in each of `entries`.
fn postings_of<'a>(field: &Field, entries: impl IntoIterator<Item = Entry<'a>>) -> Vec<Posting> {
    let mut postings = Vec::new();
    for entry in entries {
        yield_cpu();
        let key = KeyHash::of(entry.key);
        field.values(&entry.value(), &mut |value| {
            postings.push(Posting { value: KeyHash::of(value.as_bytes()), key });
        });
    }
    postings
}

#[cfg(test)]
mod tests {
    use snapsync_common::NoCache;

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

    fn build(table: &PageTable) -> Index {
        Index::build(&"tag".into(), table)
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

        let updated = build(&old).updated(&old, &new, &changed);
        assert_eq!(updated.postings, build(&new).postings);
    }

    #[test]
    fn a_hash_collision_does_not_return_the_wrong_record() {
        let table = table();
        let mut index = build(&table);
        index.postings.insert(Posting { value: KeyHash::of(b"y"), key: KeyHash::of(b"a") });
        assert_eq!(find(&index, &table, "y", None), ["b"]);
    }
}
