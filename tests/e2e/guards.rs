//! Guards hold suspicious collections until an operator approves them.

use serde_json::json;
use snapsync_tests::harness::TestEnv;

use crate::support::{COLLECT_ONCE, Items, LAB, PUBLISH_ITEMS, items, ready_node};

async fn assert_wrong_sizes_are_held(env: &TestEnv, served_version: u64) {
    for (records, reason) in [(0, "no records"), (250, "shrink from 500 to 250"), (1000, "grow")] {
        Items { records, ..items(2) }.write(env);
        let output = env.run(&format!("{PUBLISH_ITEMS} --json")).await;
        let result = output.fails(3, "snapsync diff items --held").json();
        assert_eq!(result["outcome"], "held");
        assert_eq!(result["version"], served_version);
        assert!(result["reason"].as_str().unwrap().contains(reason), "{result}");
    }
}

#[tokio::test]
async fn an_empty_halved_or_doubled_collection_is_held_even_after_redis_lost_its_data() {
    let mut env = TestEnv::start(LAB).await;
    let version = items(1).publish(&env).await;
    // No one can fetch a copy from this address, so only the node's report tells the old size.
    let node = ready_node(&env, "--advertise http://127.0.0.1:1").await;
    assert_wrong_sizes_are_held(&env, version).await;

    env.redis.restart().await;
    assert_wrong_sizes_are_held(&env, version).await;

    env.redis.restart().await;
    assert_eq!(items(1).wait_until_served(&node).await, version);
}

#[tokio::test]
async fn a_held_collection_can_be_inspected_and_approved_and_a_good_one_discards_it() {
    let env = TestEnv::start(LAB).await;
    env.write(
        "c.toml",
        "[datasets.t]\nsource.file = 't.csv'\nkey = 'id'\nguard.required = ['name']",
    );
    let collect = async |csv: &str| {
        env.write("t.csv", csv);
        env.run(COLLECT_ONCE).await
    };
    let good = "id,name\n1,a\n2,b\n";
    let bad = "id,name\n1,\n3,c\n";
    collect(good).await.succeeds();
    collect(bad).await.fails(3, "held");
    assert!(
        env.run("status").await.succeeds().stdout.contains("held: the required field \"name\"")
    );
    collect(good).await.succeeds();
    env.run("approve t").await.fails(2, "nothing is held");

    collect(bad).await.fails(3, "held");
    let diff = env.json("diff t --held").await;
    let expected = json!([
        { "key": "1", "change": "changed", "fields": { "name": { "from": "a", "to": "" } } },
        { "key": "2", "change": "removed", "value": { "id": "2", "name": "b" } },
        { "key": "3", "change": "added", "value": { "id": "3", "name": "c" } },
    ]);
    assert_eq!(diff["records"], expected);

    env.run("approve t --digest 1f").await.fails(2, "look again");
    env.run(&format!("approve t --digest {}", diff["digest"].as_str().unwrap())).await.succeeds();
    assert_eq!(env.json("diff t").await["records"], expected);
    assert!(collect(bad).await.succeeds().stdout.contains("unchanged"));
}

#[tokio::test]
async fn a_first_collection_that_is_held_shows_in_status_and_reaches_no_node() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    env.write("new.csv", "id\n");
    env.run("publish new new.csv --key id").await.fails(3, "held");
    env.run("status --max-age 1h").await.fails(3, "new is held, and has no version");
    assert_eq!(ready_node(&env, "").await.record("new", "1").await.status, 503);

    env.run("delete new").await.succeeds();
    env.run("status --max-age 1h").await.succeeds();
}
