//! A snapsync node: follows datasets, holds every record in memory, and serves them.
//!
//! Embed it to read with no network hop. A read touches nothing outside the process.
//!
//! ```
//! use snapsync_node::Node;
//!
//! #[derive(serde::Deserialize)]
//! struct Plan { name: String, seats: u32 }
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # use snapsync_common::{Services, store::{EmbeddedStore, seed}};
//! # let store = std::sync::Arc::new(EmbeddedStore::default());
//! # let team = ("team", r#"{"name":"Team","seats":10,"support":true}"#);
//! # seed(&*store, "plans", &[team], &["support"]).await?;
//! # let connect = || -> Result<_, snapsync_node::InvalidUrl> {
//! let node = Node::connect("redis://127.0.0.1:6379")?;
//! # Ok(node) };
//! # let node = Node::new(Default::default(), Services::new(store.clone())).spawn();
//! node.ready().await;
//!
//! let plans = node.snapshot("plans")?; // one version, however long it is held
//! let team: Plan = plans.get("team").ok_or("no such plan")?.parse()?;
//! assert_eq!((team.name.as_str(), team.seats), ("Team", 10));
//! assert_eq!(plans.find("support", "true")?.count(), 1);
//! for plan in plans.iter() {
//!     println!("{}: {} bytes", plan.key(), plan.to_vec().len());
//! }
//!
//! # seed(&*store, "plans", &[team_2()], &[]).await?;
//! # fn team_2() -> (&'static str, &'static str) { ("team", "{}") }
//! let newer = node.next("plans", plans.version()).await?;
//! assert!(newer.version() > plans.version());
//! # Ok(()) }
//! ```
//!
//! With the default feature `http`, [`http::router`] mounts the node's routes in your own server.
//! An application whose table is being moved uses [`migration`].
//!
//! # Inside
//!
//! This crate knows no source of data but the store and other nodes.
//!
//! - `watcher` polls and hears notices, and wakes a `follower` for each dataset.
//! - A `follower` loads the next version beside the old one, with its `pages` in moka.
//! - With no store to load from, it starts from the `disk` cache or from its `neighbours`.
//! - A `dataset` holds the pointer to the [`Snapshot`], which is then swapped with its `index`es.
//! - [`http`] serves reads, and the `reporter` tells the store what is held.

mod config;
mod dataset;
mod disk;
mod follower;
#[cfg(feature = "http")]
pub mod http;
mod index;
mod metrics;
pub mod migration;
mod neighbours;
mod node;
mod pages;
mod reporter;
mod running;
mod snapshot;
mod watcher;

// Types of other crates that this one's interface uses.
pub use bytesize::ByteSize;
pub use config::NodeConfig;
pub use node::{Node, Unserved};
pub use running::Running;
pub use snapshot::{NoSuchIndex, Record, Snapshot};
pub use snapsync_common::{
    DatasetName, InvalidName, InvalidToken, Namespace, Token, Version, store::InvalidUrl,
};
pub use tokio_util::sync::CancellationToken;
pub use url::Url;
