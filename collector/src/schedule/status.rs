//! Records and logs the result of each collection.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use snapsync_common::{
    DatasetName, Timestamp,
    net::metrics::{self, Counters, Histogram},
};

use crate::{CollectError, Outcome, PublishError, PublishSummary};

/// The result of collecting and publishing a dataset one time.
type CycleResult = Result<PublishSummary, PublishError>;

/// The results of each dataset's collections. Clones share the same data.
#[derive(Clone, Debug)]
pub struct CollectorStatus {
    pub(super) datasets: Arc<Mutex<BTreeMap<DatasetName, DatasetStatus>>>,
    /// The number of collections, by dataset and result.
    pub(super) collections: Counters<2>,
    pub(super) durations: Histogram,
}

/// The latest results of one dataset.
#[derive(Debug)]
pub(super) struct DatasetStatus {
    pub(super) last_result: CycleResult,
    /// The start of the last collection that was published or that matched the head.
    pub(super) last_success: Option<Timestamp>,
    /// Whether a collection that this collector has held still waits for a person.
    pub(super) is_held: bool,
    /// Whether another collector has collected since, so that `last_result` is out of date.
    pub(super) is_standby: bool,
}

impl Default for CollectorStatus {
    fn default() -> Self {
        Self {
            datasets: Arc::default(),
            collections: Counters::default(),
            durations: metrics::duration_histogram(),
        }
    }
}

impl CollectorStatus {
    /// Records and logs the result of one collection.
    pub(super) fn record(
        &self,
        dataset: &DatasetName,
        started: Timestamp,
        duration: Duration,
        result: CycleResult,
    ) {
        let labels = [("dataset", dataset.to_string()), ("result", result_label(&result).into())];
        self.collections.get_or_create(&labels).inc();
        self.durations.observe(duration.as_secs_f64());

        let mut datasets = self.datasets.lock();
        let previous = datasets.get(dataset);
        let last_success = match outcome_of(&result) {
            Ok(Outcome::Published | Outcome::Unchanged | Outcome::Staged { .. }) => Some(started),
            _ => previous.and_then(|status| status.last_success),
        };
        let is_held = match outcome_of(&result) {
            Ok(Outcome::Paused) | Err(_) => previous.is_some_and(|status| status.is_held),
            Ok(outcome) => matches!(outcome, Outcome::Held { .. }),
        };
        log_result(dataset, &result, previous.map(|status| &status.last_result));
        datasets.insert(
            dataset.clone(),
            DatasetStatus { last_result: result, last_success, is_held, is_standby: false },
        );
    }

    pub(super) fn mark_standby(&self, dataset: &DatasetName) {
        if let Some(status) = self.datasets.lock().get_mut(dataset) {
            status.is_standby = true;
        }
    }

    pub(super) fn is_held(&self, dataset: &DatasetName) -> bool {
        self.datasets.lock().get(dataset).is_some_and(|status| status.is_held)
    }

    pub(super) fn mark_not_held(&self, dataset: &DatasetName) {
        if let Some(status) = self.datasets.lock().get_mut(dataset) {
            status.is_held = false;
        }
    }

    pub(super) fn remove(&self, dataset: &DatasetName) {
        self.datasets.lock().remove(dataset);
    }
}

fn outcome_of(result: &CycleResult) -> Result<&Outcome, &PublishError> {
    result.as_ref().map(|summary| &summary.outcome)
}

/// Returns the value of the `result` label in the `collections` metric.
fn result_label(result: &CycleResult) -> &'static str {
    match outcome_of(result) {
        Ok(Outcome::Published) => "published",
        Ok(Outcome::Unchanged) => "unchanged",
        Ok(Outcome::Held { .. }) => "held",
        Ok(Outcome::Paused) => "paused",
        Ok(Outcome::Staged { .. }) => "staged",
        Ok(Outcome::Waiting) => "waiting",
        Err(PublishError::Collect(CollectError::Input(_))) => "bad_input",
        Err(PublishError::Collect(_)) => "source_failed",
        Err(_) => "store_failed",
    }
}

/// Logs every new version. Any other result is logged only if it differs from the `previous` one.
fn log_result(dataset: &DatasetName, result: &CycleResult, previous: Option<&CycleResult>) {
    if let Ok(PublishSummary { outcome: Outcome::Published, version, records, counts, .. }) = result
    {
        tracing::info!(
            %dataset,
            version = version.0,
            records,
            added = counts.added,
            changed = counts.changed,
            removed = counts.removed,
            "published"
        );
        return;
    }

    let outcome = outcome_of(result);
    let previous = previous.map(outcome_of);
    if previous == Some(outcome) {
        return;
    }
    match outcome {
        Ok(Outcome::Held { reason, .. }) => {
            tracing::warn!(%dataset, "held: {reason}. See `snapsync diff {dataset} --held`");
        }
        Ok(Outcome::Paused) => {
            tracing::warn!(%dataset, "paused, until `snapsync resume {dataset}`");
        }
        Ok(Outcome::Staged { stage }) => {
            tracing::info!(%dataset, "staged, and has reached the stage {stage}")
        }
        Ok(Outcome::Waiting) => {
            tracing::info!(%dataset, "a newer collection waits for the rollout to end")
        }
        // The head is expected to match the source right after a publish.
        Ok(_) if previous == Some(Ok(&Outcome::Published)) => {}
        Ok(_) => tracing::info!(%dataset, "the head matches the source"),
        Err(error @ PublishError::Mirror(_)) => tracing::warn!(%dataset, "{error}"),
        Err(error) => tracing::warn!(%dataset, "nothing published: {error}"),
    }
}
