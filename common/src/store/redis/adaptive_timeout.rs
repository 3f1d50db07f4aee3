//! How long a call may take. On a slow link, a large transfer looks just like silence.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long Redis may take over one call, or over connecting.
pub(super) const DEADLINE: Duration = Duration::from_secs(4);
/// The most that a transfer gets, which is enough for a link of about 50 KB/s.
const LONGEST: Duration = Duration::from_secs(64);
/// How long a link is remembered as slow.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct AdaptiveTimeout {
    /// Has one more owner for each transfer in flight.
    transfers: Arc<()>,
    /// The deadline that transfers have been given, and when.
    extended: Mutex<Option<(Duration, Instant)>>,
}

impl AdaptiveTimeout {
    /// Marks a transfer as being in flight, until the result is dropped.
    pub(super) fn transfer(&self) -> impl Sized + use<> {
        self.transfers.clone()
    }

    /// The deadline for a call that starts now. A small one may be queued behind a transfer.
    pub(super) fn deadline(&self) -> Duration {
        let applies =
            |(_, since): &(_, Instant)| self.is_transferring() && since.elapsed() < MEMORY;
        self.extended.lock().filter(applies).map_or(DEADLINE, |(deadline, _)| deadline)
    }

    /// Takes note of a timeout, so that a transfer which caused it gets twice as long next time.
    pub(super) fn ran_out(&self) {
        if self.is_transferring() {
            let longer = LONGEST.min(2 * self.deadline());
            *self.extended.lock() = Some((longer, Instant::now()));
        }
    }

    fn is_transferring(&self) -> bool {
        Arc::strong_count(&self.transfers) > 1
    }
}
