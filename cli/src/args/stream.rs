//! The arguments of the commands for streams and migrations.

use std::time::Duration;

use clap::{Args, ValueEnum};
use snapsync_common::duration;

#[derive(Args)]
pub(crate) struct ParkedArgs {
    /// What to do with them
    pub(crate) action: ParkedAction,
    /// Only the changes with these ids, as `list` shows them [default: all]
    #[arg(value_name = "ID")]
    pub(crate) ids: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum ParkedAction {
    List,
    Retry,
    Drop,
}

#[derive(Args)]
pub(crate) struct VerifyArgs {
    /// The route's name, or STREAM.ROUTE
    pub(crate) route: String,
    /// Deliver the keys that differ afresh, and look at them again
    #[arg(long)]
    pub(crate) repair: bool,
    /// Only rows whose `verify.time_column` lies within this time. Extra rows are then not found
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub(crate) since: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct RefreshArgs {
    /// The route's name, or STREAM.ROUTE
    pub(crate) route: String,
    #[command(flatten)]
    pub(crate) scope: ScopeArgs,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct ScopeArgs {
    /// These keys
    #[arg(long, num_args = 1.., allow_negative_numbers = true)]
    pub(crate) key: Vec<String>,
    /// The rows of these tenants
    #[arg(long, num_args = 1.., allow_negative_numbers = true)]
    pub(crate) tenant: Vec<String>,
    /// Everything
    #[arg(long)]
    all: bool,
}
