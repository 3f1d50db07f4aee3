//! The part of `--wait` that drives a staged rollout to its end.

use std::{path::Path, sync::Arc, time::Duration};

use snapsync_collector::{Program, PublishError, PublishSummary, RolloutDriver, RolloutStep};
use snapsync_common::{
    DatasetName, History, Version,
    format::{Reason, Rollout},
    store::Store,
};
use tokio::time::Instant;

use super::{App, wait::DEFAULT_TIMEOUT};
use crate::{config::Config, exit::Failure, output::printable};

/// Drives the rollout of the `staged` version. Returns the version that then goes to every node.
pub(super) async fn until_promoted(
    app: &App<'_>,
    store: &Arc<dyn Store>,
    staged: &PublishSummary,
    timeout: Option<Duration>,
) -> Result<Version, Failure> {
    let PublishSummary { dataset, version, .. } = staged;
    until_ended(app, store, dataset, timeout).await?;

    // Only pauses come between a rollout's start and the version that ends it.
    let history = History::read(&**store, dataset, *version).await?;
    let is_pause = |reason| matches!(reason, Reason::Paused | Reason::Resumed);
    let end = history.manifests().iter().find(|manifest| !is_pause(manifest.reason));
    let cause = match end {
        Some(end) if end.reason == Reason::Promoted => return Ok(end.version),
        Some(end) => match &end.controls.aborted {
            Some(abort) => printable(&abort.objection.message),
            None => format!("version {} has replaced it", end.version),
        },
        None => "Redis has lost it".into(),
    };
    Err(Failure::attention(format!("the rollout of version {version} is aborted, because {cause}")))
}

/// Drives the rollout of `dataset` that is in progress, if there is one, until it has ended.
///
/// Without a `timeout`, it gives up only when the rollout has made no progress for the default time.
pub(super) async fn until_ended(
    app: &App<'_>,
    store: &Arc<dyn Store>,
    dataset: &DatasetName,
    timeout: Option<Duration>,
) -> Result<(), Failure> {
    let history = app
        .interruptible(async { Ok(History::read_newest(&**store, dataset, None).await?) })
        .await?;
    let Some(rollout) = history.rollout() else { return Ok(()) };
    let check = find_check(app, dataset, rollout);
    if check.is_none() && rollout.plan().has_check {
        tracing::warn!(
            "the rollout's check is in the collector's config: without -c, only a collector can move it on"
        );
    }
    let mut driver =
        RolloutDriver::new(&app.publish_context(store.clone()), dataset, check, app.shutdown);
    let version = rollout.staged.version;
    tracing::info!("waiting for the rollout of version {version}");

    let started = Instant::now();
    let mut last_progress = started;
    loop {
        let state = match driver.step().await {
            Ok(RolloutStep::Ended) => return Ok(()),
            Ok(RolloutStep::Progressing) => {
                last_progress = Instant::now();
                "is still baking".into()
            }
            Ok(RolloutStep::Waiting(state)) => printable(&state),
            Err(error @ PublishError::Store(_)) => format!("waits for Redis: {error}"),
            Err(error) => return Err(error.into()),
        };
        // A collector may start the next rollout before this process has seen the end of its own.
        let newest = History::read_newest(&**store, dataset, None).await;
        if newest.is_ok_and(|newest| {
            newest.rollout().is_none_or(|newest| newest.started != rollout.started)
        }) {
            return Ok(());
        }
        let deadline = timeout.map_or(last_progress + DEFAULT_TIMEOUT, |timeout| started + timeout);
        if Instant::now() >= deadline {
            return Err(Failure::service(format!(
                "the wait has timed out, and the rollout of version {version} {state}"
            )));
        }
        driver.pause().await;
    }
}

/// Returns the check from this command's config file, or else from the file that the plan names.
fn find_check(app: &App<'_>, dataset: &DatasetName, rollout: &Rollout) -> Option<Program> {
    if let Some(configured) = app.config.datasets.get(dataset) {
        return configured.rollout_check.clone();
    }
    let path = Path::new(rollout.plan().config_file.as_ref()?);
    let mut config = path.is_file().then(|| Config::load(path).ok())??;
    config.datasets.remove(dataset)?.rollout_check
}
