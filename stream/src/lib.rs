//! Carries MySQL row changes into datasets, caches, search indexes and sharded tables.
//!
//! A change's way through it:
//!
//! 1. `capture` reads it from a binlog, a broker or a file.
//! 2. Each route of the `engine` turns it into `work` for a key, or drops it.
//! 3. The `scheduler` merges that with the key's earlier work, and decides when it goes.
//! 4. If the route has whole documents, `fetch` gets them.
//! 5. One of the `targets` takes it, and the route's `checkpoint` moves on in the `ledger`.
//!
//! [`run`] does this, [`verify`] compares a target with its source, and a [`Migration`] joins the two.
//! This crate knows nothing of nodes.
//!
//! It is internal to snapsync, and may change in any release. The library to build on is `snapsync-node`.

mod capture;
mod check;
mod checkpoint;
mod config;
mod engine;
mod error;
mod fetch;
#[cfg(test)]
mod golden;
mod host;
mod ledger;
mod migrate;
mod origin;
mod parked;
mod position;
mod request;
mod row;
mod scheduler;
mod status;
mod targets;
mod verify;
mod work;

pub use check::check;
pub use config::{Name, StreamConfig, Streams, find_route};
pub use engine::run;
pub use error::Error;
pub use host::Host;
pub use migrate::{Migration, MigrationConfig, MigrationStatus, Migrations, Step, Verified};
pub use origin::Finding;
pub use parked::Parked;
pub use request::{Request, Scope};
pub use status::{Board, Counts, RouteStatus, State, StreamStatus, TenantStatus};
pub use verify::{Comparison, Difference, Fault, Values, Verdict, verify};
