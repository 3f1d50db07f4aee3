//! The disk cache: one [`archive`] per dataset, from which a node can start while Redis is down.
//!
//! A full copy is written to a temporary file, which is then renamed. A small change is appended
//! instead, as its deltas followed by a manifest. A reader ignores deltas that have no manifest
//! after them, so a crash during an append loses only that append.

use std::{io, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use snapsync_common::{
    DatasetName, LoadedVersion, PageCache, VersionId,
    format::{Segment, archive},
};
use tokio::{
    fs::{self, File, OpenOptions},
    io::AsyncWriteExt,
    sync::{Notify, Semaphore},
    time::sleep,
};

use crate::memory::Dataset;

const FILE_SUFFIX: &str = ".copy";
/// The shortest time between two writes, so that many small versions share one fsync.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(200);
/// The wait after a failed write.
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// Appends may grow to the size of the full copy divided by this. The file is then rewritten.
const APPEND_ALLOWANCE_DIVISOR: u64 = 4;
/// Appends may always grow to this size, even if the full copy is small.
const MIN_APPEND_ALLOWANCE_BYTES: u64 = 256 << 10;
/// The most appends that wait for a slow disk. Later ones are dropped, which forces a full copy.
const MAX_PENDING_APPENDS: usize = 4096;

/// The directory with the cache files of one namespace.
#[derive(Debug)]
pub(crate) struct CacheDir {
    path: PathBuf,
    /// Allows one read or write at a time, so that a thousand datasets do not open a thousand
    /// files.
    io_permit: Semaphore,
}

impl CacheDir {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, io_permit: Semaphore::new(1) }
    }

    /// Returns the datasets that have a cache file.
    pub(super) async fn datasets(&self) -> Vec<DatasetName> {
        let Ok(mut entries) = fs::read_dir(&self.path).await else { return Vec::new() };
        let mut names = Vec::new();
        while let Ok(Some(entry)) = entries.next_entry().await {
            if let Some(file_name) = entry.file_name().to_str()
                && let Some(stem) = file_name.strip_suffix(FILE_SUFFIX)
                && let Ok(name) = stem.parse()
            {
                names.push(name);
            }
        }
        names
    }
}

/// The cache file of one dataset.
#[derive(Debug)]
pub(super) struct DiskCache {
    dir: Arc<CacheDir>,
    path: PathBuf,
    pending: Mutex<Vec<PendingAppend>>,
    /// Notified after each switch to a new version.
    switched: Notify,
}

/// The segments that lead from one version to a later one: deltas, and then a manifest.
#[derive(Debug)]
struct PendingAppend {
    from: VersionId,
    to: VersionId,
    segments: Vec<Segment>,
}

/// What the writer knows about the file. The default means that it knows nothing.
#[derive(Clone, Copy, Debug, Default)]
struct FileState {
    /// The last version in the file.
    version_id: Option<VersionId>,
    length: u64,
    /// How many more bytes may be appended. This is 0 for a file that another process wrote.
    append_allowance: u64,
}

impl FileState {
    /// Returns the bytes to append for `pending`, and advances this state past them.
    ///
    /// An append is skipped if it does not start at the file's last version, or is too large.
    fn plan_append(&mut self, pending: Vec<PendingAppend>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for append in pending {
            let size = append.segments.iter().map(|segment| segment.bytes().len() as u64).sum();
            if self.version_id != Some(append.from) || self.append_allowance < size {
                continue;
            }
            for segment in &append.segments {
                bytes.extend_from_slice(segment.bytes());
            }
            self.version_id = Some(append.to);
            self.length += size;
            self.append_allowance -= size;
        }
        bytes
    }
}

impl DiskCache {
    pub(super) fn new(dir: Arc<CacheDir>, dataset: &DatasetName) -> Self {
        let path = dir.path.join(format!("{dataset}{FILE_SUFFIX}"));
        Self { dir, path, pending: Mutex::default(), switched: Notify::new() }
    }

    /// Returns the last complete version in the file. An unusable file is ignored, with a warning.
    pub(super) async fn read(&self, cache: &Arc<dyn PageCache>) -> Option<LoadedVersion> {
        let _permit = self.dir.io_permit.acquire().await;
        let result = match File::open(&self.path).await {
            Ok(file) => {
                archive::read(archive::segments(file), cache).await.map_err(io::Error::other)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => Err(error),
        };
        let path = self.path.display();
        match result {
            Ok(archive) => {
                if let Some(error) = archive.trailing_error {
                    tracing::warn!("ignoring the end of {path}: {error}");
                }
                Some(archive.version)
            }
            Err(error) => {
                tracing::warn!("ignoring {path}: {error}");
                None
            }
        }
    }

    /// Queues the `deltas` that lead from `from` to `to`, so that the writer can append them.
    ///
    /// Call this before the switch to `to`. Otherwise the writer could see the new version without
    /// its deltas, and write a full copy.
    pub(super) fn queue_append(&self, from: VersionId, deltas: Vec<Segment>, to: &LoadedVersion) {
        let mut pending = self.pending.lock();
        if pending.len() < MAX_PENDING_APPENDS
            && let Ok(manifest) = archive::encode_manifest(to.manifest())
        {
            let mut segments = deltas;
            segments.push(manifest);
            pending.push(PendingAppend { from, to: to.id(), segments });
        }
    }

    /// Tells the writer that the dataset has switched to a new version.
    pub(super) fn wake_writer(&self) {
        self.switched.notify_one();
    }

    /// Keeps the file at the current version of `dataset`. This never returns.
    ///
    /// `on_disk` is the version that was read from the file at the start.
    pub(super) async fn run_writer(&self, dataset: &Dataset, on_disk: Option<VersionId>) {
        let mut file = FileState { version_id: on_disk, ..FileState::default() };
        let mut is_failing = false;
        loop {
            if !is_failing {
                self.switched.notified().await;
            }
            match self.update_file(dataset, file).await {
                Ok(updated) => {
                    file = updated;
                    is_failing = false;
                    sleep(MIN_WRITE_INTERVAL).await;
                }
                Err(error) => {
                    if !is_failing {
                        tracing::warn!("cannot write {}: {error}", self.path.display());
                    }
                    file = FileState::default();
                    is_failing = true;
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Brings the file to the current version, by an append if possible, or else by a full copy.
    async fn update_file(&self, dataset: &Dataset, mut file: FileState) -> io::Result<FileState> {
        let _permit = self.dir.io_permit.acquire().await;
        let Some(current) = dataset.current.load_full() else { return Ok(file) };

        let old_length = file.length;
        let pending = std::mem::take(&mut *self.pending.lock());
        let bytes = file.plan_append(pending);
        // The appends can lead past `current`, because each is queued before its switch.
        let reaches_current = file.version_id.is_some_and(|id| id.version >= current.version());
        if reaches_current && (bytes.is_empty() || self.append(old_length, &bytes).await.is_ok()) {
            return Ok(file);
        }

        let length = self.write_full_copy(&current.loaded).await?;
        let append_allowance = MIN_APPEND_ALLOWANCE_BYTES.max(length / APPEND_ALLOWANCE_DIVISOR);
        Ok(FileState { version_id: Some(current.stamp()), length, append_allowance })
    }

    async fn append(&self, expected_length: u64, bytes: &[u8]) -> io::Result<()> {
        let mut file = OpenOptions::new().append(true).open(&self.path).await?;
        if file.metadata().await?.len() != expected_length {
            return Err(io::Error::other("another process changed the file"));
        }
        file.write_all(bytes).await?;
        file.flush().await?;
        file.sync_data().await
    }

    /// Replaces the file atomically, and returns its new length.
    async fn write_full_copy(&self, loaded: &LoadedVersion) -> io::Result<u64> {
        fs::create_dir_all(&self.dir.path).await?;
        let temporary_path = self.path.with_added_extension("draft");
        let mut file = File::create(&temporary_path).await?;
        let mut segments = pin!(archive::write(loaded.table(), loaded.manifest()));
        while let Some(segment) = segments.try_next().await.map_err(io::Error::other)? {
            file.write_all(segment.bytes()).await?;
        }
        file.flush().await?;
        file.sync_all().await?;
        fs::rename(temporary_path, &self.path).await?;
        Ok(file.metadata().await?.len())
    }
}

#[cfg(test)]
mod tests {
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
        assert_eq!(fixture.version_on_disk().await, fixture.dataset.current_id());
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
        assert_eq!(fixture.version_on_disk().await, fixture.dataset.current_id());
    }

    #[tokio::test]
    async fn the_file_is_rewritten_if_a_delta_is_missing() {
        let mut fixture = Fixture::new().await;
        fixture.add_record("b");
        fixture.cache.pending.lock().clear();
        fixture.add_record("c");
        fixture.write().await;

        assert_eq!(fixture.version_on_disk().await, fixture.dataset.current_id());
    }

    #[tokio::test]
    async fn the_file_is_rewritten_if_an_append_exceeds_the_allowance() {
        let mut fixture = Fixture::new().await;
        let full_copy = fixture.bytes();
        fixture.file.append_allowance = 1;
        fixture.add_record("b");
        fixture.write().await;

        assert!(!fixture.bytes().starts_with(&full_copy));
        assert_eq!(fixture.version_on_disk().await, fixture.dataset.current_id());
    }

    #[tokio::test]
    async fn the_file_is_rewritten_if_another_process_changed_it() {
        let mut fixture = Fixture::new().await;
        fixture.overwrite(b"something else");
        fixture.add_record("b");
        fixture.write().await;

        assert_eq!(fixture.version_on_disk().await, fixture.dataset.current_id());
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
}
