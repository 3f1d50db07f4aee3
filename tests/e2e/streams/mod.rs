//! Streams, with real databases, brokers and targets.
//!
//! - Sources: `binlog`, `messages`.
//! - Targets: `targets` (what all that store rows must do), `datasets`, `invalidation`, `search`.
//! - What else happens to a target: `ownership`, `lost_writes`, `search_index`, `foreign_keys`,
//!   `target_checks`.
//! - Routes: `documents`, `flow_control`.
//! - Commands: `check`, `verify`, `migration`.
//! - `chaos`: random changes while processes are killed.
//! - `support`: the test database and the helpers that these files share.

mod binlog;
mod chaos;
mod check;
mod datasets;
mod documents;
mod flow_control;
mod foreign_keys;
mod invalidation;
mod lost_writes;
mod messages;
mod migration;
mod ownership;
mod search;
mod search_index;
mod support;
mod target_checks;
mod targets;
mod verify;
