//! Three nodes under steady reads and publishes, while everything is killed, paused and wiped.

use std::{
    cell::{Cell, RefCell},
    path::Path,
    time::Duration,
};

use clap::Args;
use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::harness::{Answer, Node, Process, Signal, TestEnv, free_port, until};

const NODES: usize = 3;
const RECORDS: u64 = 20_000;
/// Every record whose number is a multiple of this shows the revision.
const STRIDE: u64 = 100;
const CONFIG: &str = "[datasets.soak]\nsource.file = 'soak.jsonl'\nkey = 'id'\nevery = '100ms'";
/// Memory counts as level if the last third of the run peaks within this of the first two.
const LEVEL: f64 = 1.15;
/// Shorter runs end while the history in Redis is still filling, so their memory is only printed.
const LEVEL_AFTER: Duration = Duration::from_secs(180);

/// How long to soak.
#[derive(Args, Debug)]
pub struct Options {
    /// How long the faults go on
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Chooses the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// What the tasks of a run share.
struct Soak {
    began: Instant,
    time: Duration,
    ports: [u16; NODES],
    /// Rises when a node is killed, and again when it is ready. Odd means out of service.
    epochs: [Cell<u32>; NODES],
    revision: Cell<u64>,
    reads: Cell<u64>,
    /// The highest memory of Redis, and of the node that is never killed, in each third of the run.
    peaks: RefCell<[[u64; 3]; 2]>,
}

/// Runs the soak, and panics at the first failed or wrong read. `program` is the `lab` binary.
pub async fn run(program: &Path, options: &Options) {
    let env = TestEnv::start(program).await;
    let (epochs, revision, reads, peaks) = Default::default();
    let ports = [(); NODES].map(|()| free_port());
    let mut soak =
        Soak { began: Instant::now(), time: options.time, ports, epochs, revision, reads, peaks };
    let folder = env.path("");
    env.write("snapsync.toml", CONFIG);
    soak.revise(&folder);
    let collector = env.spawn("collector -c snapsync.toml");
    let nodes = join_all((0..NODES).map(|index| soak.start_node(&env, index))).await;
    let (client, mut fleet) = (nodes[0].client.clone(), Fleet { env, collector, nodes });

    soak.began = Instant::now();
    let revise = async {
        while soak.goes_on() {
            soak.revise(&folder);
            sleep(Duration::from_millis(250)).await;
        }
    };
    let read = join_all((0..NODES).map(|index| soak.read(&client, index)));
    let (faults, ..) = tokio::join!(fleet.torment(&soak, options.seed), revise, read);

    let (revision, reads) = (soak.revision.get(), soak.reads.get());
    for node in &fleet.nodes {
        until("every node converges", async || {
            node.record("soak", "0").await.json() == record(0, revision)
        })
        .await;
        let (_, listed) = node.list("soak", 10_000).await.unwrap();
        assert!(listed == (0..RECORDS).map(|id| (id.to_string(), record(id, revision))).collect());
    }
    println!(
        "{faults} faults, {revision} revisions, {reads} reads: none failed or wrong; all nodes converged"
    );
    for (name, peaks) in ["Redis", "node"].into_iter().zip(soak.peaks.take()) {
        println!(
            "peak {name} memory by thirds of the run: {:.1?} MB",
            peaks.map(|peak| peak as f64 / 1e6)
        );
        let is_level = peaks[2] as f64 <= LEVEL * peaks[0].max(peaks[1]) as f64;
        assert!(is_level || options.time < LEVEL_AFTER, "the memory of {name} grows");
    }
}

fn record(id: u64, revision: u64) -> Value {
    let noise = format!("{:032x}", Rng::with_seed(id).u128(..));
    json!({ "id": id, "noise": noise, "revision": if id.is_multiple_of(STRIDE) { revision } else { 0 } })
}

impl Soak {
    fn goes_on(&self) -> bool {
        self.began.elapsed() < self.time
    }

    fn revise(&self, folder: &Path) {
        self.revision.update(|revision| revision + 1);
        let lines: String =
            (0..RECORDS).map(|id| format!("{}\n", record(id, self.revision.get()))).collect();
        std::fs::write(folder.join("draft"), lines).unwrap();
        std::fs::rename(folder.join("draft"), folder.join("soak.jsonl")).unwrap();
    }

    async fn start_node(&self, env: &TestEnv, index: usize) -> Node {
        let peers: String =
            self.ports.map(|port| format!(" --peer http://127.0.0.1:{port}")).concat();
        let args = format!(
            "node --listen 127.0.0.1:{} --cache-dir cache{index}{peers}",
            self.ports[index]
        );
        Node::of(env.spawn(&args)).await.ready().await
    }

    /// Reads from one node. Only a read that overlaps the node's own restart may fail.
    async fn read(&self, client: &reqwest::Client, index: usize) {
        let url = format!("http://127.0.0.1:{}/v1/datasets/soak/lookup", self.ports[index]);
        let mut last = (0, 0, 0);
        while self.goes_on() {
            sleep(Duration::from_millis(2)).await;
            let epoch = self.epochs[index].get();
            let marked = || fastrand::u64(..RECORDS / STRIDE) * STRIDE;
            let ids = [0, marked(), marked(), fastrand::u64(..RECORDS)];
            let answer = Answer::to(client.post(&url).json(&json!({ "keys": ids }))).await;
            if epoch % 2 == 1 || epoch != self.epochs[index].get() {
                continue;
            }
            let answer = answer.unwrap();
            assert_eq!(answer.status, 200, "{}", answer.text);
            let records = answer.json()["records"].take();
            let revision = records["0"]["revision"].as_u64().unwrap();
            assert!(
                ids.iter().all(|&id| records[id.to_string()] == record(id, revision)),
                "{records}"
            );
            let now = (epoch, answer.version(), revision);
            assert!(
                now.0 > last.0 || now.1 >= last.1 && now.2 >= last.2,
                "from {last:?} back to {now:?}"
            );
            last = now;
            self.reads.update(|reads| reads + 1);
        }
    }
}

struct Fleet {
    env: TestEnv,
    collector: Process,
    nodes: Vec<Node>,
}

impl Fleet {
    /// Strikes until the time is up, and counts the strikes.
    async fn torment(&mut self, soak: &Soak, seed: u64) -> usize {
        let (mut rng, mut faults) = (Rng::with_seed(seed), 0);
        while soak.goes_on() {
            self.strike(soak, &mut rng).await;
            faults += 1;
            sleep(Duration::from_millis(rng.u64(..soak.time.as_millis().min(60_000) as u64 / 8)))
                .await;
            let third = (3.0 * soak.began.elapsed().div_duration_f64(soak.time)).min(2.0) as usize;
            let used = [self.env.redis.info("used_memory").await, self.nodes[0].process.memory()];
            for (peaks, used) in soak.peaks.borrow_mut().iter_mut().zip(used) {
                peaks[third] = peaks[third].max(used);
            }
        }
        faults
    }

    async fn strike(&mut self, soak: &Soak, rng: &mut Rng) {
        // One outage in five outlasts a lease, if the run is long enough for that.
        let longest =
            if rng.u8(..5) == 0 { Duration::from_secs(15) } else { Duration::from_secs(2) };
        let outage = longest.min(soak.time / 10).mul_f32(rng.f32());
        let (redis, index) = (&mut self.env.redis, rng.usize(1..NODES));
        match rng.u8(..9) {
            0 => redis.tell("FLUSHALL").await,
            1 => redis.tell("SAVE").await,
            2 => {
                redis.process.kill();
                sleep(outage).await;
                redis.restart().await;
            }
            3 => pause(&redis.process, outage).await,
            4 => pause(&self.collector, outage).await,
            5 => {
                self.collector.kill();
                sleep(outage).await;
                self.collector = self.env.spawn("collector -c snapsync.toml");
            }
            6 => {
                let index = rng.usize(..NODES);
                pause(&self.nodes[index].process, outage).await;
            }
            // Half of these restarts happen in the dark.
            choice => {
                soak.epochs[index].update(|epoch| epoch + 1);
                self.nodes[index].process.kill();
                if choice == 7 {
                    redis.process.kill();
                }
                self.nodes[index] = soak.start_node(&self.env, index).await;
                soak.epochs[index].update(|epoch| epoch + 1);
                if choice == 7 {
                    self.env.redis.restart().await;
                }
            }
        }
    }
}

async fn pause(process: &Process, time: Duration) {
    process.signal(Signal::STOP);
    sleep(time).await;
    process.signal(Signal::CONT);
}
