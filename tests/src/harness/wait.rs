//! Waits for a condition by polling it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How long a wait lasts before the test fails. It is long, because the machine may be busy.
const WAIT_TIMEOUT: Duration = Duration::from_secs(240);

const MIN_POLL_PAUSE: Duration = Duration::from_millis(10);
const MAX_POLL_PAUSE: Duration = Duration::from_millis(300);

/// Polls until `poll` returns a value, and returns that value. `what` describes the condition.
pub async fn wait_for<T>(what: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        let started = Instant::now();
        if let Some(value) = poll().await {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for this: {what}");
        // A poll that starts a process is expensive, and must leave the CPU to what it waits for.
        sleep(started.elapsed().clamp(MIN_POLL_PAUSE, MAX_POLL_PAUSE)).await;
    }
}

/// Polls until `condition` is true. `what` describes the condition.
pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for(what, async || condition().await.then_some(())).await;
}
