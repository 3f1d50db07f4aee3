//! Checks a collection against the dataset's indexes. Nodes build the indexes themselves.

use std::collections::BTreeSet;

use rayon::prelude::*;
use serde_json::value::RawValue;
use snapsync_common::{
    DatasetName, Field, IndexKind, IndexSpec, KeyHash, LoadedVersion, Record, format::Indexes,
};

use super::{CollectError, Collection};
use crate::{formats::object_fields, quoting::Quoted};

/// Fails if a record does not fit an index, if two have the same value in a unique one, or if the
/// records spell an indexed field in another letter case.
///
/// Any other indexed field without a value only causes a warning, because it may be optional.
pub(super) fn check(
    dataset: &DatasetName,
    collection: &Collection,
    indexes: &Indexes,
) -> Result<(), CollectError> {
    let fields = indexes.all().iter().flat_map(|spec| &spec.fields).map(|field| &field.field);
    for field in BTreeSet::from_iter(fields) {
        let is_used = collection.par_records().any(|record| field.is_in(record.value));
        if !is_used {
            check_letter_case(collection, field)?;
            let field = Quoted(field.as_str());
            tracing::warn!(%dataset, "no record has a value in the indexed field {field}");
        }
    }
    for spec in indexes.all() {
        check_fit(collection, spec)?;
    }
    for spec in indexes.unique() {
        check_unique(collection, spec)?;
    }
    Ok(())
}

/// Returns those of `indexes` that a rollback to `target` can keep.
///
/// An index that was added later has never checked those records. A unique one becomes a plain one,
/// and one that they do not fit is dropped, because it would silently leave records out.
pub(super) fn for_earlier_version(
    dataset: &DatasetName,
    indexes: &Indexes,
    target: &LoadedVersion,
) -> Indexes {
    let adapt = |spec: &IndexSpec| {
        if target.manifest().settings.indexes.all().contains(spec) {
            return Some(spec.clone());
        }
        let mut entries = target.table().entries_after(None);
        if spec.exact_field().is_none()
            && let Some(cause) = entries.find_map(|entry| spec.check(&entry.value()).err())
        {
            tracing::warn!(%dataset, "this drops the index on {:?}: {cause}", spec.name());
            return None;
        }
        let kind = if spec.kind == IndexKind::Unique { IndexKind::Plain } else { spec.kind };
        Some(IndexSpec { kind, ..spec.clone() })
    };
    indexes.all().iter().filter_map(adapt).collect()
}

/// Fails if the index cannot list some record. The message names the lowest such key.
fn check_fit(collection: &Collection, spec: &IndexSpec) -> Result<(), CollectError> {
    if spec.exact_field().is_some() {
        return Ok(());
    }
    let misfit = |record: Record<'_>| Some((record.key.to_vec(), spec.check(record.value).err()?));
    let Some((key, cause)) = collection.par_records().filter_map(misfit).min() else {
        return Ok(());
    };
    Err(CollectError::Input(format!(
        "the record with the key {} does not fit the index on {}: {cause}",
        Quoted(&String::from_utf8_lossy(&key)),
        Quoted(&spec.name()),
    )))
}

/// Fails if no record has `field`, and some have it in another letter case.
fn check_letter_case(collection: &Collection, field: &Field) -> Result<(), CollectError> {
    let lowercase_path = field.as_str().to_lowercase();
    let spellings_in = |record: Record<'_>| match serde_json::from_slice(record.value) {
        Ok(object) => spellings(object, &lowercase_path),
        Err(_) => Vec::new(),
    };
    let add = |mut found: BTreeSet<String>, record| {
        found.extend(spellings_in(record));
        found
    };
    let found: BTreeSet<String> =
        collection.par_records().fold(BTreeSet::new, add).flatten_iter().collect();
    match found.first() {
        Some(spelling) if !found.contains(field.as_str()) => Err(CollectError::Input(format!(
            "no record has the indexed field {}: spell it {}, as the records do",
            Quoted(field.as_str()),
            Quoted(spelling),
        ))),
        _ => Ok(()),
    }
}

/// Returns each path in `json` that equals `lowercase_path` except for its letter case.
fn spellings(json: &RawValue, lowercase_path: &str) -> Vec<String> {
    if json.get().starts_with('[') {
        let elements: Vec<&RawValue> = serde_json::from_str(json.get()).unwrap_or_default();
        return elements.iter().flat_map(|element| spellings(element, lowercase_path)).collect();
    }
    let mut found = Vec::new();
    for (name, value) in object_fields(json).unwrap_or_default() {
        let Some(rest) = lowercase_path.strip_prefix(&name.to_lowercase()) else { continue };
        if rest.is_empty() {
            found.push(name);
        } else if let Some(inner_path) = rest.strip_prefix('.') {
            let inner_spellings = spellings(value, inner_path);
            found.extend(inner_spellings.iter().map(|inner| format!("{name}.{inner}")));
        }
    }
    found
}

fn check_unique(collection: &Collection, spec: &IndexSpec) -> Result<(), CollectError> {
    // This sorts the hashes of the values, because a copy of the values could take as much memory
    // as the records do. Each hash is paired with the index of its record.
    let hashes_of = |(index, record): (usize, Record<'_>)| {
        let values = spec.unique_values(record.value);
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
        let first_values = spec.unique_values(first.value);
        let second_values = spec.unique_values(second.value);
        if let Some(value) = first_values.iter().find(|value| second_values.contains(value)) {
            let mut keys = [first.key, second.key].map(String::from_utf8_lossy);
            keys.sort();
            return Err(CollectError::Input(format!(
                "the unique field {} is {} in two records, with the keys {} and {}",
                Quoted(&spec.name()),
                Quoted(value),
                Quoted(&keys[0]),
                Quoted(&keys[1]),
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_case(records: &[&str], field: &str) -> Result<(), String> {
        let keyed = records.iter().enumerate().map(|(index, json)| (index.to_string(), json));
        let collection = Collection::from_records(keyed).unwrap();
        check_letter_case(&collection, &field.into()).map_err(|error| error.to_string())
    }

    #[test]
    fn another_letter_case_is_found_along_a_whole_path() {
        let record = r#"{"Shops":[{"Ort":"x"}],"A.b":1,"Été":2}"#;
        for (field, spelling) in [("shops.ort", "Shops.Ort"), ("a.B", "A.b"), ("été", "Été")] {
            let message = check_case(&["{}", record], field).unwrap_err();
            assert!(message.contains(&format!("spell it \"{spelling}\"")), "{message}");
        }
        assert_eq!(check_case(&[record], "ort"), Ok(()));
    }

    #[test]
    fn a_blank_field_with_the_right_spelling_is_accepted() {
        assert_eq!(check_case(&[r#"{"region":null}"#, r#"{"Region":"x"}"#], "region"), Ok(()));
    }
}
