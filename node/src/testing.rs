//! Helpers for this crate's unit tests: building versions, publishing them, and running a node.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use snapsync_common::{
    Change, History, LoadPath, LoadedVersion, NoCache, PageCache, PageTable, Services, Version,
    format::{Indexes, Manifest, Segment, SegmentKind, SymbolTable, delta::Delta, snapshot},
    load::load_uncached,
    store::{EmbeddedStore, Lease, LeaseStore, Notice, VersionStore, seed},
};

use crate::{Node, NodeConfig, Running, Snapshot};

/// The name of the dataset that these helpers publish.
pub(crate) const ITEMS: &str = "items";

/// A table has 16 pages, so that a change to one record leaves other pages untouched.
const PAGE_BITS: u8 = 4;

/// How long a test waits for a condition, in real time.
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

/// A key with its new value, or with `None` to delete it.
pub(crate) type TestChange<'a> = (&'a str, Option<&'a str>);

/// A version, with the segments that a store would have for it.
pub(crate) struct EncodedVersion {
    pub(crate) manifest: Manifest,
    pub(crate) table: PageTable,
    pub(crate) segments: Vec<Segment>,
}

impl EncodedVersion {
    /// Returns the version that follows `parent`, encoded as a delta.
    pub(crate) fn delta(parent: &LoadedVersion, changes: &[TestChange<'_>]) -> Self {
        let table = apply(parent.table(), changes, &NoCache);
        let manifest = Manifest {
            version: Version(parent.id().version.0 + 1),
            parent: Some(parent.id()),
            settings: parent.manifest().settings.clone(),
            ..Manifest::of(&table)
        };
        let mut delta = Delta::default();
        for (key, value) in changes {
            delta.push(key.as_bytes(), value.map(str::as_bytes));
        }
        let segments = delta.encode(manifest.version).unwrap();
        Self { manifest, table, segments }
    }

    pub(crate) async fn add_snapshot(&mut self) {
        let segments = snapshot::write(&self.table, self.manifest.version);
        self.segments.extend(segments.try_collect::<Vec<_>>().await.unwrap());
    }

    pub(crate) fn loaded(&self) -> LoadedVersion {
        LoadedVersion::new(self.manifest.clone(), self.table.clone()).unwrap()
    }

    /// Commits the version as the head of [`ITEMS`], and sends a notice.
    pub(crate) async fn publish(&self, store: &EmbeddedStore) {
        let lease = Lease::new(ITEMS.parse().unwrap());
        store.force_acquire(&lease).await.unwrap();
        let mut manifest = self.manifest.clone();
        for segment in &self.segments {
            store.put_segment(&lease, segment).await.unwrap();
            let stats = match segment.kind() {
                SegmentKind::Snapshot => &mut manifest.snapshot,
                _ => &mut manifest.delta,
            };
            stats.get_or_insert_default().add(segment);
        }
        let head = manifest.parent.map(|parent| parent.version);
        store.commit(&lease, head, &manifest).await.unwrap();
        store.notify(&Notice::Published(lease.dataset)).await.unwrap();
    }
}

pub(crate) fn empty_table() -> PageTable {
    PageTable::from_pages(PAGE_BITS, Arc::new(SymbolTable::train([])), [])
}

/// Applies `changes` to `table`, and inserts the new pages into `cache`.
pub(crate) fn apply(
    table: &PageTable,
    changes: &[TestChange<'_>],
    cache: &dyn PageCache,
) -> PageTable {
    let mut changes: Vec<_> = changes
        .iter()
        .map(|(key, value)| Change::new(key.as_bytes(), value.map(str::as_bytes)))
        .collect();
    changes.sort_by_key(Change::sort_key);
    table.apply(&changes, cache).unwrap()
}

/// Returns version 1 of a dataset, with an index on each field in `indexes`.
pub(crate) fn first_version(records: &[(&str, &str)], indexes: &[&str]) -> LoadedVersion {
    let changes: Vec<_> = records.iter().map(|&(key, value)| (key, Some(value))).collect();
    let table = apply(&empty_table(), &changes, &NoCache);
    let mut manifest = Manifest { version: Version(1), ..Manifest::of(&table) };
    let lists: Vec<_> = indexes.iter().map(|field| field.parse().unwrap()).collect();
    manifest.settings.indexes = Indexes::new(&lists, &[], &[]).unwrap();
    LoadedVersion::new(manifest, table).unwrap()
}

/// Returns a store in which version 1 of [`ITEMS`] has these records.
pub(crate) async fn store_with(records: &[(&str, &str)]) -> Arc<EmbeddedStore> {
    let store = Arc::new(EmbeddedStore::default());
    seed(&*store, ITEMS, records, &[]).await.unwrap();
    store
}

/// Loads the head of [`ITEMS`] from `store`.
pub(crate) async fn head(store: &EmbeddedStore) -> LoadedVersion {
    let dataset = ITEMS.parse().unwrap();
    let history = History::read(store, &dataset, Version(0)).await.unwrap();
    let manifest = history.head().unwrap().unwrap();
    let path = LoadPath::to(manifest, None, &history).unwrap();
    load_uncached(store, &dataset, &path, None).await.unwrap()
}

/// Publishes `changes` as a delta on the head of [`ITEMS`].
pub(crate) async fn publish_delta(store: &EmbeddedStore, changes: &[TestChange<'_>]) {
    EncodedVersion::delta(&head(store).await, changes).publish(store).await;
}

/// Starts a node, and waits until it is ready.
pub(crate) async fn start_node(store: &Arc<EmbeddedStore>, config: NodeConfig) -> Running {
    let node = Node::new(config, Services::new(store.clone())).spawn();
    wait_until(|| node.is_ready()).await;
    node
}

/// Waits until `condition` is true.
///
/// The timeout is in real time, because a paused clock runs ahead while rayon's threads work.
pub(crate) async fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !condition() {
        assert!(started.elapsed() < WAIT_TIMEOUT, "the condition did not become true");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

pub(crate) fn value_of(snapshot: &Snapshot, key: &str) -> Option<String> {
    snapshot.get(key).map(|record| String::from_utf8(record.to_vec()).unwrap())
}
