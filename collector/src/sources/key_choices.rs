//! Finds the fields that could be a dataset's key, for someone who has not named one.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
};

use indicatif::ProgressBar;
use snapsync_common::{json, runtime::offload};

use super::{Source, SourceReader};
use crate::{
    CollectError, Collection, KeyFields, RecordRules, formats::key_part, quoting::quoted_list,
};

/// How many levels of objects inside a record are searched.
const MAX_DEPTH: usize = 2;

/// Reads `source`, and returns a sentence that lists the fields whose values are unique.
pub async fn describe_key_choices(source: Source) -> Result<String, CollectError> {
    let rules = RecordRules::new(KeyFields::NONE, BTreeMap::new());
    let collection = SourceReader::new(source, rules).collect(&ProgressBar::hidden()).await?;
    Ok(offload(collection.raw_bytes() as usize, move || describe(&collection)).await)
}

fn describe(collection: &Collection) -> String {
    let Some(first_record) = collection.values().next() else {
        return "there are no records".into();
    };
    let mut fields = Vec::new();
    visit_fields(first_record, "", 0, &mut |path, _| fields.push(path.to_owned()));

    // A field drops out at its first value that is repeated, or that cannot be a key.
    let mut candidates: BTreeMap<_, _> =
        fields.iter().map(|field| (field.as_str(), HashSet::new())).collect();
    for (earlier_records, record) in collection.values().enumerate() {
        visit_fields(record, "", 0, &mut |path, value| {
            if let (Some(seen), Some(key)) = (candidates.get_mut(path), as_key(value)) {
                seen.insert(key);
            }
        });
        candidates.retain(|_, seen| seen.len() > earlier_records);
    }

    let has_number_as_name =
        fields.iter().any(|field| field.starts_with(|first: char| first.is_ascii_digit()));
    let advice = if collection.records() == 1 && fields.iter().any(|field| field.contains('.')) {
        "; if the file is one object with a name for each record, set `keyed = true`"
    } else if has_number_as_name {
        "; if the file has no header, set `columns`"
    } else {
        ""
    };
    if candidates.is_empty() {
        let fields = quoted_list(&fields);
        return format!(
            "no column has unique strings or integers, but several of [{fields}] may form the key{advice}"
        );
    }
    let unique = fields.iter().filter(|field| candidates.contains_key(field.as_str()));
    format!("the columns with unique values are [{}]{advice}", quoted_list(unique))
}

/// Calls `visit` with the path and the JSON of each field of `object` that is not itself an object.
fn visit_fields<'a>(
    object: &'a [u8],
    prefix: &str,
    depth: usize,
    visit: &mut dyn FnMut(&str, &'a [u8]),
) {
    for member in json::members(object) {
        let path = format!("{prefix}{}", String::from_utf8_lossy(&member.name()));
        if member.value.starts_with(b"{") && depth < MAX_DEPTH {
            visit_fields(member.value, &format!("{path}."), depth + 1, visit);
        } else {
            visit(&path, member.value);
        }
    }
}

fn as_key(json: &[u8]) -> Option<Cow<'_, str>> {
    key_part(str::from_utf8(json).ok()?).filter(|key| !key.trim().is_empty())
}
