//! The time until which a process is sure to be a stream's only leader.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The engine extends this whenever it renews the lease, and its clones see that.
#[derive(Clone)]
pub(crate) struct LeaseDeadline(Arc<Mutex<Instant>>);

impl LeaseDeadline {
    pub(crate) fn new(deadline: Instant) -> Self {
        Self(Arc::new(Mutex::new(deadline)))
    }

    pub(crate) fn extend_to(&self, deadline: Instant) {
        *self.0.lock() = deadline;
    }

    pub(crate) fn is_valid_at(&self, now: Instant) -> bool {
        now < *self.0.lock()
    }
}
