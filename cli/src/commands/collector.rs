use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use serde_json::json;
use snapsync_collector::{Board, Job, PublishError};
use snapsync_common::store::Store;
use tokio::{net::TcpListener, sync::watch};

use super::{App, outcome, reload};
use crate::exit::Failure;

/// How many datasets `--once` works on at a time, so that a slow source holds up no other.
const AT_ONCE: usize = 8;

pub(super) async fn run(app: &App<'_>, once: bool) -> Result<(), Failure> {
    app.require_datasets()?;
    if once { collect_once(app).await } else { keep_collecting(app, app.redis()).await }
}

/// Runs the schedule until shutdown, with its probes, and follows the config file.
pub(super) async fn keep_collecting(app: &App<'_>, store: Arc<dyn Store>) -> Result<(), Failure> {
    let (board, (sender, datasets)) =
        (Board::default(), watch::channel(app.config.datasets.clone()));
    let probes = async {
        let Some(address) = app.config.collector.listen else {
            return std::future::pending().await;
        };
        let listener = TcpListener::bind(address).await?;
        tracing::info!("the collector's probes are at http://{}", listener.local_addr()?);
        board.clone().serve(listener, app.config.node.tokens.clone()).await
    };
    let collect = snapsync_collector::run(
        app.publishing(store),
        datasets,
        board.clone(),
        app.shutdown.clone(),
    );
    tokio::select! {
        biased;
        failed = probes => failed.map_err(|error| Failure::service(format!("`collector.listen`: {error}"))),
        failed = reload::follow(app, &sender) => failed,
        () = collect => Ok(()),
    }
}

async fn collect_once(app: &App<'_>) -> Result<(), Failure> {
    let (context, progress) =
        (app.publishing(app.redis()), app.output.progress_of(app.config.datasets.len()));
    let mut results = stream::iter(&app.config.datasets)
        .map(async |(name, config)| {
            (name, Job::new(&context, name, config, app.shutdown).once(Duration::ZERO).await)
        })
        .buffer_unordered(AT_ONCE);
    let mut failures = Vec::new();
    while let Some((name, result)) = results.next().await {
        progress.inc(1);
        let reported = progress.suspend(|| match result {
            Ok(published) => outcome::report(app.output, &published),
            Err(busy @ PublishError::Busy) => {
                let line = json!({ "dataset": name, "outcome": "busy" });
                app.output.result(&line, || format!("{name}: {busy}"))
            }
            Err(error) => Err(Failure::from(error).about(name)),
        });
        failures.extend(reported.err());
    }
    outcome::combine(failures)
}
