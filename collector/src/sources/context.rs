//! What a source needs during one read: a thread to parse on, progress, and cancellation.

use std::{
    io::{self, Read},
    sync::Arc,
    time::Duration,
};

use indicatif::ProgressBar;
use snapsync_common::runtime::propagate_panic;
use tokio::{sync::Semaphore, task::spawn_blocking};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{RecordRules, formats::CollectionBuilder};

/// How much later than the read itself a database server should give up on the query.
const SERVER_TIMEOUT_MARGIN: Duration = Duration::from_secs(1);

/// The settings and resources of one read of a source.
///
/// Dropping it cancels the read. This happens at a timeout, for example.
pub(super) struct ReadContext {
    pub(super) rules: RecordRules,
    pub(super) progress: ProgressBar,
    pub(super) timeout: Duration,
    thread_limit: Arc<Semaphore>,
    cancellation: CancellationToken,
    _cancel_on_drop: DropGuard,
}

impl ReadContext {
    pub(super) fn new(
        rules: &RecordRules,
        timeout: Duration,
        thread_limit: &Arc<Semaphore>,
        progress: &ProgressBar,
    ) -> Self {
        let cancellation = CancellationToken::new();
        Self {
            rules: rules.clone(),
            progress: progress.clone(),
            timeout,
            thread_limit: thread_limit.clone(),
            _cancel_on_drop: cancellation.clone().drop_guard(),
            cancellation,
        }
    }

    /// Returns the query timeout to set on a database server. It is a little longer than `timeout`.
    pub(super) fn server_timeout_millis(&self) -> u128 {
        let millis = self.timeout.as_millis() + SERVER_TIMEOUT_MARGIN.as_millis();
        millis.min(i32::MAX as u128)
    }

    pub(super) fn collection_builder(&self) -> CollectionBuilder {
        CollectionBuilder::new(self.rules.clone())
    }

    pub(super) fn monitor(&self) -> ReadMonitor {
        ReadMonitor { progress: self.progress.clone(), cancellation: self.cancellation.clone() }
    }

    /// Returns a future that completes when the read is cancelled.
    pub(super) fn cancelled(&self) -> impl Future<Output = ()> + use<> {
        self.cancellation.clone().cancelled_owned()
    }

    /// Runs `work`, which may block on its input, on a separate thread.
    ///
    /// If a thread from an earlier read of this source is still running, it first waits for that.
    pub(super) async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = self.thread_limit.clone().acquire_owned().await;
        let task = spawn_blocking(move || {
            let output = work();
            drop(permit);
            output
        });
        propagate_panic(task.await)
    }
}

/// Wraps inputs so that they report their progress, and fail after the read is cancelled.
#[derive(Clone)]
pub(super) struct ReadMonitor {
    progress: ProgressBar,
    cancellation: CancellationToken,
}

impl ReadMonitor {
    pub(super) fn wrap<R>(&self, input: R) -> MonitoredReader<R> {
        MonitoredReader { input, monitor: self.clone(), has_ended: false }
    }
}

/// An input that a [`ReadMonitor`] has wrapped.
pub(super) struct MonitoredReader<R> {
    input: R,
    monitor: ReadMonitor,
    /// Whether the input has been read to its end.
    pub(super) has_ended: bool,
}

impl<R: Read> Read for MonitoredReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.monitor.cancellation.is_cancelled() {
            return Err(io::Error::other("the read was cancelled"));
        }
        let size = self.input.read(buffer)?;
        if size == 0 && !buffer.is_empty() {
            self.has_ended = true;
        }
        self.monitor.progress.inc(size as u64);
        Ok(size)
    }
}
