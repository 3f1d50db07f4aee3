//! What the collector and the nodes share. This crate knows neither of them.
//!
//! - The nouns: [`DatasetName`], [`Version`], [`Digest`], [`Stamp`], [`Record`].
//! - [`format`](mod@format): every byte that is stored or sent.
//! - [`store`]: where those bytes live, in Redis or in this process.
//! - [`History`] and [`plan`]: what to read in order to reach the head.
//! - [`load`]: reads it, and yields the [`Content`] of a version as a [`Table`] of pages.
//! - [`peers`]: gets a version from a node instead, when the store has lost it.
//! - [`switch`]: what a migration and its applications tell each other.
//!
//! It is internal to snapsync, and may change in any release. The library to build on is `snapsync-node`.

pub mod config;
mod error;
pub mod format;
pub mod load;
pub mod migration;
mod model;
pub mod net;
pub mod overview;
pub mod runtime;
pub mod store;

pub use error::{Error, Result};
pub use load::{History, LoadPath, LoadedVersion, Plan, plan};
pub use model::{
    Change, DatasetName, Digest, Field, InvalidName, KeyHash, Namespace, NoCache, PageCache,
    PageTable, Record, RecordDiff, Version, VersionId,
};
pub use net::{InvalidToken, Token};
pub use runtime::{Clock, Services, Timestamp};
