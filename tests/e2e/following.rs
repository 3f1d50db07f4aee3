//! How nodes learn of new versions and switch to them.

use std::{cell::Cell, collections::BTreeMap};

use serde_json::{Value, json};
use snapsync_tests::harness::{Node, Proxy, TestEnv, wait_until};

use crate::support::{
    COLLECT_ONCE, COLLECTOR, Items, LAB, PUBLISH_ITEMS, disable_pubsub, items, items_config,
    ready_node, wait_for_current_report,
};

#[tokio::test]
async fn two_nodes_follow_added_changed_and_deleted_rows() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", "[datasets.t]\nsource.file = 't.csv'\nkey = 'id'\nevery = '50ms'");
    env.write("t.csv", "id,name\n1,one\n2,two\n3,three\n");
    let _collector = env.spawn(COLLECTOR);
    let nodes = [ready_node(&env, "").await, ready_node(&env, "--dataset t").await];

    env.write("t.csv", "id,name\n1,one\n2,TWO\n4,four\n");
    for node in &nodes {
        wait_until("the row is added", async || node.record("t", "4").await.status == 200).await;
        assert_eq!(node.record("t", "2").await.text, r#"{"id":"2","name":"TWO"}"#);
        assert_eq!(node.record("t", "3").await.status, 404);
    }
}

#[tokio::test]
async fn a_node_downloads_only_the_change_and_unchanged_data_makes_no_version() {
    let env = TestEnv::start(LAB).await;
    let large = |revision| Items { records: 20_000, revision, stride: 2000 };
    large(1).publish(&env).await;
    let proxy = Proxy::start(env.redis.port).await;
    let node = ready_node(&env, &format!("{} --poll 1h", proxy.redis_flag())).await;
    // A node that has just become ready still has startup requests to send.
    wait_for_current_report(&env, "items").await;
    assert!(proxy.take_reply_bytes() > 400_000);

    let version = large(2).publish(&env).await;
    assert_eq!(large(2).wait_until_served(&node).await, version);
    let downloaded = proxy.take_reply_bytes();
    assert!(downloaded < 4000, "{downloaded} bytes");

    let expected = json!({
        "dataset": "items", "version": version, "records": 20_000,
        "added": 0, "changed": 0, "removed": 0, "outcome": "unchanged",
    });
    assert_eq!(env.json(PUBLISH_ITEMS).await, expected);
}

/// The version and the revision that one read saw.
#[derive(Debug, Default, PartialEq)]
struct Observation {
    version: u64,
    revision: u64,
}

impl Observation {
    /// Asserts that all `records` belong to the same revision.
    fn of(version: u64, records: &BTreeMap<String, Value>) -> Self {
        let revision = records["0"]["revision"].as_u64().unwrap();
        for (id, record) in records {
            assert_eq!(*record, items(revision).record(id.parse().unwrap()));
        }
        Self { version, revision }
    }
}

async fn observe_by_listing(node: &Node) -> Option<Observation> {
    let (version, records) = node.list("items", 40).await?;
    assert_eq!(records.len(), 500);
    Some(Observation::of(version, &records))
}

async fn observe_by_lookup(node: &Node) -> Option<Observation> {
    let keys: Vec<_> = (0..500).step_by(10).collect();
    let response = node.post("/v1/datasets/items/lookup", json!({ "keys": keys })).await;
    let records: BTreeMap<_, _> =
        serde_json::from_value(response.json()["records"].take()).unwrap();
    assert_eq!(records.len(), 50);
    Some(Observation::of(response.version(), &records))
}

/// Reads until `is_done`, and asserts that it saw several versions, each newer than the last.
async fn assert_versions_rise(is_done: &Cell<bool>, read: impl AsyncFn() -> Option<Observation>) {
    let mut seen = vec![Observation::default()];
    while !is_done.get() {
        seen.extend(read().await);
    }
    seen.dedup();
    assert!(seen.len() > 3, "{seen:?}");
    assert!(seen.is_sorted_by(|a, b| a.version < b.version && a.revision < b.revision), "{seen:?}");
}

#[tokio::test]
async fn readers_never_see_a_mix_of_versions_or_an_older_version() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = ready_node(&env, "").await;
    let is_done = Cell::new(false);
    let publish = async {
        for revision in 2..=60 {
            items(revision).publish(&env).await;
        }
        is_done.set(true);
    };
    tokio::join!(
        publish,
        assert_versions_rise(&is_done, async || observe_by_listing(&node).await),
        assert_versions_rise(&is_done, async || observe_by_lookup(&node).await),
    );
}

#[tokio::test]
async fn nodes_serve_while_redis_and_the_collector_are_down_and_catch_up_afterwards() {
    let mut env = TestEnv::start(LAB).await;
    env.write("c.toml", items_config("100ms"));
    items(1).write(&env);
    let mut collector = env.spawn(COLLECTOR);
    let node = ready_node(&env, "").await;
    let version = items(1).wait_until_served(&node).await;

    collector.kill();
    env.redis.process.kill();
    wait_until("the node notices, and its data ages", async || {
        assert_eq!(items(1).wait_until_served(&node).await, version);
        assert_eq!(node.get("/ready").await.status, 200);
        let age = node.get("/version").await.json()["datasets"]["items"]["age_seconds"].as_u64();
        node.get("/health").await.json()["redis"] == "unreachable" && age >= Some(2)
    })
    .await;

    let late_node = env.start_node("--dataset items").await;
    assert_eq!(late_node.get("/health").await.status, 200);
    assert_eq!(late_node.get("/ready").await.status, 503);
    assert_eq!(late_node.record("items", "0").await.status, 503);

    items(2).write(&env);
    let _collector = env.spawn(COLLECTOR);
    env.redis.restart().await;
    assert!(items(2).wait_until_served(&node).await > version);
    items(2).wait_until_served(&late_node).await;
}

#[tokio::test]
async fn without_pubsub_a_node_follows_by_polling_or_by_http_notices() {
    let env = TestEnv::start(LAB).await;
    disable_pubsub(&env).await;
    items(1).publish(&env).await;
    let polling = ready_node(&env, "").await;
    let notified = ready_node(&env, "--poll 1h").await;

    env.write("c.toml", format!("notify = ['{}']\n{}", notified.url, items_config("1h")));
    items(2).write(&env);
    env.run(COLLECT_ONCE).await.succeeds();
    items(2).wait_until_served(&notified).await;
    items(2).wait_until_served(&polling).await;
}

#[tokio::test]
async fn namespaces_and_redis_databases_keep_installations_apart() {
    let env = TestEnv::start(LAB).await;
    let other_database = format!("--redis {}/3", env.url);
    for (revision, flags) in [(1, ""), (2, "--namespace b"), (3, &other_database)] {
        items(revision).write(&env);
        assert_eq!(env.json(&format!("{PUBLISH_ITEMS} {flags}")).await["added"], 500);
        items(revision).wait_until_served(&env.start_node(flags).await).await;
    }
}
