//! Leases, and the loop that renews one.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::LeaseStore;
use crate::{DatasetName, Error, Result};

/// The exclusive right to write one dataset, or the state of one stream or migration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The dataset or the reserved name that the lease covers.
    pub dataset: DatasetName,
    /// A random value that identifies the holder.
    pub token: String,
}

impl Lease {
    /// How long a lease lasts unless it is renewed.
    pub const TTL: Duration = Duration::from_secs(10);

    /// Creates a lease with a random token. It does not acquire the lease.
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

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;
    use crate::store::EmbeddedStore;

    const INTERVAL: Duration = Duration::from_secs(3);

    /// Returns a store, a renewer for a lease in it, and a competing lease that is not acquired.
    async fn setup() -> (Arc<EmbeddedStore>, LeaseRenewer, Lease) {
        let store = Arc::new(EmbeddedStore::default());
        let lease = Lease::new("rates".parse().unwrap());
        let competitor = Lease::new(lease.dataset.clone());
        assert!(store.acquire(&lease).await.unwrap());
        let renewer = LeaseRenewer::new(store.clone(), lease, INTERVAL);
        (store, renewer, competitor)
    }

    #[tokio::test(start_paused = true)]
    async fn keeps_the_lease_beyond_its_ttl() {
        let (store, renewer, competitor) = setup().await;
        assert!(timeout(3 * Lease::TTL, renewer.renew_until_lost()).await.is_err());
        assert_eq!(store.acquire(&competitor).await, Ok(false));
    }

    #[tokio::test(start_paused = true)]
    async fn returns_at_the_next_renewal_after_the_lease_is_taken() {
        let (store, renewer, competitor) = setup().await;
        let start = Instant::now();
        store.force_acquire(&competitor).await.unwrap();
        timeout(Lease::TTL, renewer.renew_until_lost()).await.unwrap();
        assert_eq!(start.elapsed(), INTERVAL);
    }

    #[tokio::test(start_paused = true)]
    async fn renews_on_time_even_if_each_call_is_dropped_before_the_interval_ends() {
        let (store, renewer, competitor) = setup().await;
        let end = Instant::now() + 3 * Lease::TTL;
        while Instant::now() < end {
            assert!(timeout(INTERVAL / 4, renewer.renew_until_lost()).await.is_err());
        }
        assert_eq!(store.acquire(&competitor).await, Ok(false));
    }
}
