//! Finds records by the values of their fields.
//!
//! An index stores no values and no keys. It points to a record with 32 bits of its key's hash, and
//! reads the record whenever it needs more than that.
//!
//! - `changes`: finds the records that a new version changes for each index.
//! - `leaves`: the sorted, packed arrays in which both kinds of index keep their entries.
//! - `exact`, `postings`: the index that matches one field exactly, with 8 bytes for each value.
//! - `sorted`, `sorted_leaf`, `members`: every other index, with 12 bytes for each value.

mod changes;
mod exact;
mod leaves;
mod members;
mod postings;
mod sorted;
mod sorted_leaf;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use snapsync_common::{IndexSpec, PageTable, Result, ShortHash};

pub(super) use self::{
    changes::{affected_records, changed_records_if_few},
    exact::ExactIndex,
    sorted::{KeyRange, SortedIndex},
};
use super::PagePool;

/// The fewest pages that one rayon job reads when an index is built.
const MIN_PAGES_PER_JOB: usize = 16;
/// The fewest changed records that one rayon job reads when an index is updated.
const MIN_RECORDS_PER_JOB: usize = 256;

/// One index of one version. Clones share their memory.
#[derive(Clone, Debug)]
pub(super) struct Index {
    pub(super) spec: Arc<IndexSpec>,
    pub(super) name: Arc<str>,
    pub(super) entries: Entries,
}

#[derive(Clone, Debug)]
pub(super) enum Entries {
    Exact(ExactIndex),
    Sorted(SortedIndex),
}

/// How one version differs from the one before.
#[derive(Clone, Copy)]
pub(super) struct Update<'a> {
    pub(super) old: &'a PageTable,
    pub(super) new: &'a PageTable,
    /// The records that were added, changed or removed, sorted and without repeats.
    pub(super) changed: &'a [ShortHash],
}

impl Index {
    /// Indexes every record of `table`. Fails before it would exceed the memory limit.
    pub(super) fn build(spec: &IndexSpec, table: &PageTable, pool: &Arc<PagePool>) -> Result<Self> {
        let spec = Arc::new(spec.clone());
        let entries = if spec.exact_field().is_some() || *spec == IndexSpec::TABLES {
            Entries::Exact(ExactIndex::build(spec.clone(), table, pool)?)
        } else {
            Entries::Sorted(SortedIndex::build(spec.clone(), table, pool)?)
        };
        Ok(Self { name: spec.name().into(), spec, entries })
    }

    /// Returns the index of the new version. `self` must be the index of the old one. Fails before
    /// it would exceed the memory limit.
    pub(super) fn updated(&self, update: Update<'_>, pool: &Arc<PagePool>) -> Result<Self> {
        let entries = match &self.entries {
            Entries::Exact(index) if !index.is_sparse() => {
                Entries::Exact(index.updated(update, pool)?)
            }
            Entries::Sorted(index) if !index.is_sparse() => {
                Entries::Sorted(index.updated(update, pool)?)
            }
            _ => return Self::build(&self.spec, update.new, pool),
        };
        Ok(Self { spec: self.spec.clone(), name: self.name.clone(), entries })
    }
}
