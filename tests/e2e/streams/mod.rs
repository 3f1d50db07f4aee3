//! Streams, with real databases, brokers and targets.
//!
//! - Sources: `binlog`, `postgres`, `messages`.
//! - Targets: `targets` (what all that store rows must do), `datasets`, `invalidation`, `search`,
//!   `row_keys`, `webhook`.
//! - What else happens to a target: `ownership`, `lost_writes`, `search_index`, `foreign_keys`,
//!   `target_checks`, `shared_targets`.
//! - Routes: `documents`, `lookups`, `omit`, `flow_control`, `long_jobs`, `routine_ddl`.
//! - Commands: `check`, `verify`, `reindex`, `migration`.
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
mod long_jobs;
mod lookups;
mod lost_writes;
mod messages;
mod migration;
mod omit;
mod ownership;
mod postgres;
mod reindex;
mod routine_ddl;
mod row_keys;
mod search;
mod search_index;
mod shared_targets;
mod support;
mod target_checks;
mod targets;
mod verify;
mod webhook;
