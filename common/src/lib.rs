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

mod clock;
pub mod duration;
mod error;
mod field;
pub mod format;
pub mod held;
mod history;
pub mod http;
mod list;
pub mod load;
pub mod metrics;
mod name;
pub mod overview;
pub mod peers;
mod plan;
mod record;
mod services;
pub mod store;
pub mod switch;
mod table;
pub mod task;
mod token;
mod version;

pub use clock::{Clock, Timestamp};
pub use error::{Error, Result};
pub use field::Field;
pub use history::History;
pub use list::one_or_many;
pub use load::Content;
pub use name::{DatasetName, InvalidName, Namespace};
pub use plan::{LoadPath, Plan, plan};
pub use record::{Change, KeyHash, Record};
pub use services::Services;
pub use table::{Difference, NoCache, PageCache, Table};
pub use token::{InvalidToken, Token};
pub use version::{Digest, Stamp, Version};
