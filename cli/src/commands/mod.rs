//! One file per command, and the settings that they share.

mod check;
mod collector;
mod diff;
mod export;
mod history;
mod node;
mod operate;
mod outcome;
mod publish;
mod reload;
mod status;
mod up;
mod versions;
mod wait;

use std::sync::Arc;

use snapsync_collector::{Context, Operation};
use snapsync_common::{
    Services, Token,
    store::{RedisStore, Store},
};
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
    if let Some(name) = cli.namespace.filter(|name| !name.is_empty()) {
        config.namespace = name.parse().map_err(Failure::input)?;
    }
    // An empty token is an error, or a secret that failed to load would leave the node open.
    if !cli.token.is_empty() {
        config.node.tokens = cli
            .token
            .into_iter()
            .map(Token::try_from)
            .collect::<Result<_, _>>()
            .map_err(Failure::input)?;
    }
    let app = App { config, output, shutdown };
    match cli.command {
        Command::Up(args) => up::run(&app, args).await,
        Command::Collector { once } => collector::run(&app, once).await,
        Command::Node(args) => node::run(&app, args).await,
        Command::Publish(args) => publish::run(&app, args).await,
        Command::Status { max_age } => app.interruptible(status::run(&app, max_age)).await,
        Command::Check => app.interruptible(check::run(&app)).await,
        Command::History { dataset } => app.interruptible(history::run(&app, &dataset)).await,
        Command::Diff(args) => app.interruptible(diff::run(&app, args)).await,
        Command::Approve { dataset, digest, wait } => {
            operate::run(&app, &dataset, Operation::Approve(digest), wait.wait).await
        }
        Command::Rollback { dataset, to, wait } => {
            operate::run(&app, &dataset, Operation::Rollback(to), wait.wait).await
        }
        Command::Pause { dataset } => operate::run(&app, &dataset, Operation::Pause, None).await,
        Command::Resume { dataset } => operate::run(&app, &dataset, Operation::Resume, None).await,
        Command::Delete { dataset } => operate::run(&app, &dataset, Operation::Delete, None).await,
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

    fn services(&self, store: Arc<dyn Store>) -> Services {
        Services::with_token(store, self.config.node.tokens.first().cloned())
    }

    fn publishing(&self, store: Arc<dyn Store>) -> Context {
        let mut context = Context::new(self.services(store));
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
    async fn interruptible<T>(
        &self,
        command: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.shutdown
            .run_until_cancelled(command)
            .await
            .unwrap_or_else(|| Err(Failure::interrupted()))
    }
}
