//! snapsync beside the plain method, in one run on one Redis. `docs/performance.md` has the method.

mod catalog;
mod plain;
mod publishing;
mod report;
mod workload;

use std::path::Path;

use clap::{Args, Subcommand};

use self::report::Report;
use crate::rig::Site;

/// What to measure, and how to print it.
#[derive(Args, Debug)]
pub struct Options {
    /// Records in the workload
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1000..))]
    records: u32,
    /// How often to take each measure
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Print every sample as JSON
    #[arg(long)]
    json: bool,
}

/// The programs that snapsync is measured against. They run as processes of their own, as it does.
#[derive(Debug, Subcommand)]
pub enum Rival {
    /// Publish a file by the plain method
    Publish {
        /// Where Redis is
        url: String,
        /// JSON Lines
        file: String,
        /// The score to give its records
        version: u64,
    },
    /// Follow by the plain method
    Node {
        /// Where Redis is
        url: String,
    },
}

impl Rival {
    /// Runs the program.
    pub async fn run(self) {
        match self {
            Self::Publish { url, file, version } => {
                plain::publish(&url, file.as_ref(), version).await;
            }
            Self::Node { url } => plain::follow(&url).await,
        }
    }
}

/// Takes every measure and prints the table. `program` is the `lab` binary.
pub async fn run(program: &Path, options: &Options) {
    let (site, mut report) = (Site::start(program).await, Report::new());
    catalog::measure(&site, options, &mut report).await;
    report.print(options.json);
}
