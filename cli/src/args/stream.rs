//! The arguments of the commands for streams and migrations.

use std::{net::SocketAddr, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use snapsync_common::{config::duration, migration::Phase};
use snapsync_stream::Name;

#[derive(Args)]
pub(crate) struct ParkedArgs {
    /// What to do with the parked changes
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
    /// Deliver the keys that differ again, and then compare them again
    #[arg(long)]
    pub(crate) repair: bool,
    /// Compare only rows whose `verify.time_column` is at most this old. Extra rows in the target
    /// are then not found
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
    /// Refresh these keys
    #[arg(long, num_args = 1.., allow_negative_numbers = true)]
    pub(crate) key: Vec<String>,
    /// Refresh the rows of these tenants
    #[arg(long, num_args = 1.., allow_negative_numbers = true)]
    pub(crate) tenant: Vec<String>,
    /// Refresh all rows
    #[arg(long)]
    all: bool,
}

#[derive(Args)]
pub(crate) struct ReindexArgs {
    /// The route's name, or STREAM.ROUTE. Its `index` must be an alias
    pub(crate) route: String,
    /// The new index, which you have created with its mapping
    #[arg(long, value_name = "INDEX", required_unless_present = "cancel")]
    pub(crate) into: Option<String>,
    /// End a reindex that has begun, and leave the alias where it is
    #[arg(long, conflicts_with = "into")]
    cancel: bool,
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
    /// Run the stream and the verification for each phase, until the migration is done
    Run {
        /// Where to serve /health, /version and /metrics [default: `collector.listen`]
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<SocketAddr>,
        /// Start even if the new tables have rows. They are made equal to the old table
        #[arg(long)]
        overwrite: bool,
    },
    /// Show the current phase, and what blocks the next one
    Status,
    /// Go to the next phase. The order is copy, dual, flipped, new, done
    Advance {
        /// The phase to reach. If it is given, repeating the command does nothing
        #[arg(value_parser = parse_phase)]
        phase: Option<Phase>,
        /// Do not ask for confirmation before the last step, which cannot be undone
        #[arg(short, long)]
        yes: bool,
        /// Advance although rows were written in the old table alone. Nothing else is overruled
        #[arg(long)]
        force: bool,
    },
    /// Go back to the previous phase
    Back {
        /// The phase to reach. If it is given, repeating the command does nothing
        #[arg(value_parser = parse_phase)]
        phase: Option<Phase>,
    },
    /// Move reads to the new tables, while both the old and the new tables are written
    Reads {
        /// The percentage of ids to move, from 0 to 100
        #[arg(value_parser = parse_percent)]
        percent: f64,
        /// Ids to move regardless of the percentage. Give no ids to empty the list [default: keep
        /// the list]
        #[arg(long, value_name = "ID", num_args = 0.., value_delimiter = ',')]
        allow: Option<Vec<u64>>,
    },
    /// Stop waiting for an application that has stopped permanently
    Forget {
        /// The application's name
        application: Name,
    },
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    match text.trim_end_matches('%').parse() {
        Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(percent),
        _ => Err("expected a number from 0 to 100"),
    }
}

fn parse_phase(name: &str) -> serde_json::Result<Phase> {
    serde_json::from_value(name.to_lowercase().into())
}
