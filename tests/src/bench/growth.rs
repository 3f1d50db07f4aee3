//! How snapsync's own costs grow: with time, with indexes and with the number of records.

use super::{
    Bench,
    life::{
        FIRST_PUBLISH, MEMORY, ONE_RECORD, REPUBLISH, SERVED, START, {self},
    },
    publishing::{Collector, DATASET},
    report::{
        Amount::Bytes,
        Side::{
            Baseline, Snapsync, {self},
        },
    },
    workload::{FILE, Shape, Workload},
};

pub(super) async fn memory(bench: &Bench) {
    let (env, report) = (&bench.env, &bench.report);
    let mut workload = Workload::write(env, &Shape::Catalog(bench.records));
    bench.empty_redis().await;
    let mut collector = Collector::new(env, &workload).await;
    let node = env.node("--name one --advertise http://127.0.0.1:0").await.ready().await;
    let raw = Bytes(workload.bytes());
    report.pair("Raw size, and node memory", raw, Bytes(node.process.memory_at_rest().await));

    // With Redis empty and no way to the node, a fresh publisher can only write a snapshot.
    workload.change_some();
    let (steady, _since_the_start) =
        (node.process.memory_at_rest().await, node.process.peak_memory());
    bench.empty_redis().await;
    env.run(&format!("publish {DATASET} {FILE} --key id --wait")).await.ok();
    report.pair(
        "Node memory, and its peak as a snapshot with 1% changed loads",
        Bytes(steady),
        Bytes(node.process.peak_memory()),
    );

    drop(node);
    let node = env.node("--name one").await.ready().await;
    for _ in 0..bench.scaled(100) {
        workload.change_some();
        life::served(&node.process, collector.publish().await.0).await;
    }
    report.pair(
        &format!("Raw size, and node memory after {} deltas of 1%", bench.scaled(100)),
        raw,
        Bytes(node.process.memory_at_rest().await),
    );
    drop((node, collector));

    for (side, flags) in [(Baseline, ""), (Snapsync, "--index category --unique id")] {
        variant(
            bench,
            "No index, and two: ",
            side,
            bench.records,
            flags,
            &[FIRST_PUBLISH, START, MEMORY, REPUBLISH, SERVED],
        )
        .await;
    }
}

pub(super) async fn scale(bench: &Bench) {
    for (side, records) in [(Baseline, bench.records), (Snapsync, 10 * bench.records)] {
        let measures = [FIRST_PUBLISH, START, MEMORY, REPUBLISH, SERVED, ONE_RECORD];
        variant(bench, "The records, and ten times as many: ", side, records, "", &measures).await;
    }
}

/// Puts snapsync itself on one side of the table.
async fn variant(
    bench: &Bench,
    label: &str,
    side: Side,
    records: usize,
    flags: &str,
    measures: &[&str],
) {
    let note = |measure: &str, amount| {
        if measures.contains(&measure) {
            bench.report.add(&format!("{label}{measure}"), side, amount);
        }
    };
    life::snapsync(bench, Workload::write(&bench.env, &Shape::Catalog(records)), flags, &note)
        .await;
}
