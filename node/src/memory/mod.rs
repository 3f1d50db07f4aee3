//! The versions that a node has in memory. This module does no I/O, and imports neither `follow`
//! nor `http`.
//!
//! - `dataset`: points to the current version of one dataset, and keeps the replaced ones.
//! - `snapshot`: one immutable version with its indexes. Reads use only this.
//! - `listings`: keeps a replaced version while a client reads it in several steps.
//! - `change_log`: the keys that recent versions changed.
//! - `delta_log`: the deltas of recent versions, for the nodes that follow this one.
//! - `query`, `index/`: find records by the values of their fields.
//! - `projection`: cuts a record down to some of its fields.
//! - `page_pool`: lets loads reuse pages, and enforces the memory limit.
//! - `reservation`, `scratch`: count indexes and scratch space against that limit.

#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the routes read it"))]
mod change_log;
mod dataset;
#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the routes read it"))]
mod delta_log;
mod index;
#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the routes list versions"))]
mod listings;
mod page_pool;
mod projection;
mod query;
mod reservation;
mod scratch;
mod snapshot;

#[cfg(feature = "http")]
pub(crate) use self::{
    change_log::ChangedKeys, delta_log::LoggedDelta, listings::OpenAnswer, query::Match,
};
pub(crate) use self::{
    change_log::{ChangeLog, KeyList},
    dataset::{Dataset, DatasetMap},
    delta_log::DeltaLog,
    page_pool::{DatasetPages, PagePool},
};
pub use self::{
    query::{NoSuchIndex, Query, QueryError},
    snapshot::{Record, Snapshot},
};
