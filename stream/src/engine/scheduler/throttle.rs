//! Slows the overflow lanes down while other tenants use the same target.

use std::time::Duration;

use tokio::time::Instant;

/// How long the other tenants count as active after one of their requests.
const ACTIVITY_TTL: Duration = Duration::from_secs(2);
/// The work before a pause lasts this many times as long as the pause.
const WORK_PER_PAUSE: u32 = 3;
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// Limits the overflow lanes to three quarters of a target's time while other tenants use it.
///
/// Fair turns alone are not enough, because a target that is kept busy is slow for everyone.
#[derive(Debug, Default)]
pub(crate) struct OverflowThrottle {
    last_normal_request: Option<Instant>,
    paused_until: Option<Instant>,
}

impl OverflowThrottle {
    /// The most keys in one request while the throttle is active.
    pub(crate) const MAX_BATCH_KEYS: usize = 200;

    /// Records a request with keys from the normal lanes.
    pub(crate) fn record_normal_request(&mut self, now: Instant) {
        self.last_normal_request = Some(now);
    }

    /// Returns true if the normal lanes have used the target recently.
    pub(crate) fn is_active(&self, now: Instant) -> bool {
        self.last_normal_request.is_some_and(|time| now - time < ACTIVITY_TTL)
    }

    /// Starts the pause that follows overflow work, which ran from `started` until `now`.
    pub(crate) fn pause_after(&mut self, started: Instant, now: Instant) {
        let pause = ((now - started) / WORK_PER_PAUSE).min(MAX_PAUSE);
        self.paused_until = self.paused_until.max(Some(now + pause));
    }

    /// Returns the end of the last pause. A pause only applies while the throttle is active.
    pub(crate) fn paused_until(&self) -> Option<Instant> {
        self.paused_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_a_third_as_long_as_it_worked_and_only_while_others_are_active() {
        let mut throttle = OverflowThrottle::default();
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        assert!(!throttle.is_active(start));
        throttle.record_normal_request(start);
        throttle.pause_after(start, at(30));
        assert_eq!(throttle.paused_until(), Some(at(40)));
        assert!(throttle.is_active(at(1999)) && !throttle.is_active(at(2000)));
    }

    #[test]
    fn a_pause_has_a_limit_and_later_work_does_not_shorten_it() {
        let mut throttle = OverflowThrottle::default();
        let start = Instant::now();
        let end = start + Duration::from_secs(10);
        throttle.pause_after(start, end);
        throttle.pause_after(end, end + Duration::from_millis(1));
        assert_eq!(throttle.paused_until(), Some(end + MAX_PAUSE));
    }
}
