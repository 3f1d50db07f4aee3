//! The settings that apply to each record.

use std::{collections::BTreeMap, str::FromStr};

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error as _};
use snapsync_common::Record;

/// What makes a record, whatever its source.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordRules {
    /// The fields that make its key.
    pub key: KeyFields,
    pub(crate) types: BTreeMap<String, CellType>,
    pub(crate) limits: Limits,
}

/// The fields whose values, joined with `:`, are a record's key.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "OneOrMany<String>")]
pub struct KeyFields(pub(crate) Vec<String>);

impl TryFrom<OneOrMany<String>> for KeyFields {
    type Error = &'static str;

    fn try_from(fields: OneOrMany<String>) -> Result<Self, Self::Error> {
        let fields = Vec::from(fields);
        if fields.is_empty() || fields.iter().any(String::is_empty) {
            return Err("the key must name a field, or several");
        }
        if (1..fields.len()).any(|index| fields[..index].contains(&fields[index])) {
            return Err("the key names a field twice");
        }
        Ok(Self(fields))
    }
}

impl KeyFields {
    /// The fields, in order.
    pub fn names(&self) -> &[String] {
        &self.0
    }
}

impl FromStr for KeyFields {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        OneOrMany::Many(text.split(',').map(|field| field.trim().into()).collect()).try_into()
    }
}

/// What the cells of a CSV column become. An empty cell is `null`, except in a string column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CellType {
    /// The text as it is.
    #[default]
    String,
    /// A JSON number with the same digits.
    Number,
    /// `true` or `false`, also from yes and no, or 1 and 0.
    Boolean,
    /// Any JSON value.
    Json,
}

/// Sizes past which input is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The longest key.
    #[serde(deserialize_with = "size_up_to::<_, { Record::MAX_KEY as u64 }>")]
    pub key: ByteSize,
    /// The largest record.
    #[serde(deserialize_with = "size_up_to::<_, { 64 << 20 }>")]
    pub record: ByteSize,
    /// The largest size of all keys and values together.
    pub dataset: ByteSize,
}

impl Limits {
    /// How deep JSON may nest. It is what common parsers accept, so clients can read every record.
    pub(crate) const NESTING: usize = 128;
}

impl Default for Limits {
    fn default() -> Self {
        Self { key: ByteSize::kib(1), record: ByteSize::mib(8), dataset: ByteSize::gib(16) }
    }
}

/// A value that may be written alone or as a list.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(crate) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> From<OneOrMany<T>> for Vec<T> {
    fn from(values: OneOrMany<T>) -> Self {
        match values {
            OneOrMany::One(value) => vec![value],
            OneOrMany::Many(values) => values,
        }
    }
}

fn size_up_to<'de, D: Deserializer<'de>, const MOST: u64>(
    deserializer: D,
) -> Result<ByteSize, D::Error> {
    match ByteSize::deserialize(deserializer)? {
        size if size.0 <= MOST => Ok(size),
        _ => Err(D::Error::custom(format!("this limit can be at most {MOST} bytes"))),
    }
}
