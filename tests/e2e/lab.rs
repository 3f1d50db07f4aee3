//! Short runs of the `lab` program's long jobs, which only show that those jobs work.

use snapsync_tests::{
    harness::{CommandOutput, TestEnv},
    simulation,
};

use crate::support::LAB;

#[tokio::test]
async fn the_benchmark_measures_snapsync_and_the_baseline() {
    let env = TestEnv::start(LAB).await;
    let report = CommandOutput::capture(env.lab_command("bench --records 2000 --runs 1 --json"))
        .await
        .succeeds()
        .json();
    let rows = report.as_array().unwrap();
    assert!(rows.len() >= 65);
    for row in rows {
        let is_measured = |side: &str| row[side][0].as_f64().is_some_and(|value| value >= 0.0);
        let has_baseline = !row["measure"].to_string().contains("datasets of");
        assert!(is_measured("snapsync"), "{row}");
        assert_eq!(is_measured("baseline"), has_baseline, "{row}");
    }
}

#[test]
fn the_simulation_is_deterministic_and_finds_no_violation() {
    let result = simulation::run(&simulation::Options { from: 0, seeds: 200 });
    let versions = result.unwrap_or_else(|violation| panic!("{violation}"));
    assert!(versions > 1000);
    for seed in 0..40 {
        let trace = simulation::run_seed(seed);
        assert_eq!(trace, simulation::run_seed(seed), "the seed {seed} decides everything");
    }
}

#[tokio::test]
async fn a_short_soak_finds_no_failed_read() {
    let env = TestEnv::start(LAB).await;
    let output = CommandOutput::capture(env.lab_command("soak --time 8s --clients go,python"))
        .await
        .succeeds();
    assert!(output.stdout.contains("converged"));
}
