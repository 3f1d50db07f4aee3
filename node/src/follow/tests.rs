//! Tests of a whole node that follows the embedded store, on a paused clock.

use std::sync::Arc;

use snapsync_common::{
    Services, Version,
    format::{Failure, SegmentKind},
    store::{EmbeddedStore, Lease, LeaseStore, NodeRegistry, TrimBounds, VersionStore, seed},
};
use tokio::time::sleep;

use crate::{
    ByteSize, Node, NodeConfig, NodeServices, Snapshot, Unserved,
    testing::{
        EncodedVersion, ITEMS, head, publish_delta, start_node, store_with, value_of, wait_until,
    },
};

const ONE: &str = r#"{"n":1}"#;
const TWO: &str = r#"{"n":2}"#;

/// Waits until the node serves exactly this version of [`ITEMS`], and returns it.
async fn wait_for_version(node: &Node, version: u64) -> Arc<Snapshot> {
    wait_until(|| served_version(node) == Ok(version)).await;
    node.snapshot(ITEMS).unwrap()
}

fn served_version(node: &Node) -> Result<u64, Unserved> {
    node.snapshot(ITEMS).map(|snapshot| snapshot.version().0)
}

fn failure(node: &Node) -> Option<Failure> {
    node.report().datasets.get(ITEMS)?.failure.clone()
}

async fn wait_for_failure(node: &Node) -> Failure {
    wait_until(|| failure(node).is_some()).await;
    failure(node).unwrap()
}

/// Lets the node poll several times. The clock is paused, so this takes no real time.
async fn let_polls_pass() {
    sleep(5 * NodeConfig::default().poll).await;
}

/// Returns a next version whose delta segment has other changes than its manifest describes.
async fn version_with_corrupt_delta(store: &EmbeddedStore) -> EncodedVersion {
    let parent = head(store).await;
    let wrong = EncodedVersion::delta(&parent, &[("wrong", Some(TWO))]);
    let right = EncodedVersion::delta(&parent, &[("a", Some(TWO))]);
    EncodedVersion { segments: wrong.segments, ..right }
}

#[tokio::test(start_paused = true)]
async fn a_starting_node_loads_a_snapshot_and_the_deltas_after_it() {
    let store = store_with(&[("a", ONE), ("b", ONE)]).await;
    publish_delta(&store, &[("a", Some(TWO))]).await;
    publish_delta(&store, &[("b", None)]).await;

    let node = start_node(&store, NodeConfig::default()).await;
    let snapshot = node.snapshot(ITEMS).unwrap();
    assert_eq!(snapshot.version(), Version(3));
    assert_eq!(value_of(&snapshot, "a").as_deref(), Some(TWO));
    assert_eq!(value_of(&snapshot, "b"), None);
}

#[tokio::test(start_paused = true)]
async fn a_running_node_needs_only_the_delta() {
    let store = store_with(&[("a", ONE)]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let next = EncodedVersion::delta(&head(&store).await, &[("b", Some(TWO))]);

    let lease = Lease::new(ITEMS.parse().unwrap());
    let without_snapshots = TrimBounds {
        oldest: Version(1),
        newest_delta: Version(2),
        newest_snapshot: Version(0),
        staged: None,
    };
    store.force_acquire(&lease).await.unwrap();
    store.trim(&lease, without_snapshots).await.unwrap();
    let snapshot_segments =
        store.count_segments(&lease.dataset, SegmentKind::Snapshot, Version(0)..=Version::MAX);
    assert_eq!(snapshot_segments.await, Ok(0));
    next.publish(&store).await;

    assert_eq!(wait_for_version(&node, 2).await.records(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_reader_keeps_its_version_and_the_pages_are_freed_after_it() {
    let store = store_with(&[("a", ONE)]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let old = node.snapshot(ITEMS).unwrap();
    seed(&*store, ITEMS, &[("a", TWO)], &[]).await.unwrap();

    let new = wait_for_version(&node, 2).await;
    assert_eq!(value_of(&new, "a").as_deref(), Some(TWO));
    assert_eq!(value_of(&old, "a").as_deref(), Some(ONE));
    assert_eq!(node.page_usage().0, 2);

    drop(old);
    wait_until(|| node.page_usage().0 == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_does_not_go_back_when_the_store_does() {
    let store = store_with(&[("a", ONE)]).await;
    let at_version_1 = store.dump();
    publish_delta(&store, &[("a", Some(TWO))]).await;
    let node = start_node(&store, NodeConfig::default()).await;

    store.restart(at_version_1);
    let_polls_pass().await;
    assert_eq!(served_version(&node), Ok(2));

    // The store reuses number 2 for other records. The node waits for a higher number.
    publish_delta(&store, &[("b", Some(ONE))]).await;
    let_polls_pass().await;
    assert_eq!(value_of(&node.snapshot(ITEMS).unwrap(), "a").as_deref(), Some(TWO));

    publish_delta(&store, &[("c", Some(ONE))]).await;
    assert_eq!(wait_for_version(&node, 3).await.stamp(), head(&store).await.id());
}

#[tokio::test(start_paused = true)]
async fn an_empty_store_leaves_the_node_ready_and_with_its_data() {
    let store = store_with(&[("a", ONE)]).await;
    let node = start_node(&store, NodeConfig::default()).await;

    store.flush();
    let_polls_pass().await;
    assert_eq!(served_version(&node), Ok(1));
    assert!(node.is_ready());
    assert_eq!(failure(&node), None);
}

#[tokio::test(start_paused = true)]
async fn a_corrupt_delta_is_reported_and_the_old_version_stays_until_a_good_one_comes() {
    let store = store_with(&[("a", ONE)]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    version_with_corrupt_delta(&store).await.publish(&store).await;

    let reported = wait_for_failure(&node).await;
    assert_eq!(reported.version, Version(2));
    assert!(reported.damaged);
    assert_eq!(served_version(&node), Ok(1));
    assert_eq!(node.page_usage().0, 1);

    seed(&*store, ITEMS, &[("a", TWO)], &[]).await.unwrap();
    wait_for_version(&node, 3).await;
    assert_eq!(failure(&node), None);
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_loaded_instead_of_a_corrupt_delta() {
    let store = store_with(&[("a", ONE)]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let mut next = version_with_corrupt_delta(&store).await;
    next.add_snapshot().await;
    next.publish(&store).await;

    assert_eq!(wait_for_version(&node, 2).await.stamp(), next.manifest.id());
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_deletes_the_dataset_until_it_is_published_again() {
    let store = store_with(&[("a", ONE)]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let mut tombstone = EncodedVersion::delta(&head(&store).await, &[("a", None)]);
    tombstone.manifest.controls.deleted = true;
    tombstone.publish(&store).await;

    wait_until(|| served_version(&node) == Err(Unserved::Deleted)).await;
    assert_eq!(node.next(ITEMS, Version(1)).await.err(), Some(Unserved::Deleted));

    seed(&*store, ITEMS, &[("a", TWO)], &[]).await.unwrap();
    wait_for_version(&node, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_version_over_the_memory_limit_is_refused_and_a_smaller_one_is_loaded() {
    let store = store_with(&[("a", ONE)]).await;
    let config = NodeConfig { max_memory: Some(ByteSize(2000)), ..NodeConfig::default() };
    let node = start_node(&store, config).await;
    let large = format!(r#"{{"text":"{}"}}"#, "x".repeat(2000));
    publish_delta(&store, &[("large", Some(&large))]).await;

    let reported = wait_for_failure(&node).await;
    assert!(reported.message.contains("--max-memory"), "{reported:?}");
    assert!(!reported.damaged);
    assert_eq!(served_version(&node), Ok(1));

    publish_delta(&store, &[("large", None), ("a", Some(TWO))]).await;
    wait_for_version(&node, 3).await;
}

#[tokio::test(start_paused = true)]
async fn indexes_count_against_the_memory_limit() {
    let values: Vec<_> = (0..400).collect();
    let record = format!(r#"{{"n":{values:?}}}"#);
    let store = store_with(&[("a", &record)]).await;
    let config = NodeConfig { max_memory: Some(ByteSize(6000)), ..NodeConfig::default() };
    let node = start_node(&store, config).await;
    seed(&*store, ITEMS, &[("a", &record)], &["n"]).await.unwrap();

    assert!(wait_for_failure(&node).await.message.contains("--max-memory"));
    assert_eq!(served_version(&node), Ok(1));
}

#[tokio::test(start_paused = true)]
async fn a_node_follows_only_its_configured_datasets_and_waits_for_all_of_them() {
    let store = store_with(&[("a", ONE)]).await;
    seed(&*store, "excluded", &[("a", ONE)], &[]).await.unwrap();
    let datasets = [ITEMS, "later"].map(|name| name.parse().unwrap()).into();
    let config = NodeConfig { datasets, ..NodeConfig::default() };
    let node = Node::new(config, Services::new(store.clone())).spawn();

    wait_for_version(&node, 1).await;
    let_polls_pass().await;
    assert_eq!(node.snapshot("excluded").err(), Some(Unserved::NotFollowed));
    assert_eq!(node.snapshot("later").err(), Some(Unserved::NotHeld));
    assert!(!node.is_ready());

    seed(&*store, "later", &[("a", ONE)], &[]).await.unwrap();
    wait_until(|| node.is_ready()).await;
}

#[tokio::test(start_paused = true)]
async fn a_node_starts_from_its_disk_cache_when_the_store_is_empty() {
    let root = tempfile::tempdir().unwrap();
    let config = NodeConfig { cache_dir: Some(root.path().into()), ..NodeConfig::default() };
    let store = store_with(&[("a", ONE)]).await;
    let first = start_node(&store, config.clone()).await;
    wait_until(|| root.path().join("snapsync/items.copy").exists()).await;
    first.stop().await;

    store.flush();
    let second = start_node(&store, config).await;
    assert_eq!(value_of(&second.snapshot(ITEMS).unwrap(), "a").as_deref(), Some(ONE));
}

#[tokio::test(start_paused = true)]
async fn a_node_reports_while_it_runs_and_keeps_its_data_after_it_stops() {
    let store = store_with(&[("a", ONE)]).await;
    let running = start_node(&store, NodeConfig::default()).await;
    let node = Node::clone(&running);
    let_polls_pass().await;
    let reports = store.reports().await.unwrap();
    assert_eq!(reports[0].report.datasets[ITEMS].serving, Some(head(&store).await.id()));

    running.stop().await;
    assert!(store.reports().await.unwrap().is_empty());
    assert!(!node.is_ready());
    assert_eq!(served_version(&node), Ok(1));
    assert_eq!(node.next(ITEMS, Version(1)).await.err(), Some(Unserved::Stopped));
}

#[tokio::test(start_paused = true)]
async fn a_node_runs_on_a_version_source_alone() {
    let store = store_with(&[("a", ONE)]).await;
    let node = Node::new(NodeConfig::default(), NodeServices::read_only(store.clone())).spawn();
    wait_until(|| node.is_ready()).await;
    publish_delta(&store, &[("a", Some(TWO))]).await;
    wait_for_version(&node, 2).await;

    assert!(store.reports().await.unwrap().is_empty());
    let error = node.join("points", "api-1").await.unwrap_err();
    assert!(error.to_string().contains("cannot take part in migrations"), "{error}");
    node.stop().await;
}
