//! The `snapsync` program: arguments, wiring and output. The work is done in the other crates.
//!
//! `args` is the command line, `config` the config file, and `commands` has one file per command.

mod args;
mod commands;
mod config;
mod exit;
mod output;

use std::process::ExitCode;

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{args::Cli, exit::Failure, output::Output};

/// Runs the command that the process's arguments name.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let output = Output::new(cli.json, cli.log_format);
    let result = output.start_logging().and_then(|()| {
        let runtime = tokio::runtime::Runtime::new().map_err(Failure::service)?;
        let result = runtime.block_on(run(cli, &output));
        // A source that hangs in a read must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    result.map_or_else(|failure| output.fail(&failure), |()| ExitCode::SUCCESS)
}

/// The first signal asks the command to stop; a second one stops it.
async fn run(cli: Cli, output: &Output) -> Result<(), Failure> {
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
