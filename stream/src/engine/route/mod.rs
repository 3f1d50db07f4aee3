//! The state of one route. It does no I/O: what needs a server, it hands to the term as a job.
//!
//! `intake` turns changes into work, `dispatch` sends it off and settles it, `resync` makes up
//! for what was missed by a `plan`, and the `trail` knows how far all that has come.

mod aside;
mod dispatch;
mod intake;
mod plan;
mod resync;
mod trail;

use std::{cmp::Reverse, sync::Arc, time::Duration};

use snapsync_common::{Clock, runtime::Backoff};
use tokio::time::Instant;

use self::{aside::Aside, dispatch::Flight, resync::Resync, trail::Trail};
pub(super) use self::{dispatch::Outcome, resync::Stepped, trail::Hold};
use super::{Assignment, Role, courier::Courier};
use crate::{
    Counts, RouteStatus, TenantStatus,
    checkpoint::{Checkpoint, Debts},
    config::{Flow, Name, RouteConfig, TargetConfig},
    origin::{Table, fingerprint},
    scheduler::{Courtesy, Lane, Pace, Queue, Share},
};

pub(super) struct Route {
    pub(super) name: Name,
    pub(super) courier: Arc<Courier>,
    pub(super) flow: Flow,
    pub(super) share: Share,
    /// What the last scheduled comparison left.
    pub(super) differences: Option<u64>,
    /// What the checkpoint has beside its position and its debts.
    record: Checkpoint,
    role: Role,
    clock: Clock,
    trail: Trail,
    queue: Queue<Hold>,
    aside: Aside,
    /// Resyncs that have not begun. The changes that they cover are dropped meanwhile.
    owed: Debts,
    resync: Option<Resync>,
    flights: Vec<Flight>,
    pace: Pace,
    courtesy: Courtesy,
    /// The most keys in a delivery. It halves with each failure, which singles a poisonous key out.
    limit: usize,
    upkeep: Instant,
    /// When single keys are next tried again. They go together, as some can only succeed together.
    retry: Instant,
    trouble: Option<Trouble>,
    /// Why single keys were last put off, and when.
    delay: Option<(String, Instant)>,
    counts: Counts,
}

struct Trouble {
    cause: String,
    since: Instant,
    retry: Instant,
    backoff: Backoff,
}

impl Route {
    pub(super) fn new(
        name: Name,
        courier: Courier,
        mut record: Checkpoint,
        assignment: &Assignment,
    ) -> Self {
        let flow = courier.fetcher.route.flow.clone();
        record.anchor = courier.target.anchor();
        let mut route = Self {
            name,
            courier: courier.into(),
            flow: Flow { gate: record.gate.clone(), ..Flow::default() },
            share: Share::default(),
            differences: None,
            trail: Trail::new(record.position.take()),
            owed: std::mem::take(&mut record.debts),
            record,
            role: assignment.role,
            clock: assignment.host.clock.clone(),
            queue: Queue::new(),
            aside: Aside::default(),
            resync: None,
            flights: Vec::new(),
            pace: Pace::default(),
            courtesy: Courtesy::default(),
            limit: usize::MAX,
            upkeep: Instant::now(),
            retry: Instant::now(),
            trouble: None,
            delay: None,
            counts: Counts::default(),
        };
        route.adjust(flow);
        route
    }

    pub(super) fn config(&self) -> &RouteConfig {
        &self.courier.fetcher.route
    }

    /// Whether each delivery must hold whole transactions.
    fn is_atomic(&self) -> bool {
        let config = self.config();
        matches!(config.target, TargetConfig::Dataset(..))
            && config.fetch.is_none()
            && config.tenant_column.is_none()
    }

    /// Whether it can make up for changes that it drops.
    pub(super) fn can_resync(&self) -> bool {
        self.courier.fetcher.origin.is_some() || !self.config().target.holds_rows()
    }

    /// Takes on new settings. What a tenant missed while it was shut out is synced.
    pub(super) fn adjust(&mut self, flow: Flow) {
        let before = std::mem::replace(&mut self.flow, flow).gate;
        if self.flow.gate != before && self.can_resync() {
            let gate = self.flow.gate.clone();
            self.drop_waiting(|lane| matches!(lane, Lane::Tenant(tenant) if !gate.admits(tenant)));
            self.owe(
                gate.let_in_since(&before).map_or(Debts::all(), Debts::of),
                "tenants were let in",
            );
        }
        self.record.gate = self.flow.gate.clone();
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        let mut debts = self.owed.clone();
        debts.add(self.resync.as_ref().map(Resync::debts).unwrap_or_default());
        Checkpoint {
            position: self.trail.passed().position.as_deref().cloned(),
            debts,
            ..self.record.clone()
        }
    }

    /// Up to here a broker's messages are delivered or parked.
    pub(super) fn receipt(&self) -> u64 {
        self.trail.passed().receipt
    }

    /// A number for [`has_done`](Self::has_done), which stands for all that it has taken in so far.
    pub(super) fn ticket(&self) -> u64 {
        self.trail.ticket()
    }

    pub(super) fn has_done(&self, ticket: u64) -> bool {
        self.trail.is_drained(ticket) && !self.is_resyncing()
    }

    fn is_resyncing(&self) -> bool {
        self.resync.is_some() || !self.owed.is_empty()
    }

    /// Whether the resync under way is of everything, not of some tenants.
    fn is_filling(&self) -> bool {
        self.owed.all || self.resync.as_ref().is_some_and(Resync::is_of_all)
    }

    /// Why it has been unable to deliver for `time`, if it has.
    pub(super) fn failing_for(&self, time: Duration) -> Option<&str> {
        let delivering = self.trouble.as_ref().map(|trouble| (&*trouble.cause, trouble.since));
        let failures = delivering.into_iter().chain(self.resync.as_ref().and_then(Resync::error));
        failures.filter(|(_, since)| since.elapsed() >= time).map(|(cause, _)| cause).next()
    }

    /// About how much memory its backlog takes.
    pub(super) fn bytes(&self) -> usize {
        self.queue.bytes() + self.aside.bytes()
    }

    pub(super) fn newest(&self) -> Option<String> {
        self.trail.newest.as_ref().map(ToString::to_string)
    }

    pub(super) fn lag(&self) -> Duration {
        self.trail.oldest_time().map_or(Duration::ZERO, |time| self.clock.now().since(time))
    }

    pub(super) fn status(&mut self, now: Instant) -> RouteStatus {
        self.queue.tidy(now);
        self.delay.take_if(|(_, time)| now - *time > Duration::from_secs(3));
        let tenant = |(lane, backlog, _, overflow): (&Lane, usize, usize, bool)| match lane {
            Lane::Tenant(tenant) if backlog > 0 || overflow => {
                Some((Reverse((overflow, backlog)), tenant.clone()))
            }
            _ => None,
        };
        let mut tenants: Vec<_> = self.queue.lanes(&self.flow).filter_map(tenant).collect();
        // One whose backlog was shed has its keys in the resync's lane.
        for shed in self.checkpoint().debts.tenants {
            match tenants.iter_mut().find(|(_, tenant)| **tenant == shed) {
                Some((Reverse((overflow, _)), _)) => *overflow = true,
                None => tenants.push((Reverse((true, 0)), shed.into())),
            }
        }
        tenants.sort_unstable();
        let shown = |(Reverse((overflow, backlog)), tenant): (_, Arc<str>)| TenantStatus {
            tenant: tenant.to_string(),
            backlog,
            overflow,
        };
        let error = self.failing_for(Duration::ZERO).or(self.delay.as_ref().map(|delay| &*delay.0));
        RouteStatus {
            lag_seconds: self.lag().as_secs_f64(),
            backlog: self.queue.len() + self.aside.staged(),
            parked: 0,
            resyncing: self.is_resyncing(),
            error: error.map(String::from),
            counts: self.counts,
            tenants: tenants.into_iter().take(10).map(shown).collect(),
            differences: self.differences,
        }
    }
}

/// The hash of the columns of those `tables` that `route` follows.
pub(super) fn schema_of(route: &RouteConfig, tables: &[Arc<Table>]) -> String {
    fingerprint(tables.iter().filter(|table| route.follows(&table.name)))
}
