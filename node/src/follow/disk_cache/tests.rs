//! Tests of the disk cache, on real files.

use snapsync_common::{NoCache, Version};
use tempfile::TempDir;

use super::*;
use crate::{
    Snapshot,
    testing::{EncodedVersion, ITEMS, first_version},
};

/// A dataset and its cache file, whose writer the test runs one step at a time.
struct Fixture {
    dataset: Dataset,
    cache: DiskCache,
    file: FileState,
    _root: TempDir,
}

impl Fixture {
    /// Returns a fixture whose file has a full copy of version 1.
    async fn new() -> Self {
        let root = TempDir::new().unwrap();
        let dir = Arc::new(CacheDir::new(root.path().join("namespace")));
        let dataset = Dataset::new(ITEMS.parse().unwrap());
        dataset.switch_to(Snapshot::new(first_version(&[("a", "{}")], &[]), None));
        let cache = DiskCache::new(dir, &dataset.name);
        let mut fixture = Self { dataset, cache, file: FileState::default(), _root: root };
        fixture.write().await;
        fixture
    }

    /// Switches to a version that adds `key`, and queues its delta.
    fn add_record(&self, key: &str) {
        let current = self.dataset.current.load_full().unwrap();
        let next = EncodedVersion::delta(&current.loaded, &[(key, Some("{}"))]);
        self.cache.queue_append(current.stamp(), next.segments.clone(), &next.loaded());
        self.dataset.switch_to(Snapshot::new(next.loaded(), None));
    }

    async fn write(&mut self) {
        self.file = self.cache.update_file(&self.dataset, self.file).await.unwrap();
    }

    async fn version_on_disk(&self) -> Option<VersionId> {
        self.cache.read(&NoCache::shared()).await.map(|loaded| loaded.id())
    }

    fn bytes(&self) -> Vec<u8> {
        std::fs::read(&self.cache.path).unwrap()
    }

    fn overwrite(&self, bytes: &[u8]) {
        std::fs::write(&self.cache.path, bytes).unwrap();
    }
}

#[tokio::test]
async fn a_full_copy_is_listed_and_read_back() {
    let fixture = Fixture::new().await;
    std::fs::write(fixture.cache.dir.path.join("notes.txt"), "").unwrap();

    assert_eq!(fixture.cache.dir.datasets().await, [ITEMS.parse::<DatasetName>().unwrap()]);
    assert_eq!(fixture.version_on_disk().await, fixture.dataset.stable_id());
}

#[tokio::test]
async fn deltas_are_appended_to_the_full_copy() {
    let mut fixture = Fixture::new().await;
    let full_copy = fixture.bytes();
    fixture.add_record("b");
    fixture.add_record("c");
    fixture.write().await;
    fixture.add_record("d");
    fixture.write().await;

    assert!(fixture.bytes().starts_with(&full_copy));
    assert_eq!(fixture.version_on_disk().await, fixture.dataset.stable_id());
}

#[tokio::test]
async fn the_file_is_rewritten_if_a_delta_is_missing() {
    let mut fixture = Fixture::new().await;
    fixture.add_record("b");
    fixture.cache.pending.lock().clear();
    fixture.add_record("c");
    fixture.write().await;

    assert_eq!(fixture.version_on_disk().await, fixture.dataset.stable_id());
}

#[tokio::test]
async fn the_file_is_rewritten_if_an_append_exceeds_the_allowance() {
    let mut fixture = Fixture::new().await;
    let full_copy = fixture.bytes();
    fixture.file.append_allowance = 1;
    fixture.add_record("b");
    fixture.write().await;

    assert!(!fixture.bytes().starts_with(&full_copy));
    assert_eq!(fixture.version_on_disk().await, fixture.dataset.stable_id());
}

#[tokio::test]
async fn the_file_is_rewritten_if_another_process_changed_it() {
    let mut fixture = Fixture::new().await;
    fixture.overwrite(b"something else");
    fixture.add_record("b");
    fixture.write().await;

    assert_eq!(fixture.version_on_disk().await, fixture.dataset.stable_id());
}

#[tokio::test]
async fn an_append_that_was_cut_short_leaves_the_previous_version() {
    let mut fixture = Fixture::new().await;
    let full_copy_length = fixture.bytes().len();
    fixture.add_record("b");
    fixture.write().await;

    let bytes = fixture.bytes();
    assert!(bytes.len() > full_copy_length);
    for length in full_copy_length..bytes.len() {
        fixture.overwrite(&bytes[..length]);
        assert_eq!(fixture.version_on_disk().await.unwrap().version, Version(1));
    }
}

#[tokio::test]
async fn a_file_without_a_complete_version_is_ignored() {
    let fixture = Fixture::new().await;
    let full_copy = fixture.bytes();
    let cut_short = &full_copy[..full_copy.len() - 1];
    for bytes in [&[], &[0xAB; 100][..], cut_short] {
        fixture.overwrite(bytes);
        assert_eq!(fixture.version_on_disk().await, None);
    }

    std::fs::remove_file(&fixture.cache.path).unwrap();
    assert_eq!(fixture.version_on_disk().await, None);
}
