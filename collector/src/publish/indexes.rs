//! Checks a collection against its indexes. Nodes build them.

use rayon::prelude::*;
use snapsync_common::{DatasetName, Field, KeyHash, Record, format::Indexes};

use crate::{CollectError, Collection, error::Quoted};

/// Refuses a repeat in a unique field, and warns of a field that looks like a typo.
pub(crate) fn check(
    dataset: &DatasetName,
    collection: &Collection,
    indexes: &Indexes,
) -> Result<(), CollectError> {
    for field in
        indexes.all().filter(|field| !collection.all().any(|record| field.is_in(record.value)))
    {
        tracing::warn!(%dataset, "no record has a value in the indexed field {}", Quoted(field.as_str()));
    }
    indexes.unique.iter().try_for_each(|field| check_unique(collection, field))
}

fn check_unique(collection: &Collection, field: &Field) -> Result<(), CollectError> {
    let values = |record: &Record<'_>| {
        let mut values = Vec::new();
        field.values(record.value, &mut |value| values.push(value.into_owned()));
        values
    };
    // Hashes are sorted, not the values, which would take as much memory as the records again.
    let hashes = |(index, record)| {
        values(&record).into_iter().map(move |value| (KeyHash::of(value.as_bytes()), index))
    };
    let mut hashes: Vec<_> = collection.all().enumerate().flat_map_iter(hashes).collect();
    hashes.par_sort_unstable();
    hashes.dedup();
    for [(_, a), (_, b)] in hashes.array_windows().filter(|[a, b]| a.0 == b.0) {
        let records = [a, b].map(|&index| collection.nth(index));
        let [ours, theirs] = records.each_ref().map(values);
        if let Some(value) = ours.iter().find(|value| theirs.contains(value)) {
            let mut keys = records.map(|record| String::from_utf8_lossy(record.key));
            keys.sort();
            return Err(CollectError::Input(format!(
                "the unique field {} is {} in two records, with the keys {} and {}",
                Quoted(field.as_str()),
                Quoted(value),
                Quoted(&keys[0]),
                Quoted(&keys[1]),
            )));
        }
    }
    Ok(())
}
