//! A dataset's history: rollbacks, pauses, deletion and retention.

use serde_json::{Value, json};
use snapsync_tests::harness::{TestEnv, wait_until};

use crate::support::{
    COLLECT_ONCE, COLLECTOR, Items, LAB, PUBLISH_ITEMS, items, items_config, ready_node,
    wait_for_reports,
};

/// Returns the versions of the dataset `items`, the newest first.
async fn history(env: &TestEnv) -> Vec<Value> {
    env.json("history items").await["versions"].as_array().unwrap().clone()
}

#[tokio::test]
async fn rolled_back_data_never_returns_and_a_second_rollback_goes_further_back() {
    let mut env = TestEnv::start(LAB).await;
    env.write("c.toml", items_config("50ms"));
    let mut collector = env.spawn(COLLECTOR);
    let node = env.start_node("").await;
    wait_for_reports(&env, 1).await;
    for revision in 1..=3 {
        items(revision).write(&env);
        items(revision).wait_until_served(&node).await;
    }

    for revision in [2, 1] {
        env.run("rollback items --wait").await.succeeds();
        assert_eq!(node.record("items", "0").await.json()["revision"], revision);
    }
    env.run("rollback items").await.fails(2, "no earlier content");
    let versions = history(&env).await;
    let rejected: Value = versions.iter().map(|version| version["rejected"].clone()).collect();
    assert_eq!(rejected, json!([false, true, true, true, false]));
    assert_eq!(versions[0]["reason"], "rolled_back");

    // From here on, only the node remembers the pause and the rejected data.
    collector.wait_for_log("paused").await;
    collector.kill();
    env.redis.restart().await;
    wait_for_reports(&env, 1).await;
    let result = env.run(&format!("{COLLECT_ONCE} --json")).await.fails(3, "paused").json();
    assert_eq!(result["outcome"], "paused");
    env.run("resume items").await.succeeds();
    env.run(COLLECT_ONCE).await.fails(3, "held");
    items(1).wait_until_served(&node).await;

    items(4).publish(&env).await;
    items(4).wait_until_served(&node).await;
}

#[tokio::test]
async fn force_overrides_a_pause_and_only_delete_removes_data_from_nodes() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let node = ready_node(&env, "").await;
    assert_eq!(env.json("pause items").await["outcome"], "published");
    assert_eq!(env.json("pause items").await["outcome"], "unchanged");

    let publish = format!("{PUBLISH_ITEMS} --json");
    items(2).write(&env);
    env.run(&publish).await.fails(3, "paused");
    env.run(&format!("{publish} --force")).await.succeeds();
    items(2).wait_until_served(&node).await;
    assert_eq!(env.json("status").await["datasets"]["items"]["paused"], true);

    env.run("delete items").await.succeeds();
    wait_until("the dataset is gone", async || {
        node.get("/v1/datasets/items/records").await.status == 404
    })
    .await;
    assert_eq!(node.version("items").await, None);
    assert_eq!(node.get("/ready").await.status, 200);
    env.run(&publish).await.fails(3, "paused");

    env.run(&format!("rollback items --to {first}")).await.succeeds();
    items(1).wait_until_served(&node).await;
    env.run("pause typo").await.fails(2, "no dataset typo");
}

#[tokio::test]
async fn a_rollback_does_not_wait_for_a_slow_collection() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    items(2).publish(&env).await;
    env.write(
        "c.toml",
        "[datasets.items]\nkey = 'id'\nsource.command = ['sh', '-c', 'touch started; sleep 600']",
    );
    let _collector = env.spawn(COLLECTOR);
    wait_until("the collector has the lease", async || env.path("started").exists()).await;
    assert_eq!(env.json(COLLECT_ONCE).await["outcome"], "busy");

    env.run("rollback items").await.succeeds();
    items(1).wait_until_served(&env.start_node("").await).await;
}

#[tokio::test]
async fn keep_limits_the_history_even_for_commands_that_do_not_read_the_config() {
    let env = TestEnv::start(LAB).await;
    let all_changed = |revision| Items { stride: 1, ..items(revision) };
    for (keep, expected_versions) in [("versions = 2", 2), ("versions = 2, time = '1h'", 14)] {
        env.write("c.toml", format!("{}keep = {{ {keep} }}", items_config("1h")));
        all_changed(1).write(&env);
        env.run(COLLECT_ONCE).await.succeeds();
        for revision in 2..=12 {
            all_changed(revision).publish(&env).await;
        }
        assert_eq!(history(&env).await.len(), expected_versions);
    }
}
