//! Counts memory other than pages against the memory limit, before that memory is allocated.

use std::sync::Arc;

use snapsync_common::Result;

use super::PagePool;

/// This much of each request for scratch space is not counted. Every load needs some, and the
/// documented margin above the limit has room for it.
const UNCOUNTED_SCRATCH_BYTES: u64 = 5 << 20;

/// Bytes that count against the limit until this is dropped.
#[derive(Debug)]
pub(super) struct Reservation {
    pool: Arc<PagePool>,
    bytes: u64,
}

impl Reservation {
    /// Reserves `bytes`. Fails if they do not fit within the limit.
    pub(super) fn new(pool: &Arc<PagePool>, bytes: u64) -> Result<Self> {
        pool.resize_reservation(0, bytes)?;
        Ok(Self { pool: pool.clone(), bytes })
    }

    /// Reserves scratch space, which a load needs only while it runs. Returns `None` if the amount
    /// is too small to be counted.
    pub(super) fn for_scratch(pool: &Arc<PagePool>, bytes: u64) -> Result<Option<Self>> {
        let counted_bytes = bytes.saturating_sub(UNCOUNTED_SCRATCH_BYTES);
        (counted_bytes > 0).then(|| Self::new(pool, counted_bytes)).transpose()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // A reservation can always shrink.
        let _ = self.pool.resize_reservation(self.bytes, 0);
    }
}
