//! Tracks which resyncs a route still needs, and what the running one is waiting for.

use std::time::Duration;

use foldhash::HashSet;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use tokio::time::Instant;

use super::{
    resync_plan::{ResyncStep, ResyncSteps},
    retries::Failure,
};
use crate::{
    Error,
    engine::offsets::{AckGuard, OffsetTracker},
    error::Result,
    model::{Key, KeyOperation, Position, RowAction},
    state::ResyncScope,
    targets::{SyncPhase, TargetCapabilities},
};

/// How long a resync that has failed waits before it starts again from the beginning.
const RESTART_DELAY: Duration = Duration::from_secs(2);

pub(super) struct ResyncState {
    /// What must be resynced next. The route drops the changes that this covers, because the
    /// resync will read their rows later.
    pending: ResyncScope,
    active: Option<ActiveResync>,
}

pub(super) struct ActiveResync {
    scope: ResyncScope,
    truncation: Option<TruncateResync>,
    /// The resync's keys and jobs carry clones of this guard. It identifies them, and shows when
    /// they are all done.
    guard: AckGuard,
    phase: ResyncPhase,
    /// Why the resync has had to start again.
    failure: Option<Failure>,
}

/// A resync that deletes the target's keys, because the table was truncated and there is no origin.
struct TruncateResync {
    /// Keeps the checkpoint before the truncate message, so that a restart reads it again.
    guard: AckGuard,
    /// The keys that have changed since the truncation. They must not be deleted.
    newer_keys: HashSet<Key>,
}

/// What a resync is waiting for.
enum ResyncPhase {
    /// It starts from the beginning at this time.
    Starting { at: Instant },
    /// A job computes the next step.
    Computing { started: Instant },
    /// The queue must have room for more keys.
    WaitingForRoom(ResyncSteps),
    /// The resync's own keys must be delivered.
    DrainingOwnKeys(ResyncSteps),
    /// The batches before this id must be delivered. They include every change that has merged with
    /// one of the resync's keys, and has thereby replaced its guard.
    DrainingChanges(ResyncSteps, u64),
    /// The route must read the changes up to this position.
    WaitingForPosition(ResyncSteps, Position),
    /// One more write must tell the target that the resync is complete.
    FinalWrite { is_in_flight: bool },
}

/// The result of a job that has computed a step.
pub(in crate::engine) struct StepResult {
    /// The guard of the resync that has started the job.
    guard: AckGuard,
    /// The step, or `None` at the end of the plan.
    step: Option<Result<ResyncStep>>,
    remaining: ResyncSteps,
}

/// What the route must do after a step.
#[derive(Debug, PartialEq)]
pub(super) enum StepEffect {
    None,
    SkipTo(Position),
    Enqueue(Vec<Key>),
    /// The resync has started to fail. Repeated failures are not logged.
    LogFailure(Error),
}

impl ResyncState {
    pub(super) fn new(pending: ResyncScope) -> Self {
        Self { pending, active: None }
    }

    /// Returns the scope of the resync that has not started yet.
    pub(super) fn pending(&self) -> &ResyncScope {
        &self.pending
    }

    /// Adds `scope` to the next resync. A full resync cancels the one that is running.
    pub(super) fn add_pending(&mut self, scope: ResyncScope) {
        if scope.all {
            self.active = None;
        }
        self.pending.merge(scope);
    }

    pub(super) fn can_start_pending(&self) -> bool {
        self.active.is_none() && !self.pending.is_empty()
    }

    pub(super) fn start_pending(&mut self, at: Instant) {
        let scope = std::mem::take(&mut self.pending);
        self.active = Some(ActiveResync::new(scope, None, at));
    }

    /// Starts to delete all keys. `guard` keeps the checkpoint back until that is done.
    pub(super) fn start_truncation(&mut self, guard: AckGuard, at: Instant) {
        let truncation = TruncateResync { guard, newer_keys: HashSet::default() };
        self.active = Some(ActiveResync::new(ResyncScope::all(), Some(truncation), at));
    }

    pub(super) fn active_mut(&mut self) -> Option<&mut ActiveResync> {
        self.active.as_mut()
    }

    /// Returns true if a resync is pending or running.
    pub(super) fn is_unfinished(&self) -> bool {
        self.active.is_some() || !self.pending.is_empty()
    }

    /// Returns true if a resync of all rows, not only of some tenants, is pending or running.
    pub(super) fn is_full_resync_unfinished(&self) -> bool {
        self.pending.all || self.active.as_ref().is_some_and(|active| active.scope.all)
    }

    /// Returns what must be resynced after a restart.
    ///
    /// A truncation is left out, because the route would read its message again.
    pub(super) fn unfinished_scope(&self) -> ResyncScope {
        let active_scope = match &self.active {
            Some(active) if active.truncation.is_none() => active.scope.clone(),
            _ => ResyncScope::default(),
        };
        let mut scope = self.pending.clone();
        scope.merge(active_scope);
        scope
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.active.as_ref()?.failure.as_ref()
    }

    /// Records a change to `key`, so that a running truncation does not delete that key.
    pub(super) fn record_change(&mut self, key: &Key) {
        if let Some(ActiveResync { truncation: Some(truncation), .. }) = &mut self.active {
            truncation.newer_keys.insert(key.clone());
        }
    }

    fn phase(&self) -> Option<&ResyncPhase> {
        self.active.as_ref().map(|active| &active.phase)
    }

    /// Returns true if only the resync's final write remains, and that is not in flight.
    pub(super) fn needs_final_write(&self) -> bool {
        matches!(self.phase(), Some(ResyncPhase::FinalWrite { is_in_flight: false }))
    }

    /// Returns the phase for a write that starts now. That write may be the resync's final one.
    pub(super) fn start_write(&mut self) -> SyncPhase {
        if self.needs_final_write() {
            self.set_final_write_in_flight(true);
            SyncPhase::ResyncComplete
        } else if self.is_full_resync_unfinished() {
            SyncPhase::Resyncing
        } else {
            SyncPhase::Live
        }
    }

    /// Records that the final write has failed, so that it is sent again.
    pub(super) fn retry_final_write(&mut self) {
        self.set_final_write_in_flight(false);
    }

    fn set_final_write_in_flight(&mut self, value: bool) {
        if let Some(active) = &mut self.active
            && let ResyncPhase::FinalWrite { is_in_flight } = &mut active.phase
        {
            *is_in_flight = value;
        }
    }

    /// Ends the resync after its final write. Returns false if another has replaced it meanwhile.
    pub(super) fn finish_final_write(&mut self) -> bool {
        let is_done = matches!(self.phase(), Some(ResyncPhase::FinalWrite { is_in_flight: true }));
        if is_done {
            self.active = None;
        }
        is_done
    }
}

impl ActiveResync {
    fn new(scope: ResyncScope, truncation: Option<TruncateResync>, at: Instant) -> Self {
        let phase = ResyncPhase::Starting { at };
        Self { scope, truncation, guard: AckGuard::untracked(), phase, failure: None }
    }

    /// Returns the job that computes the next step, if the wait of the current phase is over.
    ///
    /// `has_room` says that the queue can take more keys. `new_plan` builds the steps from the
    /// beginning.
    pub(super) fn start_step(
        &mut self,
        offsets: &OffsetTracker,
        has_room: bool,
        new_plan: impl FnOnce(&ResyncScope) -> ResyncSteps,
        now: Instant,
    ) -> Option<BoxFuture<'static, StepResult>> {
        let phase = std::mem::replace(&mut self.phase, ResyncPhase::Computing { started: now });
        let phase = match phase {
            ResyncPhase::DrainingOwnKeys(steps) if self.guard.is_last_clone() => {
                ResyncPhase::DrainingChanges(steps, offsets.next_batch_id())
            }
            other => other,
        };
        // The truncation's own guard lasts until the resync ends, so a drain must not wait for it.
        let ignored_guard = self.truncation.as_ref().map(|truncation| &truncation.guard);
        let is_drained = |batch_id| offsets.is_drained_before(batch_id, ignored_guard);
        let mut steps = match phase {
            ResyncPhase::Starting { at } if now >= at => new_plan(&self.scope),
            ResyncPhase::WaitingForRoom(steps) if has_room => steps,
            ResyncPhase::DrainingChanges(steps, batch_id) if is_drained(batch_id) => steps,
            ResyncPhase::WaitingForPosition(steps, end) if offsets.has_read(&end) => steps,
            still_waiting => {
                self.phase = still_waiting;
                return None;
            }
        };
        let guard = self.guard.clone();
        let job = async move {
            let step = steps.next().await;
            StepResult { guard, step, remaining: steps }
        };
        Some(job.boxed())
    }

    /// Returns true if this resync has started the job that returned `result`.
    pub(super) fn owns(&self, result: &StepResult) -> bool {
        self.guard.is_clone_of(&result.guard)
    }

    /// Returns when the running job started.
    pub(super) fn step_started_at(&self) -> Option<Instant> {
        match self.phase {
            ResyncPhase::Computing { started } => Some(started),
            _ => None,
        }
    }

    /// Enters the phase that follows a step, and returns what the route must do for that step.
    ///
    /// A failure ends only when the resync gets keys or reaches its end. The steps before the first
    /// keys may succeed in every attempt, so they do not show that the cause is gone.
    pub(super) fn finish_step(&mut self, result: StepResult, now: Instant) -> StepEffect {
        let StepResult { step, remaining, .. } = result;
        match step {
            Some(Ok(ResyncStep::SkipTo(position))) => {
                self.phase = ResyncPhase::WaitingForRoom(remaining);
                StepEffect::SkipTo(position)
            }
            Some(Ok(ResyncStep::Drain)) => {
                self.phase = ResyncPhase::DrainingOwnKeys(remaining);
                StepEffect::None
            }
            Some(Ok(ResyncStep::WaitForPosition(position))) => {
                self.phase = ResyncPhase::WaitingForPosition(remaining, position);
                StepEffect::None
            }
            Some(Ok(ResyncStep::Enqueue(keys))) => {
                self.failure = None;
                self.phase = ResyncPhase::WaitingForRoom(remaining);
                StepEffect::Enqueue(keys)
            }
            Some(Err(error)) => {
                self.phase = ResyncPhase::Starting { at: now + RESTART_DELAY };
                self.record_failure(error, now)
            }
            None => {
                self.failure = None;
                self.phase = ResyncPhase::FinalWrite { is_in_flight: false };
                StepEffect::None
            }
        }
    }

    fn record_failure(&mut self, error: Error, now: Instant) -> StepEffect {
        let cause = error.to_string();
        if let Some(failure) = &mut self.failure {
            failure.cause = cause;
            return StepEffect::None;
        }
        self.failure = Some(Failure { cause, since: now });
        StepEffect::LogFailure(error)
    }

    /// Returns the operation that resyncs `key`, or `None` if the key must stay as it is.
    pub(super) fn operation_for(
        &self,
        key: &Key,
        target: &TargetCapabilities,
    ) -> Option<KeyOperation> {
        let operation = match &self.truncation {
            Some(truncation) if truncation.newer_keys.contains(key) => return None,
            Some(_) => KeyOperation::new(RowAction::Delete, target.all_locations.clone()),
            None if target.stores_rows => KeyOperation::new(RowAction::Fetch, Vec::new()),
            // The keys that a cache lists are already its locations.
            None => KeyOperation::new(RowAction::Delete, vec![(**key).into()]),
        };
        Some(operation)
    }

    /// Returns the guard for a key that this resync enqueues.
    pub(super) fn key_guard(&self) -> AckGuard {
        self.guard.clone()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use snapsync_common::Timestamp;

    use super::*;
    use crate::engine::fixtures::{batch, position};

    /// A resync whose plan is a fixed list of steps.
    struct ScriptedResync {
        state: ResyncState,
        offsets: OffsetTracker,
        plan: Vec<Result<ResyncStep>>,
        has_room: bool,
        now: Instant,
    }

    impl ScriptedResync {
        fn new(plan: impl Into<Vec<Result<ResyncStep>>>) -> Self {
            let now = Instant::now();
            let mut state = ResyncState::new(ResyncScope::all());
            state.start_pending(now);
            Self {
                state,
                offsets: OffsetTracker::default(),
                plan: plan.into(),
                has_room: true,
                now,
            }
        }

        fn active(&mut self) -> &mut ActiveResync {
            self.state.active_mut().unwrap()
        }

        /// Runs the next step. Returns `None` if the resync is waiting.
        fn step(&mut self) -> Option<StepEffect> {
            let new_plan = |_: &ResyncScope| stream::iter(self.plan.clone()).boxed();
            let active = self.state.active_mut().unwrap();
            let job = active.start_step(&self.offsets, self.has_room, new_plan, self.now)?;
            Some(active.finish_step(job.now_or_never().unwrap(), self.now))
        }
    }

    fn tenants(names: &[&str]) -> ResyncScope {
        ResyncScope::for_tenants(names.iter().map(|&name| name.into()))
    }

    #[test]
    fn more_tenants_wait_for_the_running_resync_and_a_full_resync_cancels_it() {
        let mut state = ResyncState::new(tenants(&["a"]));
        state.start_pending(Instant::now());
        state.add_pending(tenants(&["b"]));
        assert!(!state.can_start_pending());
        assert_eq!(state.unfinished_scope(), tenants(&["a", "b"]));
        assert_eq!(state.start_write(), SyncPhase::Live);

        state.add_pending(ResyncScope::all());
        assert!(state.can_start_pending());
        assert_eq!(state.start_write(), SyncPhase::Resyncing);
    }

    #[test]
    fn a_drain_waits_for_its_own_keys_and_then_for_the_changes_read_until_then() {
        let mut resync = ScriptedResync::new([Ok(ResyncStep::Drain)]);
        resync.step();
        let own_key = resync.active().key_guard();
        assert_eq!(resync.step(), None);
        let earlier_change = resync.offsets.track(Timestamp(0));
        drop(own_key);
        assert_eq!(resync.step(), None);
        let _later_change = resync.offsets.track(Timestamp(0));
        drop(earlier_change);
        assert!(resync.step().is_some());
    }

    #[test]
    fn a_resync_waits_for_room_and_for_the_source() {
        let wait = ResyncStep::WaitForPosition(position(50));
        let mut resync = ScriptedResync::new([Ok(ResyncStep::Enqueue(Vec::new())), Ok(wait)]);
        resync.step();
        resync.has_room = false;
        assert_eq!(resync.step(), None);
        resync.has_room = true;
        assert!(resync.step().is_some());
        assert_eq!(resync.step(), None);
        resync.offsets.advance(&batch(50, []));
        assert!(resync.step().is_some());
    }

    #[test]
    fn a_failed_resync_restarts_after_a_delay_and_is_failing_until_it_gets_keys() {
        let error = Error::Unavailable("down".into());
        let mut resync = ScriptedResync::new([Ok(ResyncStep::Drain), Err(error.clone())]);
        let start = resync.now;
        resync.step();
        assert_eq!(resync.step(), Some(StepEffect::LogFailure(error)));
        assert_eq!(resync.step(), None);

        resync.now += RESTART_DELAY;
        resync.step();
        assert_eq!(resync.step(), Some(StepEffect::None));
        assert_eq!(resync.state.failure().map(|failure| failure.since), Some(start));

        resync.now += RESTART_DELAY;
        resync.plan = vec![Ok(ResyncStep::Enqueue(Vec::new()))];
        resync.step();
        assert!(resync.state.failure().is_none());
    }

    #[test]
    fn a_resync_ends_only_after_its_final_write_has_succeeded() {
        let mut resync = ScriptedResync::new([]);
        resync.step();
        let state = &mut resync.state;
        assert_eq!(state.start_write(), SyncPhase::ResyncComplete);
        assert_eq!(state.start_write(), SyncPhase::Resyncing);
        state.retry_final_write();
        assert!(!state.finish_final_write());
        assert_eq!(state.start_write(), SyncPhase::ResyncComplete);
        assert!(state.finish_final_write() && !state.is_unfinished());
    }

    #[test]
    fn a_truncation_keeps_newer_keys_and_does_not_wait_for_its_own_guard() {
        let mut resync = ScriptedResync::new([Ok(ResyncStep::Drain)]);
        resync.state.start_truncation(resync.offsets.track(Timestamp(0)), resync.now);
        resync.state.record_change(&"new".into());
        let [old, new] = ["old", "new"]
            .map(|key| resync.active().operation_for(&key.into(), &TargetCapabilities::KEY_VALUE));
        assert_eq!((old, new), (Some(KeyOperation::new(RowAction::Delete, Vec::new())), None));

        resync.step();
        assert!(resync.step().is_some());
        assert!(resync.state.unfinished_scope().is_empty() && !resync.offsets.is_drained());
    }
}
