//! The contract of [`StateStore`].

use super::acquire_lease;
use crate::{
    Error,
    store::{Lease, StateStore},
};

pub(super) async fn entries_are_written_by_the_lease_holder_or_without_a_lease(
    store: &dyn StateStore,
) {
    let lease = acquire_lease(store, "owner").await;
    let owner = &lease.dataset;
    let set = |name: &str| (name.to_owned(), Some("1".to_owned()));
    store.write_entries(owner, "table", Some(&lease), &[set("a"), set("b")]).await.unwrap();
    store.write_entries(owner, "table", None, &[("a".into(), None), set("c")]).await.unwrap();

    let other = Lease::new(owner.clone());
    let refused = store.write_entries(owner, "table", Some(&other), &[set("d")]).await;
    assert_eq!(refused, Err(Error::Fenced));
    assert!(store.entries(owner, "table").await.unwrap().keys().eq(["b", "c"]));
    assert!(store.entries(owner, "other").await.unwrap().is_empty());
}
