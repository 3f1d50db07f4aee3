//! The real collector and nodes on the embedded store, in simulated time, under random faults.
//!
//! A seed fixes everything, so a failure can be played again. The `world` strikes the `cast` of
//! processes, each `link` spoils calls, and the `referee` checks the promises after every call.

mod cast;
mod link;
mod referee;
mod source;
mod world;

use clap::Args;
use indicatif::{ProgressBar, ProgressIterator};

use self::world::World;

/// Which seeds to play.
#[derive(Args, Debug)]
pub struct Options {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    pub from: u64,
    /// How many seeds
    #[arg(long, default_value_t = 1000)]
    pub seeds: u64,
}

/// Plays the seeds, and gives the number of versions that were committed.
///
/// The first broken promise ends it, with its seed and all that led to it.
pub fn run(options: &Options) -> Result<usize, String> {
    let seeds = options.from..options.from + options.seeds;
    seeds.progress_with(ProgressBar::new(options.seeds)).map(|seed| Ok(play(seed)?.versions)).sum()
}

/// What happened in one run.
#[derive(Debug, PartialEq)]
pub struct Story {
    /// How many versions were committed.
    pub versions: usize,
    /// Every fault and commit, with its time.
    pub journal: Vec<String>,
}

/// Plays one seed.
pub fn play(seed: u64) -> Result<Story, String> {
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let played = runtime.enable_time().start_paused(true).build().unwrap().block_on(World::play());
    played.map_err(|breach| {
        format!("{breach}\nPlay it again: cargo lab simulate --from {seed} --seeds 1")
    })
}
