//! Nodes follow what is published.

use std::cell::Cell;

use serde_json::json;
use snapsync_tests::harness::{Proxy, TestEnv, until};

use crate::{Items, LAB, config, items};

#[tokio::test]
async fn two_nodes_follow_added_changed_and_deleted_rows() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", "[datasets.t]\nsource.file = 't.csv'\nkey = 'id'\nevery = '50ms'");
    env.write("t.csv", "id,name\n1,one\n2,two\n3,three\n");
    let _collector = env.spawn("collector -c c.toml");
    let nodes = [env.node("").await.ready().await, env.node("--dataset t").await.ready().await];

    env.write("t.csv", "id,name\n1,one\n2,TWO\n4,four\n");
    for node in &nodes {
        until("the row is added", async || node.record("t", "4").await.status == 200).await;
        assert_eq!(node.record("t", "2").await.text, r#"{"id":"2","name":"TWO"}"#);
        assert_eq!(node.record("t", "3").await.status, 404);
    }
}

#[tokio::test]
async fn only_the_change_crosses_the_wire_and_the_same_data_makes_no_version() {
    let env = TestEnv::start(LAB).await;
    let large = |revision| Items { records: 20_000, revision, stride: 2000 };
    large(1).publish(&env).await;
    let link = Proxy::to(env.redis.port).await;
    let node = env.node(&format!("{} --poll 1h", link.flag())).await.ready().await;
    assert!(link.pulled() > 400_000);

    let version = large(2).publish(&env).await;
    assert_eq!(large(2).reaches(&node).await, version);
    let pulled = link.pulled();
    assert!(pulled < 4000, "{pulled} bytes");

    let expected = json!({
        "dataset": "items", "version": version, "records": 20_000,
        "added": 0, "changed": 0, "removed": 0, "outcome": "unchanged",
    });
    assert_eq!(env.json("publish items items.jsonl --key id").await, expected);
}

#[tokio::test]
async fn readers_never_see_a_mixed_or_a_falling_version() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let (node, done) = (env.node("").await.ready().await, Cell::new(false));
    let publish = async {
        for revision in 2..=60 {
            items(revision).publish(&env).await;
        }
        done.set(true);
    };
    let read = async |by_listing: bool| {
        let keys = json!({ "keys": (0..500).step_by(10).collect::<Vec<_>>() });
        let mut seen = vec![(0, 0)];
        while !done.get() {
            let (version, records) = if by_listing {
                let Some(listed) = node.list("items", 40).await else { continue };
                listed
            } else {
                let answer = node.post("/v1/datasets/items/lookup", &keys).await;
                (answer.version(), serde_json::from_value(answer.json()["records"].take()).unwrap())
            };
            let revision = records["0"]["revision"].as_u64().unwrap();
            assert_eq!(records.len(), if by_listing { 500 } else { 50 });
            assert!(
                records.iter().all(|(id, r)| *r == items(revision).record(id.parse().unwrap()))
            );
            seen.push((version, revision));
        }
        seen.dedup();
        assert!(seen.len() > 3 && seen.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1), "{seen:?}");
    };
    tokio::join!(publish, read(true), read(false));
}

#[tokio::test]
async fn reads_outlive_redis_and_the_collector_and_nodes_catch_up_afterwards() {
    let mut env = TestEnv::start(LAB).await;
    env.write("c.toml", config("100ms"));
    items(1).write(&env);
    let mut collector = env.spawn("collector -c c.toml");
    let node = env.node("").await;
    let version = items(1).reaches(&node).await;

    collector.kill();
    env.redis.process.kill();
    until("the node notices, and the data ages", async || {
        assert_eq!(items(1).reaches(&node).await, version);
        assert_eq!(node.get("/ready").await.status, 200);
        let age = node.get("/version").await.json()["datasets"]["items"]["age_seconds"].as_u64();
        node.get("/health").await.json()["redis"] == "unreachable" && age >= Some(2)
    })
    .await;
    let late = env.node("--dataset items").await;
    assert_eq!(late.get("/health").await.status, 200);
    assert_eq!(late.get("/ready").await.status, 503);
    assert_eq!(late.record("items", "0").await.status, 503);

    items(2).write(&env);
    let _collector = env.spawn("collector -c c.toml");
    env.redis.restart().await;
    assert!(items(2).reaches(&node).await > version);
    items(2).reaches(&late).await;
}

#[tokio::test]
async fn a_poll_or_an_http_notice_stands_in_for_pubsub() {
    let env = TestEnv::start(LAB).await;
    env.redis.tell("ACL SETUSER default -subscribe").await;
    items(1).publish(&env).await;
    let polling = env.node("").await.ready().await;
    let listed = env.node("--poll 1h").await.ready().await;
    env.write("c.toml", format!("notify = ['{}']\n{}", listed.url, config("1h")));
    items(2).write(&env);
    env.run("collector -c c.toml --once").await.ok();
    items(2).reaches(&listed).await;
    items(2).reaches(&polling).await;
}

#[tokio::test]
async fn namespaces_and_databases_keep_installations_apart() {
    let env = TestEnv::start(LAB).await;
    for (revision, flags) in
        [(1, String::new()), (2, "--namespace b".into()), (3, format!("--redis {}/3", env.url))]
    {
        items(revision).write(&env);
        let published = env.json(&format!("publish items items.jsonl --key id {flags}")).await;
        assert_eq!(published["added"], 500);
        items(revision).reaches(&env.node(&flags).await).await;
    }
}
