//! Runs a stream's source as a task, and connects it with the leader.

use futures_util::{FutureExt, future::BoxFuture};
use snapsync_common::runtime::propagate_panic;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    error::Result,
    model::{EventBatch, Offset},
    sources::{ChangeSource, SourceChannels, StartPoint},
};

/// How many batches the source may read ahead of the leader.
const MAX_BUFFERED_BATCHES: usize = 16;

/// The leader's end of its connection with a source. Dropping it stops the source.
pub(super) struct SourceHandle {
    batches: mpsc::Receiver<EventBatch>,
    committed: watch::Sender<Offset>,
    error: watch::Receiver<Option<String>>,
    retained_bytes: watch::Receiver<Option<u64>>,
    task: AbortOnDropHandle<Result<()>>,
}

impl SourceHandle {
    /// Starts to read `source` in a task of its own.
    pub(super) fn start(source: Box<dyn ChangeSource>, start: Option<StartPoint>) -> Self {
        Self::spawn(|channels| source.run(start, channels))
    }

    /// Returns a source that sends nothing and never ends.
    pub(super) fn idle() -> Self {
        Self::spawn(|channels| {
            let wait_forever = async move {
                // The channels stay open, because a closed one means that the source has ended.
                let _channels = channels;
                std::future::pending().await
            };
            wait_forever.boxed()
        })
    }

    fn spawn(read: impl FnOnce(SourceChannels) -> BoxFuture<'static, Result<()>>) -> Self {
        let (batch_sender, batches) = mpsc::channel(MAX_BUFFERED_BATCHES);
        let (committed, committed_receiver) = watch::channel(Offset::default());
        let (error_sender, error) = watch::channel(None);
        let (retained_sender, retained_bytes) = watch::channel(None);
        let channels = SourceChannels {
            batches: batch_sender,
            committed: committed_receiver,
            error: error_sender,
            retained_bytes: retained_sender,
        };
        let task = AbortOnDropHandle::new(tokio::spawn(read(channels).in_current_span()));
        Self { batches, committed, error, retained_bytes, task }
    }

    /// Returns the next batch, or `None` if the source has ended. It is safe to cancel.
    pub(super) async fn next_batch(&mut self) -> Option<EventBatch> {
        self.batches.recv().await
    }

    /// Returns the result of a source that has ended. It must be called only once.
    pub(super) async fn join(&mut self) -> Result<()> {
        propagate_panic((&mut self.task).await)
    }

    /// Tells the source that the progress up to `offset` is saved.
    pub(super) fn commit(&self, offset: &Offset) {
        self.committed.send_if_modified(|committed| {
            let is_modified = committed != offset;
            committed.clone_from(offset);
            is_modified
        });
    }

    /// Returns why the source cannot be read at the moment.
    pub(super) fn error(&self) -> Option<String> {
        self.error.borrow().clone()
    }

    /// Returns how much log the database keeps for this source, if it keeps any for it.
    pub(super) fn retained_bytes(&self) -> Option<u64> {
        *self.retained_bytes.borrow()
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.error.borrow().is_none()
    }
}
