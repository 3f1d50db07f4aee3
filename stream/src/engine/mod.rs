//! Runs one stream. One task leads it, and owns all its state. The engine knows no database driver.
//!
//! Starting:
//! - `election` takes the lease.
//! - `startup` opens the source and the targets, which `connectors` supplies.
//! - `handover` gives a route the state of a reindex that has ended.
//! - `resume` chooses where each route resumes.
//!
//! Delivering:
//! - `leader` is the event loop. It passes each batch from the `source_handle` to every `route`.
//! - `scheduler` decides which keys go next, and `batch_writer` writes them to the target.
//! - `lookups` finds the documents that a change to a lookup table affects.
//! - `memory_limit` decides what happens when backlogs grow too large.
//! - `dead_letters` keeps the changes that a person must fix.
//! - `admin_requests` carries out operators' requests.
//!
//! Saving and stopping:
//! - `offsets` tracks how far delivery is complete, and `checkpointer` saves that progress.
//! - `status` reports how the stream is doing.
//! - `shutdown` decides when a leader that must stop can exit.

mod admin_requests;
mod batch_writer;
mod checkpointer;
mod connectors;
mod dead_letters;
mod election;
#[cfg(test)]
mod fixtures;
mod handover;
mod leader;
mod lookups;
mod memory_limit;
mod offsets;
mod resume;
mod route;
pub(crate) mod scheduler;
mod shutdown;
mod source_handle;
mod startup;
mod status;

use std::{sync::Arc, time::Duration};

use tokio::sync::mpsc;

pub(crate) use self::{
    connectors::{Connectors, DefaultConnectors},
    election::run_stream,
};
use crate::{
    config::{Name, StreamConfig},
    context::StreamContext,
    state::StreamStatuses,
};

/// How long a target may fail before a replay or a request gives up.
pub(crate) const MAX_FAILURE_DURATION: Duration = Duration::from_secs(15);

/// A stream, and the part that this process plays in it.
#[derive(Clone)]
pub(crate) struct StreamTask {
    pub(crate) context: StreamContext,
    pub(crate) name: Name,
    pub(crate) role: Role,
    /// Where the stream shows its status to this process's probes.
    pub(crate) statuses: StreamStatuses,
    /// Builds the stream's source, origin and targets each time this process starts to lead.
    pub(crate) connectors: Arc<dyn Connectors>,
    /// Receives a message each time this process starts to lead.
    pub(crate) on_leadership: Option<mpsc::UnboundedSender<Leadership>>,
}

/// The message that this process has started to lead a stream.
pub(crate) struct Leadership {
    /// The stream's config, without the routes that cannot run.
    pub(crate) config: StreamConfig,
    /// Takes a route's name and the number of differences that its last verification left, for the
    /// status. The channel closes when this process stops leading.
    pub(crate) verify_results: mpsc::UnboundedSender<(Name, u64)>,
}

/// The part that a process plays in a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// The process reads changes and delivers them, whenever it has the lease.
    Leader,
    /// The process only carries out the request with this id, because the stream has no leader.
    /// It reads no changes.
    OneShot(u64),
}

impl StreamTask {
    pub(crate) fn new(context: &StreamContext, name: Name, role: Role) -> Self {
        Self {
            context: context.clone(),
            name,
            role,
            statuses: StreamStatuses::default(),
            connectors: Arc::new(DefaultConnectors),
            on_leadership: None,
        }
    }

    /// Returns true for a replay and for a one-shot request. A person waits for these to end, so
    /// they report a lasting failure instead of retrying forever.
    fn is_finite(&self, config: &StreamConfig) -> bool {
        self.role != Role::Leader || config.source.is_replay()
    }
}
