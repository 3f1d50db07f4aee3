//! A running collector's work on one dataset, done on demand and timed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use snapsync_collector::{DatasetConfig, FormatOptions, Job, Outcome, PublishContext, Source};
use snapsync_common::{Namespace, Result, Services, Version, store::RedisStore};
use tokio_util::sync::CancellationToken;

use super::workload::Workload;
use crate::harness::{Call, InterceptedStore, Interceptor, TestEnv};

pub(super) const DATASET: &str = "data";

/// Notes when each version's commit was sent.
#[derive(Debug, Default)]
struct Stopwatch(Mutex<Vec<(Version, Instant)>>);

impl Interceptor for Stopwatch {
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
    store: Arc<InterceptedStore<Stopwatch>>,
    job: Job,
}

impl Collector {
    /// A collector that has published the workload, or found it published.
    pub(super) async fn new(env: &TestEnv, workload: &Workload) -> Self {
        let redis = RedisStore::new(env.url.parse().unwrap(), Namespace::default());
        let store = Arc::new(InterceptedStore {
            store: Arc::new(redis),
            interceptor: Stopwatch::default(),
        });
        let config = DatasetConfig::new(
            Source::file(workload.path.clone(), FormatOptions::default()),
            "id".parse().unwrap(),
        );
        let (context, dataset) =
            (PublishContext::new(Services::new(store.clone())), DATASET.parse().unwrap());
        let mut job = Job::new(&context, &dataset, &config, &CancellationToken::new());
        job.once(Duration::ZERO).await.unwrap();
        Self { job, store }
    }

    /// Collects the file, which must have changed. Gives the new version and the moment of its commit.
    pub(super) async fn publish(&mut self) -> (u64, Instant) {
        let published = self.job.once(Duration::ZERO).await.unwrap();
        assert_eq!(published.outcome, Outcome::Published);
        let commits = std::mem::take(&mut *self.store.interceptor.0.lock());
        let commit = commits.iter().find(|(version, _)| *version == published.version);
        (published.version.0, commit.unwrap().1)
    }
}
