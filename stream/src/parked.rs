//! Changes that cannot be delivered as they are. They wait for a person, and block nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use snapsync_common::{Timestamp, format::Document};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Host,
    config::Name,
    error::Result,
    ledger::{Ledger, Part},
    work::Work,
};

/// The most changes that one stream parks, and the most bytes.
const CAPACITY: (usize, usize) = (10_000, 32 << 20);

/// A parked change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parked {
    /// Its route. A message that cannot be read has none.
    pub route: Option<Name>,
    /// Its key, if it came so far as to have one.
    pub key: Option<String>,
    /// Why it is parked.
    pub cause: String,
    /// Since when.
    pub time: Timestamp,
    pub(crate) change: Cargo,
}

/// What is tried again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cargo {
    Message(String),
    /// A change with no usable key. The rows are JSON.
    Row {
        table: Arc<str>,
        before: Option<String>,
        after: Option<String>,
    },
    Work(Work),
}

impl Document for Parked {
    const NAME: &str = "parked change";
}

impl Part for Parked {
    const PART: &str = "parked";
}

impl Parked {
    /// The changes that `stream` has parked, by their ids.
    pub async fn list(host: &Host, stream: &Name) -> Result<BTreeMap<String, Self>> {
        Ledger::of_stream(host, stream).read().await
    }

    /// A key has one id in its route, so that a later change to it takes the place of an earlier.
    pub(crate) fn id(&self) -> String {
        let route = self.route.as_ref().map_or("", Name::as_str);
        match &self.key {
            Some(key) => key_id(route, key),
            None => format!(
                "{route}#{:016x}",
                xxh3_64(&serde_json::to_vec(&self.change).unwrap_or_default())
            ),
        }
    }

    fn bytes(&self) -> usize {
        self.cause.len()
            + match &self.change {
                Cargo::Message(message) => message.len(),
                Cargo::Row { before, after, .. } => {
                    before.iter().chain(after).map(String::len).sum()
                }
                Cargo::Work(work) => work.bytes(),
            }
    }
}

pub(crate) fn key_id(route: &str, key: &str) -> String {
    format!("{route}/{key}")
}

/// A leader's copy of what its stream has parked.
#[derive(Debug, Default)]
pub(crate) struct Lot {
    entries: BTreeMap<String, Parked>,
    bytes: usize,
    /// The ids whose entries in the ledger are out of date.
    unsaved: BTreeSet<String>,
}

impl Lot {
    pub(crate) fn new(entries: BTreeMap<String, Parked>) -> Self {
        Self { bytes: entries.values().map(Parked::bytes).sum(), entries, unsaved: BTreeSet::new() }
    }

    pub(crate) fn entries(&self) -> &BTreeMap<String, Parked> {
        &self.entries
    }

    /// Whether keys that a target refuses must stay in their queue.
    pub(crate) fn is_full(&self) -> bool {
        self.entries.len() >= CAPACITY.0 || self.bytes >= CAPACITY.1
    }

    /// Whether the source must wait, since what cannot be read has no queue to stay in.
    pub(crate) fn is_overfull(&self) -> bool {
        self.entries.len() >= 2 * CAPACITY.0 || self.bytes >= 2 * CAPACITY.1
    }

    pub(crate) fn park(&mut self, parked: Parked) {
        if self.entries.len() < 10 || self.entries.len().is_power_of_two() {
            tracing::warn!(
                id = parked.id(),
                "a change is parked, see `snapsync parked list`: {}",
                parked.cause
            );
        }
        let id = parked.id();
        self.remove(&id);
        self.bytes += parked.bytes();
        self.unsaved.insert(id.clone());
        self.entries.insert(id, parked);
    }

    pub(crate) fn remove(&mut self, id: &str) -> Option<Parked> {
        let (id, parked) = self.entries.remove_entry(id)?;
        self.bytes -= parked.bytes();
        self.unsaved.insert(id);
        Some(parked)
    }

    /// The edits that bring the ledger up to date.
    pub(crate) fn take_edits(&mut self) -> Vec<(String, Option<Parked>)> {
        let edit = |id: String| (id.clone(), self.entries.get(&id).cloned());
        std::mem::take(&mut self.unsaved).into_iter().map(edit).collect()
    }

    /// Has `ids` saved again, and every entry, since the ledger may lack them.
    pub(crate) fn distrust(&mut self, ids: impl IntoIterator<Item = String>) {
        self.unsaved.extend(ids.into_iter().chain(self.entries.keys().cloned()));
    }
}
