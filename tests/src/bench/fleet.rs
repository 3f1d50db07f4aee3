//! Many nodes, and many datasets.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;

use super::{
    Bench,
    changes::percentile,
    life, plain,
    publishing::Collector,
    report::{
        Amount::{Bytes, Count, Time},
        Side::{
            Baseline, Snapsync, {self},
        },
    },
    workload::{Shape, Workload},
};
use crate::harness::Process;

const NODES: usize = 20;

pub(super) async fn measure(bench: &Bench) {
    let env = &bench.env;
    let mut workload = Workload::write(env, &Shape::Catalog(bench.records / 10));
    bench.empty_redis().await;
    plain::publish(&env.url, &workload.path, 1).await;
    let (nodes, mut delays) =
        ((0..NODES).map(|_| life::plain_node(env)).collect::<Vec<_>>(), Vec::new());
    slowest(&nodes, 1).await;
    for version in (2..).take(bench.runs) {
        workload.change_some();
        let committed = plain::publish(&env.url, &workload.path, version).await;
        delays.push(slowest(&nodes, version).await - committed);
    }
    note_delays(bench, Baseline, delays);
    drop(nodes);

    let (mut collector, mut delays) = (Collector::new(env, &workload).await, Vec::new());
    let nodes = join_all((0..NODES).map(async |_| env.node("").await.ready().await.process)).await;
    for _ in 0..bench.scaled(100) {
        workload.change_some();
        let (version, committed) = collector.publish().await;
        delays.push(slowest(&nodes, version).await - committed);
    }
    note_delays(bench, Snapsync, delays);
    drop(nodes);
    many_datasets(bench).await;
}

async fn slowest(nodes: &[Process], version: u64) -> Instant {
    join_all(nodes.iter().map(|node| life::served(node, version))).await.into_iter().max().unwrap()
}

fn note_delays(bench: &Bench, side: Side, mut delays: Vec<Duration>) {
    for percent in [50, 99] {
        let measure = format!(
            "A tenth of the records: commit to served on the slowest of {NODES} nodes, p{percent}"
        );
        bench.report.add(&measure, side, Time(percentile(&mut delays, percent)));
    }
}

async fn many_datasets(bench: &Bench) {
    let (env, datasets) = (&bench.env, bench.scaled(1000));
    let note = |measure: &str, amount| {
        bench.report.add(
            &format!("{datasets} datasets of 100 records: {measure}"),
            Snapsync,
            amount,
        )
    };
    Workload::write(env, &Shape::Catalog(100));
    let section =
        |number| format!("[datasets.d{number}]\nsource.file = 'data.jsonl'\nkey = 'id'\n");
    env.write("many.toml", (0..datasets).map(section).collect::<String>());
    bench.empty_redis().await;
    note("publish all", Time(life::timed(env.command("collector -c many.toml --once")).await));

    let (started, node) = (Instant::now(), env.node("").await.ready().await);
    note("node start to ready", Time(started.elapsed()));
    note("node memory", Bytes(node.process.memory_at_rest().await));
    sleep(Duration::from_millis(bench.scaled(2000) as u64)).await;
    let used = async || {
        (Instant::now(), node.process.cpu_time(), env.redis.info("total_commands_processed").await)
    };
    let before = used().await;
    sleep(Duration::from_millis(bench.scaled(10_000).max(2000) as u64)).await;
    let after = used().await;
    let seconds = (after.0 - before.0).as_secs_f64();
    note("an idle node's CPU time each second", Time((after.1 - before.1).div_f64(seconds)));
    note("its Redis commands", Count((after.2 - before.2) as f64 / seconds, "a second"));
}
