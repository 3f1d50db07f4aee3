//! The settings that turn a source's row into a record: its key, its column types and its limits.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Deserializer, de::Error as _};
use snapsync_common::{
    config::one_or_many,
    format::{CellType, Rules},
};

use crate::Limits;

/// The settings that turn a row into a record. They apply to every kind of source.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordRules {
    /// The fields that form the record's key.
    pub key: KeyFields,
    /// The types of columns, by column name.
    pub(crate) types: BTreeMap<String, CellType>,
    pub(crate) limits: Limits,
}

impl RecordRules {
    /// Creates rules with the default limits.
    pub fn new(key: KeyFields, types: BTreeMap<String, CellType>) -> Self {
        Self { key, types, limits: Limits::default() }
    }

    /// Returns the key and the types as a manifest stores them.
    pub(crate) fn to_stored(&self) -> Rules {
        Rules { key: self.key.0.clone(), types: self.types.clone(), ..Rules::default() }
    }
}

/// The fields whose values, joined with `:`, are a record's key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyFields(pub(crate) Vec<String>);

impl KeyFields {
    /// No field at all, which gives every record an empty key. Such records cannot be published.
    pub(crate) const NONE: Self = Self(Vec::new());

    /// Validates the names of the fields.
    pub fn new(fields: Vec<String>) -> Result<Self, &'static str> {
        if fields.is_empty() || fields.iter().any(String::is_empty) {
            return Err("the key must name a field, or several");
        }
        for (index, field) in fields.iter().enumerate() {
            if fields[..index].contains(field) {
                return Err("the key names a field twice");
            }
        }
        Ok(Self(fields))
    }

    /// Returns the names of the fields, in order.
    pub fn names(&self) -> &[String] {
        &self.0
    }
}

/// Reads the form that the config file uses: one name, or a list of names.
impl<'de> Deserialize<'de> for KeyFields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = one_or_many(deserializer)?;
        Self::new(fields).map_err(D::Error::custom)
    }
}

/// Parses the form that the command line uses: names that are separated by commas.
impl FromStr for KeyFields {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::new(text.split(',').map(|field| field.trim().into()).collect())
    }
}
