//! Finds the records that a new version changes, and the indexes that each of them affects.

use std::borrow::Cow;

use rayon::prelude::*;
use snapsync_common::{Field, IndexSpec, KeyHash, PageTable, ShortHash, runtime::yield_cpu};

use super::{MIN_RECORDS_PER_JOB, Update};

/// An index is built again, instead of updated, if more than one in this many records changed.
const INDEX_REBUILD_DIVISOR: u64 = 4;

/// The keys and the decoded values of the records with one short hash.
type Records<'a> = Vec<(&'a [u8], Vec<u8>)>;

/// Returns the hash of each record that was added, changed or removed between two tables, sorted.
///
/// Returns `None` if there are so many that the indexes should be built again.
pub(in crate::memory) fn changed_records_if_few(
    old: &PageTable,
    new: &PageTable,
    known_keys: Option<&[KeyHash]>,
) -> Option<Vec<ShortHash>> {
    let max_count = (new.records() / INDEX_REBUILD_DIVISOR) as usize;
    let mut hashes: Vec<_> = match known_keys {
        Some(keys) => keys.iter().take(max_count + 1).map(|key| key.short()).collect(),
        None => {
            let changes = new.changes_since(old).take(max_count + 1).inspect(|_| yield_cpu());
            changes.map(|change| KeyHash::of(change.key()).short()).collect()
        }
    };
    if hashes.len() > max_count {
        return None;
    }
    hashes.sort_unstable();
    hashes.dedup();
    Some(hashes)
}

/// Returns, for each of `specs`, those of the changed records that have other values in its fields.
///
/// Most changes affect few indexes, and this reads each record once for all of them.
pub(in crate::memory) fn affected_records(
    specs: &[IndexSpec],
    update: Update<'_>,
) -> Vec<Vec<ShortHash>> {
    let affected_indexes = |&hash: &ShortHash| {
        yield_cpu();
        let [old, new] = [update.old, update.new].map(|table| -> Records<'_> {
            table.with_short_hash(hash).map(|entry| (entry.key, entry.value())).collect()
        });
        let positions =
            (0..specs.len()).filter(move |&position| differ_for(&specs[position], &old, &new));
        positions.map(move |position| (position, hash))
    };
    let changed = update.changed.par_iter().with_min_len(MIN_RECORDS_PER_JOB);
    let pairs: Vec<_> = changed.flat_map_iter(affected_indexes).collect();

    let mut by_index = vec![Vec::new(); specs.len()];
    for (position, hash) in pairs {
        by_index[position].push(hash);
    }
    by_index
}

fn differ_for(spec: &IndexSpec, old: &Records<'_>, new: &Records<'_>) -> bool {
    let has_same_keys = old.iter().map(|(key, _)| key).eq(new.iter().map(|(key, _)| key));
    if !has_same_keys {
        return old.iter().chain(new).any(|(key, _)| spec.covers(key));
    }
    old.iter().zip(new).filter(|((key, _), _)| spec.covers(key)).any(|((_, old), (_, new))| {
        spec.fields.iter().any(|field| values(&field.field, old) != values(&field.field, new))
    })
}

fn values<'a>(field: &Field, record: &'a [u8]) -> Vec<Cow<'a, str>> {
    let mut values = Vec::new();
    field.values(record, &mut |value| values.push(value));
    values
}
