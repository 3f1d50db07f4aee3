//! Finds records by the value of a field.
//!
//! An index is a persistent ordered set of pairs: the hash of a value, and the hash of a key that has
//! it. Versions share all of it that a change leaves alone, even where half the records have one value.

use imbl::OrdSet;
use rayon::prelude::*;
use snapsync_common::{Field, KeyHash, PageTable, format::Entry, runtime::yield_cpu};

/// What a pair takes, with the slack in the tree's nodes.
const PAIR_BYTES: u64 = 50;

type Pair = (KeyHash, KeyHash);

#[derive(Clone, Debug)]
pub(crate) struct Index {
    pub(crate) field: Field,
    pairs: OrdSet<Pair>,
}

impl Index {
    pub(crate) fn build(field: &Field, table: &PageTable) -> Self {
        let pages: Vec<_> = table.pages().collect();
        let entries = pages.par_iter().with_min_len(16).flat_map_iter(|(_, page)| page.entries());
        let mut pairs: Vec<_> = entries.flat_map_iter(|entry| pairs(field, [entry])).collect();
        // In order, each insert finds its path in the cache.
        pairs.par_sort_unstable();
        Self { field: field.clone(), pairs: pairs.into_iter().inspect(|_| yield_cpu()).collect() }
    }

    /// The index of `new`, given that this is the index of `old`, and that these keys differ.
    pub(crate) fn updated(&self, old: &PageTable, new: &PageTable, changed: &[KeyHash]) -> Self {
        // All records with the key's hash are looked at, because two of them share their pairs.
        let sides =
            |&key: &KeyHash| [old, new].map(|table| pairs(&self.field, table.with_hash(key)));
        let moves: Vec<_> =
            changed.par_iter().with_min_len(256).map(sides).filter(|[a, b]| a != b).collect();
        let mut index = self.clone();
        for [before, after] in moves {
            yield_cpu();
            before.iter().for_each(|pair| _ = index.pairs.remove(pair));
            index.pairs.extend(after);
        }
        index
    }

    /// The records of `table` in which the field has `value`, in hash order, after the key `after`.
    pub(crate) fn find<'a>(
        &'a self,
        table: &'a PageTable,
        value: &'a str,
        after: Option<&'a [u8]>,
    ) -> impl Iterator<Item = Entry<'a>> {
        let (wanted, start) =
            (KeyHash::of(value.as_bytes()), after.map(|key| (KeyHash::of(key), key)));
        // Hashes can collide, so the record has the last word.
        let has_value = move |entry: &Entry<'_>| {
            let mut found = false;
            self.field.values(&entry.value(), &mut |own| found |= own == value);
            found
        };
        (self.pairs.range((wanted, start.map_or_else(KeyHash::default, |(hash, _)| hash))..))
            .take_while(move |(hash, _)| *hash == wanted)
            .flat_map(|(_, key)| table.with_hash(*key))
            .skip_while(move |entry| Some(entry.order()) <= start)
            .filter(has_value)
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> u64 {
        self.pairs.len() as u64 * PAIR_BYTES
    }
}

fn pairs<'a>(field: &Field, entries: impl IntoIterator<Item = Entry<'a>>) -> Vec<Pair> {
    let mut pairs = Vec::new();
    for entry in entries {
        yield_cpu();
        let key = KeyHash::of(entry.key);
        field.values(&entry.value(), &mut |value| pairs.push((KeyHash::of(value.as_bytes()), key)));
    }
    pairs
}
