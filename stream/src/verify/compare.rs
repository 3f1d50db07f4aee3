//! Whether two documents say the same, whatever the order of their fields and the form of their numbers.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use serde_json::value::RawValue;

use crate::{
    row::{Row, text},
    targets::Held,
};

/// A key on which a target and its source disagree.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The key.
    pub key: String,
    /// How they disagree.
    pub fault: Fault,
    /// The fields that differ, each with its value in the source and in the target.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<String, Values>,
}

/// How a target is wrong about a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// It lacks the key.
    Missing,
    /// It has a key that the source lacks, or has it in the wrong shard.
    Extra,
    /// It has other values.
    Different,
}

/// A field's JSON on each side that has it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Values {
    /// In the source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Box<RawValue>>,
    /// In the target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Box<RawValue>>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<9} {}", format!("{:?}", self.fault).to_lowercase(), self.key)?;
        for (index, (name, Values { source, target })) in self.fields.iter().enumerate() {
            let [source, target] =
                [source, target].map(|value| value.as_ref().map_or("absent", |json| json.get()));
            write!(
                f,
                "{} {name} is {target:.80}, and {source:.80} in the source",
                if index == 0 { ':' } else { ';' }
            )?;
        }
        Ok(())
    }
}

/// A table may have further columns, and its own types for the values.
pub(crate) fn compare(
    key: &str,
    document: Option<&str>,
    held: &[Held],
    is_table: bool,
) -> Option<Difference> {
    let (fault, fields) = match (document, held) {
        (None, []) => return None,
        (Some(_), []) => (Fault::Missing, BTreeMap::new()),
        (Some(document), [Held { json, is_misplaced, .. }]) => {
            match fields(document, json, is_table) {
                fields if !fields.is_empty() => (Fault::Different, fields),
                _ if *is_misplaced => (Fault::Extra, BTreeMap::new()),
                _ => return None,
            }
        }
        _ => (Fault::Extra, BTreeMap::new()),
    };
    Some(Difference { key: key.into(), fault, fields })
}

fn fields(source: &str, target: &str, is_table: bool) -> BTreeMap<String, Values> {
    if source == target {
        return BTreeMap::new();
    }
    let [source, target] =
        [source, target].map(|json| Row::parse(json).unwrap_or_else(|_| Row::of([])));
    let names = source.fields().chain(target.fields().filter(|_| !is_table)).map(|(name, _)| name);
    let differing = names.filter_map(|name| {
        let [ours, theirs] = [&source, &target].map(|row| {
            if is_table {
                row.get(name)
            } else {
                row.fields().find(|field| field.0 == name).map(|(_, json)| json)
            }
        });
        let raw = |json: Option<&str>| RawValue::from_string(json?.into()).ok();
        let is_same =
            ours.zip(theirs).is_some_and(|(ours, theirs)| is_same(ours, theirs, is_table, 0));
        (!is_same).then(|| (name.to_owned(), Values { source: raw(ours), target: raw(theirs) }))
    });
    differing.collect()
}

fn is_same(a: &str, b: &str, is_table: bool, depth: usize) -> bool {
    let within = |a: &RawValue, b: &RawValue| is_same(a.get(), b.get(), false, depth + 1);
    match (a.as_bytes()[0], b.as_bytes()[0]) {
        _ if a == b || depth > 128 => a == b,
        (b'{', b'{') => {
            let [a, b] = [a, b].map(|json| {
                serde_json::from_str::<BTreeMap<String, &RawValue>>(json).unwrap_or_default()
            });
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| within(a, b))
        }
        (b'[', b'[') => {
            let [a, b] =
                [a, b].map(|json| serde_json::from_str::<Vec<&RawValue>>(json).unwrap_or_default());
            a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| within(a, b))
        }
        (b'"', b'"') if is_table => text(a)
            .zip(text(b))
            .is_some_and(|(a, b)| a == b || instant(&a).is_some_and(|a| Some(a) == instant(&b))),
        (b'"', b'"') => text(a) == text(b),
        // MariaDB keeps JSON as text, and a boolean is a number in any table.
        (b'"', _) | (_, b'"') if is_table => text(a).zip(text(b)).is_some_and(|(a, b)| {
            let [a, b] = [a, b].map(|text| RawValue::from_string(text.into()).ok());
            a.zip(b).is_some_and(|(a, b)| within(&a, &b))
        }),
        _ if is_table && matches!([a, b], ["true", "1"] | ["false", "0"]) => true,
        _ => number(a).is_some_and(|a| Some(a) == number(b)),
    }
}

/// A time without the zeros and the zone that only its column's type decides.
fn instant(text: &str) -> Option<jiff::civil::DateTime> {
    text.trim_end_matches('Z').parse().ok().filter(|_| text.len() >= 19)
}

/// The sign, the digits and the power of ten of a number, with no needless zeros.
fn number(json: &str) -> Option<(bool, String, i64)> {
    let (mantissa, exponent) = json.split_once(['e', 'E']).unwrap_or((json, "0"));
    let (whole, fraction) = mantissa
        .trim_start_matches('-')
        .split_once('.')
        .unwrap_or((mantissa.trim_start_matches('-'), ""));
    let digits = Some(format!("{whole}{fraction}"))
        .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    let zeros = digits.len() - digits.trim_end_matches('0').len();
    let power = i64::from(exponent.parse::<i32>().ok()?) + zeros as i64 - fraction.len() as i64;
    Some(match digits.trim_matches('0') {
        "" => (false, String::new(), 0),
        digits => (json.starts_with('-'), digits.into(), power),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differing(source: &str, target: &str, is_table: bool) -> Vec<String> {
        fields(source, target, is_table).into_keys().collect()
    }

    #[test]
    fn form_is_no_difference_and_every_digit_is() {
        let source = r#"{"a":1.50,"b":{"x":[1,"é"],"y":0},"c":12345678901234567890.1,"d":"1"}"#;
        let same =
            r#"{"d":"1","c":123456789012345678901e-1,"b":{"y":-0.0,"x":[1.0,"\u00e9"]},"a":1.5}"#;
        assert_eq!(differing(source, same, false), [""; 0]);
        let other = r#"{"a":15,"b":{"x":["é",1],"y":0},"c":12345678901234567890.2,"d":1,"e":null}"#;
        assert_eq!(differing(source, other, false), ["a", "b", "c", "d", "e"]);
    }

    #[test]
    fn a_table_may_have_more_columns_and_other_types() {
        let source = r#"{"a":true,"b":{"x":1},"c":"2026-01-01T10:00:00","d":"007","e":"x"}"#;
        let target =
            r#"{"A":1,"b":"{\"x\": 1}","c":"2026-01-01T10:00:00.000Z","d":7,"e":"X","f":1}"#;
        assert_eq!(differing(source, target, true), ["d", "e"]);
    }
}
