//! Reading a version: which segments lead to it, and building it in memory from them.

mod history;
mod loader;
pub mod peers;
mod plan;

pub use self::{
    history::History,
    loader::{Content, Loaded, apply, load},
    plan::{LoadPath, Plan, plan},
};
