use std::{borrow::Cow, time::Duration};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use snapsync_common::{
    KeyHash, LoadedVersion, PageTable, Version, VersionId, format::Entry, runtime::yield_cpu,
};
use tokio::time::Instant;

use crate::index::Index;

/// How long a replaced version stays after a listing last asked for more of it.
const LISTING_PATIENCE: Duration = Duration::from_secs(30);

/// One whole version of a dataset, with its indexes. It does not change while it is held.
///
/// Hold it for as long as reads must agree with each other, and no longer: it keeps the version's
/// memory in use.
#[derive(Debug)]
pub struct Snapshot {
    pub(crate) content: LoadedVersion,
    pub(crate) indexes: Vec<Index>,
    listed: Mutex<Option<Instant>>,
}

/// A record of a [`Snapshot`]. It is decoded only when it is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a>(pub(crate) Entry<'a>);

/// The version has no index on a field.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this version has no such index; it has [{0}]")]
pub struct NoSuchIndex(String);

impl<'a> Record<'a> {
    /// Its key.
    pub fn key(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.0.key)
    }

    /// Its JSON, as the source had it. Each call unpacks it.
    #[inline]
    pub fn to_vec(&self) -> Vec<u8> {
        self.0.value()
    }

    /// Its JSON, read into a type of yours.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.to_vec())
    }
}

impl Snapshot {
    /// Indexes `content`, at the cost of the change where `previous` has the same index.
    pub(crate) fn new(content: LoadedVersion, previous: Option<&Self>) -> Self {
        let (table, mut changed) = (content.table(), None);
        let index = |field| match previous
            .and_then(|previous| Some((previous.table(), previous.index(field).ok()?)))
        {
            Some((old, index)) => {
                let keys = || {
                    table
                        .changes_since(old)
                        .inspect(|_| yield_cpu())
                        .map(|change| KeyHash::of(change.key()))
                        .collect::<Vec<_>>()
                };
                let changed = changed.get_or_insert_with(keys);
                let is_small = changed.len() as u64 <= table.records() / 4;
                if is_small {
                    index.updated(old, table, changed)
                } else {
                    Index::build(&index.field, table)
                }
            }
            None => Index::build(&field.into(), table),
        };
        let indexes = content
            .manifest()
            .settings
            .indexes
            .all()
            .map(|field| field.as_str())
            .map(index)
            .collect();
        Self { content, indexes, listed: Mutex::default() }
    }

    /// Its number. Numbers rise, with gaps.
    #[inline]
    pub fn version(&self) -> Version {
        self.stamp().version
    }

    /// How many records it has.
    pub fn records(&self) -> u64 {
        self.table().records()
    }

    /// The record with this key.
    #[inline]
    pub fn get(&self, key: &str) -> Option<Record<'_>> {
        self.table().get(key.as_bytes()).map(Record)
    }

    /// Every record, in the order of the keys' hashes.
    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        self.table().entries_after(None).map(Record)
    }

    /// The records in which an indexed or a unique `field` has `value`.
    ///
    /// A number or a boolean is written as the record has it, such as `"7.50"` or `"true"`.
    pub fn find<'a>(
        &'a self,
        field: &str,
        value: &'a str,
    ) -> Result<impl Iterator<Item = Record<'a>> + use<'a>, NoSuchIndex> {
        Ok(self.index(field)?.find(self.table(), value, None).map(Record))
    }

    /// Its number and digest.
    #[doc(hidden)]
    #[inline]
    pub fn stamp(&self) -> VersionId {
        self.content.id()
    }

    /// Its pages.
    #[doc(hidden)]
    #[inline]
    pub fn table(&self) -> &PageTable {
        self.content.table()
    }

    pub(crate) fn index(&self, field: &str) -> Result<&Index, NoSuchIndex> {
        self.indexes.iter().find(|index| index.field.as_str() == field).ok_or_else(|| {
            NoSuchIndex(
                self.indexes
                    .iter()
                    .map(|index| index.field.as_str())
                    .collect::<Vec<_>>()
                    .join(", "),
            )
        })
    }

    pub(crate) fn index_bytes(&self) -> u64 {
        self.indexes.iter().map(Index::bytes).sum()
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.content.manifest().controls.deleted
    }

    /// Keeps this version for a while after it is replaced, so that a listing can finish.
    #[cfg(feature = "http")]
    pub(crate) fn keep_for_listing(&self) {
        *self.listed.lock() = Some(Instant::now());
    }

    pub(crate) fn last_listed(&self) -> Option<Instant> {
        self.listed.lock().filter(|at| at.elapsed() < LISTING_PATIENCE)
    }
}
