//! Checks a collection against the dataset's indexes. Nodes build the indexes themselves.

use rayon::prelude::*;
use snapsync_common::{DatasetName, Field, KeyHash, Record, format::Indexes};

use super::{CollectError, Collection};
use crate::quoting::Quoted;

/// Fails if two records have the same value in a unique field.
///
/// It also logs a warning for an indexed field that no record has, because that is probably a typo.
pub(super) fn check(
    dataset: &DatasetName,
    collection: &Collection,
    indexes: &Indexes,
) -> Result<(), CollectError> {
    for field in indexes.all() {
        let is_used = collection.par_records().any(|record| field.is_in(record.value));
        if !is_used {
            let field = Quoted(field.as_str());
            tracing::warn!(%dataset, "no record has a value in the indexed field {field}");
        }
    }
    for field in &indexes.unique {
        check_unique(collection, field)?;
    }
    Ok(())
}

fn check_unique(collection: &Collection, field: &Field) -> Result<(), CollectError> {
    // This sorts the hashes of the values, because a copy of the values could take as much memory
    // as the records do. Each hash is paired with the index of its record.
    let hashes_of = |(index, record)| {
        let values = field_values(field, &record);
        values.into_iter().map(move |value| (KeyHash::of(value.as_bytes()), index))
    };
    let mut hashes: Vec<_> =
        collection.par_records().enumerate().flat_map_iter(hashes_of).collect();
    hashes.par_sort_unstable();
    hashes.dedup();

    for &[(first_hash, first_index), (second_hash, second_index)] in hashes.array_windows() {
        if first_hash != second_hash {
            continue;
        }
        // Different values can have the same hash, so compare the values too.
        let first = collection.nth(first_index);
        let second = collection.nth(second_index);
        let first_values = field_values(field, &first);
        let second_values = field_values(field, &second);
        if let Some(value) = first_values.iter().find(|value| second_values.contains(value)) {
            let mut keys = [first.key, second.key].map(String::from_utf8_lossy);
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

/// Returns the values under which an index on `field` lists `record`.
fn field_values(field: &Field, record: &Record<'_>) -> Vec<String> {
    let mut values = Vec::new();
    field.values(record.value, &mut |value| values.push(value.into_owned()));
    values
}
