//! The life of one large dataset: first publish, node start, and changes of 1%.

use std::time::Instant;

use super::{
    Options, plain,
    publishing::Collector,
    report::{
        Amount::{Bytes, Time},
        Report,
        Side::{Baseline, Snapsync},
    },
    workload::Workload,
};
use crate::rig::{Process, Run, Site};

const FILE: &str = "catalog.jsonl";

const FIRST_PUBLISH: &str = "First publish, file to commit";
const REDIS_MEMORY: &str = "Redis memory, one snapshot";
const START: &str = "Node start to ready";
const MEMORY: &str = "Node resident memory";
const MEMORY_TO_RAW: &str = "Node memory, against the raw size";
const REPUBLISH: &str = "Republish with 1% changed, collector running";
const SERVED: &str = "1% change, commit to served";
const PULLED: &str = "Bytes that Redis sends for it";

pub(super) async fn measure(site: &Site, options: &Options, report: &mut Report) {
    plain_method(site, options, report).await;
    snapsync(site, options, report).await;
}

async fn plain_method(site: &Site, options: &Options, report: &mut Report) {
    let (mut workload, file) = (Workload::new(options.records), site.path(FILE));
    workload.write(&file);
    for _ in 0..options.runs {
        let empty = emptied(site).await;
        let started = Instant::now();
        Run::of(site.lab(&format!("rival publish {} {FILE} 1", site.url))).await.ok();
        report.add(FIRST_PUBLISH, Baseline, Time(started.elapsed()));
        report.add(REDIS_MEMORY, Baseline, Bytes(site.redis.info("used_memory").await - empty));
    }

    let spawn = || Process::spawn(site.lab(&format!("rival node {}", site.url)));
    for _ in 0..options.runs {
        let (started, node) = (Instant::now(), spawn());
        report.add(START, Baseline, Time(node.says("serving").await.0 - started));
        report.add(MEMORY, Baseline, Bytes(node.memory()));
    }

    let node = spawn();
    node.says("serving").await;
    for version in (2..).take(options.runs as usize) {
        workload.change(options.records as usize / 100);
        workload.write(&file);
        let (sent, started) = (sent(site).await, Instant::now());
        let committed = plain::publish(&site.url, &file, version).await;
        let (served, _) = node.says(&format!("version={version} ")).await;
        report.add(REPUBLISH, Baseline, Time(committed - started));
        report.add(SERVED, Baseline, Time(served - committed));
        report.add(PULLED, Baseline, Bytes(self::sent(site).await - sent));
    }
}

async fn snapsync(site: &Site, options: &Options, report: &mut Report) {
    let (mut workload, file) = (Workload::new(options.records), site.path(FILE));
    let raw = workload.write(&file);
    for _ in 0..options.runs {
        let empty = emptied(site).await;
        let started = Instant::now();
        site.run(&format!("publish catalog {FILE} --key id")).await.ok();
        report.add(FIRST_PUBLISH, Snapsync, Time(started.elapsed()));
        report.add(REDIS_MEMORY, Snapsync, Bytes(site.redis.info("used_memory").await - empty));
    }

    for _ in 0..options.runs {
        let (started, node) = (Instant::now(), site.node("").await);
        report.add(START, Snapsync, Time(node.process.says("serving").await.0 - started));
        let memory = Bytes(node.ready().await.process.memory());
        report.add(MEMORY, Snapsync, memory);
        report.add(MEMORY_TO_RAW, Baseline, Bytes(raw));
        report.add(MEMORY_TO_RAW, Snapsync, memory);
    }

    let node = site.node("").await.ready().await;
    let mut collector = Collector::new(&site.url, "catalog", &file);
    assert_eq!(collector.publish().await, None, "the file is what was published");
    for _ in 0..options.runs {
        let changed = workload.change(options.records as usize / 100);
        workload.write(&file);
        let (sent, started) = (sent(site).await, Instant::now());
        let (version, committed) = collector.publish().await.unwrap();
        let (served, _) = node.process.says(&format!("version={version} ")).await;
        report.add(REPUBLISH, Snapsync, Time(committed - started));
        report.add(SERVED, Snapsync, Time(served - committed));
        report.add(PULLED, Snapsync, Bytes(self::sent(site).await - sent));
        let answer = node.record("catalog", &Workload::key(changed)).await;
        assert_eq!(answer.text, workload.record(changed));
    }
}

/// Empties Redis, and gives the memory that it still uses.
async fn emptied(site: &Site) -> u64 {
    site.redis.tell("FLUSHALL").await;
    site.redis.info("used_memory").await
}

async fn sent(site: &Site) -> u64 {
    site.redis.info("total_net_output_bytes").await
}
