//! Decides whether a collection may be published. All of it is pure.

use std::fmt;

use rayon::prelude::*;
use serde::Deserialize;
use snapsync_common::{Field, format::Controls};

use crate::{Collection, error::Quoted};

/// Smaller datasets halve and double in the ordinary run of things.
const DEFAULT_FROM_RECORDS: u64 = 100;

/// What holds a suspicious collection for a person to look at. Each key replaces its own default.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Guard {
    /// The fewest records. The default is 1.
    pub min_records: u64,
    /// How much the count may fall. By default, it may not halve from 100 records or more.
    pub max_shrink: Option<Percent>,
    /// How much the count may rise. By default, it may not double from 100 records or more.
    pub max_growth: Option<Percent>,
    /// Fields that no record may lack, or have as null or blank.
    pub required: Vec<Field>,
}

impl Default for Guard {
    fn default() -> Self {
        Self { min_records: 1, max_shrink: None, max_growth: None, required: Vec::new() }
    }
}

/// A share, written like `"20%"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Percent(pub(crate) f64);

impl TryFrom<String> for Percent {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
        number.filter(|number| *number >= 0.0).map(Self).ok_or("write a share like \"20%\"")
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

impl Guard {
    /// Why `collection` must not follow a version that has `before` records and `controls`.
    pub(crate) fn objection(
        &self,
        collection: &Collection,
        before: u64,
        controls: &Controls,
    ) -> Option<String> {
        let is_rejected = controls.rejected.contains(&collection.digest());
        (is_rejected.then(|| "this content was rolled back".into()))
            .or_else(|| self.objection_to_size(before, collection.records()))
            .or_else(|| self.required.iter().find_map(|field| lacking(field, collection)))
    }

    fn objection_to_size(&self, before: u64, after: u64) -> Option<String> {
        if after < self.min_records {
            return Some(match after {
                0 => "the source gave no records".into(),
                _ => format!(
                    "the number of records, {after}, is below `min_records` = {}",
                    self.min_records
                ),
            });
        }
        let (verb, name, limit, by_default) = if after < before {
            ("shrink", "max_shrink", self.max_shrink, after * 2 <= before)
        } else {
            ("grow", "max_growth", self.max_growth, after >= before * 2)
        };
        let change = 100.0 * before.abs_diff(after) as f64 / before as f64;
        let rule = match limit {
            Some(limit) if before > 0 && change > limit.0 => format!("`{name}` is {limit}"),
            None if before >= DEFAULT_FROM_RECORDS && by_default => {
                format!("without `{name}`, halving or doubling is held")
            }
            _ => return None,
        };
        Some(format!("it would {verb} from {before} to {after} records, by {change:.1}%; {rule}"))
    }
}

fn lacking(field: &Field, collection: &Collection) -> Option<String> {
    let keys: Vec<_> = collection.all().filter(|r| !field.is_in(r.value)).map(|r| r.key).collect();
    let example = String::from_utf8_lossy(keys.iter().min()?);
    let (field, example, count) = (Quoted(field.as_str()), Quoted(&example), keys.len());
    Some(format!(
        "the required field {field} is missing or blank in {count} of the records, such as {example}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(guard: &Guard, before: u64, after: u64) -> bool {
        guard.objection_to_size(before, after).is_some()
    }

    #[test]
    fn by_default_emptiness_halving_and_doubling_are_held() {
        for (before, after) in [(0, 0), (5, 0), (100, 50), (100, 200)] {
            assert!(holds(&Guard::default(), before, after), "{before} to {after}");
        }
        for (before, after) in [(0, 1000), (99, 1), (99, 1000), (100, 51), (100, 199)] {
            assert!(!holds(&Guard::default(), before, after), "{before} to {after}");
        }
    }

    #[test]
    fn a_set_limit_applies_at_any_size_and_leaves_the_other_defaults() {
        let guard = Guard { max_shrink: Some(Percent(20.0)), ..Guard::default() };
        assert!(!holds(&guard, 10, 8) && holds(&guard, 10, 7) && holds(&guard, 100, 200));
        let guard = Guard { max_growth: Some(Percent(0.0)), min_records: 3, ..Guard::default() };
        assert!(!holds(&guard, 0, 9) && holds(&guard, 9, 10) && holds(&guard, 0, 2));
    }

    #[test]
    fn a_missing_required_field_is_counted_and_shown() {
        let records = [("a", r#"{"n":0}"#), ("b", r#"{"n":" "}"#), ("c", "{}")];
        let guard = Guard { required: vec!["n".into()], ..Guard::default() };
        let why =
            guard.objection(&Collection::from_records(records).unwrap(), 3, &Controls::default());
        assert!(why.unwrap().ends_with("in 2 of the records, such as \"b\""));
    }
}
