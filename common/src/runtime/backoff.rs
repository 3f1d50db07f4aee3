//! Delays between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const INITIAL_DELAY: Duration = Duration::from_millis(50);

/// Delays that double after each failure. Jitter keeps many processes from retrying all at once.
#[derive(Debug)]
pub struct Backoff {
    delays: ExponentialBackoff,
    max_delay: Duration,
}

impl Backoff {
    /// Creates a backoff whose delays level off between `max_delay / 2` and `max_delay`.
    pub fn up_to(max_delay: Duration) -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(INITIAL_DELAY)
            .with_max_delay(max_delay / 2)
            .with_jitter()
            .without_max_times()
            .build();
        Self { delays, max_delay }
    }

    /// Returns how long to wait after one more failure.
    pub fn next_wait(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.max_delay)
    }

    /// Starts again from the shortest delay.
    pub fn reset(&mut self) {
        *self = Self::up_to(self.max_delay);
    }
}
