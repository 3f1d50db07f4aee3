//! The rules that bind every publisher of a dataset. A manifest stores them with the settings.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::{RolloutPlan, settings::is_default};
use crate::Field;

/// How rows become records, and which collections are held. A dataset has these, and so does each
/// of its tables.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    /// The fields whose values form a record's key. A dataset with tables has none.
    #[serde(skip_serializing_if = "is_default")]
    pub key: Vec<String>,
    /// The types of columns, by column name.
    #[serde(skip_serializing_if = "is_default")]
    pub types: BTreeMap<String, CellType>,
    /// The guard. Rules from a config file always have one, which is the default guard if the file
    /// names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guard: Option<Guard>,
    /// The tables of a dataset, by name.
    #[serde(skip_serializing_if = "is_default")]
    pub tables: BTreeMap<String, Rules>,
    /// The fields of a table whose values are keys, each with the table that has those keys.
    #[serde(skip_serializing_if = "is_default")]
    pub references: BTreeMap<Field, String>,
    /// The stages through which new content must go. A table has none of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutPlan>,
}

impl Rules {
    /// Returns false if the rules only remember the key of a `publish` command, or are empty.
    pub fn is_from_config(&self) -> bool {
        self.guard.is_some()
    }

    /// Fails unless the dataset has this table. The message lists those that it has.
    pub fn require_table(&self, table: &str) -> Result<(), String> {
        if self.tables.contains_key(table) {
            return Ok(());
        }
        let names: Vec<_> = self.tables.keys().map(String::as_str).collect();
        Err(format!("the dataset has no such table; it has [{}]", names.join(", ")))
    }
}

/// The JSON type that a column's text is converted to. An empty cell becomes `null`, except in a
/// string column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CellType {
    /// A string with the unchanged text.
    #[default]
    String,
    /// A JSON number with the same digits.
    Number,
    /// `true` or `false`. The text may also be yes or no, or 1 or 0.
    Boolean,
    /// Any JSON value.
    Json,
}

/// The conditions on which a suspicious version is held until a person approves it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Guard {
    /// The minimum number of records. The default is 1.
    pub min_records: u64,
    /// How far the record count may fall. By default, a count of 100 or more may not halve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_shrink: Option<Percent>,
    /// How far the record count may rise. By default, a count of 100 or more may not double.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_growth: Option<Percent>,
    /// The share of the records that one version may change or remove.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_changed: Option<Percent>,
    /// The fields that every record must have, with a value that is neither null nor blank.
    #[serde(skip_serializing_if = "is_default")]
    pub required: Vec<Field>,
    /// Whether a field that most records have must stay, with the same JSON type.
    #[serde(skip_serializing_if = "is_default")]
    pub stable_fields: bool,
    /// A JSON Schema that every record must pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Schema>,
    /// Whether every change is held.
    #[serde(skip_serializing_if = "is_default")]
    pub always_approve: bool,
}

impl Default for Guard {
    fn default() -> Self {
        Self {
            min_records: 1,
            max_shrink: None,
            max_growth: None,
            max_changed: None,
            required: Vec::new(),
            stable_fields: false,
            schema: None,
            always_approve: false,
        }
    }
}

/// A JSON Schema. Its text is stored, so that a publisher without the file can apply it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// The path that the config file gives.
    pub file: String,
    /// The schema. It is empty until the file has been read.
    pub json: String,
}

/// A percentage, written like `"20%"`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Percent(pub f64);

// Parsing refuses NaN, which is the only number that differs from itself.
impl Eq for Percent {}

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

impl From<Percent> for String {
    fn from(percent: Percent) -> Self {
        percent.to_string()
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}
