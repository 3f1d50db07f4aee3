//! One short test for each guarantee of the engine.

use std::time::Duration;

use super::{
    cluster::Cluster,
    database::{
        Statement::{ChangeKey, Delete, Upsert},
        key_of,
    },
    process::{DATASET_ROUTE, MIRROR_ROUTE, Process},
};

/// A backfill or a resync of all routes scans the table once for each.
pub(super) const SCANS_PER_SYNC: usize = 3;

/// Returns a cluster whose only process has backfilled the rows 1, 2 and 3.
async fn backfilled_cluster() -> Cluster {
    backfilled_cluster_with_guard(None).await
}

async fn backfilled_cluster_with_guard(min_records: Option<usize>) -> Cluster {
    let mut cluster = Cluster::new(&mut fastrand::Rng::with_seed(0), min_records);
    cluster.commit(&[Upsert(1), Upsert(2), Upsert(3)]);
    cluster.start_process();
    cluster.assert_converges().await;
    cluster
}

/// Commits an update, a delete, a change of key and an insert.
fn change_every_row(cluster: &Cluster) {
    cluster.commit(&[Upsert(1), Delete(2)]);
    cluster.commit(&[ChangeKey { from: 3, to: 4 }, Upsert(5)]);
}

async fn shut_down(cluster: &mut Cluster) {
    cluster.stop_leader();
    cluster.run_until("the process has exited", |cluster| cluster.processes.is_empty()).await;
}

pub(super) fn scans(cluster: &Cluster) -> usize {
    cluster.servers.database.lock().scans
}

#[tokio::test(start_paused = true)]
async fn a_backfill_and_then_live_changes_reach_the_targets() {
    let mut cluster = backfilled_cluster().await;
    assert_eq!(cluster.servers.mirror.rows.lock().len(), 3);

    change_every_row(&cluster);
    cluster.assert_converges().await;
    assert_eq!(scans(&cluster), SCANS_PER_SYNC);
}

#[tokio::test(start_paused = true)]
async fn a_restart_resumes_from_the_checkpoint_without_a_second_backfill() {
    let mut cluster = backfilled_cluster().await;
    shut_down(&mut cluster).await;
    change_every_row(&cluster);

    cluster.start_process();
    cluster.assert_converges().await;
    assert_eq!(scans(&cluster), SCANS_PER_SYNC);
}

#[tokio::test(start_paused = true)]
async fn a_failing_target_loses_nothing_and_does_not_move_its_checkpoint() {
    let mut cluster = backfilled_cluster().await;
    let offset_before = cluster.saved_offset(MIRROR_ROUTE);

    cluster.servers.mirror_injector.lock().faults.is_down = true;
    // With one change, nothing but the failed write can keep the checkpoint back.
    cluster.commit(&[Upsert(1)]);
    cluster.run_for(Duration::from_secs(30)).await;
    assert_eq!(cluster.saved_offset(MIRROR_ROUTE), offset_before);
    assert!(cluster.saved_offset(DATASET_ROUTE) > offset_before, "the other route continues");

    cluster.servers.mirror_injector.lock().faults.is_down = false;
    cluster.assert_converges().await;
    assert_eq!(scans(&cluster), SCANS_PER_SYNC);
}

#[tokio::test(start_paused = true)]
async fn a_permanently_refused_key_is_parked_and_blocks_nothing() {
    let mut cluster = backfilled_cluster().await;
    cluster.servers.mirror.refused_keys.lock().insert(key_of(9));

    cluster.commit(&[Upsert(9)]);
    change_every_row(&cluster);
    cluster.run_until_caught_up().await;

    assert_eq!(cluster.parked_keys(MIRROR_ROUTE), ["9"]);
    let mut other_rows = cluster.servers.database.lock().rows.clone();
    other_rows.remove("9");
    assert_eq!(*cluster.servers.mirror.rows.lock(), other_rows);
}

#[tokio::test(start_paused = true)]
async fn a_purged_log_leads_to_a_resync() {
    let mut cluster = backfilled_cluster().await;
    shut_down(&mut cluster).await;
    change_every_row(&cluster);
    cluster.servers.database.lock().purge_log();

    cluster.start_process();
    cluster.assert_converges().await;
    assert_eq!(scans(&cluster), 2 * SCANS_PER_SYNC);
}

#[tokio::test(start_paused = true)]
async fn a_standby_takes_over_when_the_leader_crashes() {
    let mut cluster = backfilled_cluster().await;
    cluster.start_process();
    cluster.run_for(Duration::from_secs(30)).await;
    let leads: Vec<bool> = cluster.processes.iter().map(Process::is_leader).collect();
    assert_eq!(leads, [true, false]);

    cluster.crash_leader();
    change_every_row(&cluster);
    cluster.assert_converges().await;
    assert_eq!(scans(&cluster), SCANS_PER_SYNC);
}

/// Returns a cluster in which the dataset route has held the delete of two of its three rows.
async fn cluster_with_held_deletes() -> Cluster {
    let mut cluster = backfilled_cluster_with_guard(Some(2)).await;
    cluster.commit(&[Delete(1), Delete(2)]);
    cluster.run_for(Duration::from_secs(30)).await;
    assert_eq!(cluster.published_rows().len(), 3);
    assert_eq!(cluster.servers.mirror.rows.lock().len(), 1, "the other route continues");
    cluster
}

#[tokio::test(start_paused = true)]
async fn a_held_route_catches_up_when_the_table_is_good_again_even_after_a_crash() {
    let mut cluster = cluster_with_held_deletes().await;
    cluster.crash_leader();
    cluster.start_process();
    cluster.run_for(Duration::from_secs(30)).await;

    cluster.commit(&[Upsert(4)]);
    cluster.assert_converges().await;
    assert!(!cluster.approve().await, "nothing is held any more");
    assert_eq!(scans(&cluster), SCANS_PER_SYNC);
}

#[tokio::test(start_paused = true)]
async fn a_route_goes_on_from_an_approved_version_without_a_resync() {
    let mut cluster = cluster_with_held_deletes().await;
    assert!(cluster.approve().await);
    cluster.assert_converges().await;

    cluster.commit(&[Upsert(4)]);
    cluster.assert_converges().await;
    assert_eq!(scans(&cluster), SCANS_PER_SYNC);
}
