//! Decides when a route starts a request to its target, and what the request carries.

use foldhash::HashSet;
use tokio::time::Instant;

use super::{Route, active_resync::ActiveResync, throttle::InFlightRequest};
use crate::{
    engine::{
        batch_writer::PendingBatch,
        scheduler::{Dequeued, RouteCandidate},
    },
    targets::SyncPhase,
};

impl Route {
    /// Makes the keys that are due ready for a request. Returns when to call this again.
    pub(in crate::engine) fn advance(
        &mut self,
        is_shutting_down: bool,
        now: Instant,
    ) -> Option<Instant> {
        self.advance_columns();
        let scan = self.resync.active().and_then(ActiveResync::delivered_scan);
        self.throttle.is_first_fill = scan.is_some_and(|scan| scan.is_first_fill);
        let backlog_due = self.backlog.advance(is_shutting_down, &self.flow, now);
        let has_keys = self.backlog.queue().len() > 0;
        let throttle_due = self.throttle.next_wake(has_keys, self.protects_tenants(), now);
        let times = [backlog_due, throttle_due, self.retries.retry_at()];
        times.into_iter().flatten().filter(|time| *time > now).min()
    }

    /// Returns true if the overflow lanes must slow down for other tenants. They need not
    /// during a full resync, because all tenants wait for that.
    pub(super) fn protects_tenants(&self) -> bool {
        self.config().tenant_column.is_some() && !self.resync.is_full_resync_unfinished()
    }

    fn can_start_request(&self, now: Instant) -> bool {
        self.retries.allows_request(
            self.throttle.in_flight(),
            self.throttle.concurrency(&self.flow),
            now,
        )
    }

    /// Returns how many of the route's requests count against the stream's concurrency.
    pub(in crate::engine) fn requests_counted_for_concurrency(&self, now: Instant) -> usize {
        self.throttle.requests_counted_for_concurrency(now)
    }

    /// Returns the route as a candidate for the stream's next write, if it can write now or if its
    /// backlog must make lower priorities wait.
    pub(in crate::engine) fn candidate(
        &mut self,
        route_index: usize,
        now: Instant,
    ) -> Option<RouteCandidate<'_>> {
        let queue = self.backlog.queue();
        let may_send_overflow_batch =
            self.throttle.may_send_overflow_batch(&self.flow, self.protects_tenants(), now);
        let has_keys = queue.is_ready(may_send_overflow_batch) && self.throttle.is_within_rate(now);
        let is_ready = self.can_start_request(now) && (has_keys || self.resync.needs_final_write());
        let is_past_high_water_mark =
            !self.retries.is_failing() && queue.len() > self.flow.high_water_mark;
        if !is_ready && !is_past_high_water_mark {
            return None;
        }
        Some(RouteCandidate {
            route_index,
            priority: self.flow.priority,
            is_past_high_water_mark,
            is_ready,
            usage: self.throttle.usage_mut(),
        })
    }

    /// Takes the keys for the next write, after the scheduler has chosen this route.
    pub(in crate::engine) fn start_write(
        &mut self,
        now: Instant,
    ) -> (InFlightRequest, PendingBatch) {
        let phase = self.resync.start_write();
        let Dequeued { items, is_overflow } = if self.is_atomic() && phase != SyncPhase::Resyncing {
            self.backlog.take_all(&self.flow)
        } else {
            let protects_tenants = self.protects_tenants();
            let may_send_overflow_batch =
                self.throttle.may_send_overflow_batch(&self.flow, protects_tenants, now);
            let limit = self.throttle.max_batch_keys(&self.flow, protects_tenants, now);
            self.backlog.take(
                limit.min(self.retries.max_batch_keys()),
                may_send_overflow_batch,
                &self.flow,
            )
        };
        let oldest_change = items.iter().filter_map(|item| item.guard.time()).min();
        let request = InFlightRequest { started: now, is_overflow, oldest_change };
        self.throttle.start_write(request, items.len(), &self.flow);
        let guards = items.iter().map(|item| &item.guard);
        let position_after = self.offsets.committable_offset_without(guards).position;
        let batch = PendingBatch {
            items,
            phase,
            checkpoint: self.checkpoint(),
            position_after,
            newest_position: self.offsets.newest_position().cloned(),
            follow_ups: Vec::new(),
            large_fan_outs: HashSet::default(),
        };
        (request, batch)
    }

    /// Starts a request for the target's heartbeat, if one is due and the route has room for it.
    pub(in crate::engine) fn start_heartbeat_if_due(
        &mut self,
        now: Instant,
    ) -> Option<InFlightRequest> {
        if !self.throttle.is_heartbeat_due(now) || !self.can_start_request(now) {
            return None;
        }
        Some(self.throttle.start_heartbeat(now))
    }
}
