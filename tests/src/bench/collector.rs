//! A collector that runs inside the benchmark, so that the time of each commit can be recorded.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use snapsync_collector::{
    DatasetConfig, DatasetJob, FormatOptions, Outcome, PublishContext, Source,
};
use snapsync_common::{Namespace, Result, Services, store::RedisStore};
use tokio_util::sync::CancellationToken;

use super::workload::Workload;
use crate::harness::{InterceptedStore, Interceptor, StoreCall, TestEnv};

/// The dataset under which the workload is published.
pub(super) const DATASET: &str = "data";

/// A version, and the time at which its commit was sent to Redis.
#[derive(Clone, Copy, Debug)]
pub(super) struct Commit {
    pub(super) version: u64,
    pub(super) sent_at: Instant,
}

/// Records each commit that is sent to the store.
#[derive(Debug, Default)]
struct CommitRecorder {
    commits: Mutex<Vec<Commit>>,
}

impl Interceptor for CommitRecorder {
    async fn around<T: Send>(
        &self,
        kind: StoreCall<'_>,
        call: impl Future<Output = Result<T>> + Send,
    ) -> Result<T> {
        if let StoreCall::Commit(manifest) = kind {
            let commit = Commit { version: manifest.version.0, sent_at: Instant::now() };
            self.commits.lock().push(commit);
        }
        call.await
    }
}

/// Does a running collector's work on the workload, but only when it is asked to.
pub(super) struct TimedCollector {
    store: Arc<InterceptedStore<CommitRecorder>>,
    job: DatasetJob,
}

impl TimedCollector {
    /// Creates the collector, and publishes the workload unless it is already published.
    pub(super) async fn start(env: &TestEnv, workload: &Workload) -> Self {
        let redis = RedisStore::new(env.url.parse().unwrap(), Namespace::default());
        let store = Arc::new(InterceptedStore {
            store: Arc::new(redis),
            interceptor: CommitRecorder::default(),
        });
        let source = Source::file(workload.path.clone(), FormatOptions::default());
        let config = DatasetConfig::new(source, "id".parse().unwrap());
        let context = PublishContext::new(Services::new(store.clone()));
        let dataset = DATASET.parse().unwrap();
        let mut job = DatasetJob::new(&context, &dataset, &config, &CancellationToken::new());
        job.run_once(Duration::ZERO).await.unwrap();
        Self { job, store }
    }

    /// Publishes the workload, which must have changed, and returns the new version's commit.
    pub(super) async fn publish(&mut self) -> Commit {
        let published = self.job.run_once(Duration::ZERO).await.unwrap();
        assert_eq!(published.outcome, Outcome::Published);
        let commits = std::mem::take(&mut *self.store.interceptor.commits.lock());
        commits.into_iter().find(|commit| commit.version == published.version.0).unwrap()
    }
}
