//! Sends notices over HTTP, so that a node which does not answer delays no other node.
//!
//! Each node has a task that sends one notice at a time. A notice carries no data, so all versions
//! that appear during one request are announced by the next.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use snapsync_common::load::peers::Peers;
use tokio::{sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

/// How long a process that keeps publishing waits for a node that answered its last notice. This
/// lets its last notice arrive, if the process then ends.
const BRIEF_WAIT: Duration = Duration::from_millis(50);

/// The tasks that send notices. Dropping it ends them.
#[derive(Debug)]
pub(super) struct HttpNotifier {
    peers: Arc<dyn Peers>,
    senders: Mutex<HashMap<Url, NodeSender>>,
}

#[derive(Debug)]
struct NodeSender {
    progress: watch::Sender<Progress>,
    _task: AbortOnDropHandle<()>,
}

/// How many notices were requested for one node, and how many of them have been dealt with.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    requested: u64,
    attempted: u64,
    /// Whether the last attempt failed.
    is_failing: bool,
}

impl HttpNotifier {
    pub(super) fn new(peers: Arc<dyn Peers>) -> Self {
        Self { peers, senders: Mutex::default() }
    }

    /// Notifies `nodes`, and waits until each has answered or failed.
    pub(super) async fn notify_and_wait(&self, nodes: &[Url]) {
        join_all(nodes.iter().map(|node| self.request(node).1)).await;
    }

    /// Notifies `nodes`. It waits only briefly, and not at all for a node that is slow or failing.
    pub(super) async fn notify(&self, nodes: &[Url]) {
        let mut attempts = Vec::new();
        for node in nodes {
            let (before, attempt) = self.request(node);
            if before.attempted == before.requested && !before.is_failing {
                attempts.push(attempt);
            }
        }
        // After a timeout, the tasks continue to send.
        let _ = timeout(BRIEF_WAIT, join_all(attempts)).await;
    }

    /// Asks the task of `node` for a notice. Returns the progress before that, and a future that
    /// completes when the notice has been attempted.
    fn request(&self, node: &Url) -> (Progress, impl Future<Output = ()> + use<>) {
        let mut senders = self.senders.lock();
        let sender = senders.entry(node.clone()).or_insert_with(|| {
            let progress = watch::Sender::default();
            let task =
                tokio::spawn(send_notices(self.peers.clone(), node.clone(), progress.clone()));
            NodeSender { progress, _task: AbortOnDropHandle::new(task) }
        });
        let before = *sender.progress.borrow();
        sender.progress.send_modify(|progress| progress.requested += 1);

        let mut updates = sender.progress.subscribe();
        let attempt = async move {
            // This fails only if the notifier has been dropped.
            let _ = updates.wait_for(|progress| progress.attempted > before.requested).await;
        };
        (before, attempt)
    }
}

async fn send_notices(peers: Arc<dyn Peers>, node: Url, progress: watch::Sender<Progress>) {
    let mut updates = progress.subscribe();
    loop {
        let pending = updates.wait_for(|progress| progress.requested > progress.attempted);
        let Ok(requested) = pending.await.map(|progress| progress.requested) else { return };
        let result = peers.notify(&node).await;
        if let Err(error) = &result {
            tracing::warn!("a notice was not delivered: {error}");
        }
        progress.send_modify(|progress| {
            progress.attempted = requested;
            progress.is_failing = result.is_err();
        });
    }
}
