//! The versions that a node has in memory. This module does no I/O, and imports neither `follow`
//! nor `http`.
//!
//! - `dataset`: points to the current version of one dataset, and keeps the replaced ones.
//! - `snapshot`: one immutable version with its indexes. Reads use only this.
//! - `index`: finds records by the value of a field.
//! - `page_pool`: lets loads reuse pages, and enforces the memory limit.

mod dataset;
mod index;
mod page_pool;
mod snapshot;

pub use self::snapshot::{NoSuchIndex, Record, Snapshot};
pub(crate) use self::{
    dataset::{Dataset, DatasetMap},
    page_pool::{DatasetPages, PagePool},
};
