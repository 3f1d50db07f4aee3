//! The behaviour that every [`Store`] must have, as one suite. It panics on a breach.
#![expect(clippy::unwrap_used, reason = "a test suite, public so that it can run on real servers")]

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use super::{Lease, Notice, Store, TrimBounds};
use crate::{
    Error, History, Timestamp, Version,
    format::{CatalogEntry, Manifest, Report, Segment, SegmentKind, SegmentStats},
};

/// High enough that a score printed with 14 digits would be wrong.
const V: u64 = Version::MAX.0 - 1000;

/// Runs the suite on an empty store. It waits for one lease to expire.
pub async fn run(store: &dyn Store) {
    tokio::join!(a_lease_lasts_only_while_renewed(store), async {
        only_the_holder_writes(store).await;
        segments_come_back_in_order(store).await;
        a_commit_needs_its_parent_and_its_segments(store).await;
        a_trim_cuts_both_ends(store).await;
        held_data_belongs_to_the_lease_which_can_be_seized(store).await;
        a_ledger_is_edited_by_its_holder_or_without_a_lease(store).await;
        the_catalog_keeps_the_last_check(store).await;
        subscribers_get_notices(store).await;
        reports_replace_each_other(store).await;
    });
}

async fn leased(store: &dyn Store, dataset: &str) -> Lease {
    let lease = Lease::new(dataset.parse().unwrap());
    assert!(store.acquire(&lease).await.unwrap());
    lease
}

fn segment(kind: SegmentKind, version: u64, position: u32) -> Segment {
    let body = vec![position as u8; 300 - position as usize];
    Segment::encode(kind, Version(version), position, &body).unwrap()
}

fn manifest(version: u64, delta: u32, snapshot: u32) -> Manifest {
    let run = |segments| (segments > 0).then_some(SegmentStats { segments, bytes: 1 });
    Manifest {
        version: Version(version),
        delta: run(delta),
        snapshot: run(snapshot),
        ..Manifest::default()
    }
}

fn retained(oldest: u64, newest_delta: u64, newest_snapshot: u64) -> TrimBounds {
    TrimBounds {
        oldest: Version(oldest),
        newest_delta: Version(newest_delta),
        newest_snapshot: Version(newest_snapshot),
    }
}

async fn manifests(store: &dyn Store, lease: &Lease, since: u64) -> Vec<Manifest> {
    History::read(store, &lease.dataset, Version(since)).await.unwrap().manifests().to_vec()
}

async fn a_lease_lasts_only_while_renewed(store: &dyn Store) {
    let (renewed, idle) = (leased(store, "renewed").await, leased(store, "idle").await);
    for _ in 0..3 {
        sleep(Lease::TTL / 3 + Duration::from_millis(50)).await;
        store.renew(&renewed).await.unwrap();
    }
    assert!(store.uptime().await.unwrap() > Lease::TTL / 2);
    assert_eq!(store.renew(&idle).await, Err(Error::Fenced));
    assert!(store.acquire(&Lease::new(idle.dataset)).await.unwrap());
    assert!(!store.acquire(&Lease::new(renewed.dataset)).await.unwrap());
}

async fn only_the_holder_writes(store: &dyn Store) {
    let holder = leased(store, "contested").await;
    assert!(store.acquire(&holder).await.unwrap(), "acquiring is safe to repeat");
    let other = Lease::new(holder.dataset.clone());
    assert!(!store.acquire(&other).await.unwrap());
    let refused = Err(Error::Fenced);
    assert_eq!(store.put_segment(&other, &segment(SegmentKind::Delta, V, 0)).await, refused);
    assert_eq!(store.commit(&other, None, &manifest(V, 0, 0)).await, refused);
    assert_eq!(store.trim(&other, retained(V, V, V)).await, refused);
    assert_eq!(store.renew(&other).await, refused);
    store.release(&other).await.unwrap();
    assert!(!store.acquire(&other).await.unwrap(), "only the holder can release");
    store.release(&holder).await.unwrap();
    assert!(store.acquire(&other).await.unwrap());
}

async fn segments_come_back_in_order(store: &dyn Store) {
    let lease = leased(store, "ordered").await;
    for position in (0..=256).rev().chain([7]) {
        store.put_segment(&lease, &segment(SegmentKind::Snapshot, V, position)).await.unwrap();
    }
    store.put_segment(&lease, &segment(SegmentKind::Snapshot, V + 1, 0)).await.unwrap();
    let read = |kind, position| store.segment(&lease.dataset, kind, Version(V), position);
    for position in [0, 1, 255, 256] {
        let expected = segment(SegmentKind::Snapshot, V, position).bytes().clone();
        assert_eq!(read(SegmentKind::Snapshot, position).await, Ok(Some(expected)));
    }
    assert_eq!(read(SegmentKind::Snapshot, 257).await, Ok(None));
    assert_eq!(read(SegmentKind::Delta, 0).await, Ok(None));
    assert_eq!(
        store.count_segments(&lease.dataset, SegmentKind::Snapshot, Version(V)..=Version(V)).await,
        Ok(257)
    );
}

async fn a_commit_needs_its_parent_and_its_segments(store: &dyn Store) {
    let lease = leased(store, "committed").await;
    let (first, second, head) = (manifest(V, 1, 0), manifest(V + 1, 0, 0), Some(Version(V)));
    assert!(matches!(store.commit(&lease, None, &first).await, Err(Error::Corrupt(_))));
    store.put_segment(&lease, &segment(SegmentKind::Delta, V, 0)).await.unwrap();
    assert_eq!(store.commit(&lease, Some(Version(V - 1)), &first).await, Err(Error::Fenced));
    assert_eq!(manifests(store, &lease, 0).await, []);
    for _repeated in 0..2 {
        store.commit(&lease, None, &first).await.unwrap();
    }
    store.put_segment(&lease, &segment(SegmentKind::Snapshot, V, 0)).await.unwrap();
    let amended = manifest(V, 1, 1);
    store.commit(&lease, head, &amended).await.unwrap();
    assert_eq!(store.manifests(&lease.dataset, Version(0)).await.unwrap().len(), 1);
    assert_eq!(store.commit(&lease, None, &second).await, Err(Error::Fenced));
    store.commit(&lease, head, &second).await.unwrap();
    assert_eq!(manifests(store, &lease, 0).await, [amended, second.clone()]);
    assert_eq!(manifests(store, &lease, V + 1).await, [second]);
}

async fn a_trim_cuts_both_ends(store: &dyn Store) {
    let lease = leased(store, "trimmed").await;
    for version in V..V + 4 {
        store.put_segment(&lease, &segment(SegmentKind::Delta, version, 0)).await.unwrap();
        store.put_segment(&lease, &segment(SegmentKind::Snapshot, version, 0)).await.unwrap();
    }
    store.commit(&lease, None, &manifest(V, 1, 1)).await.unwrap();
    store.commit(&lease, Some(Version(V)), &manifest(V + 1, 1, 1)).await.unwrap();
    store.trim(&lease, retained(V + 1, V + 2, V + 1)).await.unwrap();
    assert_eq!(manifests(store, &lease, 0).await, [manifest(V + 1, 1, 1)]);
    let count =
        |kind, from| store.count_segments(&lease.dataset, kind, Version(from)..=Version::MAX);
    assert_eq!(
        (count(SegmentKind::Delta, 0).await, count(SegmentKind::Delta, V + 2).await),
        (Ok(2), Ok(1))
    );
    assert_eq!(
        (count(SegmentKind::Snapshot, 0).await, count(SegmentKind::Snapshot, V + 1).await),
        (Ok(1), Ok(1))
    );
}

async fn held_data_belongs_to_the_lease_which_can_be_seized(store: &dyn Store) {
    let (first, held) = (leased(store, "held").await, segment(SegmentKind::Snapshot, 0, 1));
    store.put_held(&first, 3, &held).await.unwrap();
    let second = Lease::new(first.dataset.clone());
    store.force_acquire(&second).await.unwrap();
    assert_eq!(store.delete_held(&first).await, Err(Error::Fenced));
    assert_eq!(store.put_held(&first, 4, &held).await, Err(Error::Fenced));
    assert_eq!(store.held_segment(&first.dataset, 3).await, Ok(Some(held.bytes().clone())));
    store.delete_held(&second).await.unwrap();
    assert_eq!(store.held_segment(&first.dataset, 3).await, Ok(None));
}

async fn the_catalog_keeps_the_last_check(store: &dyn Store) {
    assert!(store.catalog().await.unwrap().is_empty());
    let dataset = "listed".parse().unwrap();
    for time in [1, 2] {
        let check = CatalogEntry {
            id: manifest(V, 0, 0).id(),
            time: Timestamp(time),
            attempted: None,
            collector: None,
        };
        store.put_catalog_entry(&dataset, &check).await.unwrap();
        assert_eq!(store.catalog().await, Ok([(dataset.clone(), check)].into()));
    }
}

async fn subscribers_get_notices(store: &dyn Store) {
    let early = Notice::Published("early".parse().unwrap());
    assert_eq!(store.notify(&early).await, Ok(0));
    // In a Cluster it may still be on its way to the subscriber's server.
    let mut notices =
        store.subscribe().await.unwrap().filter(|notice| std::future::ready(*notice != early));
    for notice in [Notice::Published("news".parse().unwrap()), Notice::ReportRequest] {
        store.notify(&notice).await.unwrap();
        assert_eq!(timeout(Duration::from_secs(5), notices.next()).await, Ok(Some(notice)));
    }
}

async fn reports_replace_each_other(store: &dyn Store) {
    let report = |name: &str, address: &str| Report {
        name: name.into(),
        address: address.parse().ok(),
        ..Report::default()
    };
    let (a, b) = (report("a", "http://a.invalid"), report("b", ""));
    for report in [&b, &report("a", ""), &a] {
        store.put_report(report).await.unwrap();
    }
    sleep(Duration::from_millis(20)).await;
    let heard = store.reports().await.unwrap();
    assert!(heard.iter().all(|heard| heard.is_live() && heard.age >= Duration::from_millis(19)));
    assert_eq!(heard.iter().map(|heard| &heard.report).collect::<Vec<_>>(), [&a, &b]);
    store.delete_report("a").await.unwrap();
    assert_eq!(store.reports().await.unwrap().pop().map(|heard| heard.report), Some(b));
    assert_eq!(store.reports().await.unwrap().len(), 1);
}

async fn a_ledger_is_edited_by_its_holder_or_without_a_lease(store: &dyn Store) {
    let lease = leased(store, "ledger").await;
    let (name, stranger) = (&lease.dataset, Lease::new(lease.dataset.clone()));
    let set = |entry: &str| (entry.to_owned(), Some("1".to_owned()));
    store.write_entries(name, "part", Some(&lease), &[set("a"), set("b")]).await.unwrap();
    store.write_entries(name, "part", None, &[("a".into(), None), set("c")]).await.unwrap();
    assert_eq!(
        store.write_entries(name, "part", Some(&stranger), &[set("d")]).await,
        Err(Error::Fenced)
    );
    assert!(store.entries(name, "part").await.unwrap().keys().eq(["b", "c"]));
    assert!(store.entries(name, "other").await.unwrap().is_empty());
}
