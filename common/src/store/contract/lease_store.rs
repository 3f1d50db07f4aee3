//! The contract of [`LeaseStore`].

use std::time::Duration;

use tokio::time::sleep;

use super::acquire_lease;
use crate::{
    Error,
    store::{Lease, LeaseStore},
};

pub(super) async fn a_lease_expires_unless_it_is_renewed(store: &dyn LeaseStore) {
    let renewed = acquire_lease(store, "renewed").await;
    let idle = acquire_lease(store, "idle").await;
    for _ in 0..3 {
        sleep(Lease::TTL / 3 + Duration::from_millis(50)).await;
        store.renew(&renewed).await.unwrap();
    }
    assert_eq!(store.renew(&idle).await, Err(Error::Fenced));
    assert!(store.acquire(&Lease::new(idle.dataset)).await.unwrap());
    assert!(!store.acquire(&Lease::new(renewed.dataset)).await.unwrap());
}

pub(super) async fn a_lease_has_one_holder_until_it_is_released(store: &dyn LeaseStore) {
    let holder = acquire_lease(store, "contested").await;
    assert!(store.acquire(&holder).await.unwrap(), "acquiring is safe to repeat");
    let other = Lease::new(holder.dataset.clone());
    assert!(!store.acquire(&other).await.unwrap());
    assert_eq!(store.renew(&other).await, Err(Error::Fenced));
    store.release(&other).await.unwrap();
    assert!(!store.acquire(&other).await.unwrap(), "only the holder can release");
    store.release(&holder).await.unwrap();
    assert!(store.acquire(&other).await.unwrap());
}
