//! Saves a leader's progress in the store, and keeps its lease.
//!
//! One [`StateUpdate`] runs at a time, in parallel with the deliveries. An update with a status is
//! a heartbeat: it also renews the lease, and reads the operators' requests.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use snapsync_common::{Clock, Error::Fenced, store::Lease};
use tokio::time::Instant;

use super::{
    Role, StreamTask,
    dead_letters::{DeadLetterQueue, DeadLetterUpdate},
    route::Route,
};
use crate::{
    error::Result,
    model::{ColumnsSnapshot, Offset},
    state::{
        AdminRequest, Checkpoint, LastLeader, Receipt, Reindexes, StreamStatus, StreamStore,
        status_store,
    },
    targets::LeaseDeadline,
};

/// A leader stops delivering if it could not renew its lease for this long. That is before the
/// lease expires, and so before another process can start to lead.
const LEASE_SAFETY_TIMEOUT: Duration = Duration::from_secs(8);
/// How often the lease is renewed, the status is written and the requests are read.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

/// Decides what must be saved and when, and whether the lease still allows deliveries.
pub(super) struct Checkpointer {
    writer: StateWriter,
    /// The checkpoints that the store is known to have, by route.
    saved: BTreeMap<String, Checkpoint>,
    lease_deadline: LeaseDeadline,
    last_heartbeat: Option<Instant>,
    is_saving: bool,
}

/// What one update writes to the store.
#[derive(Default)]
pub(super) struct StateUpdate {
    dead_letters: DeadLetterUpdate,
    checkpoints: BTreeMap<String, Checkpoint>,
    /// The columns that the checkpoints name, by route.
    columns: BTreeMap<String, Arc<ColumnsSnapshot>>,
    /// The ids of the operators' requests that are done.
    finished_requests: Vec<String>,
    /// The lowest offset of all routes. The source is told of it once this update is saved.
    pub(super) committed: Offset,
    /// The stream's status, if this update is a heartbeat.
    status: Option<StreamStatus>,
}

/// How an update ended.
pub(super) enum CommitResult {
    /// The update is saved. A heartbeat also returns a reply.
    Saved(Option<HeartbeatReply>),
    /// The lease had expired or the store had lost it, and this process has it again. The store may
    /// lack any entry.
    LeaseReacquired,
    /// Another process leads, or has led in the meantime.
    LeaseLost,
}

pub(super) struct HeartbeatReply {
    /// The operators' requests that are in the store, by id.
    pub(super) requests: BTreeMap<String, AdminRequest>,
    pub(super) reindexes: Reindexes,
    /// The time just before the lease was renewed.
    started: Instant,
}

/// Does the I/O of an update.
#[derive(Clone)]
pub(super) struct StateWriter {
    stream_store: StreamStore,
    lease: Lease,
    stream_name: String,
    clock: Clock,
    /// Where the status goes. A process that only carries out a request writes none.
    status_store: Option<StreamStore>,
}

impl StateUpdate {
    /// Collects the checkpoints of `routes`, and the dead letters that are not saved yet.
    pub(super) fn new(
        routes: &[Route],
        dead_letters: &mut DeadLetterQueue,
        finished_requests: Vec<String>,
        status: Option<StreamStatus>,
    ) -> Self {
        let dead_letters = dead_letters.take_update();
        let checkpoints =
            routes.iter().map(|route| (route.name().to_string(), route.checkpoint())).collect();
        let columns_of = |route: &Route| Some((route.name().to_string(), route.columns()?.clone()));
        let columns = routes.iter().filter_map(columns_of).collect();
        let offsets = routes.iter().map(Route::committable_offset);
        let committed = offsets.reduce(Offset::earliest).unwrap_or_default();
        Self { dead_letters, checkpoints, columns, finished_requests, committed, status }
    }
}

impl Checkpointer {
    /// Creates the checkpointer at the end of the startup.
    ///
    /// The lease counts as renewed at `now`, because the startup renews it every second.
    pub(super) fn new(
        stream_store: &StreamStore,
        lease: &Lease,
        task: &StreamTask,
        now: Instant,
    ) -> Self {
        let writer = StateWriter {
            stream_store: stream_store.clone(),
            lease: lease.clone(),
            stream_name: task.name.to_string(),
            clock: task.context.clock.clone(),
            status_store: (task.role == Role::Leader).then(|| status_store(&task.context)),
        };
        Self {
            writer,
            saved: BTreeMap::new(),
            lease_deadline: LeaseDeadline::new(now + LEASE_SAFETY_TIMEOUT),
            last_heartbeat: None,
            is_saving: false,
        }
    }

    /// Returns true if the lease was renewed so recently that no other process can lead.
    pub(super) fn may_deliver(&self, now: Instant) -> bool {
        self.lease_deadline.is_valid_at(now)
    }

    pub(super) fn lease_deadline(&self) -> &LeaseDeadline {
        &self.lease_deadline
    }

    /// Returns true while an update runs.
    pub(super) fn is_saving(&self) -> bool {
        self.is_saving
    }

    /// Returns true if the next update must be a heartbeat, and then counts that as started.
    pub(super) fn start_heartbeat_if_due(&mut self, now: Instant) -> bool {
        let is_due = self.last_heartbeat.is_none_or(|last| now >= last + HEARTBEAT_INTERVAL);
        if is_due {
            self.last_heartbeat = Some(now);
        }
        is_due
    }

    /// Removes the checkpoints that are already saved from `update`. Returns the writer that will
    /// save the rest.
    pub(super) fn start_update(&mut self, update: &mut StateUpdate) -> StateWriter {
        update.checkpoints.retain(|route, checkpoint| self.saved.get(route) != Some(checkpoint));
        update.columns.retain(|route, columns| {
            let saved = self.saved.get(route).and_then(|checkpoint| checkpoint.schema.as_ref());
            saved != Some(&columns.fingerprint)
        });
        self.is_saving = true;
        self.writer.clone()
    }

    /// Records how `update` ended. After a failure, the next update writes everything again.
    pub(super) fn finish_update(
        &mut self,
        update: &mut StateUpdate,
        result: &Result<CommitResult>,
        dead_letters: &mut DeadLetterQueue,
    ) {
        self.is_saving = false;
        if let Ok(CommitResult::Saved(heartbeat)) = result {
            self.saved.append(&mut update.checkpoints);
            if let Some(heartbeat) = heartbeat {
                self.lease_deadline.extend_to(heartbeat.started + LEASE_SAFETY_TIMEOUT);
            }
            return;
        }
        self.saved.clear();
        self.last_heartbeat = None;
        // No update follows the loss of the lease.
        if !matches!(result, Ok(CommitResult::LeaseLost)) {
            dead_letters.mark_all_unsaved(std::mem::take(&mut update.dead_letters));
        }
    }
}

impl StateWriter {
    /// Saves `update`. If the store refuses the lease, it tries to acquire the lease again.
    pub(super) async fn commit(&self, update: &StateUpdate) -> Result<CommitResult> {
        let started = Instant::now();
        match self.save(update).await {
            Ok(()) if update.status.is_some() => {
                let (requests, reindexes) =
                    tokio::try_join!(self.stream_store.read(), self.stream_store.read())?;
                Ok(CommitResult::Saved(Some(HeartbeatReply { requests, reindexes, started })))
            }
            Ok(()) => Ok(CommitResult::Saved(None)),
            Err(Fenced) => self.reacquire_lease().await,
            Err(error) => Err(error.into()),
        }
    }

    async fn save(&self, update: &StateUpdate) -> snapsync_common::Result<()> {
        let store = &self.stream_store;
        let lease = Some(&self.lease);
        if update.status.is_some() {
            store.store.renew(&self.lease).await?;
            let last_leader = LastLeader { token: self.lease.token.clone(), writes_receipts: true };
            store.write(lease, [("last".into(), Some(last_leader))]).await?;
        }
        // The dead letters go first, because the checkpoints may be past their changes.
        store.write(lease, update.dead_letters.entries.iter().cloned()).await?;
        let columns = update.columns.iter();
        store
            .write(lease, columns.map(|(route, new)| (route.clone(), Some((**new).clone()))))
            .await?;
        let checkpoints = update.checkpoints.iter();
        store
            .write(lease, checkpoints.map(|(route, new)| (route.clone(), Some(new.clone()))))
            .await?;
        if let (Some(status_store), Some(status)) = (&self.status_store, &update.status) {
            status_store.write(None, [(self.stream_name.clone(), Some(status.clone()))]).await?;
        }
        let receipt = |id: &String| (id.clone(), Some(Receipt { time: self.clock.now() }));
        store.write(lease, update.finished_requests.iter().map(receipt)).await?;
        let removals = update.finished_requests.iter().map(|id| (id.clone(), None));
        store.write::<AdminRequest>(lease, removals).await
    }

    /// Acquires the lease again. The leader may continue only if no other has led in the meantime,
    /// because its state in memory would then be out of date.
    async fn reacquire_lease(&self) -> Result<CommitResult> {
        let is_acquired = self.stream_store.store.acquire(&self.lease).await?;
        let last_leaders = self.stream_store.read::<LastLeader>().await?;
        let was_last_leader = last_leaders.values().all(|last| last.token == self.lease.token);
        if is_acquired && was_last_leader {
            Ok(CommitResult::LeaseReacquired)
        } else {
            Ok(CommitResult::LeaseLost)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Error,
        engine::fixtures::{RouteSetup, batch, dead_letter, insert, position, stream_task},
        state::DeadLetter,
    };

    /// Returns the checkpointer of a leader that has just acquired the lease.
    async fn new_leader(task: &StreamTask, now: Instant) -> Checkpointer {
        let stream_store = StreamStore::for_stream(&task.context, &task.name);
        let lease = stream_store.lease();
        assert!(stream_store.store.acquire(&lease).await.unwrap());
        Checkpointer::new(&stream_store, &lease, task, now)
    }

    async fn expire_lease(checkpointer: &Checkpointer) {
        let StateWriter { stream_store, lease, .. } = &checkpointer.writer;
        stream_store.store.release(lease).await.unwrap();
    }

    async fn send_heartbeat(checkpointer: &Checkpointer) -> CommitResult {
        let update = StateUpdate { status: Some(StreamStatus::default()), ..Default::default() };
        checkpointer.writer.commit(&update).await.unwrap()
    }

    #[test]
    fn the_committed_offset_is_that_of_the_slowest_route() {
        let mut dead_letters = DeadLetterQueue::default();
        let mut routes = [RouteSetup::default().build(), RouteSetup::default().build()];
        routes[0].process_batch(&batch(20, []), &mut dead_letters, Instant::now());
        routes[1].process_batch(&batch(20, [insert(1, "a")]), &mut dead_letters, Instant::now());
        let update = StateUpdate::new(&routes, &mut dead_letters, Vec::new(), None);
        assert_eq!(update.committed.position.as_deref(), Some(&position(10)));
    }

    #[tokio::test]
    async fn saved_state_is_written_again_only_after_a_failure() {
        let mut checkpointer = new_leader(&stream_task(), Instant::now()).await;
        let routes = [RouteSetup::default().build()];
        let mut dead_letters = DeadLetterQueue::default();
        dead_letters.park(dead_letter("1"));
        let mut count_writes = |result: Result<CommitResult>| {
            let mut update = StateUpdate::new(&routes, &mut dead_letters, Vec::new(), None);
            checkpointer.start_update(&mut update);
            let writes = update.checkpoints.len() + update.dead_letters.entries.len();
            checkpointer.finish_update(&mut update, &result, &mut dead_letters);
            writes
        };
        assert_eq!(count_writes(Ok(CommitResult::Saved(None))), 2);
        assert_eq!(count_writes(Err(Error::Unavailable("down".into()))), 0);
        assert_eq!(count_writes(Ok(CommitResult::Saved(None))), 2);
        assert_eq!(count_writes(Ok(CommitResult::LeaseReacquired)), 0);
        assert_eq!(count_writes(Ok(CommitResult::Saved(None))), 2);
    }

    #[tokio::test]
    async fn only_a_heartbeat_extends_the_time_for_deliveries() {
        let start = Instant::now();
        let mut checkpointer = new_leader(&stream_task(), start).await;
        let mut update = StateUpdate::default();
        let mut dead_letters = DeadLetterQueue::default();
        let timeout = start + LEASE_SAFETY_TIMEOUT;
        assert!(timeout < start + Lease::TTL);

        checkpointer.finish_update(&mut update, &Ok(CommitResult::Saved(None)), &mut dead_letters);
        assert!(checkpointer.may_deliver(start) && !checkpointer.may_deliver(timeout));

        let reply = HeartbeatReply {
            requests: BTreeMap::new(),
            reindexes: BTreeMap::new(),
            started: timeout,
        };
        let result = Ok(CommitResult::Saved(Some(reply)));
        checkpointer.finish_update(&mut update, &result, &mut dead_letters);
        assert!(checkpointer.may_deliver(timeout));
    }

    #[tokio::test]
    async fn a_heartbeat_is_due_after_its_interval_or_after_a_failure() {
        let start = Instant::now();
        let later = start + HEARTBEAT_INTERVAL;
        let mut checkpointer = new_leader(&stream_task(), start).await;
        let is_due =
            [start, start, later, later].map(|now| checkpointer.start_heartbeat_if_due(now));
        assert_eq!(is_due, [true, false, true, false]);

        let failure = Err(Error::Unavailable("down".into()));
        checkpointer.finish_update(&mut Default::default(), &failure, &mut Default::default());
        assert!(checkpointer.start_heartbeat_if_due(later));
    }

    #[tokio::test]
    async fn an_update_stores_checkpoints_and_dead_letters_and_removes_finished_requests() {
        let checkpointer = new_leader(&stream_task(), Instant::now()).await;
        let store = &checkpointer.writer.stream_store;
        let requests = ["1", "2"].map(|id| (id.to_owned(), Some(AdminRequest::Drop(Vec::new()))));
        store.write(None, requests).await.unwrap();
        let routes = [RouteSetup::default().build()];
        let mut dead_letters = DeadLetterQueue::default();
        dead_letters.park(dead_letter("1"));

        let status = Some(StreamStatus::default());
        let update = StateUpdate::new(&routes, &mut dead_letters, vec!["1".into()], status);
        let Ok(CommitResult::Saved(Some(reply))) = checkpointer.writer.commit(&update).await else {
            panic!("the heartbeat was not saved");
        };
        assert_eq!(Vec::from_iter(reply.requests.into_keys()), ["2"]);
        assert_eq!(store.read::<Checkpoint>().await.unwrap()["items"], routes[0].checkpoint());
        assert_eq!(&store.read::<DeadLetter>().await.unwrap(), dead_letters.entries());
    }

    #[tokio::test]
    async fn an_expired_lease_is_reacquired_only_if_no_other_process_has_led() {
        let task = stream_task();
        let first = new_leader(&task, Instant::now()).await;
        send_heartbeat(&first).await;
        expire_lease(&first).await;
        assert!(matches!(send_heartbeat(&first).await, CommitResult::LeaseReacquired));

        expire_lease(&first).await;
        let second = new_leader(&task, Instant::now()).await;
        assert!(matches!(send_heartbeat(&first).await, CommitResult::LeaseLost));
        send_heartbeat(&second).await;
        expire_lease(&second).await;
        assert!(matches!(send_heartbeat(&first).await, CommitResult::LeaseLost));
    }
}
