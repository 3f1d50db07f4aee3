//! The disk cache: one [`archive`] per dataset, from which a node can start while Redis is down.
//!
//! A whole copy is written aside and renamed. A small change is appended, and counts only once its
//! manifest is there.

use std::{
    io,
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use snapsync_common::{
    DatasetName, LoadedVersion, PageCache, VersionId,
    format::{Segment, archive},
};
use tokio::{
    fs::{
        File, OpenOptions, {self},
    },
    io::AsyncWriteExt,
    sync::{Notify, Semaphore},
    time::sleep,
};

use crate::dataset::Dataset;

const EXTENSION: &str = ".copy";
/// The least time between writes, so that many small versions share one sync.
const GAP: Duration = Duration::from_millis(200);
/// The wait after a write failed.
const RETRY: Duration = Duration::from_secs(10);
/// Steps may grow to a quarter of the whole copy, or to this, before it is written afresh.
const MIN_STEP_BYTES: u64 = 256 << 10;
/// The most steps that wait for a slow disk. Later ones are dropped, which forces a whole copy.
const MAX_WAITING: usize = 4096;

/// The folder of one namespace.
#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    /// One write at a time, so that a thousand datasets do not open a thousand files.
    turn: Semaphore,
}

impl Folder {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, turn: Semaphore::new(1) }
    }

    /// The datasets that it has a copy of.
    pub(crate) async fn datasets(&self) -> Vec<DatasetName> {
        let (mut names, Ok(mut entries)) = (Vec::new(), fs::read_dir(&self.path).await) else {
            return Vec::new();
        };
        while let Ok(Some(entry)) = entries.next_entry().await {
            let name = entry.file_name();
            names.extend(name.to_str().and_then(|name| name.strip_suffix(EXTENSION)?.parse().ok()));
        }
        names
    }
}

/// The copy of one dataset.
#[derive(Debug)]
pub(crate) struct DiskCopy {
    folder: Arc<Folder>,
    path: PathBuf,
    waiting: Mutex<Vec<Step>>,
    changed: Notify,
}

/// The segments that lead from one version to a later one.
#[derive(Debug)]
struct Step {
    from: VersionId,
    to: VersionId,
    segments: Vec<Segment>,
}

/// What the file is known to hold.
#[derive(Clone, Copy, Default)]
struct Written {
    stamp: Option<VersionId>,
    length: u64,
    /// How many more bytes may be appended. None may, to a file that another process wrote.
    room: u64,
}

impl DiskCopy {
    pub(crate) fn new(folder: Arc<Folder>, dataset: &DatasetName) -> Self {
        let path = folder.path.join(format!("{dataset}{EXTENSION}"));
        Self { folder, path, waiting: Mutex::default(), changed: Notify::new() }
    }

    /// The version in the file. One that cannot be used is ignored, with a warning.
    pub(crate) async fn read(&self, cache: &Arc<dyn PageCache>) -> Option<LoadedVersion> {
        let (path, _turn) = (self.path.display(), self.folder.turn.acquire().await);
        let copied = match File::open(&self.path).await {
            Ok(file) => {
                archive::read(archive::segments(file), cache).await.map_err(io::Error::other)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => Err(error),
        };
        let copied = copied.inspect_err(|error| tracing::warn!("ignoring {path}: {error}")).ok()?;
        if let Some(error) = copied.tail {
            tracing::warn!("ignoring the end of {path}: {error}");
        }
        Some(copied.content)
    }

    /// Offers `deltas` as the cheap way from `from` to `to`. Call it before the switch.
    pub(crate) fn offer(&self, from: VersionId, mut deltas: Vec<Segment>, to: &LoadedVersion) {
        let mut waiting = self.waiting.lock();
        if waiting.len() < MAX_WAITING
            && let Ok(manifest) = archive::encode_manifest(to.manifest())
        {
            deltas.push(manifest);
            waiting.push(Step { from, to: to.id(), segments: deltas });
        }
    }

    /// Tells the writer of a switch.
    pub(crate) fn wake(&self) {
        self.changed.notify_one();
    }

    /// Keeps the file at the version that is served. `read` is what it held at the start.
    pub(crate) async fn keep_up(&self, dataset: &Dataset, read: Option<VersionId>) {
        let (mut written, mut failing) = (Written { stamp: read, ..Written::default() }, false);
        loop {
            if !failing {
                self.changed.notified().await;
            }
            let result = self.write(dataset, written).await;
            if let (Err(error), false) = (&result, failing) {
                tracing::warn!("cannot write {}: {error}", self.path.display());
            }
            (failing, written) = (result.is_err(), result.unwrap_or_default());
            sleep(if failing { RETRY } else { GAP }).await;
        }
    }

    async fn write(&self, dataset: &Dataset, mut written: Written) -> io::Result<Written> {
        let _turn = self.folder.turn.acquire().await;
        let Some(served) = dataset.current.load_full() else { return Ok(written) };
        let (start, mut bytes) = (written.length, Vec::new());
        for Step { from, to, segments } in std::mem::take(&mut *self.waiting.lock()) {
            let size: u64 = segments.iter().map(|segment| segment.bytes().len() as u64).sum();
            if written.stamp == Some(from) && size <= written.room {
                segments.iter().for_each(|segment| bytes.extend_from_slice(segment.bytes()));
                let (length, room) = (written.length + size, written.room - size);
                written = Written { stamp: Some(to), length, room };
            }
        }
        let suffices = written.stamp.is_some_and(|stamp| stamp.version >= served.stamp().version);
        if suffices && (bytes.is_empty() || self.append(start, &bytes).await.is_ok()) {
            return Ok(written);
        }
        let length = write_whole(&self.folder.path, &self.path, &served.content).await?;
        Ok(Written { stamp: Some(served.stamp()), length, room: MIN_STEP_BYTES.max(length / 4) })
    }

    async fn append(&self, length: u64, bytes: &[u8]) -> io::Result<()> {
        let mut file = OpenOptions::new().append(true).open(&self.path).await?;
        if file.metadata().await?.len() != length {
            return Err(io::Error::other("another process changed the file"));
        }
        file.write_all(bytes).await?;
        file.flush().await?;
        file.sync_data().await
    }
}

/// Replaces the file at `path` in one step, and gives its length.
async fn write_whole(folder: &Path, path: &Path, content: &LoadedVersion) -> io::Result<u64> {
    fs::create_dir_all(folder).await?;
    let draft = path.with_added_extension("draft");
    let mut file = File::create(&draft).await?;
    let mut segments = pin!(archive::write(content.table(), content.manifest()));
    while let Some(segment) = segments.try_next().await.map_err(io::Error::other)? {
        file.write_all(segment.bytes()).await?;
    }
    file.flush().await?;
    file.sync_all().await?;
    fs::rename(draft, path).await?;
    Ok(file.metadata().await?.len())
}
