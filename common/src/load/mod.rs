//! Reads a version into memory.
//!
//! - `history`: the manifests that the store has for a dataset.
//! - `plan`: decides from those manifests which snapshot and deltas to read. It does no I/O.
//! - `loader`: reads those segments from the store, and builds the version.
//! - [`peers`]: gets a version from a node instead, when the store has lost it.
//! - `http_peers`: the HTTP client for those requests.

mod history;
mod http_peers;
mod loader;
pub mod peers;
mod plan;

pub use self::{
    history::History,
    loader::{LoadResult, load, load_staged, load_uncached},
    plan::{LoadPath, Plan, plan},
};
