//! What each manifest passes on to the next, so that a command needs no config file to respect it.

use serde::{Deserialize, Serialize};

use crate::{Digest, Field};

/// What operators have decided about a dataset. Nodes report it, so it outlives Redis.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Controls {
    /// Whether collections are turned away.
    pub paused: bool,
    /// Whether the version is a tombstone: it has no records, and nodes answer 404.
    pub deleted: bool,
    /// The contents that were rolled back, oldest first.
    pub rejected: Vec<Digest>,
    /// The route or migration that feeds the dataset. Other publishers are refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

impl Controls {
    /// Takes note that the content with `digest` is being published on purpose.
    pub fn mark_published(&mut self, digest: Digest) {
        self.deleted = false;
        self.rejected.retain(|rejected| *rejected != digest);
    }
}

/// What the config file says about a dataset, where that outlasts one collection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Which earlier versions stay in the store.
    pub keep: Retention,
    /// Where a plain copy is kept.
    pub mirror: Option<Mirror>,
    /// What nodes find records by, beside the key.
    pub indexes: Indexes,
}

/// The fields that nodes index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Indexes {
    /// Fields whose values may repeat.
    pub fields: Vec<Field>,
    /// Fields in which no two records have the same value.
    pub unique: Vec<Field>,
}

impl Indexes {
    /// Sorts the fields, so that their order is no change. One that is in both lists is unique.
    pub fn new(mut fields: Vec<Field>, mut unique: Vec<Field>) -> Result<Self, &'static str> {
        for list in [&mut fields, &mut unique] {
            list.sort();
            list.dedup();
        }
        fields.retain(|field| !unique.contains(field));
        let indexes = Self { fields, unique };
        if indexes.all().count() > 32 || indexes.all().any(|field| field.as_str().is_empty()) {
            return Err("an index must name a field, and a dataset may have 32 of them");
        }
        Ok(indexes)
    }

    /// The fields of both kinds.
    pub fn all(&self) -> impl Iterator<Item = &Field> {
        self.fields.iter().chain(&self.unique)
    }
}

/// A version stays while either field covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// How many of the newest contents stay.
    pub versions: u32,
    /// How long a version stays after it was replaced.
    pub seconds: u64,
}

impl Retention {
    /// The most versions that stay, whatever the settings say.
    pub const MAX_VERSIONS: u32 = 1000;
}

impl Default for Retention {
    fn default() -> Self {
        Self { versions: 10, seconds: 0 }
    }
}

/// A Redis key that holds the head's records for any client to read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mirror {
    /// A hash of each record's key to its JSON.
    Hash(String),
    /// A ZSET with one JSON member per record, scored by version.
    Zset(String),
}

impl Mirror {
    /// The Redis key.
    pub fn key(&self) -> &str {
        match self {
            Self::Hash(key) | Self::Zset(key) => key,
        }
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
