//! The timeout for Redis calls, which grows when large transfers time out.
//!
//! On a slow network, a large transfer cannot be told apart from a server that does not answer.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// The normal timeout for one call, and for connecting.
pub(super) const BASE_TIMEOUT: Duration = Duration::from_secs(4);
/// The longest timeout that a transfer gets. It is enough for a network of about 50 KB/s.
const MAX_TIMEOUT: Duration = Duration::from_secs(64);
/// How long an extended timeout stays in effect.
const EXTENSION_TTL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct AdaptiveTimeout {
    /// Each transfer in flight owns a clone, so the reference count tells whether there is one.
    transfers: Arc<()>,
    extension: Mutex<Option<ExtendedTimeout>>,
}

/// A longer timeout, which applies while any transfer is in flight.
#[derive(Clone, Copy)]
struct ExtendedTimeout {
    timeout: Duration,
    granted: Instant,
}

impl AdaptiveTimeout {
    /// Marks a large transfer as in flight, until the returned guard is dropped.
    pub(super) fn start_transfer(&self) -> impl Sized + use<> {
        self.transfers.clone()
    }

    /// Returns the timeout for a call that starts now.
    ///
    /// A small call gets the extended timeout too, because it may be queued behind a transfer.
    pub(super) fn current(&self) -> Duration {
        match *self.extension.lock() {
            Some(extension)
                if self.is_transferring() && extension.granted.elapsed() < EXTENSION_TTL =>
            {
                extension.timeout
            }
            _ => BASE_TIMEOUT,
        }
    }

    /// Records that a call timed out. If a transfer may have caused that, the timeout doubles.
    pub(super) fn record_timeout(&self) {
        if self.is_transferring() {
            let timeout = MAX_TIMEOUT.min(2 * self.current());
            *self.extension.lock() = Some(ExtendedTimeout { timeout, granted: Instant::now() });
        }
    }

    fn is_transferring(&self) -> bool {
        Arc::strong_count(&self.transfers) > 1
    }
}
