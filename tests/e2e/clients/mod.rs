//! The conformance suite of the client libraries.
//!
//! Each test runs the drivers of all languages together, against one set of real servers. A failure
//! names the language. `SNAPSYNC_CLIENTS=go,python` runs only the languages that it lists.
//!
//! - `reading`: loads, changes, listeners, snapshots and deletes.
//! - `indexes`: a program's own indexes.
//! - `tables`: the typed views of a dataset's tables.
//! - `bad_answers`: answers that are cut, wrong or silent.
//! - `failover`: nodes that lag, are cut off, restart or are down.
//! - `cache`: the cache folder.
//! - `status`: rejected versions, and what `status` and `--wait` say about clients.
//! - `lifecycle`: opening, closing, exiting and forking, and the examples.
//! - `tls`: nodes that serve HTTPS, and the CA file.
//! - `drivers`, `records`, `relay`: the helpers that these files share.

mod bad_answers;
mod cache;
mod drivers;
mod failover;
mod indexes;
mod lifecycle;
mod reading;
mod records;
mod relay;
mod status;
mod tables;
mod tls;
