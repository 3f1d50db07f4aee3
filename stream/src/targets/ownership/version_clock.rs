//! Numbers the writes of a route, so that their receiver can tell which of two is the later one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use snapsync_common::Clock;

/// Versions follow the clock in microseconds, and the clock counts milliseconds.
const VERSIONS_PER_MILLISECOND: u64 = 1000;

/// Versions always rise, so a request that timed out and is applied late cannot overwrite a newer
/// write.
pub(in crate::targets) struct VersionClock {
    clock: Clock,
    /// The lowest version that the next write may use.
    next: AtomicU64,
}

impl VersionClock {
    pub(in crate::targets) fn new(clock: Clock) -> Self {
        Self { clock, next: AtomicU64::new(0) }
    }

    /// Returns a version that is higher than all earlier ones. If the lease is valid afterwards, it
    /// is also lower than those of any later leader.
    pub(in crate::targets) fn next(&self) -> u64 {
        self.next.fetch_max(self.clock.now().0 * VERSIONS_PER_MILLISECOND, Relaxed);
        self.next.fetch_add(1, Relaxed)
    }
}
