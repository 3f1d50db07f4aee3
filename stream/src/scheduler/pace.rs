use std::time::Duration;

use tokio::time::Instant;

use crate::config::Rate;

/// A rate limit that lets a batch through whole, and then waits until it is paid for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pace {
    paid_at: Option<Instant>,
}

impl Pace {
    /// Timers fire late, and this much of a delay is made up for.
    const SLACK: Duration = Duration::from_millis(10);

    pub(crate) fn spend(&mut self, count: usize, rate: Rate, now: Instant) {
        let earliest = now.checked_sub(Self::SLACK).unwrap_or(now);
        let start = self.paid_at.map_or(now, |paid_at| paid_at.max(earliest));
        self.paid_at = Some(start + Duration::from_secs_f64(count as f64 / rate.0));
    }

    /// How long until all that was spent is paid for.
    pub(crate) fn debt(&self, now: Instant) -> Duration {
        self.paid_at.map_or(Duration::ZERO, |paid_at| paid_at.saturating_duration_since(now))
    }

    /// Writes off what would take longer than `most` to pay for.
    pub(crate) fn forgive(&mut self, most: Duration, now: Instant) {
        self.paid_at = self.paid_at.map(|paid_at| paid_at.min(now + most));
    }
}
