//! Reads: in the process, and over HTTP with the server on one core and the client on another.

use std::{
    hint::black_box,
    process::Command,
    time::{Duration, Instant},
};

use redis::AsyncCommands;
use tokio::time::sleep;

use super::{
    Bench, life, plain,
    publishing::{Collector, DATASET},
    report::{
        Amount::{Count, Time},
        Side::{Baseline, Snapsync},
    },
    workload::{Shape, Workload, key},
};
use crate::harness::{Node, Process, Redis, Run, TestEnv};

const CONNECTIONS: usize = 64;
const BATCH: usize = 100;

pub(super) async fn measure(bench: &Bench) {
    let (env, mut workload) =
        (&bench.env, Workload::write(&bench.env, &Shape::Catalog(bench.records)));
    bench.empty_redis().await;
    let collector = Collector::new(env, &workload).await;
    in_process(bench, &workload).await;

    env.write("reads.lua", include_str!("reads.lua"));
    let pinned = |command| Node::of(Process::spawn(on_core(0, &command)));
    let (node, bare) = (
        pinned(env.command("node --listen 127.0.0.1:0")).await.ready().await,
        pinned(env.lab("rival axum")).await,
    );
    let (redis, mut rate) = (filled_redis(bench).await, 0.0);
    for _ in 0..bench.runs {
        let per_second = |rate| Count(rate, "a second");
        rate = wrk(bench, &node, CONNECTIONS, "single").await.0;
        let (constant, batches) = (
            wrk(bench, &bare, CONNECTIONS, "single").await.0,
            wrk(bench, &node, CONNECTIONS, "batch").await.0,
        );
        bench.report.pair(
            "Reads on one core: bare axum, and HTTP",
            per_second(constant),
            per_second(rate),
        );
        bench.report.pair(
            "Reads on one core: Redis GET, and HTTP",
            per_second(redis_rate(bench, &redis, 1).await),
            per_second(rate),
        );
        let routed = wrk(bench, &node, CONNECTIONS, "routed").await.0;
        bench.report.pair(
            "Reads on one core: bare axum, and HTTP with `min_version`",
            per_second(constant),
            per_second(routed),
        );
        let measure = format!("Reads of {BATCH} keys: Redis MGET, and HTTP");
        bench.report.pair(
            &measure,
            per_second(redis_rate(bench, &redis, BATCH).await),
            per_second(batches),
        );
    }
    drop((redis, bare, collector));
    under_changes(bench, &mut workload, &node, rate).await;
}

async fn in_process(bench: &Bench, workload: &Workload) {
    let (url, records) = (&bench.env.url, plain::Records::builder().build());
    plain::publish(url, &workload.path, 1).await;
    plain::pull(url, &records).await;
    records.run_pending_tasks();
    let node = snapsync_node::Node::connect(url).unwrap();
    node.ready().await;
    let keys: Vec<_> = (0..bench.records).map(|_| key(fastrand::usize(..bench.records))).collect();
    // Each read looks at its record's last byte, so that neither side gets by on a pointer.
    let time = |read: &dyn Fn(&str) -> u8| {
        let started = Instant::now();
        assert!(keys.iter().all(|key| black_box(read(key)) == b'}'));
        Count(started.elapsed().as_nanos() as f64 / keys.len() as f64, "ns")
    };
    for _ in 0..bench.runs {
        let plain = time(&|key| *records.get(key).unwrap().last().unwrap());
        let ours = time(&|key| {
            *node.snapshot(DATASET).unwrap().get(key).unwrap().to_vec().last().unwrap()
        });
        bench.report.pair("In-process read, random key", plain, ours);
    }
    node.stop().await;
    bench.env.redis.tell("DEL plain:records").await;
}

/// The changes are published ahead, in another Redis, so that collecting takes no core from the reads.
async fn under_changes(bench: &Bench, workload: &mut Workload, node: &Node, full_rate: f64) {
    const MEASURE: &str = "HTTP p99 at half load: no changes, and 1% each second";
    let (stage, seconds) = (bench.env.beside(Redis::start("").await), bench.scaled(5));
    let (mut from, mut to) =
        (stage.redis.connect().await.unwrap(), bench.env.redis.connect().await.unwrap());
    let mut collector = Collector::new(&stage, workload).await;
    let mut relay = async |version: u64| {
        for part in ["snapshots", "deltas", "versions"] {
            let key = format!("snapsync:{{{DATASET}}}:{part}");
            for member in
                from.zrangebyscore::<_, _, _, Vec<Vec<u8>>>(&key, version, version).await.unwrap()
            {
                let () = to.zadd(&key, member, version).await.unwrap();
            }
        }
        let () = to.publish("snapsync:notices:0", format!("published {DATASET}")).await.unwrap();
        life::served(&node.process, version).await;
    };
    relay(stage.json("status").await["datasets"][DATASET]["version"].as_u64().unwrap()).await;

    // wrk has no rate, only a pause after each request, so the number of connections sets the load.
    let per_connection = wrk(bench, node, CONNECTIONS, "paced").await.0 / CONNECTIONS as f64;
    let connections = (full_rate / 2.0 / per_connection).ceil() as usize;
    for _ in 0..bench.runs {
        let mut versions = Vec::new();
        for _ in 0..seconds {
            workload.change_some();
            versions.push(collector.publish().await.0);
        }
        let (rate, quiet) = wrk(bench, node, connections, "paced").await;
        let changes = async {
            for version in versions {
                sleep(Duration::from_millis(500)).await;
                tokio::join!(relay(version), sleep(Duration::from_millis(500)));
            }
        };
        let ((_, busy), ()) = tokio::join!(wrk(bench, node, connections, "paced"), changes);
        bench.report.add(MEASURE, Baseline, Time(quiet));
        bench.report.add(MEASURE, Snapsync, Time(busy));
        bench.report.pair(
            "Full load, and that half load",
            Count(full_rate, "a second"),
            Count(rate, "a second"),
        );
    }
}

/// Requests a second, and their p99.
async fn wrk(bench: &Bench, node: &Node, connections: usize, mode: &str) -> (f64, Duration) {
    let mut wrk = Command::new("wrk");
    let args = format!(
        "-t1 -c{connections} -d{} -s reads.lua {} -- {mode} {} {BATCH}",
        bench.scaled(5),
        node.url,
        bench.records
    );
    wrk.args(args.split(' ')).current_dir(bench.env.path(""));
    let output = Run::of(on_core(1, &wrk)).await.ok().stdout;
    let [rate, micros, errors] = serde_json::from_str(output.lines().last().unwrap()).unwrap();
    assert_eq!(errors, 0.0, "{output}");
    (rate, Duration::from_secs_f64(micros / 1e6))
}

/// A Redis on the server's core, with one string per record.
async fn filled_redis(bench: &Bench) -> Redis {
    let redis = Redis::start("").await;
    let (mut connection, numbers) =
        (redis.connect().await.unwrap(), (0..bench.records).collect::<Vec<_>>());
    for chunk in numbers.chunks(1000) {
        let pairs: Vec<_> =
            chunk.iter().map(|number| (format!("key:{number:012}"), &[b'0'; 192][..])).collect();
        let () = connection.mset(&pairs).await.unwrap();
    }
    let mut pin = Command::new("taskset");
    pin.args(["-apc", "0", &redis.info("process_id").await.to_string()]);
    Run::of(pin).await.ok();
    redis
}

async fn redis_rate(bench: &Bench, redis: &Redis, keys: usize) -> f64 {
    let (mut client, requests) =
        (Command::new("redis-benchmark"), bench.scaled(400_000) / keys.isqrt());
    let args = format!(
        "-h 127.0.0.1 -p {} -c {CONNECTIONS} -n {requests} -r {} --csv",
        redis.port, bench.records
    );
    client
        .args(args.split(' '))
        .arg(if keys == 1 { "GET" } else { "MGET" })
        .args(vec!["key:__rand_int__"; keys]);
    let output = Run::of(on_core(1, &client)).await.ok().stdout;
    output.lines().last().unwrap().split('"').nth(3).unwrap().parse().unwrap()
}

/// The same command, confined to one core from its start, so that it sizes its threads for one.
fn on_core(core: u8, command: &Command) -> Command {
    let mut pinned = Command::new("taskset");
    let name = if TestEnv::is_snapsync(command) { "snapsync" } else { "$0" };
    pinned.args([
        "-c",
        &core.to_string(),
        "bash",
        "-c",
        &format!("exec -a \"{name}\" \"$0\" \"$@\""),
    ]);
    pinned
        .arg(command.get_program())
        .args(command.get_args())
        .current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
    pinned.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    pinned
}
