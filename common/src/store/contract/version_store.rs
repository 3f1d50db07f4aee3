//! The contract of [`VersionStore`].

use super::{BASE, acquire_lease, manifest, segment};
use crate::{
    Error, Version,
    format::{
        Document, Manifest,
        SegmentKind::{Delta, Snapshot},
    },
    store::{Lease, TrimBounds, VersionStore},
};

pub(super) async fn only_the_lease_holder_can_write(store: &dyn VersionStore) {
    let holder = acquire_lease(store, "fenced").await;
    let other = Lease::new(holder.dataset);
    let refused = Err(Error::Fenced);
    assert_eq!(store.put_segment(&other, &segment(Delta, BASE, 0)).await, refused);
    assert_eq!(store.commit(&other, None, &manifest(BASE, 0, 0)).await, refused);
    assert_eq!(store.trim(&other, bounds(BASE, BASE, BASE)).await, refused);
}

pub(super) async fn a_commit_needs_its_parent_and_its_segments(store: &dyn VersionStore) {
    let lease = acquire_lease(store, "committed").await;
    let first = manifest(BASE, 1, 0);
    assert!(matches!(store.commit(&lease, None, &first).await, Err(Error::Corrupt(_))));
    store.put_segment(&lease, &segment(Delta, BASE, 0)).await.unwrap();
    assert_eq!(store.commit(&lease, Some(Version(BASE - 1)), &first).await, Err(Error::Fenced));
    assert_eq!(read_manifests(store, &lease, 0).await, []);

    // A commit is safe to repeat.
    for _ in 0..2 {
        store.commit(&lease, None, &first).await.unwrap();
    }

    // A snapshot can be added to the head.
    let head = Some(Version(BASE));
    store.put_segment(&lease, &segment(Snapshot, BASE, 0)).await.unwrap();
    let amended = manifest(BASE, 1, 1);
    store.commit(&lease, head, &amended).await.unwrap();
    assert_eq!(store.manifests(&lease.dataset, Version(0)).await.unwrap().len(), 1);

    let second = manifest(BASE + 1, 0, 0);
    assert_eq!(store.commit(&lease, None, &second).await, Err(Error::Fenced));
    store.commit(&lease, head, &second).await.unwrap();
    assert_eq!(read_manifests(store, &lease, 0).await, [amended, second.clone()]);
    assert_eq!(read_manifests(store, &lease, BASE + 1).await, [second]);

    let all = store.manifests(&lease.dataset, Version(0)).await.unwrap();
    for (first, last, expected) in [(0, 0, 0..1), (1, 9, 1..2), (-9, -1, 0..2), (-9, -3, 0..0)] {
        let found = store.manifests_by_rank(&lease.dataset, first..=last).await.unwrap();
        assert_eq!(found, all[expected]);
    }
}

pub(super) async fn a_trim_removes_old_versions_and_uncommitted_segments(store: &dyn VersionStore) {
    let lease = acquire_lease(store, "trimmed").await;
    for version in BASE..BASE + 4 {
        store.put_segment(&lease, &segment(Delta, version, 0)).await.unwrap();
        store.put_segment(&lease, &segment(Snapshot, version, 0)).await.unwrap();
    }
    store.commit(&lease, None, &manifest(BASE, 1, 1)).await.unwrap();
    store.commit(&lease, Some(Version(BASE)), &manifest(BASE + 1, 1, 1)).await.unwrap();

    store.trim(&lease, bounds(BASE + 1, BASE + 2, BASE + 1)).await.unwrap();
    assert_eq!(read_manifests(store, &lease, 0).await, [manifest(BASE + 1, 1, 1)]);
    let count_since =
        |kind, since| store.count_segments(&lease.dataset, kind, Version(since)..=Version::MAX);
    assert_eq!(count_since(Delta, 0).await, Ok(2));
    assert_eq!(count_since(Delta, BASE + 2).await, Ok(1));
    assert_eq!(count_since(Snapshot, 0).await, Ok(1));
    assert_eq!(count_since(Snapshot, BASE + 1).await, Ok(1));
}

pub(super) async fn only_the_current_lease_holder_can_change_held_data(store: &dyn VersionStore) {
    let first = acquire_lease(store, "held").await;
    let held = segment(Snapshot, 0, 1);
    store.put_held(&first, 3, &held).await.unwrap();

    let second = Lease::new(first.dataset.clone());
    store.force_acquire(&second).await.unwrap();
    assert_eq!(store.delete_held(&first).await, Err(Error::Fenced));
    assert_eq!(store.put_held(&first, 4, &held).await, Err(Error::Fenced));
    assert_eq!(store.held_segment(&first.dataset, 3).await, Ok(Some(held.bytes().clone())));
    store.delete_held(&second).await.unwrap();
    assert_eq!(store.held_segment(&first.dataset, 3).await, Ok(None));
}

fn bounds(oldest: u64, newest_delta: u64, newest_snapshot: u64) -> TrimBounds {
    TrimBounds {
        oldest: Version(oldest),
        newest_delta: Version(newest_delta),
        newest_snapshot: Version(newest_snapshot),
        staged: None,
    }
}

/// Reads the manifests from version `since` on, and checks that each has its version as its score.
async fn read_manifests(store: &dyn VersionStore, lease: &Lease, since: u64) -> Vec<Manifest> {
    let mut manifests = Vec::new();
    for (score, bytes) in store.manifests(&lease.dataset, Version(since)).await.unwrap() {
        let manifest = Manifest::decode(&bytes).unwrap();
        assert_eq!(manifest.version, score);
        manifests.push(manifest);
    }
    manifests
}
