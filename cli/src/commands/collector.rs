use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;
use snapsync_collector::{CollectorStatus, Job, PublishError};
use tokio::sync::watch;

use super::{App, outcome, probes, reload};
use crate::exit::Failure;

/// How many datasets `--once` works on at a time, so that a slow source holds up no other.
const AT_ONCE: usize = 8;

pub(super) async fn run(app: &App<'_>, once: bool) -> Result<(), Failure> {
    app.require_datasets()?;
    if once {
        return collect_once(app).await;
    }
    let (board, (sender, datasets)) =
        (CollectorStatus::default(), watch::channel(app.config.datasets.clone()));
    tokio::select! {
        biased;
        failed = probes::serve(app, None, vec![Box::new(board.clone())]) => failed,
        failed = reload::follow(app, |config| _ = sender.send_replace(config.datasets)) => failed,
        () = snapsync_collector::run(app.publishing(app.redis()), datasets, board, app.shutdown.clone()) => Ok(()),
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
