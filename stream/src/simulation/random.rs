//! Random changes under random faults. The cluster checks every step, and the end result.
//!
//! To run other seeds: `SIMULATION_SEEDS=100..200 cargo test --workspace --lib simulation::random`.

use std::{ops::Range, panic::catch_unwind, time::Duration};

use fastrand::Rng;

use super::{
    cluster::Cluster,
    database::{BRANDS, Statement},
    faults::Faults,
};

const DEFAULT_SEEDS: Range<u64> = 0..6;
const STEPS_PER_SEED: usize = 800;
/// The ids of the rows. There are few, so that changes to one key often overlap.
const IDS: Range<u32> = 0..12;
const MAX_TRANSACTION_STATEMENTS: usize = 4;
/// In half of the runs, the dataset has this guard. The table is smaller about half of the time.
const MIN_RECORDS: usize = 7;
/// A leader and a standby.
const PROCESSES: usize = 2;

#[test]
fn no_change_is_lost_under_random_faults() {
    for seed in seeds() {
        let outcome = catch_unwind(|| run_seed(seed));
        let next = seed + 1;
        assert!(
            outcome.is_ok(),
            "seed {seed} failed: repeat it with SIMULATION_SEEDS={seed}..{next}"
        );
    }
}

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("SIMULATION_SEEDS") else { return DEFAULT_SEEDS };
    let (start, end) = range.split_once("..").expect("SIMULATION_SEEDS is a range, like 0..100");
    start.parse().unwrap()..end.parse().unwrap()
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn run_seed(seed: u64) {
    // The engine's backoffs take their jitter from the thread's generator.
    fastrand::seed(seed);
    let mut rng = Rng::with_seed(seed);
    let min_records = seed.is_multiple_of(2).then_some(MIN_RECORDS);
    let mut cluster = Cluster::new(&mut rng, min_records);
    cluster.commit(&IDS.map(Statement::Upsert).collect::<Vec<_>>());

    for _ in 0..STEPS_PER_SEED {
        act_at_random(&mut cluster, &mut rng);
        if min_records.is_some() && rng.u8(..100) == 0 {
            cluster.approve().await;
        }
        if cluster.processes.len() < PROCESSES {
            cluster.start_process();
        }
        cluster.step().await;
    }

    cluster.servers.mirror_injector.lock().faults = Faults::default();
    cluster.servers.dataset_injector.lock().faults = Faults::default();
    if min_records.is_some() {
        // The guard needs enough rows. The others show whether a held change was lost.
        cluster.commit(&(0..MIN_RECORDS as u32).map(Statement::Upsert).collect::<Vec<_>>());
    }
    // The processes that are running may all be shutting down.
    cluster.start_process();
    cluster.assert_converges().await;
}

/// Does at most one thing. The width of each range is its chance in a thousand.
fn act_at_random(cluster: &mut Cluster, rng: &mut Rng) {
    match rng.u32(..1000) {
        0..400 => cluster.commit(&random_transaction(rng)),
        400..420 => cluster.servers.mirror_injector.lock().faults = random_faults(rng),
        420..440 => cluster.servers.dataset_injector.lock().faults = random_faults(rng),
        440..443 => cluster.stop_leader(),
        443..445 => cluster.crash_leader(),
        445..448 => cluster.flush_store(),
        448..450 => cluster.servers.database.lock().purge_log(),
        450..480 => cluster.commit(&[Statement::RenameBrand(rng.u32(..BRANDS))]),
        480..490 => cluster.commit(&[Statement::AlterUnusedColumn]),
        _ => {}
    }
}

fn random_transaction(rng: &mut Rng) -> Vec<Statement> {
    let length = rng.usize(1..=MAX_TRANSACTION_STATEMENTS);
    (0..length).map(|_| random_statement(rng)).collect()
}

fn random_statement(rng: &mut Rng) -> Statement {
    let id = rng.u32(IDS);
    match rng.u8(..4) {
        0 => Statement::Delete(id),
        1 => Statement::ChangeKey { from: id, to: rng.u32(IDS) },
        _ => Statement::Upsert(id),
    }
}

fn random_faults(rng: &mut Rng) -> Faults {
    Faults {
        is_down: rng.u8(..8) == 0,
        error_rate: rng.choice([0.0, 0.1, 0.4]).unwrap(),
        max_delay: Duration::from_millis(rng.choice([0, 50, 400]).unwrap()),
    }
}
