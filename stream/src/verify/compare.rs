//! Compares two JSON documents by their meaning.
//!
//! The order of fields and the notation of numbers do not matter, so `1.0` equals `1`.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use serde_json::value::RawValue;

use crate::{
    model::{JSON_NULL, Row, json_to_text, lists_column},
    targets::TargetRow,
};

/// Values that are nested deeper than this are compared as text, which limits the recursion.
const MAX_DEPTH: usize = 128;
/// A printed difference shows at most this many characters of each value.
const MAX_DISPLAYED_CHARS: usize = 80;
/// The length of the shortest text that has both a date and a time with seconds.
const MIN_DATETIME_LEN: usize = "2026-01-01T10:00:00".len();

/// A key on which a target and its origin disagree.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The key.
    pub key: String,
    /// How the target differs from the origin.
    #[serde(rename = "fault")]
    pub kind: DifferenceKind,
    /// The fields that differ, each with its value in the origin and in the target.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, FieldValues>,
}

/// How a target differs from its origin for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DifferenceKind {
    /// The target lacks the key.
    Missing,
    /// The target has a key that the origin lacks, or has the key in the wrong shard.
    Extra,
    /// The target has different values.
    Different,
}

/// The JSON value of one field on each side.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FieldValues {
    /// The value in the origin, if the origin has the field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Box<RawValue>>,
    /// The value in the target, if the target has the field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Box<RawValue>>,
}

impl Difference {
    /// Hides the values of the fields in `omitted`, which a target may have from earlier times.
    pub(super) fn hide_values(&mut self, omitted: &[String]) {
        for (name, values) in &mut self.fields {
            if lists_column(omitted, name) {
                *values = FieldValues { source: None, target: parse_json(r#""(omitted)""#) };
            }
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            DifferenceKind::Missing => "missing",
            DifferenceKind::Extra => "extra",
            DifferenceKind::Different => "different",
        };
        write!(f, "{kind:<9} {}", self.key)?;
        for (index, (name, values)) in self.fields.iter().enumerate() {
            let separator = if index == 0 { ':' } else { ';' };
            let source = values.source.as_deref().map_or("absent", RawValue::get);
            let target = values.target.as_deref().map_or("absent", RawValue::get);
            write!(f, "{separator} {name} is {target:.MAX_DISPLAYED_CHARS$}")?;
            write!(f, ", and {source:.MAX_DISPLAYED_CHARS$} in the source")?;
        }
        Ok(())
    }
}

/// How closely a target keeps the documents that are written to it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Storage<'a> {
    /// A document keeps its fields and their types.
    Exact,
    /// The target is an SQL table. It may have additional columns, and may store a value in another
    /// type, unless the value's column is one of `exact_columns`.
    Table { exact_columns: &'a [String] },
}

impl Storage<'_> {
    fn converts_type_of(self, column: &str) -> bool {
        matches!(self, Self::Table { exact_columns } if !lists_column(exact_columns, column))
    }
}

/// Compares the origin's `document` for `key` with the rows that the target has for it. Returns
/// `None` if they agree.
pub(crate) fn compare(
    key: &str,
    document: Option<&str>,
    existing: &[TargetRow],
    storage: Storage<'_>,
) -> Option<Difference> {
    let mut fields = BTreeMap::new();
    let kind = match (document, existing) {
        (None, []) => return None,
        (Some(_), []) => DifferenceKind::Missing,
        (Some(document), [row]) => {
            fields = differing_fields(document, &row.json, storage);
            if !fields.is_empty() {
                DifferenceKind::Different
            } else if row.is_misplaced {
                DifferenceKind::Extra
            } else {
                return None;
            }
        }
        // The origin lacks the key, or the target has it in several shards.
        _ => DifferenceKind::Extra,
    };
    Some(Difference { key: key.into(), kind, fields })
}

/// Returns the top-level fields in which two documents differ.
fn differing_fields(
    source: &str,
    target: &str,
    storage: Storage<'_>,
) -> BTreeMap<String, FieldValues> {
    let mut differing = BTreeMap::new();
    if source == target {
        return differing;
    }
    let parse_or_empty = |json| Row::parse(json).unwrap_or_else(|_| Row::from_fields([]));
    let source = parse_or_empty(source);
    let target = parse_or_empty(target);
    let is_table = matches!(storage, Storage::Table { .. });
    // An SQL table may have additional columns, so only the origin's fields are compared with it.
    let target_fields = target.fields().filter(|_| !is_table);
    for (name, _) in source.fields().chain(target_fields) {
        let source_value = field_value(&source, name, is_table);
        let target_value = field_value(&target, name, is_table);
        let converts_types = storage.converts_type_of(name);
        let is_equal = match (source_value, target_value) {
            (Some(source), Some(target)) => values_equal(source, target, converts_types, 0),
            _ => false,
        };
        if !is_equal {
            let values = FieldValues {
                source: source_value.and_then(parse_json),
                target: target_value.and_then(parse_json),
            };
            differing.insert(name.to_owned(), values);
        }
    }
    differing
}

/// Returns the JSON of a field. The names of SQL columns are compared without regard to case.
fn field_value<'a>(row: &'a Row, name: &str, ignore_case: bool) -> Option<&'a str> {
    if ignore_case {
        return row.get(name);
    }
    row.fields().find(|(field, _)| *field == name).map(|(_, json)| json)
}

/// Returns `text` as a JSON value, or `None` if it is not valid JSON.
fn parse_json(text: impl Into<String>) -> Option<Box<RawValue>> {
    RawValue::from_string(text.into()).ok()
}

/// Returns true if two JSON values have the same meaning.
fn values_equal(source: &str, target: &str, converts_types: bool, depth: usize) -> bool {
    if source == target {
        return true;
    }
    if depth > MAX_DEPTH {
        return false;
    }
    if source == JSON_NULL || target == JSON_NULL {
        // A text column stores the JSON value null as a word.
        return converts_types && (source == r#""null""# || target == r#""null""#);
    }
    // The first byte of a JSON value shows its type.
    match (source.as_bytes()[0], target.as_bytes()[0]) {
        (b'{', b'{') => objects_equal(source, target, depth),
        (b'[', b'[') => arrays_equal(source, target, depth),
        (b'"', b'"') if converts_types => strings_or_datetimes_equal(source, target),
        (b'"', b'"') => json_to_text(source) == json_to_text(target),
        // MariaDB stores JSON as text, so a string may contain the other value.
        (b'"', _) | (_, b'"') if converts_types => equal_without_quotes(source, target, depth),
        // Every SQL table stores a boolean as a number.
        _ if converts_types && matches!((source, target), ("true", "1") | ("false", "0")) => true,
        _ => numbers_equal(source, target),
    }
}

/// Compares values inside a field. A table converts only whole columns, so the types must match.
fn nested_values_equal(source: &RawValue, target: &RawValue, parent_depth: usize) -> bool {
    values_equal(source.get(), target.get(), false, parent_depth + 1)
}

fn objects_equal(source: &str, target: &str, depth: usize) -> bool {
    let source: BTreeMap<String, &RawValue> = serde_json::from_str(source).unwrap_or_default();
    let target: BTreeMap<String, &RawValue> = serde_json::from_str(target).unwrap_or_default();
    let mut pairs = source.values().zip(target.values());
    source.keys().eq(target.keys())
        && pairs.all(|(source, target)| nested_values_equal(source, target, depth))
}

fn arrays_equal(source: &str, target: &str, depth: usize) -> bool {
    let source: Vec<&RawValue> = serde_json::from_str(source).unwrap_or_default();
    let target: Vec<&RawValue> = serde_json::from_str(target).unwrap_or_default();
    let mut pairs = source.iter().zip(&target);
    source.len() == target.len()
        && pairs.all(|(source, target)| nested_values_equal(source, target, depth))
}

/// Returns true if two JSON strings have the same text, or name the same date and time.
fn strings_or_datetimes_equal(source: &str, target: &str) -> bool {
    let Some(source) = json_to_text(source) else { return false };
    let Some(target) = json_to_text(target) else { return false };
    source == target
        || parse_datetime(&source).is_some_and(|source| parse_datetime(&target) == Some(source))
}

/// Compares a string with a value of another type, by parsing the string's text as JSON.
fn equal_without_quotes(source: &str, target: &str, depth: usize) -> bool {
    let Some(source) = json_to_text(source).and_then(parse_json) else { return false };
    let Some(target) = json_to_text(target).and_then(parse_json) else { return false };
    nested_values_equal(&source, &target, depth)
}

/// Parses a date and time. Trailing zeros and the zone UTC are ignored, because they depend only on
/// the type of the column.
fn parse_datetime(text: &str) -> Option<jiff::civil::DateTime> {
    if text.len() < MIN_DATETIME_LEN {
        return None;
    }
    let in_utc = text.trim_end_matches('Z').trim_end_matches("+00:00");
    // The parser would drop any other offset, which is part of the value.
    let has_offset = in_utc.get(MIN_DATETIME_LEN..)?.contains(['+', '-', '[']);
    in_utc.parse().ok().filter(|_| !has_offset)
}

/// Returns true if both values are numbers, and exactly equal.
fn numbers_equal(source: &str, target: &str) -> bool {
    NormalizedNumber::parse(source)
        .is_some_and(|source| NormalizedNumber::parse(target) == Some(source))
}

/// A number of any precision, in a form that is the same for all its notations. Its magnitude is
/// `digits` times ten to the power of `exponent`. The default value is zero.
#[derive(Default, PartialEq)]
struct NormalizedNumber {
    is_negative: bool,
    /// The digits, without leading or trailing zeros.
    digits: String,
    exponent: i64,
}

impl NormalizedNumber {
    /// Parses a JSON value. Returns `None` if it is not a number.
    fn parse(json: &str) -> Option<Self> {
        let (mantissa, exponent) = json.split_once(['e', 'E']).unwrap_or((json, "0"));
        let unsigned = mantissa.trim_start_matches('-');
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = format!("{whole}{fraction}");
        if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let exponent: i32 = exponent.parse().ok()?;
        let significant_digits = digits.trim_matches('0');
        if significant_digits.is_empty() {
            return Some(Self::default());
        }
        let trailing_zeros = digits.len() - digits.trim_end_matches('0').len();
        Some(Self {
            is_negative: json.starts_with('-'),
            digits: significant_digits.into(),
            exponent: i64::from(exponent) + trailing_zeros as i64 - fraction.len() as i64,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: Storage<'_> = Storage::Table { exact_columns: &[] };

    fn differing_names(source: &str, target: &str, storage: Storage<'_>) -> Vec<String> {
        differing_fields(source, target, storage).into_keys().collect()
    }

    #[test]
    fn notation_and_field_order_are_ignored_but_every_digit_counts() {
        let source = r#"{"a":1.50,"b":{"x":[1,"é"],"y":0},"c":12345678901234567890.1,"d":"1"}"#;
        let same =
            r#"{"d":"1","c":123456789012345678901e-1,"b":{"y":-0.0,"x":[1.0,"\u00e9"]},"a":1.5}"#;
        assert_eq!(differing_names(source, same, Storage::Exact), [""; 0]);
        let other = r#"{"a":15,"b":{"x":["é",1],"y":0},"c":12345678901234567890.2,"d":1,"e":null}"#;
        assert_eq!(differing_names(source, other, Storage::Exact), ["a", "b", "c", "d", "e"]);
    }

    #[test]
    fn a_table_may_have_more_columns_and_other_types() {
        let source = r#"{"a":true,"b":{"x":1},"c":"2026-01-01T10:00:00","d":"007","e":"x"}"#;
        let target =
            r#"{"A":1,"b":"{\"x\": 1}","c":"2026-01-01T10:00:00.000Z","d":7,"e":"X","f":1}"#;
        assert_eq!(differing_names(source, target, TABLE), ["d", "e"]);
    }

    #[test]
    fn times_with_different_offsets_differ() {
        let source = r#"{"a":"2026-01-01T10:00:00+02:00","b":"2026-01-01T10:00:00+00:00"}"#;
        let target = r#"{"a":"2026-01-01T10:00:00+08:00","b":"2026-01-01T10:00:00"}"#;
        assert_eq!(differing_names(source, target, TABLE), ["a"]);
    }
}
