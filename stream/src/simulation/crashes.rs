//! Repeats each long job, with a crash of the leader after one more step each time.

use std::time::Duration;

use super::{
    cluster::Cluster,
    database::Statement::{AlterUnusedColumn, Delete, RenameBrand, Upsert},
    process::{ALIAS, FIRST_INDEX, SEARCH_ROUTE},
    scenarios::{SCANS_PER_SYNC, scans},
};
use crate::state::ReindexState;

const ROWS: usize = 100;
/// What a crash may cost each route: the keys in flight, and those since the last checkpoint.
const MAX_ROWS_FETCHED_AGAIN: usize = 30;

fn cluster_with_rows() -> Cluster {
    let mut cluster = Cluster::new(&mut fastrand::Rng::with_seed(0), None);
    cluster.commit(&(0..ROWS as u32).map(Upsert).collect::<Vec<_>>());
    cluster.start_process();
    cluster
}

async fn backfilled_cluster() -> Cluster {
    let mut cluster = cluster_with_rows();
    cluster.assert_converges().await;
    cluster
}

async fn crash_after(cluster: &mut Cluster, steps: usize) {
    for _ in 0..steps {
        cluster.step().await;
    }
    cluster.processes.clear();
    cluster.start_process();
}

fn fetched_rows(cluster: &Cluster) -> usize {
    cluster.servers.database.lock().fetched_rows
}

#[tokio::test(start_paused = true)]
async fn a_backfill_goes_on_after_a_crash_and_gets_the_changes_to_the_rows_that_it_has_passed() {
    for steps in 1..24 {
        let mut cluster = cluster_with_rows();
        crash_after(&mut cluster, steps).await;
        cluster.commit(&[Delete(0), Upsert(1)]);
        cluster.assert_converges().await;
        // Only the dataset may start again.
        let limit = 2 * (ROWS + MAX_ROWS_FETCHED_AGAIN) + 2 * ROWS;
        assert!(fetched_rows(&cluster) <= limit, "{} after {steps} steps", fetched_rows(&cluster));
    }
}

#[tokio::test(start_paused = true)]
async fn a_fan_out_goes_on_after_a_crash_without_a_resync() {
    for steps in 0..16 {
        let mut cluster = backfilled_cluster().await;
        let fetched_before = fetched_rows(&cluster);
        cluster.commit(&[RenameBrand(0)]);
        crash_after(&mut cluster, steps).await;
        cluster.assert_converges().await;
        let fetched = fetched_rows(&cluster) - fetched_before;
        assert!(fetched <= ROWS / 2 + MAX_ROWS_FETCHED_AGAIN, "{fetched} after {steps} steps");
        assert_eq!(scans(&cluster), SCANS_PER_SYNC);
    }
}

#[tokio::test(start_paused = true)]
async fn a_row_that_changes_again_during_its_fan_out_reaches_all_its_documents() {
    for steps in 0..12 {
        let mut cluster = backfilled_cluster().await;
        cluster.commit(&[RenameBrand(0)]);
        cluster.run_for(Duration::from_millis(200)).await;
        cluster.commit(&[RenameBrand(0), RenameBrand(1)]);
        crash_after(&mut cluster, steps).await;
        cluster.assert_converges().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_to_an_unused_column_causes_no_resync_wherever_a_crash_falls() {
    for steps in 0..8 {
        let mut cluster = backfilled_cluster().await;
        for statement in [Upsert(1), AlterUnusedColumn, Delete(2), Upsert(3), AlterUnusedColumn] {
            cluster.commit(&[statement]);
        }
        crash_after(&mut cluster, steps).await;
        cluster.commit(&[Upsert(4)]);
        cluster.assert_converges().await;
        assert_eq!(scans(&cluster), SCANS_PER_SYNC, "after {steps} steps");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reindex_keeps_both_indexes_current_and_hands_over_without_a_resync() {
    for steps in 0..32 {
        let mut cluster = backfilled_cluster().await;
        let reindex = ReindexState {
            alias: ALIAS.into(),
            from: FIRST_INDEX.into(),
            into: "items_2".into(),
            route: "second".parse().unwrap(),
            has_moved: false,
        };
        let store = cluster.stream_store.clone();
        let save = |state| store.write(None, [(SEARCH_ROUTE.into(), Some(state))]);
        save(reindex.clone()).await.unwrap();
        crash_after(&mut cluster, steps).await;
        cluster.commit(&[Delete(0), RenameBrand(1)]);
        let is_filled = |cluster: &Cluster| cluster.saved_offset("second").is_some();
        cluster.run_until("the new index is filled", is_filled).await;
        cluster.assert_converges().await;
        let scans_before = scans(&cluster);

        *cluster.servers.aliased_index.lock() = reindex.into.clone();
        cluster.commit(&[Delete(1), RenameBrand(0)]);
        save(ReindexState { has_moved: true, ..reindex }).await.unwrap();
        crash_after(&mut cluster, steps / 3).await;
        cluster.commit(&[Upsert(2)]);
        cluster.assert_converges().await;
        assert_eq!(scans(&cluster), scans_before, "after {steps} steps");
        assert_eq!(cluster.saved_offset("second"), None);
    }
}
