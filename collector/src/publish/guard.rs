//! Decides whether a collection may be published or must be held for approval. It does no I/O.

use std::fmt;

use rayon::prelude::*;
use serde::Deserialize;
use snapsync_common::{Field, format::Controls};

use super::Collection;
use crate::quoting::Quoted;

/// The default limits on shrinking and growth apply only to datasets with at least this many
/// records, because it is normal for a smaller dataset to halve or double.
const MIN_RECORDS_FOR_DEFAULT_LIMITS: u64 = 100;

/// The rules that hold a suspicious collection until a person approves it.
///
/// Setting one rule in the config file leaves the defaults of the others in place.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Guard {
    /// The minimum number of records. The default is 1.
    pub min_records: u64,
    /// How far the record count may fall. By default, a count of 100 or more may not halve.
    pub max_shrink: Option<Percent>,
    /// How far the record count may rise. By default, a count of 100 or more may not double.
    pub max_growth: Option<Percent>,
    /// The fields that every record must have, with a value that is neither null nor blank.
    pub required: Vec<Field>,
}

impl Default for Guard {
    fn default() -> Self {
        Self { min_records: 1, max_shrink: None, max_growth: None, required: Vec::new() }
    }
}

/// A percentage, written like `"20%"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Percent(pub(crate) f64);

impl TryFrom<String> for Percent {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        match number {
            Some(number) if number >= 0.0 => Ok(Self(number)),
            _ => Err("write a percentage like \"20%\""),
        }
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

impl Guard {
    /// Returns the reason why `collection` must be held, or `None` if it may be published.
    ///
    /// `old_records` and `controls` describe the version that the collection would replace.
    pub(super) fn violation(
        &self,
        collection: &Collection,
        old_records: u64,
        controls: &Controls,
    ) -> Option<String> {
        if controls.rejected.contains(&collection.digest()) {
            return Some("this content was rolled back".into());
        }
        if let Some(violation) = self.size_violation(old_records, collection.records()) {
            return Some(violation);
        }
        self.required.iter().find_map(|field| required_field_violation(field, collection))
    }

    /// Checks a change of the record count from `before` to `after`.
    fn size_violation(&self, before: u64, after: u64) -> Option<String> {
        if after < self.min_records {
            return Some(match after {
                0 => "the source gave no records".into(),
                _ => format!(
                    "the number of records, {after}, is below `min_records` = {}",
                    self.min_records
                ),
            });
        }
        let is_shrinking = after < before;
        let verb = if is_shrinking { "shrink" } else { "grow" };
        let setting = if is_shrinking { "max_shrink" } else { "max_growth" };
        let limit = if is_shrinking { self.max_shrink } else { self.max_growth };
        let halves_or_doubles = after * 2 <= before || after >= before * 2;
        let percent = 100.0 * before.abs_diff(after) as f64 / before as f64;
        let rule = match limit {
            Some(limit) if before > 0 && percent > limit.0 => format!("`{setting}` is {limit}"),
            None if before >= MIN_RECORDS_FOR_DEFAULT_LIMITS && halves_or_doubles => {
                format!("without `{setting}`, halving or doubling is held")
            }
            _ => return None,
        };
        Some(format!("it would {verb} from {before} to {after} records, by {percent:.1}%; {rule}"))
    }
}

/// Describes the records that have no value in `field`, if there are any.
fn required_field_violation(field: &Field, collection: &Collection) -> Option<String> {
    let keys: Vec<_> = collection
        .par_records()
        .filter(|record| !field.is_in(record.value))
        .map(|record| record.key)
        .collect();
    let example = String::from_utf8_lossy(keys.iter().min()?);
    Some(format!(
        "the required field {} is missing or blank in {} of the records, such as {}",
        Quoted(field.as_str()),
        keys.len(),
        Quoted(&example),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_held(guard: &Guard, before: u64, after: u64) -> bool {
        guard.size_violation(before, after).is_some()
    }

    #[test]
    fn the_default_guard_holds_an_empty_halved_or_doubled_collection() {
        for (before, after) in [(0, 0), (5, 0), (100, 50), (100, 200)] {
            assert!(is_held(&Guard::default(), before, after), "{before} to {after}");
        }
        for (before, after) in [(0, 1000), (99, 1), (99, 1000), (100, 51), (100, 199)] {
            assert!(!is_held(&Guard::default(), before, after), "{before} to {after}");
        }
    }

    #[test]
    fn a_configured_limit_applies_at_any_size_and_keeps_the_other_defaults() {
        let guard = Guard { max_shrink: Some(Percent(20.0)), ..Guard::default() };
        assert!(!is_held(&guard, 10, 8));
        assert!(is_held(&guard, 10, 7));
        assert!(is_held(&guard, 100, 200));

        let guard = Guard { max_growth: Some(Percent(0.0)), min_records: 3, ..Guard::default() };
        assert!(!is_held(&guard, 0, 9));
        assert!(is_held(&guard, 9, 10));
        assert!(is_held(&guard, 0, 2));
    }

    #[test]
    fn a_missing_required_field_is_reported_with_a_count_and_an_example() {
        let records = [("a", r#"{"n":0}"#), ("b", r#"{"n":" "}"#), ("c", "{}")];
        let collection = Collection::from_records(records).unwrap();
        let guard = Guard { required: vec!["n".into()], ..Guard::default() };
        let violation = guard.violation(&collection, 3, &Controls::default()).unwrap();
        assert!(violation.ends_with("in 2 of the records, such as \"b\""));
    }
}
