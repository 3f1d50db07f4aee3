//! Limits a route's requests to its target: how many run at once, how large, and how often.
//!
//! Several methods take `protects_tenants`. It says that the overflow lanes must leave the target
//! mostly idle whenever other tenants are using it.

use std::time::Duration;

use snapsync_common::Timestamp;
use tokio::time::Instant;

use crate::{
    config::FlowControl,
    engine::scheduler::{OverflowThrottle, RateLimiter, RouteUsage},
};

/// How often the target's `heartbeat` is called.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// After this time, a request no longer counts against the stream's concurrency.
const SLOW_REQUEST_AGE: Duration = Duration::from_secs(1);
/// How far the normal lanes may run ahead of the rate. The overflow lanes may not run ahead, so the
/// normal lanes go first.
const MAX_RATE_LEAD: Duration = Duration::from_millis(50);
/// A route with a rate sends about this many batches per second. Small batches keep the rate even,
/// and give other tenants a turn sooner.
const BATCHES_PER_SECOND: f64 = 50.0;

/// A request to the target that has not ended yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) struct InFlightRequest {
    pub(super) started: Instant,
    pub(super) is_overflow: bool,
    /// When the oldest change in the request was made.
    pub(super) oldest_change: Option<Timestamp>,
}

pub(super) struct Throttle {
    requests: Vec<InFlightRequest>,
    rate_limiter: RateLimiter,
    overflow: OverflowThrottle,
    usage: RouteUsage,
    next_heartbeat: Instant,
    /// True while the route fills a target for the first time.
    pub(super) is_first_fill: bool,
}

impl Throttle {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            requests: Vec::new(),
            rate_limiter: RateLimiter::default(),
            overflow: OverflowThrottle::default(),
            usage: RouteUsage::default(),
            next_heartbeat: now,
            is_first_fill: false,
        }
    }

    /// Returns how many requests may be in flight.
    pub(super) fn concurrency(&self, flow: &FlowControl) -> usize {
        if self.is_first_fill { flow.fill_concurrency } else { flow.concurrency }
    }

    /// Returns how many requests are in flight.
    pub(super) fn in_flight(&self) -> usize {
        self.requests.len()
    }

    pub(super) fn requests(&self) -> &[InFlightRequest] {
        &self.requests
    }

    /// Returns how many requests count against the stream's concurrency. Slow ones do not count,
    /// because a target that hangs must not block the other routes.
    pub(super) fn requests_counted_for_concurrency(&self, now: Instant) -> usize {
        self.requests.iter().filter(|request| now - request.started < SLOW_REQUEST_AGE).count()
    }

    pub(super) fn usage_mut(&mut self) -> &mut RouteUsage {
        &mut self.usage
    }

    /// Returns true if the rate allows a request from the normal lanes.
    pub(super) fn is_within_rate(&self, now: Instant) -> bool {
        self.rate_limiter.wait_time(now) <= MAX_RATE_LEAD
    }

    /// Returns true if a request may take keys from the overflow lanes.
    pub(super) fn may_send_overflow_batch(
        &self,
        flow: &FlowControl,
        protects_tenants: bool,
        now: Instant,
    ) -> bool {
        let in_flight = self.requests.iter().filter(|request| request.is_overflow).count();
        let max_in_flight = if self.is_overflow_throttled(protects_tenants, now) {
            1
        } else {
            // One request stays free for the normal lanes.
            self.concurrency(flow).saturating_sub(1).max(1)
        };
        in_flight < max_in_flight
            && !self.is_overflow_paused(protects_tenants, now)
            && self.rate_limiter.wait_time(now).is_zero()
    }

    pub(super) fn is_overflow_paused(&self, protects_tenants: bool, now: Instant) -> bool {
        self.is_overflow_throttled(protects_tenants, now)
            && self.overflow.paused_until().is_some_and(|end| now < end)
    }

    fn is_overflow_throttled(&self, protects_tenants: bool, now: Instant) -> bool {
        protects_tenants && self.overflow.is_active(now)
    }

    /// Returns the most keys that the next write may have.
    pub(super) fn max_batch_keys(
        &self,
        flow: &FlowControl,
        protects_tenants: bool,
        now: Instant,
    ) -> usize {
        let mut limit = flow.batch_size;
        if let Some(rate) = flow.rate {
            limit = limit.min((rate.0 / BATCHES_PER_SECOND).ceil() as usize);
        }
        if self.is_overflow_throttled(protects_tenants, now)
            && self.may_send_overflow_batch(flow, protects_tenants, now)
        {
            limit = limit.min(OverflowThrottle::MAX_BATCH_KEYS);
        }
        limit
    }

    /// Returns the next time at which the rate or a pause stops blocking a request.
    pub(super) fn next_wake(
        &self,
        has_keys: bool,
        protects_tenants: bool,
        now: Instant,
    ) -> Option<Instant> {
        let wait_time = self.rate_limiter.wait_time(now);
        let normal_ready = has_keys.then(|| now + wait_time.saturating_sub(MAX_RATE_LEAD));
        let overflow_ready = has_keys.then(|| now + wait_time);
        let is_throttled = self.is_overflow_throttled(protects_tenants, now);
        let pause_end = if is_throttled { self.overflow.paused_until() } else { None };
        let times = [normal_ready, overflow_ready, pause_end];
        times.into_iter().flatten().filter(|time| *time > now).min()
    }

    /// Records the start of a write of `key_count` keys.
    pub(super) fn start_write(
        &mut self,
        request: InFlightRequest,
        key_count: usize,
        flow: &FlowControl,
    ) {
        if !request.is_overflow && key_count > 0 {
            self.overflow.record_normal_request(request.started);
        }
        if let Some(rate) = flow.rate {
            self.rate_limiter.consume(key_count, rate, request.started);
        }
        self.requests.push(request);
    }

    pub(super) fn is_heartbeat_due(&self, now: Instant) -> bool {
        now >= self.next_heartbeat
    }

    pub(super) fn start_heartbeat(&mut self, now: Instant) -> InFlightRequest {
        self.next_heartbeat = now + HEARTBEAT_INTERVAL;
        let request = InFlightRequest { started: now, is_overflow: false, oldest_change: None };
        self.requests.push(request);
        request
    }

    pub(super) fn finish_request(&mut self, request: InFlightRequest, now: Instant) {
        if let Some(index) = self.requests.iter().position(|other| *other == request) {
            self.requests.swap_remove(index);
        }
        if request.is_overflow {
            self.overflow.pause_after(request.started, now);
        }
    }

    /// Counts a step of a resync as overflow work, because it also keeps the servers busy.
    pub(super) fn record_resync_step(&mut self, started: Instant, now: Instant) {
        self.overflow.pause_after(started, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Rate;

    fn flow() -> FlowControl {
        FlowControl { concurrency: 3, batch_size: 1000, ..FlowControl::default() }
    }

    fn start_write(
        throttle: &mut Throttle,
        key_count: usize,
        is_overflow: bool,
        flow: &FlowControl,
        started: Instant,
    ) -> InFlightRequest {
        let request = InFlightRequest { started, is_overflow, oldest_change: None };
        throttle.start_write(request, key_count, flow);
        request
    }

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn the_overflow_lanes_leave_one_request_free() {
        let now = Instant::now();
        let mut throttle = Throttle::new(now);
        start_write(&mut throttle, 1, true, &flow(), now);
        assert!(throttle.may_send_overflow_batch(&flow(), true, now));
        let second = start_write(&mut throttle, 1, true, &flow(), now);
        assert!(!throttle.may_send_overflow_batch(&flow(), true, now));
        throttle.finish_request(second, now);
        assert!(throttle.may_send_overflow_batch(&flow(), true, now));
    }

    #[test]
    fn with_other_tenants_active_the_overflow_lanes_send_one_small_batch_and_then_pause() {
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        start_write(&mut throttle, 1, false, &flow(), start);
        assert_eq!(throttle.max_batch_keys(&flow(), true, start), 200);
        assert_eq!(throttle.max_batch_keys(&flow(), false, start), 1000);

        let request = start_write(&mut throttle, 200, true, &flow(), start);
        assert!(!throttle.may_send_overflow_batch(&flow(), true, start));
        let end = start + millis(30);
        throttle.finish_request(request, end);
        assert!(!throttle.may_send_overflow_batch(&flow(), true, end));
        assert!(throttle.may_send_overflow_batch(&flow(), false, end));
        assert_eq!(throttle.next_wake(true, true, end), Some(start + millis(40)));
        assert!(throttle.may_send_overflow_batch(&flow(), true, start + millis(40)));
    }

    #[test]
    fn a_rate_makes_batches_small_and_lets_the_normal_lanes_go_first() {
        let flow = FlowControl { rate: Some(Rate(500.0)), ..flow() };
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        assert_eq!(throttle.max_batch_keys(&flow, false, start), 10);

        start_write(&mut throttle, 500, false, &flow, start);
        let early = start + millis(950);
        assert!(!throttle.is_within_rate(start));
        assert_eq!(throttle.next_wake(false, false, start), None);
        assert_eq!(throttle.next_wake(true, false, start), Some(early));
        assert!(
            throttle.is_within_rate(early)
                && !throttle.may_send_overflow_batch(&flow, false, early)
        );
        assert_eq!(throttle.next_wake(true, false, early), Some(start + millis(1000)));
    }

    #[test]
    fn a_slow_request_stops_counting_against_the_stream() {
        let now = Instant::now();
        let mut throttle = Throttle::new(now);
        start_write(&mut throttle, 1, false, &flow(), now);
        assert_eq!(throttle.requests_counted_for_concurrency(now), 1);
        assert_eq!(throttle.requests_counted_for_concurrency(now + SLOW_REQUEST_AGE), 0);
        assert_eq!(throttle.in_flight(), 1);
    }

    #[test]
    fn a_heartbeat_is_due_at_the_start_and_then_after_each_interval() {
        let now = Instant::now();
        let mut throttle = Throttle::new(now);
        assert!(throttle.is_heartbeat_due(now));
        throttle.start_heartbeat(now);
        assert!(!throttle.is_heartbeat_due(now));
        assert!(throttle.is_heartbeat_due(now + HEARTBEAT_INTERVAL));
    }
}
