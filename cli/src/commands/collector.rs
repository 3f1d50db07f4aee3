use std::time::Duration;

use futures_util::{StreamExt, stream};
use snapsync_collector::{PublishError, publish_once};

use super::{App, publish};
use crate::exit::Failure;

/// How many datasets `--once` works on at a time, so that a slow source holds up no other.
const AT_ONCE: usize = 4;

pub(super) async fn run(app: &App<'_>, once: bool) -> Result<(), Failure> {
    app.require_datasets()?;
    if once {
        return collect_once(app).await;
    }
    snapsync_collector::run(
        app.publishing(app.redis()),
        app.config.datasets.clone(),
        app.shutdown.clone(),
    )
    .await;
    Ok(())
}

async fn collect_once(app: &App<'_>) -> Result<(), Failure> {
    let (context, progress) =
        (app.publishing(app.redis()), app.output.progress_of(app.config.datasets.len()));
    let mut results = stream::iter(&app.config.datasets)
        .map(async |(name, config)| {
            (name, publish_once(&context, name, config, Duration::ZERO, app.shutdown).await)
        })
        .buffer_unordered(AT_ONCE);
    let mut failures = Vec::new();
    while let Some((name, result)) = results.next().await {
        progress.inc(1);
        match result {
            Ok(published) => progress.suspend(|| publish::print(app.output, &published))?,
            Err(busy @ PublishError::Busy) => {
                progress.suspend(|| tracing::info!(dataset = %name, "{busy}"))
            }
            Err(error) => failures.push((name, Failure::from(error))),
        }
    }
    let Some(status) = failures.iter().map(|(_, failure)| failure.status).min() else {
        return Ok(());
    };
    let lines: Vec<_> =
        failures.iter().map(|(name, failure)| format!("{name}: {}", failure.message)).collect();
    Err(Failure { status, message: lines.join("\nerror: ") })
}
