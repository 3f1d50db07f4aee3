//! One file per command, and the settings that they share.

mod check;
mod collector;
mod diff;
mod export;
mod history;
mod migrate;
mod node;
mod operate;
mod outcome;
mod parked;
mod probes;
mod publish;
mod reload;
mod status;
mod stream;
mod stream_status;
mod up;
mod verify;
mod versions;
mod wait;

use std::{io::Write, sync::Arc};

use clap::CommandFactory;
use snapsync_collector::{Operation, PublishContext};
use snapsync_common::{
    Services, Token,
    store::{RedisStore, Store},
};
use tokio_util::sync::CancellationToken;

use crate::{
    args::{Cli, Command},
    config::Config,
    exit::Failure,
    output::{Output, written},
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
        Command::Stream { listen } => stream::run(&app, listen).await,
        Command::Parked(args) => app.interruptible(parked::run(&app, args)).await,
        Command::Verify(args) => app.interruptible(verify::run(&app, args)).await,
        Command::Refresh(args) => app.interruptible(stream::refresh(&app, args)).await,
        Command::Migrate(args) => migrate::run(&app, args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "snapsync", &mut script);
            written(std::io::stdout().write_all(&script))
        }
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

    fn publishing(&self, store: Arc<dyn Store>) -> PublishContext {
        let mut context = PublishContext::new(self.services(store));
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

    fn require_work(&self) -> Result<(), Failure> {
        if self.config.streams.is_empty() { self.require_datasets() } else { Ok(()) }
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
