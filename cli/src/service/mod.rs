//! What runs beside the work of a long-running command, such as `collector` or `stream`.
//!
//! - `probes`: the HTTP server for `/health`, `/version` and `/metrics`.
//! - `reload`: reloads the config file when it changes.
//! - `config_status`: tells operators that a reload was refused.

mod config_status;
mod probes;
mod reload;

pub(crate) use self::{config_status::ConfigStatus, probes::serve_probes, reload::watch_config};
