//! Keeps one dataset at the head: plan, load beside the old version, switch, retire.
//!
//! At the start, the disk cache and then the other nodes stand in for a store that cannot help.

use std::{sync::Arc, time::Duration};

use snapsync_common::{
    Error, History, LoadPath, LoadedVersion, PageCache, PageTable, Plan, Result, Version,
    VersionId,
    format::{Failure, Manifest, Reason, Segment},
    load::{LoadResult, load, peers::fetch_newest},
    plan,
    runtime::{Backoff, offload},
};
use tokio::time::{Instant, timeout};

use crate::{Node, Snapshot, dataset::Dataset, disk::DiskCopy, pages::Shelf};

/// A stream may make a thousand versions a second.
const LOG_STREAMED_EVERY: Duration = Duration::from_secs(10);
/// How often to see whether a replaced version's readers are done.
const RETIRE_EVERY: Duration = Duration::from_millis(100);
/// The longest wait before a version that failed is tried again.
const RETRY: Duration = Duration::from_secs(30);
/// How long after its start a follower looks for a newer copy, since its peers may be starting too.
const STARTING: Duration = Duration::from_secs(60);
/// How often it asks them then, or while it holds nothing.
const SEARCH_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Follower {
    node: Node,
    dataset: Arc<Dataset>,
    shelf: Arc<Shelf>,
    disk: Option<Arc<DiskCopy>>,
    backoff: Backoff,
    setback: Option<Setback>,
    /// When a switch was last logged.
    logged: Option<Instant>,
}

/// Where a version came from.
enum Origin {
    /// With the deltas that led to it from the version before, if deltas alone did.
    Store(Option<Vec<Segment>>),
    Disk,
    Peer,
}

impl Origin {
    fn name(&self) -> &'static str {
        match self {
            Self::Store(_) => "store",
            Self::Disk => "disk",
            Self::Peer => "peer",
        }
    }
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
        let shelf = Arc::new(Shelf::new(node.0.pages.clone(), number));
        let disk = node.0.folder.clone().map(|folder| DiskCopy::new(folder, &dataset.name).into());
        Self {
            node,
            dataset,
            shelf,
            disk,
            backoff: Backoff::up_to(RETRY),
            setback: None,
            logged: None,
        }
    }

    pub(crate) async fn run(mut self) {
        let Some(disk) = self.disk.clone() else { return self.follow().await };
        let started = Instant::now();
        if let Some(content) = disk.read(&self.cache()).await
            && let Err(error) = self.switch(content, Origin::Disk, started).await
        {
            self.fail(Version(0), &error);
        }
        self.release_strays().await;
        let (dataset, read) = (self.dataset.clone(), self.dataset.stamp());
        tokio::join!(biased; self.follow(), disk.keep_up(&dataset, read));
    }

    async fn follow(&mut self) {
        let started = Instant::now();
        loop {
            let is_searching = !self.catch_up().await
                && (started.elapsed() < STARTING || self.dataset.stamp().is_none());
            if is_searching {
                self.copy_from_a_peer().await;
            }
            self.note_tried();
            self.wait(is_searching).await;
        }
    }

    /// Waits to be woken, and meanwhile retires the versions that were replaced.
    async fn wait(&self, is_searching: bool) {
        let since = Instant::now();
        while !is_searching || since.elapsed() < SEARCH_EVERY {
            self.release(self.dataset.retire(), |snapshot| snapshot.table()).await;
            let woken = self.dataset.wake.notified();
            let patience = match (self.dataset.has_replaced(), is_searching) {
                (true, _) => RETIRE_EVERY,
                (false, true) => SEARCH_EVERY,
                (false, false) => return woken.await,
            };
            if timeout(patience, woken).await.is_ok() {
                return;
            }
        }
    }

    /// Goes to the head. Returns false if the store is at fault, so that a peer might do better.
    async fn catch_up(&mut self) -> bool {
        let path = match self.plan(self.dataset.stamp()).await {
            Ok(Plan::Load(path)) => path,
            Ok(settled) => {
                self.dataset.status.lock().failure = None;
                return settled == Plan::UpToDate;
            }
            Err((head, error)) => {
                self.node.0.metrics.count_failure(&self.dataset.name, &error);
                self.fail(head, &error);
                return false;
            }
        };
        let error = match &self.setback {
            Some(setback) if setback.rules_out(&path.target) => setback.error.clone(),
            _ => {
                let Err(error) = self.advance(&path).await else { return true };
                self.node.0.metrics.count_failure(&self.dataset.name, &error);
                let retry_at = Instant::now() + self.backoff.next_wait();
                self.setback =
                    Some(Setback { target: path.target.clone(), error: error.clone(), retry_at })
                        .filter(|setback| !matches!(setback.error, Error::Unavailable(_)));
                error
            }
        };
        self.fail(path.target.version, &error);
        matches!(error, Error::TooLarge(_))
    }

    /// Plans from the manifests since the held one, which nearly always suffice, or else from all.
    async fn plan(&self, held: Option<VersionId>) -> Result<Plan, (Version, Error)> {
        let mut since = held.map_or(Version(0), |held| held.version);
        loop {
            let history = History::read(&*self.node.0.store, &self.dataset.name, since).await;
            let history = history.map_err(|error| (since, error))?;
            match plan(held, &history) {
                Err(Error::Corrupt(_)) if since > Version(0) => since = Version(0),
                planned => {
                    return planned
                        .map_err(|error| (history.head_version().unwrap_or(since), error));
                }
            }
        }
    }

    async fn advance(&mut self, path: &LoadPath) -> Result<()> {
        let started = Instant::now();
        let mut loaded = self.load(path).await;
        // The deltas may be gone or broken while a snapshot still leads to the head.
        if matches!(loaded, Err(Error::Corrupt(_)))
            && path.snapshot.is_none()
            && let Ok(Plan::Load(afresh)) = self.plan(None).await
            && afresh.target.version >= path.target.version
        {
            loaded = self.load(&afresh).await;
        }
        let LoadResult { content, base, deltas } = loaded?;
        let origin = Origin::Store(base.is_none().then_some(deltas));
        if let Err(error) = self.switch(content, origin, started).await {
            self.release_strays().await;
            return Err(error);
        }
        self.note_tried();
        // The pages of a snapshot that its deltas replaced are in the cache, and in no version.
        self.release(base.into_iter().collect(), |table| table).await;
        Ok(())
    }

    async fn load(&self, path: &LoadPath) -> Result<LoadResult> {
        let mut _permit = None;
        if let Some(snapshot) = &path.snapshot {
            self.dataset.status.lock().loading = Some((snapshot.version, Instant::now()));
            self.node.0.report_now.notify_one();
            _permit = self.node.0.snapshot_loads.acquire().await.ok();
            // The last delta's pages are still waiting if a reader holds the version before it.
            if self.dataset.has_replaced() {
                let shelf = self.shelf.clone();
                offload(usize::MAX, move || shelf.stock()).await;
            }
        }
        let held = self.dataset.current.load_full();
        let held = held.as_deref().map(Snapshot::table);
        let loaded = load(&*self.node.0.store, &self.dataset.name, path, held, &self.cache()).await;
        self.dataset.status.lock().loading = None;
        if loaded.is_err() {
            self.node.0.report_now.notify_one();
            self.release_strays().await;
        }
        loaded
    }

    async fn copy_from_a_peer(&mut self) {
        let (node, held) = (self.node.clone(), self.dataset.stamp());
        let reports = node.0.neighbours.survey(&node).await;
        let (_permit, started) = (node.0.snapshot_loads.acquire().await, Instant::now());
        let is_newer = |offer: VersionId| held.is_none_or(|held| offer.version > held.version);
        let (peers, name) = (&*node.0.peers, &self.dataset.name);
        let copied = match fetch_newest(
            peers,
            reports.iter().collect(),
            name,
            is_newer,
            &self.cache(),
        )
        .await
        {
            Ok(None) => return,
            Ok(Some(content)) => self.switch(content, Origin::Peer, started).await,
            Err(error) => Err(error),
        };
        match copied {
            Err(error @ Error::TooLarge(_)) => self.fail(Version(0), &error),
            Err(error) => {
                tracing::debug!(dataset = %self.dataset.name, "no copy from a peer: {error}")
            }
            Ok(()) => {}
        }
        self.release_strays().await;
    }

    /// Indexes `content` and serves it, unless its indexes do not fit.
    async fn switch(
        &mut self,
        content: LoadedVersion,
        origin: Origin,
        started: Instant,
    ) -> Result<()> {
        let (old, manifest) = (self.dataset.current.load_full(), content.manifest());
        let (old_stamp, old_bytes) =
            (self.dataset.stamp(), old.as_deref().map_or(0, Snapshot::index_bytes));
        let is_streamed = manifest.reason == Reason::Streamed;
        let work = manifest.raw_bytes as usize * manifest.settings.indexes.all().count();
        let new = offload(work, move || Snapshot::new(content, old.as_deref())).await;
        self.node.0.pages.resize(old_bytes, new.index_bytes())?;

        let (version, records, from) = (new.version(), new.records(), origin.name());
        if let (Some(disk), Some(old), Origin::Store(Some(deltas))) =
            (&self.disk, old_stamp, origin)
        {
            disk.offer(old, deltas, &new.content);
        }
        self.dataset.switch(new);
        let took = started.elapsed();
        if !is_streamed || self.logged.is_none_or(|at| at.elapsed() >= LOG_STREAMED_EVERY) {
            self.logged = Some(Instant::now());
            tracing::info!(dataset = %self.dataset.name, version = version.0, records, %from, millis = took.as_millis() as u64, "serving");
        }
        self.node.0.metrics.applies.observe(took.as_secs_f64());
        self.backoff.reset();
        self.setback = None;
        self.node.0.report_now.notify_one();
        self.disk.iter().for_each(|disk| disk.wake());
        Ok(())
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
        let (damaged, message) = (matches!(error, Error::Corrupt(_)), error.to_string());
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
    async fn release<T: Send + 'static>(&self, retired: Vec<T>, table: fn(&T) -> &PageTable) {
        let (shelf, live) = (self.shelf.clone(), self.dataset.versions());
        let size = retired.iter().map(|old| table(old).raw_bytes() as usize).sum();
        let release =
            move || retired.into_iter().for_each(|old| shelf.release(table(&old), &tables(&live)));
        offload(size, release).await;
    }

    /// Frees the pages that a failed load, or the way to a copy's last step, left behind.
    async fn release_strays(&self) {
        let (shelf, live) = (self.shelf.clone(), self.dataset.versions());
        let release = move || shelf.release_strays(&tables(&live));
        offload(self.node.page_usage().1 as usize, release).await;
    }
}

fn tables(versions: &[Arc<Snapshot>]) -> Vec<&PageTable> {
    versions.iter().map(|snapshot| snapshot.table()).collect()
}
