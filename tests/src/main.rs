//! `cargo lab`: the benchmark, and the other long runs.
//!
//! Started under the name `snapsync`, it is that program. Cargo cannot give one package another's
//! binary, and this way the program under test is never stale.

use std::{env, process::ExitCode};

use clap::Parser;
use snapsync_tests::bench;

/// Measures snapsync on real servers, which it starts on loopback.
#[derive(Parser)]
#[command(bin_name = "cargo lab")]
enum Lab {
    /// Compare snapsync with the plain method of one ZSET member per record
    Bench(bench::Options),
    #[command(subcommand, hide = true)]
    Rival(bench::Rival),
}

fn main() -> ExitCode {
    if env::args_os().next().is_some_and(|name| name == "snapsync") {
        return snapsync::main();
    }
    run(Lab::parse())
}

#[tokio::main]
async fn run(lab: Lab) -> ExitCode {
    let program = env::current_exe().expect("the program knows its path");
    match lab {
        Lab::Bench(options) => bench::run(&program, &options).await,
        Lab::Rival(rival) => rival.run().await,
    }
    ExitCode::SUCCESS
}
