//! Shares the result of one call among the many tasks that need it.

use std::time::Duration;

use tokio::{sync::Mutex, time::Instant};

/// Caches the last result of a call, and runs only one such call at a time.
#[derive(Debug)]
pub struct SingleFlightCache<T>(Mutex<Option<CachedResult<T>>>);

#[derive(Debug)]
struct CachedResult<T> {
    /// When the call that produced `value` started.
    started: Instant,
    value: T,
}

impl<T> Default for SingleFlightCache<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> SingleFlightCache<T> {
    /// Returns the cached result if its call started after `cutoff`. Otherwise it runs `call`.
    pub async fn since(&self, cutoff: Instant, call: impl Future<Output = T>) -> T {
        let mut cache = self.0.lock().await;
        if let Some(cached) = &*cache
            && cached.started > cutoff
        {
            return cached.value.clone();
        }
        let started = Instant::now();
        let value = call.await;
        *cache = Some(CachedResult { started, value: value.clone() });
        value
    }

    /// Returns the cached result if its call started less than `max_age` ago. Otherwise it runs
    /// `call`.
    pub async fn within(&self, max_age: Duration, call: impl Future<Output = T>) -> T {
        let now = Instant::now();
        let cutoff = now.checked_sub(max_age).unwrap_or(now);
        self.since(cutoff, call).await
    }
}
