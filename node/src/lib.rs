//! A node: follows datasets, holds every record in memory, and serves them.
//!
//! A read touches nothing outside the process. This crate knows no source of data but the store.
//!
//! - [`Node`] is the handle; [`Node::run`] does all the following.
//! - `watcher` polls and hears notices, and wakes a `follower` for each dataset.
//! - A `follower` loads the next version beside the old one, with its `pages` in moka.
//! - With no store to load from, it starts from the `disk` cache or from its `neighbours`.
//! - A `dataset` holds the pointer that is then swapped, and that reads go through.
//! - [`http`] serves those reads, and the `reporter` tells the store what is held.

mod config;
mod dataset;
mod disk;
mod follower;
#[cfg(feature = "http")]
pub mod http;
mod neighbours;
mod node;
mod pages;
mod reporter;
mod watcher;

pub use config::NodeConfig;
pub use dataset::Snapshot;
pub use node::{Node, Unserved};
