//! Decides when a route repeats a failed request or a failed key, and in how large a batch.

use std::time::Duration;

use snapsync_common::runtime::Backoff;
use tokio::time::Instant;

/// The longest wait between two requests to a failing target.
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// How long a key waits at most after the target has reported a temporary error for it.
const KEY_RETRY_DELAY: Duration = Duration::from_millis(500);
/// How long the status shows the last error of a single key.
const KEY_ERROR_TTL: Duration = Duration::from_secs(3);

/// A failure that has not ended yet.
pub(super) struct Failure {
    /// The latest cause.
    pub(super) cause: String,
    /// When the first of the failed attempts ended.
    pub(super) since: Instant,
}

impl Failure {
    /// Starts a failure in `slot`, or updates its cause. Returns true if it is new.
    pub(super) fn record(slot: &mut Option<Self>, cause: String, now: Instant) -> bool {
        let since = slot.as_ref().map_or(now, |failure| failure.since);
        slot.replace(Self { cause, since }).is_none()
    }
}

pub(super) struct RetryState {
    target_failure: Option<TargetFailure>,
    /// The most keys in one write. It halves with each failure, until a key that makes the whole
    /// request fail is alone in its batch.
    max_batch_keys: usize,
    /// When the failed keys are tried again. They go together, because some can only succeed
    /// together.
    key_retry_at: Instant,
    last_key_error: Option<RecentKeyError>,
}

struct TargetFailure {
    failure: Failure,
    retry_at: Instant,
    backoff: Backoff,
}

struct RecentKeyError {
    cause: String,
    time: Instant,
}

impl RetryState {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            target_failure: None,
            max_batch_keys: usize::MAX,
            key_retry_at: now,
            last_key_error: None,
        }
    }

    /// Returns true if whole requests to the target are failing.
    pub(super) fn is_failing(&self) -> bool {
        self.target_failure.is_some()
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.target_failure.as_ref().map(|target| &target.failure)
    }

    /// Returns when a failing target is tried again.
    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.target_failure.as_ref().map(|target| target.retry_at)
    }

    /// Returns true if another request may start. A failing target gets one request at a time.
    pub(super) fn allows_request(
        &self,
        in_flight: usize,
        concurrency: usize,
        now: Instant,
    ) -> bool {
        match self.retry_at() {
            Some(retry_at) => in_flight == 0 && now >= retry_at,
            None => in_flight < concurrency,
        }
    }

    /// Records that a whole request has failed, and schedules the next attempt.
    pub(super) fn record_failure(&mut self, cause: String, now: Instant) {
        let target = self.target_failure.get_or_insert_with(|| TargetFailure {
            failure: Failure { cause: String::new(), since: now },
            retry_at: now,
            backoff: Backoff::up_to(MAX_BACKOFF),
        });
        target.failure.cause = cause;
        target.retry_at = now + target.backoff.next_wait();
    }

    pub(super) fn clear_failure(&mut self) {
        self.target_failure = None;
    }

    pub(super) fn max_batch_keys(&self) -> usize {
        self.max_batch_keys
    }

    /// Limits the next batches to half of one that has failed.
    pub(super) fn shrink_batches(&mut self, failed_keys: usize) {
        self.max_batch_keys = (failed_keys / 2).max(1);
    }

    /// Doubles the limit for batches, after a write has succeeded.
    pub(super) fn grow_batches(&mut self) {
        self.max_batch_keys = self.max_batch_keys.saturating_mul(2);
    }

    /// Records that a single key has failed. Returns when the key must be tried again.
    pub(super) fn record_key_error(&mut self, cause: String, now: Instant) -> Instant {
        self.last_key_error = Some(RecentKeyError { cause, time: now });
        if self.key_retry_at <= now {
            self.key_retry_at = now + KEY_RETRY_DELAY;
        }
        self.key_retry_at
    }

    /// Returns why a single key has failed recently.
    pub(super) fn key_error(&self) -> Option<&str> {
        self.last_key_error.as_ref().map(|error| error.cause.as_str())
    }

    pub(super) fn expire_key_error(&mut self, now: Instant) {
        if self.last_key_error.as_ref().is_some_and(|error| now - error.time > KEY_ERROR_TTL) {
            self.last_key_error = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failing_target_gets_one_request_at_a_time_after_a_backoff() {
        let now = Instant::now();
        let mut retries = RetryState::new(now);
        assert!(retries.allows_request(3, 4, now) && !retries.allows_request(4, 4, now));

        retries.record_failure("down".into(), now);
        let later = now + MAX_BACKOFF;
        assert!(!retries.allows_request(0, 4, now));
        assert!(retries.allows_request(0, 4, later) && !retries.allows_request(1, 4, later));
        retries.clear_failure();
        assert!(retries.allows_request(3, 4, now));
    }

    #[test]
    fn a_failure_has_its_first_time_and_its_latest_cause() {
        let start = Instant::now();
        let mut retries = RetryState::new(start);
        retries.record_failure("refused".into(), start);
        retries.record_failure("timed out".into(), start + MAX_BACKOFF);
        let failure = retries.failure().unwrap();
        assert_eq!((failure.cause.as_str(), failure.since), ("timed out", start));
    }

    #[test]
    fn batches_halve_down_to_one_key_and_double_again() {
        let mut retries = RetryState::new(Instant::now());
        retries.shrink_batches(9);
        assert_eq!(retries.max_batch_keys(), 4);
        retries.shrink_batches(1);
        assert_eq!(retries.max_batch_keys(), 1);
        retries.grow_batches();
        assert_eq!(retries.max_batch_keys(), 2);
    }

    #[test]
    fn keys_that_fail_close_together_are_retried_together() {
        let start = Instant::now();
        let mut retries = RetryState::new(start);
        let due = start + KEY_RETRY_DELAY;
        assert_eq!(retries.record_key_error("busy".into(), start), due);
        assert_eq!(retries.record_key_error("busy".into(), start + KEY_RETRY_DELAY / 2), due);
        assert_eq!(retries.record_key_error("busy".into(), due), due + KEY_RETRY_DELAY);
    }

    #[test]
    fn a_key_error_is_shown_for_a_limited_time() {
        let now = Instant::now();
        let mut retries = RetryState::new(now);
        retries.record_key_error("busy".into(), now);
        retries.expire_key_error(now + KEY_ERROR_TTL);
        assert_eq!(retries.key_error(), Some("busy"));
        retries.expire_key_error(now + 2 * KEY_ERROR_TTL);
        assert_eq!(retries.key_error(), None);
    }
}
