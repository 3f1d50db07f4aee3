//! The `part` of a target: the entries that belong to one of the routes that share it.

use std::{collections::BTreeSet, fmt, num::NonZeroU32};

use serde::{Deserialize, Serialize};

use super::flow::deserialize_values;
use crate::model::Row;

/// The rows whose `column` has one of some values, or lies in a range.
///
/// Markers store it as JSON, so the names of its fields must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Part {
    pub(crate) column: String,
    /// If this is set, the column's remainder is compared instead of its value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    modulo: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "deserialize_values")]
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    values: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    min: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    max: Option<i64>,
}

impl Part {
    pub(super) fn validate(&self) -> Result<(), String> {
        let has_range = self.min.is_some() || self.max.is_some();
        if has_range != self.values.is_empty() {
            return Err("`part` needs either `values`, or `min` and `max`".into());
        }
        let (min, max) = self.range();
        if min > max {
            return Err("in `part`, `min` is above `max`".into());
        }
        let Some(modulo) = self.modulo else { return Ok(()) };
        let is_remainder =
            |text: &String| text.parse::<u32>().is_ok_and(|value| value < modulo.get());
        match self.values.iter().find(|value| !is_remainder(value)) {
            Some(value) => Err(format!("in `part`, {value} is no remainder of {modulo}")),
            None => Ok(()),
        }
    }

    /// Returns true if the JSON object `document` belongs to this part.
    pub(crate) fn contains(&self, document: &str) -> bool {
        let Ok(row) = Row::parse(document) else { return false };
        let Ok(Some(value)) = row.text(&self.column) else { return false };
        match (self.modulo, value.parse::<i128>()) {
            (None, _) => self.has_value(&value),
            (Some(modulo), Ok(number)) => {
                self.has_value(&number.rem_euclid(modulo.get().into()).to_string())
            }
            (Some(_), Err(_)) => false,
        }
    }

    fn has_value(&self, value: &str) -> bool {
        if !self.values.is_empty() {
            return self.values.contains(value);
        }
        let (min, max) = self.range();
        value.parse().is_ok_and(|number| (min..=max).contains(&number))
    }

    fn range(&self) -> (i128, i128) {
        (self.min.map_or(i128::MIN, i128::from), self.max.map_or(i128::MAX, i128::from))
    }

    /// Returns true unless the two parts are sure to have no row in common. `None` stands for the
    /// whole target.
    pub(crate) fn may_overlap(first: Option<&Self>, second: Option<&Self>) -> bool {
        let (Some(first), Some(second)) = (first, second) else { return true };
        if !first.column.eq_ignore_ascii_case(&second.column) || first.modulo != second.modulo {
            return true;
        }
        if first.values.is_empty() && second.values.is_empty() {
            let (first_min, first_max) = first.range();
            let (second_min, second_max) = second.range();
            return first_min <= second_max && second_min <= first_max;
        }
        first.values.iter().any(|value| second.has_value(value))
            || second.values.iter().any(|value| first.has_value(value))
    }
}

/// Describes the part. The text is part of a route's identity, so it must not change.
impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.column)?;
        if let Some(modulo) = self.modulo {
            write!(f, " % {modulo}")?;
        }
        if !self.values.is_empty() {
            let values: Vec<_> = self.values.iter().map(String::as_str).collect();
            write!(f, " in ({})", values.join(", "))?;
        }
        if let Some(min) = self.min {
            write!(f, " from {min}")?;
        }
        if let Some(max) = self.max {
            write!(f, " up to {max}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(settings: &str) -> Part {
        toml::from_str(&format!("column = 'id'\n{}", settings.replace("; ", "\n"))).unwrap()
    }

    #[test]
    fn a_part_has_listed_values_remainders_or_a_range() {
        let members = |settings| {
            let ids = ["-1", "3", r#""7""#, "10", r#""eu""#, "null"];
            let is_member = |id: &&str| part(settings).contains(&format!(r#"{{"id":{id}}}"#));
            ids.into_iter().filter(is_member).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(members("values = [3, 'eu']"), r#"3 "eu""#);
        assert_eq!(members("modulo = 4; values = [3]"), r#"-1 3 "7""#);
        assert_eq!(members("min = 3; max = 7"), r#"3 "7""#);
    }

    #[test]
    fn only_parts_with_the_same_rule_can_be_told_apart() {
        for (first, second, may_overlap) in [
            ("modulo = 2; values = [0]", "modulo = 2; values = [1]", false),
            ("modulo = 2; values = [0]", "modulo = 4; values = [1]", true),
            ("max = 9", "min = 10", false),
            ("max = 10", "min = 10", true),
            ("min = 10", "values = [9, 'eu']", false),
            ("min = 10", "values = [11]", true),
        ] {
            let found = Part::may_overlap(Some(&part(first)), Some(&part(second)));
            assert_eq!(found, may_overlap, "{first} and {second}");
        }
    }
}
