//! Nodes that follow other nodes.

use serde_json::{Value, json};
use snapsync_node::{Namespace, NodeConfig};
use snapsync_tests::harness::{Node, Proxy, Signal, TestEnv, free_port, wait_for, wait_until};

use crate::support::{Items, LAB, PUBLISH_ITEMS, items, many_items, ready_node, wait_for_reports};

async fn follower_of(env: &TestEnv, upstream: &Node, args: &str) -> Node {
    ready_node(env, &format!("{} {args}", upstream.upstream_flag())).await
}

async fn is_connected(node: &Node) -> bool {
    node.get("/health").await.json()["redis"] == "reachable"
}

async fn age(node: &Node) -> u64 {
    node.get("/version").await.json()["datasets"]["items"]["age_seconds"].as_u64().unwrap()
}

/// Returns the name and the upstream of each node in an overview.
fn upstreams_in(overview: &Value) -> Value {
    let nodes = overview["nodes"].as_array().unwrap().iter();
    nodes.map(|node| json!([node["name"], node["via"]])).collect()
}

#[tokio::test]
async fn versions_travel_down_a_chain_and_reports_travel_up_without_redis() {
    let env = TestEnv::start(LAB).await;
    items(1).write(&env);
    env.run(&format!("{PUBLISH_ITEMS} --unique noise")).await.succeeds();
    let unused_redis = Proxy::start(env.redis.port).await;
    let hub = ready_node(&env, "--name hub").await;
    let relay =
        follower_of(&env, &hub, &format!("--name relay {}", unused_redis.redis_flag())).await;
    let mut edge = follower_of(&env, &relay, "--name edge --poll 1h").await;
    wait_for_reports(&env, 3).await;
    let chain = json!([["edge", "relay"], ["hub", null], ["relay", "hub"]]);
    assert_eq!(upstreams_in(&env.json("status").await), chain);
    wait_until("the page of a follower shows the fleet", async || {
        upstreams_in(&edge.get("/v1/status").await.json()["overview"]) == chain
    })
    .await;

    let cursor = edge.get("/v1/datasets/items/changes").await.headers["snapsync-cursor"].clone();
    items(2).write(&env);
    let published = env.run(&format!("{PUBLISH_ITEMS} --wait")).await.succeeds();
    assert!(published.stderr.contains("3 live nodes"), "{published:?}");
    let noise = items(2).record(0)["noise"].clone();
    let by_index =
        edge.get(&format!("/v1/datasets/items/by/noise/{}", noise.as_str().unwrap())).await;
    assert_eq!(by_index.json(), items(2).record(0));
    let changes =
        format!("/v1/datasets/items/changes?client=api&since={}", cursor.to_str().unwrap());
    assert!(edge.get(&changes).await.text.ends_with("{\"end\":50}\n"));
    wait_until("the client is listed", async || {
        env.json("status").await["clients"][0]["name"] == "api"
    })
    .await;
    assert_eq!(edge.get("/v1/datasets/items/history").await.json()["versions"][1]["added"], 500);

    env.run("delete items").await.succeeds();
    wait_until("the delete arrives", async || edge.record("items", "0").await.status == 404).await;
    edge.process.terminate().await;
    wait_for_reports(&env, 2).await;
    assert_eq!(unused_redis.take_reply_bytes(), 0);
}

#[tokio::test]
async fn a_change_costs_the_link_its_own_size_and_many_changes_are_merged() {
    let env = TestEnv::start(LAB).await;
    let revision = |number| Items { stride: 100, ..many_items(number) };
    revision(1).publish(&env).await;
    let relay = ready_node(&env, "").await;
    let link = Proxy::start(relay.port()).await;
    let edge = ready_node(&env, &link.upstream_flag()).await;
    let snapshot_bytes = link.take_reply_bytes();

    revision(2).publish(&env).await;
    revision(2).wait_until_served(&edge).await;
    assert!(link.take_reply_bytes() < snapshot_bytes / 10);

    // Each pause and each resume is a version, so these are more than are sent one by one.
    link.disconnect();
    for _ in 0..33 {
        env.run("pause items").await.succeeds();
        env.run("resume items").await.succeeds();
    }
    for number in 3..6 {
        revision(number).publish(&env).await;
    }
    revision(5).wait_until_served(&relay).await;
    link.take_reply_bytes();
    link.restore();
    revision(5).wait_until_served(&edge).await;
    let merged_bytes = link.take_reply_bytes();
    assert!(merged_bytes < snapshot_bytes / 20, "{merged_bytes} of {snapshot_bytes}");
}

#[tokio::test]
async fn a_follower_leaves_an_upstream_that_is_cut_off_or_frozen() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let redis_link = Proxy::start(env.redis.port).await;
    let first = ready_node(&env, &format!("--name first {}", redis_link.redis_flag())).await;
    let second = ready_node(&env, "--name second").await;
    let second_link = Proxy::start(second.port()).await;
    second_link.disconnect();
    let edge =
        follower_of(&env, &first, &format!("--name edge {}", second_link.upstream_flag())).await;

    redis_link.disconnect();
    items(2).publish(&env).await;
    wait_until("the data ages", async || !is_connected(&edge).await && age(&edge).await >= 2).await;
    assert_eq!(edge.get("/version").await.json()["upstream_error"], "first cannot reach Redis");
    assert_eq!(edge.get("/v1/datasets/items/changes").await.headers["snapsync-stale"], "cut-off");
    assert_eq!(edge.get("/ready").await.status, 200);

    second_link.restore();
    items(2).wait_until_served(&edge).await;
    wait_until("it reports through the second", async || {
        env.json("status").await["nodes"][0]["via"] == "second"
    })
    .await;

    redis_link.restore();
    second.process.signal(Signal::STOP);
    items(3).publish(&env).await;
    items(3).wait_until_served(&edge).await;
}

#[tokio::test]
async fn an_empty_or_foreign_upstream_takes_nothing_away_and_the_disk_cache_works() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let relay = ready_node(&env, "").await;
    let mut edge = follower_of(&env, &relay, "--cache-dir cache").await;
    wait_until("the cache is written", async || env.path("cache/snapsync/items.copy").exists())
        .await;
    edge.process.kill();

    let empty = env.start_node("--dataset other").await;
    let foreign = env.start_node("--namespace other").await;
    let edge = follower_of(&env, &foreign, "--cache-dir cache").await;
    edge.process.wait_for_log("this node is in another namespace").await;
    items(1).wait_until_served(&edge).await;

    let edge = follower_of(&env, &empty, "--cache-dir cache").await;
    wait_until("it follows the empty node", async || is_connected(&edge).await).await;
    items(1).wait_until_served(&edge).await;
}

#[tokio::test]
async fn a_loop_is_reported_and_its_data_goes_on_aging() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let mut hub = ready_node(&env, "").await;
    let port = free_port();
    let first =
        follower_of(&env, &hub, &format!("--name a --upstream http://127.0.0.1:{port}")).await;
    let second =
        env.spawn(&format!("node --name b --listen 127.0.0.1:{port} {}", first.upstream_flag()));
    let second = Node::from_process(second).await.wait_until_ready().await;
    assert_eq!(first.process.log_count("loop"), 0);

    hub.process.kill();
    first.process.wait_for_log("the relays form a loop: a -> b -> a").await;
    assert!(first.get("/metrics").await.text.contains("snapsync_node_upstream_loop 1"));
    let earlier_age = age(&second).await;
    wait_until("the data ages", async || age(&second).await >= earlier_age + 2).await;
    assert!(!is_connected(&first).await && !is_connected(&second).await);
}

#[tokio::test]
async fn a_pause_that_only_a_follower_remembers_outlives_the_loss_of_redis_and_the_relay() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let listen = format!("node --name relay --listen 127.0.0.1:{}", free_port());
    let mut relay = Node::from_process(env.spawn(&listen)).await;
    // Nobody can copy from this follower, so only its report can tell of the pause.
    let edge = follower_of(&env, &relay, "--name edge --advertise http://127.0.0.1:0").await;
    let paused = env.json("pause items").await["version"].as_u64();
    wait_until("the pause arrives", async || edge.version("items").await == paused).await;

    relay.process.kill();
    env.redis.execute("FLUSHALL").await;
    items(2).write(&env);
    let _relay = Node::from_process(env.spawn(&listen)).await;
    env.run(PUBLISH_ITEMS).await.fails(3, "items is paused");
    items(1).wait_until_served(&edge).await;
}

#[tokio::test]
async fn followers_of_a_relay_that_is_stuck_or_has_left_do_not_look_healthy() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let mut relay = ready_node(&env, "--max-memory 500kB --drain 0s").await;
    let edge = follower_of(&env, &relay, "--name edge").await;
    many_items(2).write(&env);
    env.run(&format!("{PUBLISH_ITEMS} --force")).await.succeeds();
    wait_until("the follower shows the cause", async || {
        edge.get("/version").await.text.contains("cannot get the newest version")
    })
    .await;

    relay.process.terminate().await;
    assert_eq!(upstreams_in(&env.json("status").await)[0][0], "edge");
    env.run(&format!("{PUBLISH_ITEMS} --wait=100ms")).await.fails(1, "edge (");
}

#[tokio::test]
async fn an_embedded_node_follows_an_upstream() {
    let env = TestEnv::start(LAB).await;
    let relay = env.start_node("").await;
    let mut config = NodeConfig::default();
    config.upstreams = vec![relay.url.parse().unwrap()];
    let node = snapsync_node::Node::connect_with("", Namespace::default(), config).unwrap();

    let version = items(1).publish(&env).await;
    let snapshot = wait_for("the first version", async || node.snapshot("items").ok()).await;
    assert_eq!((snapshot.version().0, snapshot.records()), (version, 500));
}
