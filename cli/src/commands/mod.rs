//! One file per command, and the settings that they share.

mod collector;
mod export;
mod node;
mod publish;
mod status;
mod up;

use std::sync::Arc;

use snapsync_collector::Context;
use snapsync_common::store::{RedisStore, Store};
use tokio_util::sync::CancellationToken;

use crate::{
    args::{Cli, Command},
    config::Config,
    exit::Failure,
    output::Output,
};

pub(crate) async fn run(
    cli: Cli,
    output: &Output,
    shutdown: &CancellationToken,
) -> Result<(), Failure> {
    let mut config = cli.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    if let Some(url) = cli.redis.filter(|url| !url.is_empty()) {
        config.redis = Some(url.parse().map_err(Failure::input)?);
    }
    config.namespace = cli.namespace.unwrap_or(config.namespace);
    let app = App { config, output, shutdown };
    match cli.command {
        Command::Up(args) => up::run(&app, args).await,
        Command::Collector { once } => collector::run(&app, once).await,
        Command::Node(args) => node::run(&app, args).await,
        Command::Publish(args) => publish::run(&app, args).await,
        Command::Status => app.interruptible(status::run(&app)).await,
        Command::Export { dataset, version } => {
            app.interruptible(export::run(&app, &dataset, version)).await
        }
    }
}

/// What every command gets.
struct App<'a> {
    /// The config file, overridden by the environment and the common flags.
    config: Config,
    output: &'a Output,
    shutdown: &'a CancellationToken,
}

impl App<'_> {
    fn redis(&self) -> Arc<dyn Store> {
        Arc::new(RedisStore::new(
            self.config.redis.clone().unwrap_or_default(),
            self.config.namespace.clone(),
        ))
    }

    fn publishing(&self, store: Arc<dyn Store>) -> Context {
        let mut context = Context::new(store);
        context.notify = self.config.notify.clone();
        context
    }

    fn require_datasets(&self) -> Result<(), Failure> {
        if self.config.datasets.is_empty() {
            return Err(Failure::input(
                "nothing to collect: pass -c FILE, with a [datasets.NAME] section in it",
            ));
        }
        Ok(())
    }

    /// For a command that has nothing to clean up.
    async fn interruptible(
        &self,
        command: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        self.shutdown
            .run_until_cancelled(command)
            .await
            .unwrap_or_else(|| Err(Failure::interrupted()))
    }
}
