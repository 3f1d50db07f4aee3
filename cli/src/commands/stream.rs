//! `stream`, and what other commands do about streams.

use std::{net::SocketAddr, sync::Arc};

use serde_json::json;
use snapsync_common::store::Store;
use snapsync_stream::{
    Board, Host, Migration, Name, Request, Scope, StreamConfig, Streams, find_route,
};
use tokio::sync::watch;

use super::{App, outcome, probes, reload};
use crate::{args::RefreshArgs, exit::Failure, output::plural};

pub(super) async fn run(app: &App<'_>, listen: Option<SocketAddr>) -> Result<(), Failure> {
    app.streams()?;
    if app.config.running_streams.is_empty() {
        return Err(Failure::input(
            "every route belongs to a migration: run `snapsync migrate -c FILE NAME run`",
        ));
    }
    let (board, (sender, streams)) =
        (Board::default(), watch::channel(app.config.running_streams.clone()));
    tokio::select! {
        biased;
        failed = probes::serve(app, listen, vec![Box::new(board.clone())]) => failed,
        failed = reload::follow(app, |config| _ = sender.send_replace(config.running_streams)) => failed,
        ended = keep_streaming(app, app.redis(), streams, board) => ended,
    }
}

/// Runs until shutdown, or until every stream has ended.
pub(super) async fn keep_streaming(
    app: &App<'_>,
    store: Arc<dyn Store>,
    streams: watch::Receiver<Streams>,
    board: Board,
) -> Result<(), Failure> {
    let errors = snapsync_stream::run(app.host(store), streams, board, app.shutdown.clone()).await;
    outcome::combine(errors.into_iter().map(Failure::from).collect())
}

pub(super) async fn check(app: &App<'_>, store: Arc<dyn Store>) -> Result<Vec<Failure>, Failure> {
    let (host, mut failures) = (app.host(store), Vec::new());
    let mut results = Vec::new();
    for (name, config) in &app.config.streams {
        results.push((name, "stream", snapsync_stream::check(&host, name, config).await));
    }
    for (name, config) in &app.config.migrations {
        results.push((
            name,
            "migration",
            Migration::new(&host, name, config, &app.config.streams)?.check().await,
        ));
    }
    for (name, kind, result) in results {
        match result {
            Ok(findings) => {
                let (fatal, warnings): (Vec<_>, Vec<_>) =
                    findings.iter().partition(|finding| finding.is_fatal);
                let verdict = if fatal.is_empty() {
                    format!("the {kind} is ready")
                } else {
                    plural(fatal.len() as u64, "problem")
                };
                let warnings = warnings
                    .iter()
                    .map(|warning| format!("\n{name}: warning: {}", warning.message));
                let text = || format!("{name}: {verdict}{}", warnings.collect::<String>());
                app.output.result(&json!({ kind: name, "findings": findings }), text)?;
                failures.extend(
                    fatal.iter().map(|finding| Failure::input(&finding.message).about(name)),
                );
            }
            Err(error) => failures.push(Failure::from(error).about(name)),
        }
    }
    Ok(failures)
}

pub(super) async fn refresh(
    app: &App<'_>,
    RefreshArgs { route, scope }: RefreshArgs,
) -> Result<(), Failure> {
    let ((stream, route), config) = app.route(&route)?;
    app.may_write(stream, route)?;
    let (what, scope) = match (scope.key, scope.tenant) {
        (keys, _) if !keys.is_empty() => (plural(keys.len() as u64, "key"), Scope::Keys(keys)),
        (_, tenants) if !tenants.is_empty() => {
            (plural(tenants.len() as u64, "tenant"), Scope::Tenants(tenants))
        }
        _ => ("all keys".into(), Scope::All),
    };
    let (host, progress) = (app.host(app.redis()), app.output.counter("refreshing", ""));
    Request::Refresh { route: route.clone(), scope }.carry_out(&host, stream, config).await?;
    progress.finish_and_clear();
    app.output.result(&json!({ "stream": stream, "route": route, "outcome": "refreshed" }), || {
        format!("{route}: refreshed {what}")
    })
}

impl App<'_> {
    pub(super) fn host(&self, store: Arc<dyn Store>) -> Host {
        Host::new(self.services(store), self.config.notify.clone())
    }

    pub(super) fn streams(&self) -> Result<&Streams, Failure> {
        let streams = Some(&self.config.streams).filter(|streams| !streams.is_empty());
        streams.ok_or(Failure::input(
            "there is no stream: pass -c FILE, with a [streams.NAME] section in it",
        ))
    }

    /// Only a migration knows which way to copy, and takes the locks that applications rely on.
    pub(super) fn may_write(&self, stream: &Name, route: &Name) -> Result<(), Failure> {
        let is_free =
            find_route(&self.config.running_streams, &format!("{stream}.{route}")).is_ok();
        is_free.then_some(()).ok_or(Failure::input(format!(
            "{route} belongs to a migration, whose `run` repairs it"
        )))
    }

    /// The stream and the route that `name` stands for, and that stream's config.
    pub(super) fn route(&self, name: &str) -> Result<((&Name, &Name), &StreamConfig), Failure> {
        let (stream, route) = find_route(self.streams()?, name)?;
        Ok(((stream, route), &self.config.streams[stream]))
    }
}

impl From<snapsync_stream::Error> for Failure {
    fn from(error: snapsync_stream::Error) -> Self {
        match error {
            snapsync_stream::Error::Setup(_) => Self::input(error),
            snapsync_stream::Error::Blocked(_) => Self::attention(error),
            _ => Self::service(error),
        }
    }
}
