//! The versions that a node has in memory. This module does no I/O, and imports neither `follow`
//! nor `http`.
//!
//! - `dataset`: points to the current version of one dataset, and keeps the replaced ones.
//! - `snapshot`: one immutable version with its indexes. Reads use only this.
//! - `listings`: keeps a replaced version while a client reads it in several steps.
//! - `change_log`: the keys that recent versions changed.
//! - `index`: finds records by the value of a field.
//! - `postings`: reads the members of an index from records.
//! - `page_pool`: lets loads reuse pages, and enforces the memory limit.
//! - `reservation`: counts indexes and scratch space against that limit.

#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the routes read it"))]
mod change_log;
mod dataset;
mod index;
#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the routes list versions"))]
mod listings;
mod page_pool;
mod postings;
mod reservation;
mod snapshot;

pub use self::snapshot::{NoSuchIndex, Record, Snapshot};
#[cfg(feature = "http")]
pub(crate) use self::{change_log::ChangedKeys, listings::OpenAnswer};
pub(crate) use self::{
    change_log::{ChangeLog, KeyList},
    dataset::{Dataset, DatasetMap},
    page_pool::{DatasetPages, PagePool},
};
