//! Running work: where it computes, and how long it waits between tries.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::sync::oneshot;

/// Work on fewer bytes than this ends sooner than another thread wakes up.
const INLINE_BYTES: usize = 16 << 10;

/// Computes on about `bytes` bytes without holding up the async threads, which serve reads.
pub async fn offload<T, F>(bytes: usize, work: F) -> T
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    if bytes < INLINE_BYTES {
        return work();
    }
    let (sender, receiver) = oneshot::channel();
    rayon::spawn(move || drop(sender.send(catch_unwind(AssertUnwindSafe(work)))));
    match receiver.await.expect("rayon runs every job") {
        Ok(output) => output,
        Err(panic) => resume_unwind(panic),
    }
}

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

/// Reads a time between repeats, such as `30s`, which timers can use without overflow or spinning.
pub fn interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(366 * 24 * 3600);
    let duration =
        humantime::parse_duration(text).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or_else(|| format!("{text:?} is not a time from 1ms to a year, such as 30s or 5m"))
}
