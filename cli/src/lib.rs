//! The `snapsync` program. It parses arguments, calls the other crates, and prints their results.
//!
//! - `args`: the command line, and the text of `--help`.
//! - `config`: the config file.
//! - `commands`: one file for each command.
//! - `service`: what long-running commands share: the probe server and the config reload.
//! - `output`: results, logs and progress bars.
//! - `exit`: failures and their exit statuses.

mod args;
mod commands;
mod config;
mod exit;
mod output;
mod service;

use std::process::ExitCode;

use clap::Parser;
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use crate::{args::Cli, exit::Failure, output::Output};

/// Runs the command that the process's arguments name.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let output = Output::new(cli.json, cli.log_format);
    match run(cli, &output) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output.print_failure(&failure);
            ExitCode::from(failure.status as u8)
        }
    }
}

fn run(cli: Cli, output: &Output) -> Result<(), Failure> {
    output.start_logging()?;
    let runtime = Runtime::new().map_err(Failure::service)?;
    let result = runtime.block_on(run_with_signals(cli, output));
    // Dropping the runtime would wait for its threads, and a source may hang in a read forever.
    runtime.shutdown_background();
    result
}

/// Runs the command. The first SIGTERM or SIGINT asks it to shut down, and a second one aborts it.
async fn run_with_signals(cli: Cli, output: &Output) -> Result<(), Failure> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::service)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::service)?;
    let mut next_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let shutdown = CancellationToken::new();
    let signalled_twice = async {
        next_signal().await;
        shutdown.cancel();
        next_signal().await;
    };
    tokio::select! {
        result = commands::run(cli, output, &shutdown) => result,
        () = signalled_twice => Err(Failure::interrupted()),
    }
}
