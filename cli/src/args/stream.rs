//! The arguments of the commands for streams and migrations.

use std::{net::SocketAddr, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use snapsync_common::{config::duration, migration::Phase};
use snapsync_stream::Name;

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

#[derive(Args)]
pub(crate) struct MigrateArgs {
    /// The migration's name
    pub(crate) name: Name,
    #[command(subcommand)]
    pub(crate) action: MigrateAction,
}

#[derive(Subcommand)]
pub(crate) enum MigrateAction {
    /// Keep the stream and the verify of the current phase going, until the migration is done
    Run {
        /// Where to answer /health, /version and /metrics [default: `collector.listen`]
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<SocketAddr>,
        /// Begin although the new tables have rows. They are made equal to the old table
        #[arg(long)]
        overwrite: bool,
    },
    /// Show the phase, and what blocks the next
    Status,
    /// Go to the next phase: copy, dual, flipped, new, done
    Advance {
        /// The phase to reach. With it, a repeat of the command does nothing
        #[arg(value_parser = phase)]
        phase: Option<Phase>,
        /// Do not ask before the last step, which has no way back
        #[arg(short, long)]
        yes: bool,
    },
    /// Go to the phase before
    Back {
        /// The phase to reach. With it, a repeat of the command does nothing
        #[arg(value_parser = phase)]
        phase: Option<Phase>,
    },
    /// Move reads to the new tables, while both sides are written
    Reads {
        /// The share of ids, from 0 to 100
        #[arg(value_parser = percent)]
        percent: f64,
        /// Ids to move whatever the share; with none, the list is emptied [default: as before]
        #[arg(long, value_name = "ID", num_args = 0.., value_delimiter = ',')]
        allow: Option<Vec<u64>>,
    },
    /// Stop waiting for an application that has stopped for good
    Forget {
        /// Its name
        application: Name,
    },
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok();
    percent
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or("expected a number from 0 to 100")
}

fn phase(name: &str) -> serde_json::Result<Phase> {
    serde_json::from_value(name.to_lowercase().into())
}
