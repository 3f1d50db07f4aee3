//! Bounds the large requests in flight: their memory, and so also the queue for the threads.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ApiError;

const MIB: usize = 1 << 20;
/// The whole budget, in MiB.
const TOTAL: usize = 256;
/// Requests below this many bytes are not counted. The limit on connections bounds them.
const SMALL: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Budget(Arc<Semaphore>);

/// A part of the budget, which returns when this is dropped.
pub(super) struct Share {
    budget: Arc<Semaphore>,
    permits: Vec<OwnedSemaphorePermit>,
    covered: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(TOTAL)))
    }
}

impl Budget {
    /// Room for about `bytes`. A request that finds none is shed at once.
    pub(super) fn take(&self, bytes: usize) -> Result<Share, ApiError> {
        let mut share = Share { budget: self.0.clone(), permits: Vec::new(), covered: 0 };
        share.cover(bytes).map(|()| share)
    }
}

impl Share {
    /// Grows to `bytes`, since an answer may be far larger than its estimate.
    pub(super) fn cover(&mut self, bytes: usize) -> Result<(), ApiError> {
        let wanted = bytes.div_ceil(MIB).min(TOTAL / 2);
        if bytes >= SMALL && wanted > self.covered {
            let more = self.budget.clone().try_acquire_many_owned((wanted - self.covered) as u32);
            self.permits
                .push(more.map_err(|_| ApiError::busy("too many large requests are in flight"))?);
            self.covered = wanted;
        }
        Ok(())
    }

    /// Holds the share until the client has taken `body`.
    pub(super) fn until_sent(self, body: Vec<u8>) -> Bytes {
        struct Owner(Vec<u8>, #[expect(dead_code, reason = "held to be dropped")] Share);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Owner(body, self))
    }
}
