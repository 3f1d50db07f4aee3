//! The versions that a node has in memory. This module does no I/O, and imports neither `follow`
//! nor `http`.
//!
//! - `dataset`: points to the current version of one dataset, and keeps the replaced ones.
//! - `snapshot`: one immutable version with its indexes. Reads use only this.
//! - `index`: finds records by the value of a field.
//! - `postings`: reads the members of an index from records.
//! - `page_pool`: lets loads reuse pages, and enforces the memory limit.
//! - `reservation`: counts indexes and scratch space against that limit.

mod dataset;
mod index;
mod page_pool;
mod postings;
mod reservation;
mod snapshot;

pub use self::snapshot::{NoSuchIndex, Record, Snapshot};
pub(crate) use self::{
    dataset::{Dataset, DatasetMap},
    page_pool::{DatasetPages, PagePool},
};
