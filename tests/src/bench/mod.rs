//! snapsync beside the plain method, in one run on one Redis. `docs/performance.md` has the method.

mod changes;
mod fleet;
mod growth;
mod life;
mod plain;
mod publishing;
mod reads;
mod report;
mod rival;
mod sql;
mod streams;
mod tenants;
mod verify;
mod workload;

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

pub use self::rival::Rival;
use self::{report::Report, workload::Shape};
use crate::harness::TestEnv;

/// What to measure, and how to print it.
#[derive(Args, Debug)]
pub struct Options {
    /// Records in the workload. The other sizes, and the length of timed runs, follow from it
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1000..))]
    records: u32,
    /// How often to take each measure
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Only these parts [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// A file of your own, as one more shape
    #[arg(long, requires = "key")]
    file: Option<PathBuf>,
    /// Its key field
    #[arg(long, requires = "file")]
    key: Option<String>,
    /// Print every sample as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Publishing, starting and following
    Catalog,
    /// Memory over time, and indexes
    Memory,
    /// In-process and HTTP reads
    Reads,
    /// Ten times the records
    Scale,
    /// Twenty nodes, and a thousand datasets
    Fleet,
    /// Tiny records, huge ones, and --file
    Shapes,
    /// Collecting a MariaDB table
    Sql,
    /// Draining a binlog, and from a commit to a node
    Streams,
    /// A small tenant behind a large one
    Tenants,
    /// Comparing a table with its shards
    Verify,
}

/// What every part gets.
struct Bench {
    env: TestEnv,
    records: usize,
    runs: usize,
    report: Report,
}

impl Bench {
    /// `full` at the default size, and less in proportion at a smaller one.
    fn scaled(&self, full: usize) -> usize {
        (full * self.records / 1_000_000).clamp(1, full)
    }

    /// Empties Redis, and gives the memory that it still uses.
    async fn empty_redis(&self) -> u64 {
        // A publisher waits for the nodes of a Redis that has just started, which is no part of this.
        crate::harness::until("Redis has settled", async || {
            self.env.redis.info("uptime_in_seconds").await >= 3
        })
        .await;
        self.env.redis.tell("FLUSHALL").await;
        self.env.redis.info("used_memory").await
    }
}

/// Takes the measures and prints the table. `program` is the `lab` binary.
pub async fn run(program: &Path, options: &Options) {
    let (records, runs) = (options.records as usize, options.runs as usize);
    let bench = Bench { env: TestEnv::start(program).await, records, runs, report: Report::new() };
    for part in if options.only.is_empty() { Part::value_variants() } else { &options.only } {
        match part {
            Part::Catalog => life::compare(&bench, "", &Shape::Catalog(records)).await,
            Part::Memory => growth::memory(&bench).await,
            Part::Reads => reads::measure(&bench).await,
            Part::Scale => growth::scale(&bench).await,
            Part::Fleet => fleet::measure(&bench).await,
            Part::Sql => sql::measure(&bench).await,
            Part::Streams => streams::measure(&bench).await,
            Part::Tenants => tenants::measure(&bench).await,
            Part::Verify => verify::measure(&bench).await,
            Part::Shapes => {
                life::compare(&bench, "20 B records: ", &Shape::Tiny(records)).await;
                life::compare(&bench, "100 KB records: ", &Shape::Huge(records / 500)).await;
                if let Some((file, key)) = options.file.as_ref().zip(options.key.as_ref()) {
                    let label = format!("{}: ", file.file_name().unwrap().display());
                    life::compare(&bench, &label, &Shape::read(&bench.env, file, key).await).await;
                }
            }
        }
    }
    bench.report.print(options.json);
}
