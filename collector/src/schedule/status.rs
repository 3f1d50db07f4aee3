use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use snapsync_common::{
    DatasetName, Timestamp,
    net::metrics::{
        Counters, Histogram, {self},
    },
};

use crate::{CollectError, Outcome, PublishError, Published};

type Turn = Result<Published, PublishError>;

/// How each dataset's collections have gone. Clones share it.
#[derive(Clone, Debug)]
pub struct CollectorStatus {
    pub(super) entries: Arc<Mutex<BTreeMap<DatasetName, Entry>>>,
    pub(super) collections: Counters<2>,
    pub(super) durations: Histogram,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) turn: Turn,
    /// When the last good collection began.
    pub(super) good: Option<Timestamp>,
}

impl Default for CollectorStatus {
    fn default() -> Self {
        Self {
            entries: Arc::default(),
            collections: Counters::default(),
            durations: metrics::durations(),
        }
    }
}

impl CollectorStatus {
    /// Records a turn that `began` and `took` so long.
    pub(super) fn post(&self, dataset: &DatasetName, began: Timestamp, took: Duration, turn: Turn) {
        let result = match turn.as_ref().map(|published| &published.outcome) {
            Ok(Outcome::Published) => "published",
            Ok(Outcome::Unchanged) => "unchanged",
            Ok(Outcome::Held { .. }) => "held",
            Ok(Outcome::Paused) => "paused",
            Err(PublishError::Collect(CollectError::Input(_))) => "bad_input",
            Err(PublishError::Collect(_)) => "source_failed",
            Err(_) => "store_failed",
        };
        self.collections
            .get_or_create(&[("dataset", dataset.to_string()), ("result", result.into())])
            .inc();
        self.durations.observe(took.as_secs_f64());

        let mut entries = self.entries.lock();
        let earlier = entries.get(dataset).and_then(|entry| entry.good);
        let good = if matches!(result, "published" | "unchanged") { Some(began) } else { earlier };
        log(dataset, &turn, entries.get(dataset).map(|entry| &entry.turn));
        entries.insert(dataset.clone(), Entry { turn, good });
    }

    pub(super) fn remove(&self, dataset: &DatasetName) {
        self.entries.lock().remove(dataset);
    }
}

/// Logs a new version and a change of state, but not the same news again.
fn log(dataset: &DatasetName, turn: &Turn, before: Option<&Turn>) {
    let state = |turn: &Turn| turn.clone().map(|published| published.outcome);
    match (turn, before.map(state)) {
        (Ok(Published { outcome: Outcome::Published, version, records, counts, .. }), _) => {
            let (added, changed, removed) = (counts.added, counts.changed, counts.removed);
            tracing::info!(%dataset, version = version.0, records, added, changed, removed, "published");
        }
        (_, Some(before)) if before == state(turn) => {}
        (Ok(Published { outcome: Outcome::Held { reason, .. }, .. }), _) => {
            tracing::warn!(%dataset, "held: {reason}. See `snapsync diff {dataset} --held`");
        }
        (Ok(Published { outcome: Outcome::Paused, .. }), _) => {
            tracing::warn!(%dataset, "paused, until `snapsync resume {dataset}`");
        }
        (Ok(_), Some(Ok(Outcome::Published))) => {}
        (Ok(_), _) => tracing::info!(%dataset, "the head matches the source"),
        (Err(error @ PublishError::Mirror(_)), _) => tracing::warn!(%dataset, "{error}"),
        (Err(error), _) => tracing::warn!(%dataset, "nothing published: {error}"),
    }
}
