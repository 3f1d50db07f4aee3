//! `cargo lab`: the benchmark, and the other long runs.
//!
//! Started under the name `snapsync`, it is that program. Cargo cannot give one package another's
//! binary, and this way the program under test is never stale.

use std::{env, process::ExitCode};

use clap::Parser;
use snapsync_tests::{bench, simulation, soak, writer};

/// Measures snapsync on real servers, which it starts on loopback.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
enum Lab {
    /// Compare snapsync with the plain method of one ZSET member per record
    Bench(bench::Options),
    /// Check the promises under random faults, in simulated time
    Simulate(simulation::Options),
    /// Read from three nodes while Redis, the collector and the nodes are killed and wiped
    Soak(soak::Options),
    #[command(subcommand, hide = true)]
    Rival(bench::Rival),
    #[command(hide = true)]
    Writer(writer::Options),
}

fn main() -> ExitCode {
    if env::args_os().next().is_some_and(|name| name == "snapsync") {
        return snapsync::main();
    }
    let program = env::current_exe().expect("the program knows its path");
    match Lab::parse() {
        Lab::Bench(options) => block_on(bench::run(&program, &options)),
        Lab::Soak(options) => block_on(soak::run(&program, &options)),
        Lab::Rival(rival) => block_on(rival.run()),
        Lab::Writer(options) => block_on(writer::run(options)),
        Lab::Simulate(options) => match simulation::run(&options) {
            Ok(versions) => {
                println!("{} seeds, {versions} versions: every promise held", options.seeds)
            }
            Err(breach) => {
                eprintln!("{breach}");
                return ExitCode::FAILURE;
            }
        },
    }
    ExitCode::SUCCESS
}

#[tokio::main]
async fn block_on(work: impl Future<Output = ()>) {
    work.await;
}
