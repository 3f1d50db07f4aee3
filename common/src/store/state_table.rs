//! Typed access to the entries of a [`StateStore`].

use std::{collections::BTreeMap, marker::PhantomData};

use super::{EntryUpdate, Lease, StateStore};
use crate::{DatasetName, Result, format::Document};

/// The most entries that one call writes, so that no script blocks Redis for long.
const MAX_UPDATES_PER_CALL: usize = 500;

/// A document that is stored as an entry of a [`StateTable`].
pub trait StateEntry: Document {
    /// The name of the table, which is the last part of its Redis key.
    const TABLE: &str;
}

/// The entries of one type that a stream or a migration keeps in the store, by name.
#[derive(Debug)]
pub struct StateTable<'a, T> {
    store: &'a dyn StateStore,
    owner: DatasetName,
    entry_type: PhantomData<fn() -> T>,
}

impl<'a, T: StateEntry> StateTable<'a, T> {
    /// Returns the table that belongs to `owner`, which is a [reserved](DatasetName::reserved) name.
    pub fn new(store: &'a dyn StateStore, owner: DatasetName) -> Self {
        Self { store, owner, entry_type: PhantomData }
    }

    /// Reads every entry. The caller decides what to do about one that cannot be decoded.
    pub async fn read(&self) -> Result<BTreeMap<String, Result<T>>> {
        let entries = self.store.entries(&self.owner, T::TABLE).await?;
        Ok(entries.into_iter().map(|(name, json)| (name, T::decode(json.as_bytes()))).collect())
    }

    /// Sets entries, and removes those without a value. With a `lease`, it fails if that was lost.
    pub async fn write(
        &self,
        lease: Option<&Lease>,
        entries: impl IntoIterator<Item = (String, Option<T>)>,
    ) -> Result<()> {
        let encode = |(name, entry): (String, Option<T>)| (name, entry.map(|entry| entry.encode()));
        let updates: Vec<EntryUpdate> = entries.into_iter().map(encode).collect();
        for chunk in updates.chunks(MAX_UPDATES_PER_CALL) {
            self.store.write_entries(&self.owner, T::TABLE, lease, chunk).await?;
        }
        Ok(())
    }
}
