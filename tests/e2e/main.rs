//! End-to-end tests: real processes and real servers, on loopback. One binary, to build quickly.
#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod commands;
mod features;
mod following;
mod lab;
mod model;
mod protection;
mod recovery;
mod resilience;
mod safety;
mod serving;
mod sources;
mod sql;
mod stores;
mod streams;

use serde_json::{Value, json};
use snapsync_tests::harness::{Node, TestEnv, until};

const LAB: &str = env!("CARGO_BIN_EXE_lab");

/// A config file for the dataset `items`, which [`Items`] writes.
fn config(every: &str) -> String {
    format!("[datasets.items]\nsource.file = 'items.jsonl'\nkey = 'id'\nevery = '{every}'\n")
}

/// The content of the dataset `items`. Its revision shows in every `stride`th record.
#[derive(Clone, Copy, Debug)]
struct Items {
    records: usize,
    revision: u64,
    stride: usize,
}

/// A small dataset, in which a tenth of the records show the revision.
fn items(revision: u64) -> Items {
    Items { records: 500, revision, stride: 10 }
}

impl Items {
    fn record(self, id: usize) -> Value {
        let noise = fastrand::Rng::with_seed(id as u64).u128(..);
        let revision = if id.is_multiple_of(self.stride) { self.revision } else { 0 };
        json!({ "id": id, "revision": revision, "noise": format!("{noise:032x}") })
    }

    fn write(self, env: &TestEnv) {
        let lines: String = (0..self.records).map(|id| format!("{}\n", self.record(id))).collect();
        env.write("items.jsonl", lines);
    }

    /// Publishes it from a fresh process, and gives the version.
    async fn publish(self, env: &TestEnv) -> u64 {
        self.write(env);
        env.json("publish items items.jsonl --key id").await["version"].as_u64().unwrap()
    }

    /// Waits until `node` serves it, checks every record, and gives the version.
    async fn reaches(self, node: &Node) -> u64 {
        let first = self.record(0).to_string();
        let what = format!("{} serves {self:?}", node.url);
        until(&what, async || node.record("items", "0").await.text == first).await;
        let (version, records) = node.list("items", 10_000).await.unwrap();
        let expected = (0..self.records).map(|id| (id.to_string(), self.record(id))).collect();
        assert!(records == expected, "version {version} is not {self:?}");
        version
    }
}
