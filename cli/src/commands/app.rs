//! What every command gets, and the things that commands build from the config.

use std::sync::Arc;

use snapsync_collector::{Author, PublishContext};
use snapsync_common::{
    Services,
    store::{RedisStore, Store},
};
use snapsync_stream::{Name, StreamConfig, StreamContext, Streams, find_route};
use tokio_util::sync::CancellationToken;

use crate::{config::Config, exit::Failure, output::Output};

/// The config, the output and the shutdown signal of this run of the program.
pub(super) struct App<'a> {
    /// The config file, overridden by the environment and the common flags.
    pub(super) config: Config,
    pub(super) author: Author,
    pub(super) output: &'a Output,
    /// Cancelled by the first SIGTERM or SIGINT.
    pub(super) shutdown: &'a CancellationToken,
}

/// A route that a command's argument names.
pub(super) struct SelectedRoute<'a> {
    pub(super) stream: &'a Name,
    pub(super) route: &'a Name,
    pub(super) stream_config: &'a StreamConfig,
}

impl App<'_> {
    /// Returns a new store on the configured Redis.
    pub(super) fn redis(&self) -> Arc<dyn Store> {
        let url = self.config.redis.clone().unwrap_or_default();
        Arc::new(RedisStore::new(url, self.config.namespace.clone()))
    }

    pub(super) fn services(&self, store: Arc<dyn Store>) -> Services {
        Services::with_credentials(store, self.config.node.credentials())
    }

    pub(super) fn publish_context(&self, store: Arc<dyn Store>) -> PublishContext {
        let mut context = PublishContext::new(self.services(store));
        context.notify = self.config.notify.clone();
        context.author = self.author.clone();
        context
    }

    pub(super) fn stream_context(&self, store: Arc<dyn Store>) -> StreamContext {
        StreamContext::new(self.services(store), self.config.notify.clone())
            .with_author(self.author.clone())
    }

    /// Fails if the config has no datasets.
    pub(super) fn require_datasets(&self) -> Result<(), Failure> {
        if self.config.datasets.is_empty() {
            return Err(Failure::input(
                "nothing to collect: pass -c FILE, with a [datasets.NAME] section in it",
            ));
        }
        Ok(())
    }

    /// Returns the config's streams. Fails if there are none.
    pub(super) fn require_streams(&self) -> Result<&Streams, Failure> {
        if self.config.streams.is_empty() {
            return Err(Failure::input(
                "there is no stream: pass -c FILE, with a [streams.NAME] section in it",
            ));
        }
        Ok(&self.config.streams)
    }

    /// Fails if the config has neither datasets nor streams.
    pub(super) fn require_datasets_or_streams(&self) -> Result<(), Failure> {
        if self.config.streams.is_empty() { self.require_datasets() } else { Ok(()) }
    }

    /// Finds the route that `name` refers to, which is either `ROUTE` or `STREAM.ROUTE`.
    pub(super) fn select_route(&self, name: &str) -> Result<SelectedRoute<'_>, Failure> {
        let streams = self.require_streams()?;
        let (stream, route) = find_route(streams, name)?;
        Ok(SelectedRoute { stream, route, stream_config: &streams[stream] })
    }

    /// Fails if the route belongs to a migration, because then only the migration may write to it.
    ///
    /// Only the migration knows in which direction to copy, and takes the locks that applications
    /// rely on.
    pub(super) fn require_writable(&self, stream: &Name, route: &Name) -> Result<(), Failure> {
        let full_name = format!("{stream}.{route}");
        if find_route(&self.config.runnable_streams, &full_name).is_err() {
            let message = format!("{route} belongs to a migration, whose `run` repairs it");
            return Err(Failure::input(message));
        }
        Ok(())
    }

    /// Runs `work`, but drops it at shutdown. This suits work that has nothing to clean up.
    pub(super) async fn interruptible<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        match self.shutdown.run_until_cancelled(work).await {
            Some(result) => result,
            None => Err(Failure::interrupted()),
        }
    }
}
