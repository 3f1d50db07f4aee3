//! A running collector's work on one dataset, done on demand and timed.

use std::{path::Path, sync::Arc, time::Instant};

use indicatif::ProgressBar;
use parking_lot::Mutex;
use snapsync_collector::{
    Context, DatasetConfig, FileSource, Outcome, Publisher, Source, Syntax, Tenure,
};
use snapsync_common::{
    DatasetName, Namespace, Result, Version,
    store::{RedisStore, Store},
};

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
    dataset: DatasetName,
    config: DatasetConfig,
    publisher: Publisher,
}

impl Collector {
    pub(super) fn new(url: &str, dataset: &str, file: &Path) -> Self {
        let redis = RedisStore::new(url.parse().unwrap(), Namespace::default());
        let store = Arc::new(Tapped { store: Arc::new(redis), tap: Stopwatch::default() });
        let dataset: DatasetName = dataset.parse().unwrap();
        let source = FileSource { paths: vec![file.into()], syntax: Syntax::default() };
        Self {
            config: DatasetConfig::new(Source::File(source), "id".parse().unwrap()),
            publisher: Publisher::new(Context::new(store.clone()), dataset.clone()),
            store,
            dataset,
        }
    }

    /// Collects the file. Gives the new version and the moment of its commit, if there is one.
    pub(super) async fn publish(&mut self) -> Option<(Version, Instant)> {
        let store: Arc<dyn Store> = self.store.clone();
        let tenure = Tenure::acquire(&store, &self.dataset).await.unwrap().unwrap();
        let collect = self.config.source.collect(self.config.rules(), ProgressBar::hidden());
        let published = self.publisher.publish(&tenure, collect).await.unwrap();
        tenure.release().await;
        let commits = std::mem::take(&mut *self.store.tap.0.lock());
        commits.first().copied().filter(|_| published.outcome == Outcome::Published)
    }
}
