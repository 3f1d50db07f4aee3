//! The disk cache: one [`archive`] per dataset, from which a node can start while Redis is down.
//!
//! A full copy is written to a temporary file, which is then renamed. A small change is appended
//! instead, as its deltas followed by a manifest. A reader ignores deltas that have no manifest
//! after them, so a crash during an append loses only that append. If the disk is too full for a
//! tombstone, that is written over the file, so that a deleted dataset never comes back.

#[cfg(test)]
mod tests;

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
    time::{sleep, timeout},
};

use crate::{Node, memory::Dataset};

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

    /// Keeps the file at the stable version of `dataset`. This never returns.
    ///
    /// `on_disk` is the version that was read from the file at the start.
    pub(super) async fn run_writer(
        &self,
        node: &Node,
        dataset: &Dataset,
        on_disk: Option<VersionId>,
    ) {
        let mut file = FileState { version_id: on_disk, ..FileState::default() };
        self.switched.notified().await;
        loop {
            match self.update_file(dataset, file).await {
                Ok(updated) => {
                    file = updated;
                    dataset.status.lock().cache_error = None;
                    sleep(MIN_WRITE_INTERVAL).await;
                    self.switched.notified().await;
                }
                Err(error) => {
                    file = FileState::default();
                    self.report_failure(node, dataset, &error);
                    // A delete ends the wait early. Either way, the next attempt is due.
                    let _ = timeout(RETRY_DELAY, self.wait_for_delete(dataset)).await;
                }
            }
        }
    }

    /// Shows a failed write in the metrics and the node's report. Only the first one is logged.
    fn report_failure(&self, node: &Node, dataset: &Dataset, error: &io::Error) {
        node.state.metrics.count_cache_failure(&dataset.name);
        let message = format!("cannot write {}: {error}", self.path.display());
        let previous = dataset.status.lock().cache_error.replace(message.clone());
        if previous.is_none() {
            tracing::warn!("{message}");
            node.state.report_now.notify_one();
        }
    }

    /// Waits until `dataset` switches to a tombstone.
    async fn wait_for_delete(&self, dataset: &Dataset) {
        loop {
            self.switched.notified().await;
            if dataset.current.load().as_ref().is_some_and(|current| current.is_deleted()) {
                return;
            }
        }
    }

    /// Brings the file to the current version, by an append if possible, or else by a full copy.
    async fn update_file(&self, dataset: &Dataset, mut file: FileState) -> io::Result<FileState> {
        let _permit = self.dir.io_permit.acquire().await;
        let Some(current) = dataset.stable() else { return Ok(file) };

        let old_length = file.length;
        let pending = std::mem::take(&mut *self.pending.lock());
        let bytes = file.plan_append(pending);
        // The appends can lead past `current`, because each is queued before its switch.
        let reaches_current = file.version_id.is_some_and(|id| id.version >= current.version());
        if reaches_current && (bytes.is_empty() || self.append(old_length, &bytes).await.is_ok()) {
            return Ok(file);
        }

        let written = self.write_full_copy(&current.loaded).await;
        if written.is_err() && current.is_deleted() {
            self.erase_records(&current.loaded).await;
        }
        let length = written?;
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
        let replace = async {
            let length = write_archive(File::create(&temporary_path).await?, loaded).await?;
            fs::rename(&temporary_path, &self.path).await?;
            Ok(length)
        };
        let result = replace.await;
        if result.is_err() {
            // A partial copy would keep the disk full. The removal fails if there is none.
            let _ = fs::remove_file(&temporary_path).await;
        }
        result
    }

    /// Writes `tombstone` over the file, which needs no free space on most file systems. If even
    /// that fails, it removes the file.
    async fn erase_records(&self, tombstone: &LoadedVersion) {
        let overwrite = async {
            let file = OpenOptions::new().write(true).open(&self.path).await?;
            write_archive(file, tombstone).await
        };
        if overwrite.await.is_err()
            && let Err(error) = fs::remove_file(&self.path).await
            && error.kind() != io::ErrorKind::NotFound
        {
            let path = self.path.display();
            tracing::error!("{path} may still have a deleted dataset, so remove it: {error}");
        }
    }
}

/// Makes an archive of `loaded` the whole content of `file`, and returns its length.
async fn write_archive(mut file: File, loaded: &LoadedVersion) -> io::Result<u64> {
    let mut length = 0;
    let mut segments = pin!(archive::write(loaded.table(), loaded.manifest()));
    while let Some(segment) = segments.try_next().await.map_err(io::Error::other)? {
        file.write_all(segment.bytes()).await?;
        length += segment.bytes().len() as u64;
    }
    file.flush().await?;
    file.set_len(length).await?;
    file.sync_all().await?;
    Ok(length)
}
