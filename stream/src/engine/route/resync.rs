//! Making up for missed changes, with no lock and no long transaction.
//!
//! Every key that the target or the source has goes through the queue, to be fetched when its turn
//! comes. Since a key is never in flight twice, that cannot overtake a newer change.

use std::time::Duration;

use foldhash::HashSet;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use tokio::time::Instant;

use super::{
    Hold, Route,
    plan::{Plan, Step, Steps},
};
use crate::{
    checkpoint::Debts,
    engine::Role,
    error::Result,
    position::Position,
    row::Key,
    scheduler::{Item, Lane},
    targets::Stage,
    work::{Action, Work},
};

/// How many keys of a resync wait in the queue, at most.
const AHEAD: usize = 8000;
const RETRY: Duration = Duration::from_secs(2);

/// A step that a job has worked out, and the resync that it belongs to.
pub(in crate::engine) struct Stepped(Hold, Option<Result<Step>>, Steps);

enum Wait {
    /// For a job that began then.
    Job(Instant),
    Room(Steps),
    /// For the resync's own keys, and then for the holds before a ticket.
    Drain(Steps, Option<u64>),
    Reach(Steps, Position),
    Retry(Instant),
    LastDelivery {
        is_sent: bool,
    },
}

pub(super) struct Resync {
    scope: Debts,
    /// Without a database, a table that was emptied: the hold on that message, and the keys written since.
    wipe: Option<(Hold, HashSet<Key>)>,
    /// What its keys and its jobs carry.
    hold: Hold,
    wait: Wait,
    /// Why it has had to start again, and since when.
    error: Option<(String, Instant)>,
}

impl Resync {
    fn new(scope: Debts, wipe: Option<(Hold, HashSet<Key>)>) -> Self {
        Self { scope, wipe, hold: Hold::loose(), wait: Wait::Retry(Instant::now()), error: None }
    }

    pub(super) fn debts(&self) -> Debts {
        if self.wipe.is_some() { Debts::default() } else { self.scope.clone() }
    }

    pub(super) fn is_of_all(&self) -> bool {
        self.scope.all
    }

    pub(super) fn error(&self) -> Option<(&str, Instant)> {
        self.error.as_ref().map(|(cause, since)| (&**cause, *since))
    }

    pub(super) fn spare(&mut self, key: &Key) {
        if let Some((_, spared)) = &mut self.wipe {
            spared.insert(key.clone());
        }
    }

    pub(super) fn try_again(&mut self) {
        if let Wait::LastDelivery { is_sent } = &mut self.wait {
            *is_sent = false;
        }
    }
}

impl Route {
    pub(in crate::engine) fn backfill(&mut self) {
        tracing::info!(route = %self.name, "filling the target, since the route has no checkpoint");
        self.incur(Debts::all());
    }

    /// Has `debts` read afresh, and drops the changes that this makes up for.
    pub(in crate::engine) fn owe(&mut self, debts: Debts, cause: &str) {
        if !self.can_resync() {
            tracing::error!(route = %self.name, "{cause}; without `origin` there is no resync, so the target may be wrong");
        } else if !debts.is_empty() {
            let tenants =
                debts.tenants.iter().map(|tenant| format!(" {tenant:?}")).collect::<String>();
            tracing::warn!(route = %self.name, "resyncing{tenants}: {cause}");
            self.incur(debts);
        }
    }

    fn incur(&mut self, debts: Debts) {
        if debts.all {
            self.resync = None;
            self.aside.unstage();
        }
        self.drop_waiting(|lane| {
            debts.all || matches!(lane, Lane::Tenant(tenant) if debts.tenants.contains(&**tenant))
        });
        self.owed.add(debts);
    }

    /// Gives up its largest backlog for a resync.
    pub(in crate::engine) fn shed(&mut self, cause: &str) {
        let lanes = self.queue.lanes(&self.flow).filter(|(lane, ..)| **lane != Lane::Resync);
        let debts = match lanes.max_by_key(|&(_, _, bytes, _)| bytes) {
            Some((Lane::Tenant(tenant), _, bytes, _))
                if bytes > self.bytes() / 8 && !tenant.is_empty() =>
            {
                Debts::of([tenant.to_string()])
            }
            _ => Debts::all(),
        };
        self.owe(debts, cause);
    }

    /// The size of what [`shed`](Self::shed) could free.
    pub(in crate::engine) fn sheddable(&self) -> usize {
        let own = self.queue.lanes(&self.flow).find(|(lane, ..)| **lane == Lane::Resync);
        self.bytes() - own.map_or(0, |(_, _, bytes, _)| bytes)
    }

    /// Whether its backlog will shrink while the source is not read.
    pub(in crate::engine) fn is_draining(&self) -> bool {
        self.trouble.is_none() && self.aside.staged() <= self.queue.len()
    }

    pub(super) fn wipe(&mut self) {
        tracing::warn!(route = %self.name, "emptying the target, since its table was emptied");
        self.drop_waiting(|_| true);
        let hold = self.trail.hold(self.clock.now());
        self.resync = Some(Resync::new(Debts::all(), Some((hold, HashSet::default()))));
    }

    /// Whether only the resync's last delivery remains, and it can go.
    pub(super) fn is_filled(&self) -> bool {
        self.resync
            .as_ref()
            .is_some_and(|resync| matches!(resync.wait, Wait::LastDelivery { is_sent: false }))
    }

    pub(super) fn next_stage(&mut self) -> Stage {
        if let Some(Resync { wait: Wait::LastDelivery { is_sent: is_sent @ false }, .. }) =
            &mut self.resync
        {
            *is_sent = true;
            return Stage::Filled;
        }
        if self.is_filling() { Stage::Filling } else { Stage::Live }
    }

    pub(super) fn end_resync(&mut self) {
        if self
            .resync
            .take_if(|resync| matches!(resync.wait, Wait::LastDelivery { is_sent: true }))
            .is_some()
        {
            self.counts.resyncs += 1;
            tracing::info!(route = %self.name, "the target is in sync");
        }
    }

    /// The job that works out the resync's next step, once the last one is through.
    pub(in crate::engine) fn resync_job(
        &mut self,
        now: Instant,
    ) -> Option<BoxFuture<'static, Stepped>> {
        if self.resync.is_none() && !self.owed.is_empty() {
            self.resync = Some(Resync::new(std::mem::take(&mut self.owed), None));
        }
        let has_room = self.queue.waiting_in(&Lane::Resync) < AHEAD && !self.is_resting(now);
        let resync = self.resync.as_mut()?;
        if let Wait::Drain(_, ticket @ None) = &mut resync.wait
            && resync.hold.is_last()
        {
            *ticket = Some(self.trail.ticket());
        }
        let wipe = resync.wipe.as_ref().map(|(hold, _)| hold);
        let mut steps = match std::mem::replace(&mut resync.wait, Wait::Job(now)) {
            Wait::Retry(time) if now >= time => Plan {
                courier: self.courier.clone(),
                tenants: resync.scope.tenants.iter().cloned().collect(),
                gate: self.flow.gate.clone(),
                is_binlog: self.trail.newest.is_some(),
                catches_up: self.role == Role::Leader,
            }
            .steps(),
            Wait::Room(steps) if has_room => steps,
            Wait::Drain(steps, Some(ticket)) if self.trail.is_drained_but(ticket, wipe) => steps,
            Wait::Reach(steps, position) if self.trail.has_read(&position) => steps,
            wait => {
                resync.wait = wait;
                return None;
            }
        };
        let hold = resync.hold.clone();
        Some(async move { Stepped(hold, steps.next().await, steps) }.boxed())
    }

    pub(in crate::engine) fn take_step(
        &mut self,
        Stepped(hold, step, steps): Stepped,
        now: Instant,
    ) {
        let holds_rows = self.config().target.holds_rows();
        let Some(resync) = self.resync.as_mut().filter(|resync| resync.hold.is(&hold)) else {
            return;
        };
        if let Wait::Job(started) = resync.wait {
            self.courtesy.rest_after(started, now);
        }
        resync.error.take_if(|_| matches!(step, Some(Ok(Step::Offer(_))) | None));
        resync.wait = match step {
            Some(Ok(Step::Leap(position))) => {
                self.trail.leap(position);
                self.aside.unstage();
                Wait::Room(steps)
            }
            Some(Ok(Step::Drain)) => Wait::Drain(steps, None),
            Some(Ok(Step::Reach(position))) => Wait::Reach(steps, position),
            Some(Ok(Step::Offer(keys))) => {
                for key in keys {
                    let work = match &resync.wipe {
                        Some((_, spared)) if spared.contains(&key) => continue,
                        Some(_) => Work::new(
                            Action::Delete,
                            self.courier.fetcher.route.target.all_places(),
                        ),
                        _ if !holds_rows => Work::new(Action::Delete, vec![(*key).into()]),
                        _ => Work::new(Action::Fetch, Vec::new()),
                    };
                    self.queue.offer(
                        Item { key, work, lane: Lane::Resync, mark: hold.clone(), changed: now },
                        &self.flow,
                    );
                }
                Wait::Room(steps)
            }
            Some(Err(error)) => {
                if resync.error.is_none() {
                    tracing::warn!(route = %self.name, "the resync will start again: {error}");
                }
                resync.error =
                    Some((error.to_string(), resync.error.take().map_or(now, |(_, since)| since)));
                Wait::Retry(now + RETRY)
            }
            None => Wait::LastDelivery { is_sent: false },
        };
    }
}
