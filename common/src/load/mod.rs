//! Reading a version: which segments lead to it, and building it in memory from them.

mod history;
mod loader;
pub mod peers;
mod plan;

pub use self::{
    history::History,
    loader::{LoadResult, LoadedVersion, apply, load, load_uncached},
    plan::{LoadPath, Plan, plan},
};
