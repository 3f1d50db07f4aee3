//! The long runs, at a size that only shows that they work.

use snapsync_tests::{
    harness::{Run, TestEnv},
    simulation,
};

use crate::LAB;

#[tokio::test]
async fn the_benchmark_measures_both_sides() {
    let env = TestEnv::start(LAB).await;
    let rows = Run::of(env.lab("bench --records 2000 --runs 1 --json")).await.ok().json();
    assert!(rows.as_array().unwrap().len() >= 40);
    for row in rows.as_array().unwrap() {
        let is_measured = |side: &str| row[side][0].as_f64().is_some_and(|value| value >= 0.0);
        let has_baseline = !row["measure"].to_string().contains("datasets of");
        assert!(is_measured("baseline") == has_baseline && is_measured("snapsync"), "{row}");
    }
}

#[test]
fn the_promises_hold_in_simulation() {
    let versions = simulation::run(&simulation::Options { from: 0, seeds: 200 });
    assert!(versions.unwrap_or_else(|breach| panic!("{breach}")) > 1000);
    assert_eq!(simulation::play(7), simulation::play(7), "a seed fixes everything");
}

#[tokio::test]
async fn a_short_soak_finds_no_failed_read() {
    let env = TestEnv::start(LAB).await;
    assert!(Run::of(env.lab("soak --time 8s")).await.ok().stdout.contains("converged"));
}
