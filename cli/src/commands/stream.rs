//! `stream`: runs the configured streams. `up` also runs them through this file.

use std::{net::SocketAddr, sync::Arc};

use snapsync_common::store::Store;
use snapsync_stream::{StreamStatuses, Streams};
use tokio::sync::watch;

use super::{App, stream_progress::with_progress_bars};
use crate::{
    config::Config,
    exit::{Failure, combine_failures},
    service::{ConfigStatus, serve_probes, watch_config},
};

pub(super) async fn run(app: &App<'_>, listen: Option<SocketAddr>) -> Result<(), Failure> {
    app.require_streams()?;
    if app.config.runnable_streams.is_empty() {
        return Err(Failure::input(
            "every route belongs to a migration: run `snapsync migrate -c FILE NAME run`",
        ));
    }
    let statuses = StreamStatuses::default();
    let (streams_sender, streams) = watch::channel(app.config.runnable_streams.clone());
    let apply_config = |config: Config| {
        streams_sender.send_replace(config.runnable_streams);
    };
    let config_status = ConfigStatus::default();
    let probes = serve_probes(
        &app.config,
        listen,
        vec![Box::new(statuses.clone()), Box::new(config_status.clone())],
    );
    let store = app.redis();
    tokio::select! {
        biased;
        failure = probes => failure,
        failure = watch_config(&app.config, &config_status, &*store, apply_config) => failure,
        result = run_streams(app, store.clone(), streams, statuses) => result,
    }
}

/// Runs `streams` until shutdown, or until all of them have ended.
pub(super) async fn run_streams(
    app: &App<'_>,
    store: Arc<dyn Store>,
    streams: watch::Receiver<Streams>,
    statuses: StreamStatuses,
) -> Result<(), Failure> {
    let context = app.stream_context(store);
    let run = snapsync_stream::run(context, streams, statuses.clone(), app.shutdown.clone());
    let errors = with_progress_bars(&statuses, run).await;
    combine_failures(errors.into_iter().map(Failure::from).collect())
}
