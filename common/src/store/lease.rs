//! Leases, and the loop that renews one.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::LeaseStore;
use crate::{DatasetName, Error, Result};

/// The right to write one dataset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The dataset that it covers.
    pub dataset: DatasetName,
    /// Tells this holder from every other.
    pub token: String,
}

impl Lease {
    /// How long a lease lasts unless it is renewed.
    pub const TTL: Duration = Duration::from_secs(10);

    /// A lease with a random token, not yet acquired.
    pub fn new(dataset: DatasetName) -> Self {
        Self { dataset, token: format!("{:032x}", fastrand::u128(..)) }
    }
}

/// Renews a lease that has been acquired, at a fixed interval.
#[derive(Debug)]
pub struct LeaseRenewer {
    store: Arc<dyn LeaseStore>,
    lease: Lease,
    interval: Duration,
    last_renewed: Mutex<Instant>,
}

impl LeaseRenewer {
    /// Creates a renewer for a lease that was acquired or renewed just now.
    pub fn new(store: Arc<dyn LeaseStore>, lease: Lease, interval: Duration) -> Self {
        Self { store, lease, interval, last_renewed: Mutex::new(Instant::now()) }
    }

    /// Renews the lease now. The next renewal is due one interval later.
    pub async fn renew(&self) -> Result<()> {
        *self.last_renewed.lock() = Instant::now();
        self.store.renew(&self.lease).await
    }

    /// Renews the lease whenever that is due, and returns once the store refuses.
    ///
    /// Other errors are ignored, because an outage may end before the lease expires. The caller
    /// may drop this future and call again: the time of the last renewal is remembered.
    pub async fn renew_until_lost(&self) {
        loop {
            let due = *self.last_renewed.lock() + self.interval;
            sleep_until(due).await;
            if self.renew().await == Err(Error::Fenced) {
                return;
            }
        }
    }
}
