use futures_util::{FutureExt, StreamExt, stream};

use super::*;
use crate::{
    Error,
    engine::{
        fixtures::{batch, position},
        offsets::OffsetTracker,
        route::{
            active_resync::{RESTART_DELAY, StepEffect},
            resync_plan::ResyncStep,
        },
    },
    error::Result,
    model::{KeyOperation, RowAction},
    state::ScanProgress,
    targets::TargetCapabilities,
};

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
        let mut state = ResyncState::new(ResyncScope::all(), None, now);
        state.start_pending(Timestamp(0), now);
        Self { state, offsets: OffsetTracker::default(), plan: plan.into(), has_room: true, now }
    }

    fn active(&mut self) -> &mut ActiveResync {
        self.state.active_mut().unwrap()
    }

    /// Runs the next step. Returns `None` if the resync is waiting.
    fn step(&mut self) -> Option<StepEffect> {
        let new_plan = |_: &ResyncScope, _| stream::iter(self.plan.clone()).boxed();
        let active = self.state.active_mut().unwrap();
        let job = active.start_step(&self.offsets, self.has_room, new_plan, self.now)?;
        Some(active.finish_step(job.now_or_never().unwrap(), self.now))
    }
}

fn tenants(names: &[&str]) -> ResyncScope {
    ResyncScope::for_tenants(names.iter().map(|&name| name.into()))
}

fn scan(rows: u64) -> ResyncStep {
    ResyncStep::Scan(Vec::new(), ScanProgress { rows, ..ScanProgress::default() })
}

#[test]
fn a_restart_continues_the_running_resync_and_keeps_the_tenants_that_wait_for_the_next() {
    let mut resync = ScriptedResync::new([Ok(scan(7))]);
    resync.step();
    resync.state.add_pending(tenants(&["a"]));
    let restart = |state: &ResyncState| {
        ResyncState::new(state.unfinished_scope(), state.progress(), Instant::now())
    };
    assert_eq!(*restart(&resync.state).pending(), ResyncScope::all());

    let scanned = ScanProgress { rows: 7, ..ScanProgress::default() };
    resync.active().pass(scanned.clone());
    resync.step();
    let restarted = restart(&resync.state);
    assert_eq!(*restarted.pending(), tenants(&["a"]));
    assert_eq!(restarted.progress().unwrap().scan, Some(scanned));
}

#[test]
fn more_tenants_wait_for_the_running_resync_and_a_full_resync_cancels_it() {
    let mut state = ResyncState::new(tenants(&["a"]), None, Instant::now());
    state.start_pending(Timestamp(0), Instant::now());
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
    let own_key = resync.active().key_guard();
    resync.step();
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
    let mut resync = ScriptedResync::new([Ok(scan(1)), Ok(wait)]);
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
    resync.plan = vec![Ok(scan(1))];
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
    resync.state.start_truncation(resync.offsets.track(Timestamp(0)), Timestamp(0), resync.now);
    resync.state.record_change(&"new".into());
    let [old, new] = ["old", "new"].map(|key| {
        resync.active().operation_for(&key.into(), false, &TargetCapabilities::KEY_VALUE)
    });
    assert_eq!((old, new), (Some(KeyOperation::new(RowAction::Delete, Vec::new())), None));

    resync.step();
    assert!(resync.step().is_some());
    assert!(resync.state.unfinished_scope().is_empty() && !resync.offsets.is_drained());
}
