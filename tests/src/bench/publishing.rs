//! A running collector's work on one dataset, done on demand and timed.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use snapsync_collector::{Context, DatasetConfig, Job, Outcome, Source, Syntax};
use snapsync_common::{Namespace, Result, Services, Version, store::RedisStore};
use tokio_util::sync::CancellationToken;

use crate::rig::{Call, Tap, Tapped};

/// Notes when each version's commit was sent.
#[derive(Debug, Default)]
struct Stopwatch(Mutex<Vec<(Version, Instant)>>);

impl Tap for Stopwatch {
    async fn around<T: Send>(
        &self,
        kind: Call<'_>,
        call: impl Future<Output = Result<T>> + Send,
    ) -> Result<T> {
        if let Call::Commit(manifest) = kind {
            self.0.lock().push((manifest.version, Instant::now()));
        }
        call.await
    }
}

pub(super) struct Collector {
    store: Arc<Tapped<Stopwatch>>,
    job: Job,
}

impl Collector {
    pub(super) fn new(url: &str, dataset: &str, file: &Path) -> Self {
        let redis = RedisStore::new(url.parse().unwrap(), Namespace::default());
        let store = Arc::new(Tapped { store: Arc::new(redis), tap: Stopwatch::default() });
        let config =
            DatasetConfig::new(Source::file(file.into(), Syntax::default()), "id".parse().unwrap());
        let (context, dataset) =
            (Context::new(Services::new(store.clone())), dataset.parse().unwrap());
        Self { job: Job::new(&context, &dataset, &config, &CancellationToken::new()), store }
    }

    /// Collects the file. Gives the new version and the moment of its commit, if there is one.
    pub(super) async fn publish(&mut self) -> Option<(Version, Instant)> {
        let published = self.job.once(Duration::ZERO).await.unwrap();
        let commits = std::mem::take(&mut *self.store.tap.0.lock());
        commits.first().copied().filter(|_| published.outcome == Outcome::Published)
    }
}
