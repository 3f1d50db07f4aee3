use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Waits that double from 50 ms, with jitter so that a fleet does not retry in step.
#[derive(Debug)]
pub struct Backoff {
    waits: ExponentialBackoff,
    longest: Duration,
}

impl Backoff {
    /// A backoff whose waits level off between half of `longest` and `longest`.
    pub fn up_to(longest: Duration) -> Self {
        let waits = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(longest / 2)
            .with_jitter()
            .without_max_times()
            .build();
        Self { waits, longest }
    }

    /// How long to wait after one more failure.
    pub fn next_wait(&mut self) -> Duration {
        self.waits.next().unwrap_or(self.longest)
    }

    /// Starts again from the shortest wait.
    pub fn reset(&mut self) {
        *self = Self::up_to(self.longest);
    }
}
