//! One read of a source: the thread on which its text is parsed, and how that is stopped.

use std::{
    io::{
        Read, {self},
    },
    sync::Arc,
    time::Duration,
};

use indicatif::ProgressBar;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{RecordRules, formats::Intake};

pub(super) struct Reading {
    pub(super) rules: RecordRules,
    pub(super) progress: ProgressBar,
    pub(super) timeout: Duration,
    thread: Arc<Semaphore>,
    /// Fires when the read is given up, as at a timeout.
    abandoned: CancellationToken,
    _on_drop: DropGuard,
}

impl Reading {
    pub(super) fn new(
        rules: &RecordRules,
        timeout: Duration,
        thread: &Arc<Semaphore>,
        progress: &ProgressBar,
    ) -> Self {
        let abandoned = CancellationToken::new();
        let (rules, progress, thread) = (rules.clone(), progress.clone(), thread.clone());
        Self {
            rules,
            progress,
            timeout,
            thread,
            _on_drop: abandoned.clone().drop_guard(),
            abandoned,
        }
    }

    /// The milliseconds after which a database should drop the query: just after this read has.
    pub(super) fn server_timeout(&self) -> u128 {
        (self.timeout.as_millis() + 1000).min(i32::MAX as u128)
    }

    pub(super) fn intake(&self) -> Intake {
        Intake::new(self.rules.clone())
    }

    /// What makes an input show its progress, and fail once the read is given up.
    pub(super) fn watcher(&self) -> Watcher {
        Watcher { progress: self.progress.clone(), abandoned: self.abandoned.clone() }
    }

    /// Runs work that waits for input on a thread of its own.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = self.thread.clone().acquire_owned().await;
        match tokio::task::spawn_blocking(move || (work(), permit).0).await {
            Ok(output) => output,
            Err(failure) => std::panic::resume_unwind(failure.into_panic()),
        }
    }
}

#[derive(Clone)]
pub(super) struct Watcher {
    progress: ProgressBar,
    abandoned: CancellationToken,
}

impl Watcher {
    pub(super) fn watch<R>(&self, input: R) -> Watched<R> {
        Watched { input, watcher: self.clone(), has_ended: false }
    }
}

pub(super) struct Watched<R> {
    input: R,
    watcher: Watcher,
    pub(super) has_ended: bool,
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.watcher.abandoned.is_cancelled() {
            return Err(io::Error::other("given up"));
        }
        let size = self.input.read(buffer)?;
        self.has_ended |= size == 0 && !buffer.is_empty();
        self.watcher.progress.inc(size as u64);
        Ok(size)
    }
}
