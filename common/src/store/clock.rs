//! The store's clock, which all publishers and nodes share.
//!
//! Version numbers and the times in manifests and in the catalog come from this clock. A wrong
//! clock on one machine therefore affects neither the order of versions nor their ages.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::VersionSource;
use crate::{Clock, Result, Timestamp, runtime::SingleFlightCache};

/// The age at which [`StoreClock::refresh`] replaces a reading.
const MAX_READING_AGE: Duration = Duration::from_secs(10);

/// Tells the store's time without a call, from the last reading and the time that has passed since.
///
/// Before the first reading, and for a store without a clock, it tells the local time.
#[derive(Debug)]
pub struct StoreClock {
    source: Arc<dyn VersionSource>,
    local: Clock,
    last_reading: Mutex<Option<Reading>>,
    last_call: SingleFlightCache<Result<()>>,
}

#[derive(Clone, Copy, Debug)]
struct Reading {
    time: Timestamp,
    /// When the reply arrived. Counting from then makes the estimate a little late, never early.
    received: Instant,
}

impl StoreClock {
    /// Creates a clock that has no reading yet.
    pub fn new(source: Arc<dyn VersionSource>, local: Clock) -> Self {
        Self { source, local, last_reading: Mutex::default(), last_call: Default::default() }
    }

    /// Reads the store's clock, unless that was done after `cutoff`.
    ///
    /// [`now`](Self::now) is then no earlier than any time that another process got from its
    /// `StoreClock` before `cutoff`.
    pub async fn sync(&self, cutoff: Instant) -> Result<()> {
        let read = async {
            let time = self.source.time().await?;
            *self.last_reading.lock() = time.map(|time| Reading { time, received: Instant::now() });
            Ok(())
        };
        self.last_call.since(cutoff, read).await
    }

    /// Reads the store's clock, unless there is a recent reading.
    pub async fn refresh(&self) -> Result<()> {
        let reading = *self.last_reading.lock();
        if reading.is_some_and(|reading| reading.received.elapsed() < MAX_READING_AGE) {
            return Ok(());
        }
        self.sync(Instant::now()).await
    }

    /// Returns the store's time.
    pub fn now(&self) -> Timestamp {
        self.estimate().unwrap_or_else(|| self.local.now())
    }

    /// Converts a time by the store's clock to the local clock.
    pub fn to_local(&self, time: Timestamp) -> Timestamp {
        let Some(store_now) = self.estimate() else { return time };
        Timestamp(time.0.saturating_add(self.local.now().0).saturating_sub(store_now.0))
    }

    fn estimate(&self) -> Option<Timestamp> {
        let reading = (*self.last_reading.lock())?;
        Some(Timestamp(reading.time.0 + reading.received.elapsed().as_millis() as u64))
    }
}
