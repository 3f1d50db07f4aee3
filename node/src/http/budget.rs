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
pub(super) struct Share(Option<OwnedSemaphorePermit>);

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(TOTAL)))
    }
}

impl Budget {
    /// Room for about `bytes`. A request that finds none is shed at once.
    pub(super) fn take(&self, bytes: usize) -> Result<Share, ApiError> {
        if bytes < SMALL {
            return Ok(Share(None));
        }
        let permit =
            self.0.clone().try_acquire_many_owned(bytes.div_ceil(MIB).min(TOTAL / 2) as u32);
        permit
            .map(|permit| Share(Some(permit)))
            .map_err(|_| ApiError::busy("too many large requests are in flight"))
    }
}

impl Share {
    /// Holds the share until the client has taken `body`.
    pub(super) fn until_sent(self, body: Vec<u8>) -> Bytes {
        struct Owner(
            Vec<u8>,
            #[expect(dead_code, reason = "held to be dropped")] OwnedSemaphorePermit,
        );
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        match self.0 {
            Some(permit) => Bytes::from_owner(Owner(body, permit)),
            None => body.into(),
        }
    }
}
