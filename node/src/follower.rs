//! Keeps one dataset at the head: plan, load beside the old version, switch, retire.

use std::{sync::Arc, time::Duration};

use snapsync_common::{
    Content, Error, History, PageCache, Plan, Result, Route, Stamp, Table, Version,
    format::Failure,
    load::{Loaded, load},
    plan,
    task::{Backoff, offload},
};
use tokio::time::{Instant, timeout};

use crate::{Node, Snapshot, dataset::Dataset, pages::Shelf};

/// How often to see whether a replaced version's readers are done.
const RETIRE_EVERY: Duration = Duration::from_millis(100);
/// The longest wait before a version that failed is tried again.
const RETRY: Duration = Duration::from_secs(30);

pub(crate) struct Follower {
    node: Node,
    dataset: Arc<Dataset>,
    shelf: Arc<Shelf>,
    backoff: Backoff,
    /// The head that failed to load, and when to try it again.
    shunned: Option<(Stamp, Instant)>,
}

impl Follower {
    pub(crate) fn new(node: Node, dataset: Arc<Dataset>, number: usize) -> Self {
        let shelf = Arc::new(Shelf { pages: node.0.pages.clone(), number });
        Self { node, dataset, shelf, backoff: Backoff::up_to(RETRY), shunned: None }
    }

    pub(crate) async fn run(mut self) {
        loop {
            self.catch_up().await;
            self.note_tried();
            self.wait().await;
        }
    }

    /// Waits to be woken, and meanwhile retires the versions that were replaced.
    async fn wait(&self) {
        loop {
            self.release(self.dataset.retire()).await;
            if !self.dataset.has_replaced() {
                return self.dataset.wake.notified().await;
            }
            if timeout(RETIRE_EVERY, self.dataset.wake.notified()).await.is_ok() {
                return;
            }
        }
    }

    async fn catch_up(&mut self) {
        let held = self.dataset.stamp();
        let route = match self.plan(held).await {
            Ok(Plan::Load(route)) => route,
            Ok(Plan::UpToDate | Plan::StoreIsBehind) => {
                return self.dataset.status.lock().failure = None;
            }
            Err((head, error)) => return self.fail(head, &error),
        };
        let target = route.target.stamp();
        if self.shunned.is_some_and(|(stamp, until)| stamp == target && Instant::now() < until) {
            return;
        }
        let started = Instant::now();
        let mut loaded = self.load(&route).await;
        // The deltas may be gone or broken while a snapshot still leads to the head.
        if matches!(loaded, Err(Error::Damaged(_)))
            && route.snapshot.is_none()
            && let Ok(Plan::Load(afresh)) = self.plan(None).await
            && afresh.target.version >= target.version
        {
            loaded = self.load(&afresh).await;
        }
        match loaded {
            Ok(Loaded { content, base, .. }) => {
                self.switch(content, started);
                // The pages of a snapshot that its deltas replaced are in the cache, and in no version.
                if let Some(base) = base {
                    self.release(vec![base]).await;
                }
            }
            Err(error) => {
                if !matches!(error, Error::Unavailable(_)) {
                    self.shunned = Some((target, Instant::now() + self.backoff.next_wait()));
                }
                self.fail(target.version, &error);
            }
        }
    }

    /// Plans from the manifests since the held one, which nearly always suffice, or else from all.
    async fn plan(&self, held: Option<Stamp>) -> Result<Plan, (Version, Error)> {
        let mut since = held.map_or(Version(0), |held| held.version);
        loop {
            let history = History::read(&*self.node.0.store, &self.dataset.name, since).await;
            let history = history.map_err(|error| (since, error))?;
            match plan(held, &history) {
                Err(Error::Damaged(_)) if since > Version(0) => since = Version(0),
                planned => {
                    return planned
                        .map_err(|error| (history.head_version().unwrap_or(since), error));
                }
            }
        }
    }

    async fn load(&self, route: &Route) -> Result<Loaded> {
        let mut _permit = None;
        if let Some(snapshot) = &route.snapshot {
            self.dataset.status.lock().loading = Some((snapshot.version, Instant::now()));
            self.node.0.report_now.notify_one();
            _permit = self.node.0.snapshot_loads.acquire().await.ok();
        }
        let (held, cache) =
            (self.dataset.current.load_full(), self.shelf.clone() as Arc<dyn PageCache>);
        let held = held.as_deref().map(Snapshot::table);
        let loaded = load(&*self.node.0.store, &self.dataset.name, route, held, &cache).await;
        self.dataset.status.lock().loading = None;
        if loaded.is_err() {
            let (shelf, live) = (self.shelf.clone(), self.dataset.versions());
            let release = move || shelf.release_strays(&tables(&live));
            offload(self.node.page_usage().1 as usize, release).await;
        }
        loaded
    }

    fn switch(&mut self, content: Content, started: Instant) {
        let (version, records) = (content.stamp().version, content.table().records());
        self.dataset.switch(content);
        self.note_tried();
        self.backoff.reset();
        self.node.0.report_now.notify_one();
        let millis = started.elapsed().as_millis();
        tracing::info!(dataset = %self.dataset.name, %version, records, millis, "serving");
    }

    fn note_tried(&self) {
        self.dataset.status.lock().tried = true;
        self.node.note_readiness();
    }

    /// Keeps the old version, and says why. The store reports its own outages.
    fn fail(&self, version: Version, error: &Error) {
        if matches!(error, Error::Unavailable(_)) {
            return;
        }
        let damaged = matches!(error, Error::Damaged(_));
        let failure = Some(Failure { version, damaged, message: error.to_string() });
        if std::mem::replace(&mut self.dataset.status.lock().failure, failure.clone()) != failure {
            tracing::warn!(dataset = %self.dataset.name, %version, "cannot switch: {error}");
            self.node.0.report_now.notify_one();
        }
    }

    /// Frees tables that are no longer served here, so that no reader pays for it.
    async fn release(&self, retired: Vec<Table>) {
        let (shelf, live) = (self.shelf.clone(), self.dataset.versions());
        let size = retired.iter().map(|table| table.raw_bytes() as usize).sum();
        let release =
            move || retired.into_iter().for_each(|old| shelf.release(&old, &tables(&live)));
        offload(size, release).await;
    }
}

fn tables(versions: &[Arc<Snapshot>]) -> Vec<&Table> {
    versions.iter().map(|snapshot| snapshot.table()).collect()
}
