//! The records that the tests publish, as the exact text that a client must end up with.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use snapsync_tests::harness::{Node, TestEnv};

use crate::support::{LAB, PUBLISH_ITEMS, ready_node};

/// The text of each record of the dataset `items`, by key.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub(super) struct Records(pub(super) BTreeMap<String, String>);

/// A version that has been published.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub(super) struct Version {
    #[serde(rename = "version")]
    pub(super) number: u64,
    pub(super) records: Records,
}

impl Records {
    /// Sets the record `key` to one with the given note.
    pub(super) fn with(mut self, key: &str, note: &str) -> Self {
        self.0.insert(key.into(), json!({ "id": key, "note": note }).to_string());
        self
    }

    pub(super) fn without(mut self, key: &str) -> Self {
        self.0.remove(key).unwrap();
        self
    }

    /// Writes the records to the file that [`PUBLISH_ITEMS`] reads.
    pub(super) fn write(&self, env: &TestEnv) {
        let lines: String = self.0.values().map(|text| format!("{text}\n")).collect();
        env.write("items.jsonl", lines);
    }

    /// Publishes the records, even if a guard or a pause would stop them.
    pub(super) async fn publish(self, env: &TestEnv) -> Version {
        self.write(env);
        let outcome = env.json(&format!("{PUBLISH_ITEMS} --force")).await;
        Version { number: outcome["version"].as_u64().unwrap(), records: self }
    }
}

impl Version {
    /// Returns a copy of the records, from which to make the next version.
    pub(super) fn edit(&self) -> Records {
        self.records.clone()
    }
}

/// Starts Redis, and publishes a first version with the keys `a` to `z`.
pub(super) async fn start_env() -> (TestEnv, Version) {
    let env = TestEnv::start(LAB).await;
    let keys = ('a'..='z').map(String::from);
    let records = keys.fold(Records::default(), |records, key| records.with(&key, "first"));
    let first = records.publish(&env).await;
    (env, first)
}

/// Does what [`start_env`] does, and starts a node that serves the first version.
pub(super) async fn start_env_with_node() -> (TestEnv, Node, Version) {
    let (env, first) = start_env().await;
    let node = ready_node(&env, "").await;
    (env, node, first)
}
