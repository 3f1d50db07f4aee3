//! A rate limiter for work that comes in batches.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::Rate;

/// Timers fire late. The limiter makes up for a delay of up to this length, to keep its rate.
const TIMER_TOLERANCE: Duration = Duration::from_millis(10);

/// Lets a whole batch through, and then asks for a wait that brings the average down to the rate.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RateLimiter {
    /// The time from which everything that was consumed is within the rate.
    ready_at: Option<Instant>,
}

impl RateLimiter {
    /// Records that `count` units were let through.
    pub(crate) fn consume(&mut self, count: usize, rate: Rate, now: Instant) {
        let earliest = now.checked_sub(TIMER_TOLERANCE).unwrap_or(now);
        let start = self.ready_at.map_or(now, |ready_at| ready_at.max(earliest));
        self.ready_at = Some(start + Duration::from_secs_f64(count as f64 / rate.0));
    }

    /// Returns how long the caller must wait to be within the rate again.
    pub(crate) fn wait_time(&self, now: Instant) -> Duration {
        self.ready_at.map_or(Duration::ZERO, |ready_at| ready_at.saturating_duration_since(now))
    }

    /// Shortens the wait to `max_wait` if it is longer.
    pub(crate) fn cap_wait_time(&mut self, max_wait: Duration, now: Instant) {
        self.ready_at = self.ready_at.map(|ready_at| ready_at.min(now + max_wait));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Rate = Rate(100.0);
    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_waits_of_batches_add_up_and_pass_with_time() {
        let now = Instant::now();
        let mut limiter = RateLimiter::default();
        assert_eq!(limiter.wait_time(now), Duration::ZERO);
        limiter.consume(100, RATE, now);
        limiter.consume(200, RATE, now);
        assert_eq!(limiter.wait_time(now), 3 * SECOND);
        assert_eq!(limiter.wait_time(now + 2 * SECOND), SECOND);
    }

    #[test]
    fn idle_time_shortens_the_next_wait_only_by_the_timer_tolerance() {
        let start = Instant::now();
        let mut limiter = RateLimiter::default();
        limiter.consume(100, RATE, start);
        let later = start + 60 * SECOND;
        limiter.consume(100, RATE, later);
        assert_eq!(limiter.wait_time(later), SECOND - TIMER_TOLERANCE);
    }

    #[test]
    fn a_cap_shortens_a_wait_and_never_lengthens_it() {
        let now = Instant::now();
        let mut limiter = RateLimiter::default();
        limiter.consume(1000, RATE, now);
        limiter.cap_wait_time(2 * SECOND, now);
        limiter.cap_wait_time(5 * SECOND, now);
        assert_eq!(limiter.wait_time(now), 2 * SECOND);
    }
}
