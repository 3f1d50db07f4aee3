//! Streams, with real databases, brokers and targets.
//!
//! - Sources: `binlog`, `messages`.
//! - Targets: `targets` (what all that store rows must do), `datasets`, `invalidation`, `search`.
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
mod invalidation;
mod messages;
mod migration;
mod search;
mod support;
mod targets;
mod verify;
