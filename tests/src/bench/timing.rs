//! Ways to measure a time, and to summarize many times.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use crate::harness::{CommandOutput, Process};

/// With the time that a poll takes, this gives about five polls a millisecond.
const POLL_PAUSE: Duration = Duration::from_micros(150);

/// Runs `command`, which must succeed, and returns how long it took.
pub(super) async fn time_command(command: Command) -> Duration {
    let started = Instant::now();
    CommandOutput::capture(command).await.succeeds();
    started.elapsed()
}

/// Polls until `condition` is true, and returns the time since `started`.
pub(super) async fn time_until(
    started: Instant,
    mut condition: impl AsyncFnMut() -> bool,
) -> Duration {
    while !condition().await {
        // Tokio's timer cannot sleep for less than a millisecond.
        std::thread::sleep(POLL_PAUSE);
    }
    started.elapsed()
}

/// Waits until a node logs that it has switched to `version`, and returns when that line arrived.
/// It works for a snapsync node and for a plain node.
pub(super) async fn wait_until_served(node: &Process, version: u64) -> Instant {
    let (served_at, _) = node.wait_for_log(&format!("version={version} ")).await;
    served_at
}

/// Sorts `delays`, and returns their percentile by the nearest-rank method.
pub(super) fn percentile(delays: &mut [Duration], percent: usize) -> Duration {
    delays.sort();
    let rank = (delays.len() * percent).div_ceil(100);
    delays[rank - 1]
}
