//! Runs the real collector and nodes on the embedded store, in simulated time, under random faults.
//!
//! The seed determines everything that happens, so a failure can be repeated. The invariants are
//! the promises in `docs/architecture.md`.
//!
//! - `scenario`: injects the faults, and then waits for the nodes to converge.
//! - `cluster`: starts the nodes, the collectors and the operators' commands.
//! - `process`: the state of one of those processes that faults can change.
//! - `network`: delays and loses the calls of a process.
//! - `source`: the records that the collectors read.
//! - `checker`: checks the invariants after every call to the store.
//! - `watched_node`: the invariants of one node.

mod checker;
mod cluster;
mod network;
mod process;
mod scenario;
mod source;
mod watched_node;

use clap::Args;
use indicatif::{ProgressBar, ProgressIterator};
use snapsync_common::runtime::never_offload_from_this_thread;

use self::scenario::Scenario;

/// Which seeds to run.
#[derive(Args, Debug)]
pub struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    pub from: u64,
    /// How many seeds
    #[arg(long, default_value_t = 1000)]
    pub seeds: u64,
}

/// What happened in the run of one seed.
#[derive(Debug, PartialEq)]
pub struct Trace {
    /// The number of versions that were committed.
    pub versions: usize,
    /// Every fault and commit, with its time.
    pub events: Vec<String>,
}

/// Runs the seeds, and returns the total number of versions that were committed.
///
/// It stops at the first violated invariant. The error names the seed, and lists the events that
/// led to the violation.
pub fn run(options: &Options) -> Result<usize, String> {
    let seeds = options.from..options.from + options.seeds;
    let mut versions = 0;
    for seed in seeds.progress_with(ProgressBar::new(options.seeds)) {
        versions += run_seed(seed)?.versions;
    }
    Ok(versions)
}

/// Runs the simulation for one seed.
pub fn run_seed(seed: u64) -> Result<Trace, String> {
    // The code under test also draws from this thread's generator, so the runtime has one thread.
    fastrand::seed(seed);
    never_offload_from_this_thread();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(Scenario::run()).map_err(|failure| {
        format!("{failure}\nRun it again: cargo lab simulate --from {seed} --seeds 1")
    })
}
