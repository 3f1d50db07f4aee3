//! The life of one dataset: first publish, node start, and changes of 1%.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::{
    Bench, plain,
    publishing::{Collector, DATASET},
    report::{
        Amount::{
            Bytes, Time, {self},
        },
        Side::{Baseline, Snapsync},
    },
    workload::{FILE, Shape, Workload},
};
use crate::harness::{Node, Process, Run, TestEnv};

pub(super) const FIRST_PUBLISH: &str = "First publish, file to commit";
const REDIS_MEMORY: &str = "Redis memory, one snapshot";
pub(super) const START: &str = "Node start to ready";
pub(super) const MEMORY: &str = "Node resident memory";
pub(super) const REPUBLISH: &str = "Republish with 1% changed, collector running";
pub(super) const SERVED: &str = "1% change, commit to served";
const PULLED: &str = "Bytes that Redis sends for it";
const ONE_SHOT: &str = "Publish of a 1% change from a fresh process";
pub(super) const ONE_RECORD: &str = "One changed record, commit to served";

/// Takes the samples of one side.
pub(super) type Note<'a> = &'a dyn Fn(&str, Amount);

pub(super) async fn compare(bench: &Bench, label: &str, shape: &Shape) {
    let note = |side| {
        move |measure: &str, amount| {
            let is_shown = [FIRST_PUBLISH, START, MEMORY, REPUBLISH, SERVED].contains(&measure);
            if measure != ONE_RECORD && (label.is_empty() || is_shown) {
                bench.report.add(&format!("{label}{measure}"), side, amount);
            }
        }
    };
    plain_method(bench, Workload::write(&bench.env, shape), &note(Baseline)).await;
    snapsync(bench, Workload::write(&bench.env, shape), "", &note(Snapsync)).await;
}

async fn plain_method(bench: &Bench, mut workload: Workload, note: Note<'_>) {
    let env = &bench.env;
    let publish = |version| timed(env.lab(&format!("rival publish {} {FILE} {version}", env.url)));
    for _ in 0..bench.runs {
        let empty = bench.empty_redis().await;
        note(FIRST_PUBLISH, Time(publish(1).await));
        note(REDIS_MEMORY, Bytes(env.redis.info("used_memory").await.saturating_sub(empty)));
    }
    for _ in 0..bench.runs {
        let (started, node) = (Instant::now(), plain_node(env));
        note(START, Time(node.says("serving").await.0 - started));
        note(MEMORY, Bytes(node.memory_at_rest().await));
    }

    let (node, mut versions) = (plain_node(env), 2..);
    node.says("serving").await;
    for version in versions.by_ref().take(bench.runs) {
        workload.change_some();
        let (before, started) = (sent(env).await, Instant::now());
        let committed = plain::publish(&env.url, &workload.path, version).await;
        note(REPUBLISH, Time(committed - started));
        note(SERVED, Time(served(&node, version).await - committed));
        note(PULLED, Bytes(sent(env).await - before));
    }
    drop(node);
    for version in versions.take(bench.runs) {
        workload.change_some();
        note(ONE_SHOT, Time(publish(version).await));
    }
}

/// `flags` go to `publish`.
pub(super) async fn snapsync(bench: &Bench, mut workload: Workload, flags: &str, note: Note<'_>) {
    let env = &bench.env;
    let publish = || timed(env.command(&format!("publish {DATASET} {FILE} --key id {flags}")));
    for _ in 0..bench.runs {
        let empty = bench.empty_redis().await;
        note(FIRST_PUBLISH, Time(publish().await));
        note(REDIS_MEMORY, Bytes(env.redis.info("used_memory").await.saturating_sub(empty)));
    }
    for _ in 0..bench.runs {
        let (started, node) = (Instant::now(), env.node("--name one").await);
        note(START, Time(node.process.says("serving").await.0 - started));
        note(MEMORY, Bytes(node.ready().await.process.memory_at_rest().await));
    }

    let (node, mut collector) =
        (env.node("--name one").await.ready().await, Collector::new(env, &workload).await);
    for _ in 0..bench.runs {
        let changed = workload.change_some();
        let (before, started) = (sent(env).await, Instant::now());
        let (version, committed) = collector.publish().await;
        note(REPUBLISH, Time(committed - started));
        note(SERVED, Time(served(&node.process, version).await - committed));
        note(PULLED, Bytes(sent(env).await - before));
        assert_serves(&node, &changed).await;
    }
    for _ in 0..bench.runs {
        let changed = workload.change(1);
        let (version, committed) = collector.publish().await;
        note(ONE_RECORD, Time(served(&node.process, version).await - committed));
        assert_serves(&node, &changed).await;
    }
    drop((node, collector));
    // Or each publisher would wait a moment for the node that was just killed.
    env.redis.tell("DEL snapsync:nodes").await;
    for _ in 0..bench.runs {
        workload.change_some();
        note(ONE_SHOT, Time(publish().await));
    }
}

pub(super) fn plain_node(env: &TestEnv) -> Process {
    Process::spawn(env.lab(&format!("rival node {}", env.url)))
}

/// When a node of either kind said that it has switched to `version`.
pub(super) async fn served(node: &Process, version: u64) -> Instant {
    node.says(&format!("version={version} ")).await.0
}

pub(super) async fn timed(command: std::process::Command) -> Duration {
    let started = Instant::now();
    Run::of(command).await.ok();
    started.elapsed()
}

async fn assert_serves(node: &Node, record: &str) {
    let key = record.parse::<Value>().unwrap()["id"].take();
    assert_eq!(
        node.record(DATASET, &key.as_str().map_or(key.to_string(), String::from)).await.text,
        record
    );
}

async fn sent(env: &TestEnv) -> u64 {
    env.redis.info("total_net_output_bytes").await
}
