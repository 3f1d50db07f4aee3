//! Limits the memory of large requests in flight. This also limits the work that can queue up for
//! rayon's threads.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ApiError;

const MIB: usize = 1 << 20;
/// The size of the whole budget.
const TOTAL_MIB: usize = 256;
/// The most that one request is charged, however large it is.
const MAX_RESERVATION_MIB: usize = TOTAL_MIB / 2;
/// Smaller requests are not counted, because the limit on connections already bounds them.
const MIN_COUNTED_BYTES: usize = 64 << 10;

/// The memory that large requests share. Each permit stands for one MiB.
#[derive(Debug)]
pub(super) struct MemoryBudget(Arc<Semaphore>);

/// One request's part of the budget. It returns to the budget when this is dropped.
#[derive(Debug)]
pub(super) struct Reservation {
    budget: Arc<Semaphore>,
    permits: Vec<OwnedSemaphorePermit>,
    reserved_mib: usize,
}

impl Default for MemoryBudget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(TOTAL_MIB)))
    }
}

impl MemoryBudget {
    /// Reserves about `bytes`. If there is no room, this fails at once instead of waiting.
    pub(super) fn reserve(&self, bytes: usize) -> Result<Reservation, ApiError> {
        let mut reservation =
            Reservation { budget: self.0.clone(), permits: Vec::new(), reserved_mib: 0 };
        reservation.grow_to(bytes)?;
        Ok(reservation)
    }
}

impl Reservation {
    /// Grows the reservation to `bytes`. A response can be far larger than its estimate.
    pub(super) fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let needed_mib = bytes.div_ceil(MIB).min(MAX_RESERVATION_MIB);
        if bytes < MIN_COUNTED_BYTES || needed_mib <= self.reserved_mib {
            return Ok(());
        }
        let missing_mib = (needed_mib - self.reserved_mib) as u32;
        let Ok(permit) = self.budget.clone().try_acquire_many_owned(missing_mib) else {
            return Err(ApiError::busy("too many large requests are in flight"));
        };
        self.permits.push(permit);
        self.reserved_mib = needed_mib;
        Ok(())
    }

    /// Returns `body` as bytes that keep this reservation until they have been sent and dropped.
    pub(super) fn attach_to(self, body: Vec<u8>) -> Bytes {
        Bytes::from_owner(ReservedBody { body, _reservation: self })
    }
}

/// A response body that owns the reservation for its memory.
struct ReservedBody {
    body: Vec<u8>,
    _reservation: Reservation,
}

impl AsRef<[u8]> for ReservedBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reserved_mib(budget: &MemoryBudget) -> usize {
        TOTAL_MIB - budget.0.available_permits()
    }

    #[test]
    fn a_full_budget_refuses_large_requests_and_accepts_small_ones() {
        let budget = MemoryBudget::default();
        // One request is charged half the budget at most, so both of these fit.
        let first = budget.reserve(1000 * MIB).unwrap();
        let _second = budget.reserve(1000 * MIB).unwrap();
        assert!(budget.reserve(MIN_COUNTED_BYTES).is_err());
        let mut small = budget.reserve(MIN_COUNTED_BYTES - 1).unwrap();
        assert!(small.grow_to(MIB).is_err());

        drop(first);
        assert!(small.grow_to(MIB).is_ok());
    }

    #[test]
    fn a_reservation_grows_by_the_difference_and_never_shrinks() {
        let budget = MemoryBudget::default();
        let mut reservation = budget.reserve(MIB + 1).unwrap();
        assert_eq!(reserved_mib(&budget), 2);

        reservation.grow_to(5 * MIB).unwrap();
        reservation.grow_to(MIB).unwrap();
        assert_eq!(reserved_mib(&budget), 5);
    }

    #[test]
    fn a_body_keeps_its_reservation_until_it_is_dropped() {
        let budget = MemoryBudget::default();
        let body = budget.reserve(MIB).unwrap().attach_to(b"{}".to_vec());
        assert_eq!(body, "{}");
        assert_eq!(reserved_mib(&budget), 1);

        drop(body);
        assert_eq!(reserved_mib(&budget), 0);
    }
}
