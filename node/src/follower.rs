//! Keeps one dataset at the head: plan, load beside the old version, switch, retire.
//!
//! At the start, the disk cache and then the other nodes stand in for a store that cannot help.

use std::{sync::Arc, time::Duration};

use snapsync_common::{
    Content, Error, History, PageCache, Plan, Result, Route, Stamp, Table, Version,
    format::{Failure, Manifest},
    load::{Loaded, load},
    peers::fetch_newest,
    plan,
    task::{Backoff, offload},
};
use tokio::time::{Instant, timeout};

use crate::{Node, Snapshot, dataset::Dataset, disk::DiskCopy, pages::Shelf};

/// How often to see whether a replaced version's readers are done.
const RETIRE_EVERY: Duration = Duration::from_millis(100);
/// The longest wait before a version that failed is tried again.
const RETRY: Duration = Duration::from_secs(30);
/// How often a follower that holds nothing asks the other nodes.
const SEARCH_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Follower {
    node: Node,
    dataset: Arc<Dataset>,
    shelf: Arc<Shelf>,
    disk: Option<Arc<DiskCopy>>,
    backoff: Backoff,
    setback: Option<Setback>,
}

/// A version that failed to load.
struct Setback {
    target: Manifest,
    error: Error,
    retry_at: Instant,
}

impl Setback {
    /// Whether trying `target` now would only fail the same way.
    fn rules_out(&self, target: &Manifest) -> bool {
        let no_smaller = target.raw_bytes >= self.target.raw_bytes;
        let alike =
            *target == self.target || matches!(self.error, Error::TooLarge(_)) && no_smaller;
        alike && Instant::now() < self.retry_at
    }
}

impl Follower {
    pub(crate) fn new(node: Node, dataset: Arc<Dataset>, number: usize) -> Self {
        let shelf = Arc::new(Shelf { pages: node.0.pages.clone(), number });
        let disk = node.0.folder.clone().map(|folder| DiskCopy::new(folder, &dataset.name).into());
        Self { node, dataset, shelf, disk, backoff: Backoff::up_to(RETRY), setback: None }
    }

    pub(crate) async fn run(mut self) {
        let Some(disk) = self.disk.clone() else { return self.follow().await };
        let started = Instant::now();
        if let Some(content) = disk.read(&self.cache()).await {
            self.switch(content, "disk", started);
        }
        self.release_strays().await;
        let (dataset, read) = (self.dataset.clone(), self.dataset.stamp());
        tokio::join!(biased; self.follow(), disk.keep_up(&dataset, read));
    }

    async fn follow(&mut self) {
        for round in 0_u64.. {
            if !self.catch_up().await && (round == 0 || self.dataset.stamp().is_none()) {
                self.copy_from_a_peer().await;
            }
            self.note_tried();
            self.wait().await;
        }
    }

    /// Waits to be woken, and meanwhile retires the versions that were replaced.
    async fn wait(&self) {
        if self.dataset.stamp().is_none() {
            let _woken_or_due = timeout(SEARCH_EVERY, self.dataset.wake.notified()).await;
            return;
        }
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

    /// Goes to the head. Returns false if the store is at fault, so that a peer might do better.
    async fn catch_up(&mut self) -> bool {
        let route = match self.plan(self.dataset.stamp()).await {
            Ok(Plan::Load(route)) => route,
            Ok(settled) => {
                self.dataset.status.lock().failure = None;
                return settled == Plan::UpToDate;
            }
            Err((head, error)) => {
                self.fail(head, &error);
                return false;
            }
        };
        let error = match &self.setback {
            Some(setback) if setback.rules_out(&route.target) => setback.error.clone(),
            _ => {
                let Err(error) = self.advance(&route).await else { return true };
                let retry_at = Instant::now() + self.backoff.next_wait();
                self.setback =
                    Some(Setback { target: route.target.clone(), error: error.clone(), retry_at })
                        .filter(|setback| !matches!(setback.error, Error::Unavailable(_)));
                error
            }
        };
        self.fail(route.target.version, &error);
        matches!(error, Error::TooLarge(_))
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

    async fn advance(&mut self, route: &Route) -> Result<()> {
        let started = Instant::now();
        let mut loaded = self.load(route).await;
        // The deltas may be gone or broken while a snapshot still leads to the head.
        if matches!(loaded, Err(Error::Damaged(_)))
            && route.snapshot.is_none()
            && let Ok(Plan::Load(afresh)) = self.plan(None).await
            && afresh.target.version >= route.target.version
        {
            loaded = self.load(&afresh).await;
        }
        let Loaded { content, base, deltas } = loaded?;
        if let (Some(disk), Some(from), None) = (&self.disk, self.dataset.stamp(), &base) {
            disk.offer(from, deltas, &content);
        }
        self.switch(content, "store", started);
        self.note_tried();
        // The pages of a snapshot that its deltas replaced are in the cache, and in no version.
        self.release(base.into_iter().collect()).await;
        Ok(())
    }

    async fn load(&self, route: &Route) -> Result<Loaded> {
        let mut _permit = None;
        if let Some(snapshot) = &route.snapshot {
            self.dataset.status.lock().loading = Some((snapshot.version, Instant::now()));
            self.node.0.report_now.notify_one();
            _permit = self.node.0.snapshot_loads.acquire().await.ok();
        }
        let held = self.dataset.current.load_full();
        let held = held.as_deref().map(Snapshot::table);
        let loaded =
            load(&*self.node.0.store, &self.dataset.name, route, held, &self.cache()).await;
        self.dataset.status.lock().loading = None;
        if loaded.is_err() {
            self.release_strays().await;
        }
        loaded
    }

    async fn copy_from_a_peer(&mut self) {
        let (node, held) = (self.node.clone(), self.dataset.stamp());
        let reports = node.0.neighbours.survey(&node).await;
        let (_permit, started) = (node.0.snapshot_loads.acquire().await, Instant::now());
        let is_newer = |offer: Stamp| held.is_none_or(|held| offer.version > held.version);
        let (peers, name) = (&*node.0.peers, &self.dataset.name);
        match fetch_newest(peers, reports.iter().collect(), name, is_newer, &self.cache()).await {
            Ok(None) => return,
            Ok(Some(content)) => self.switch(content, "peer", started),
            Err(error @ Error::TooLarge(_)) => self.fail(Version(0), &error),
            Err(error) => tracing::debug!(dataset = %name, "no copy from a peer: {error}"),
        }
        self.release_strays().await;
    }

    fn switch(&mut self, content: Content, from: &str, started: Instant) {
        let (version, records) = (content.stamp().version, content.table().records());
        self.dataset.switch(content);
        let millis = started.elapsed().as_millis();
        tracing::info!(dataset = %self.dataset.name, %version, records, %from, millis, "serving");
        self.backoff.reset();
        self.setback = None;
        self.node.0.report_now.notify_one();
        self.disk.iter().for_each(|disk| disk.wake());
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
        let (damaged, message) = (matches!(error, Error::Damaged(_)), error.to_string());
        let failure = Failure { version, damaged, message: message.clone() };
        let before = self.dataset.status.lock().failure.replace(failure);
        if before.is_none_or(|before| before.message != message) {
            tracing::warn!(dataset = %self.dataset.name, %version, "cannot switch: {error}");
            self.node.0.report_now.notify_one();
        }
    }

    fn cache(&self) -> Arc<dyn PageCache> {
        self.shelf.clone()
    }

    /// Frees tables that are no longer served here, so that no reader pays for it.
    async fn release(&self, retired: Vec<Table>) {
        let (shelf, live) = (self.shelf.clone(), self.dataset.versions());
        let size = retired.iter().map(|table| table.raw_bytes() as usize).sum();
        let release =
            move || retired.into_iter().for_each(|old| shelf.release(&old, &tables(&live)));
        offload(size, release).await;
    }

    /// Frees the pages that a failed load, or the way to a copy's last step, left behind.
    async fn release_strays(&self) {
        let (shelf, live) = (self.shelf.clone(), self.dataset.versions());
        let release = move || shelf.release_strays(&tables(&live));
        offload(self.node.page_usage().1 as usize, release).await;
    }
}

fn tables(versions: &[Arc<Snapshot>]) -> Vec<&Table> {
    versions.iter().map(|snapshot| snapshot.table()).collect()
}
