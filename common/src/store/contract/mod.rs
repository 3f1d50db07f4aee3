//! The tests that every [`Store`] must pass, with one file for each trait. A failure is a panic.
//!
//! - `version_source`: reading segments and the catalog, and receiving notices.
//! - `lease_store`: acquiring, renewing and releasing leases.
//! - `version_store`: committing and trimming versions, and held collections.
//! - `node_registry`: the nodes' reports, and the uptime.
//! - `state_store`: state tables.
#![expect(clippy::unwrap_used, reason = "a test suite, public so that it can run on real servers")]

mod lease_store;
mod node_registry;
mod state_store;
mod version_source;
mod version_store;

use super::{Lease, LeaseStore, Store};
use crate::{
    Version,
    format::{Manifest, Segment, SegmentKind, SegmentStats},
};

/// The version that the tests start from. It is so high that a score which is printed with only 14
/// digits, as Lua does, would be wrong.
const BASE: u64 = Version::MAX.0 - 1000;

/// Runs all tests on an empty store. It takes a little longer than [`Lease::TTL`].
pub async fn run(store: &dyn Store) {
    let slow_tests = async {
        lease_store::a_lease_expires_unless_it_is_renewed(store).await;
        node_registry::uptime_includes_the_wait_for_a_lease_to_expire(store).await;
    };
    let fast_tests = async {
        lease_store::a_lease_has_one_holder_until_it_is_released(store).await;
        version_store::only_the_lease_holder_can_write(store).await;
        version_store::a_commit_needs_its_parent_and_its_segments(store).await;
        version_store::a_trim_removes_old_versions_and_uncommitted_segments(store).await;
        version_store::only_the_current_lease_holder_can_change_held_data(store).await;
        version_source::segments_are_returned_by_position(store).await;
        version_source::the_catalog_has_the_last_entry_of_each_dataset(store).await;
        version_source::subscribers_receive_notices(store).await;
        state_store::entries_are_written_by_the_lease_holder_or_without_a_lease(store).await;
        node_registry::a_report_replaces_the_last_one_of_its_node(store).await;
    };
    tokio::join!(slow_tests, fast_tests);
}

async fn acquire_lease(store: &dyn LeaseStore, dataset: &str) -> Lease {
    let lease = Lease::new(dataset.parse().unwrap());
    assert!(store.acquire(&lease).await.unwrap());
    lease
}

/// Returns a segment whose body gets shorter as its position rises, so that sorting by length would
/// give the wrong order.
fn segment(kind: SegmentKind, version: u64, position: u32) -> Segment {
    let body = vec![position as u8; 300 - position as usize];
    Segment::encode(kind, Version(version), position, &body).unwrap()
}

fn manifest(version: u64, delta_segments: u32, snapshot_segments: u32) -> Manifest {
    let stats = |segments| (segments > 0).then_some(SegmentStats { segments, bytes: 1 });
    Manifest {
        version: Version(version),
        delta: stats(delta_segments),
        snapshot: stats(snapshot_segments),
        ..Manifest::default()
    }
}
