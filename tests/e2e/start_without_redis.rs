//! A node that starts while Redis is down loads its data from its disk or from a peer.

use std::{fs, os::unix::fs::MetadataExt};

use snapsync_tests::harness::{Proxy, TestEnv, wait_until};

use crate::support::{LAB, items, many_items, ready_node};

const CACHE_FLAG: &str = "--cache-dir cache";
const CACHE_FILE: &str = "cache/snapsync/items.copy";

#[tokio::test]
async fn a_node_appends_changes_to_its_disk_cache_and_starts_from_the_part_that_is_intact() {
    let mut env = TestEnv::start(LAB).await;
    let file = env.path(CACHE_FILE);
    let metadata = || file.metadata().unwrap();
    many_items(1).publish(&env).await;
    let node = env.start_node(CACHE_FLAG).await;
    wait_until("the cache is written", async || file.exists()).await;

    let original = metadata();
    for revision in [2, 3] {
        let length_before = metadata().len();
        many_items(revision).publish(&env).await;
        wait_until("the change is appended", async || metadata().len() > length_before).await;
    }
    assert_eq!(metadata().ino(), original.ino());
    assert!(metadata().len() < original.len() + 10_000);
    let version = many_items(3).wait_until_served(&node).await;

    drop(node);
    env.redis.process.kill();
    assert_eq!(many_items(3).wait_until_served(&ready_node(&env, CACHE_FLAG).await).await, version);

    // An incomplete last change is ignored.
    let intact = fs::read(&file).unwrap();
    fs::write(&file, &intact[..intact.len() - 1]).unwrap();
    let node = env.start_node(CACHE_FLAG).await;
    node.process.wait_for_log("ignoring the end of").await;
    many_items(2).wait_until_served(&node).await;

    // Any other damage makes the node ignore the whole file.
    let middle = intact.len() / 2;
    let mut flipped = intact.clone();
    flipped[middle] ^= 1;
    for damaged in [&intact[..middle], &flipped, b"", b"not a copy at all, but some other file"] {
        fs::write(&file, damaged).unwrap();
        let node = env.start_node(CACHE_FLAG).await;
        node.process.wait_for_log(&format!("ignoring {CACHE_FILE}")).await;
        assert_eq!(node.record("items", "0").await.status, 503);
    }
}

#[tokio::test]
async fn a_node_starts_from_the_peer_with_the_newest_version() {
    let mut env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let proxy = Proxy::start(env.redis.port).await;
    let stale = ready_node(&env, &format!("{} {CACHE_FLAG}", proxy.redis_flag())).await;
    wait_until("the cache is written", async || env.path(CACHE_FILE).exists()).await;
    proxy.disconnect();
    let version = items(2).publish(&env).await;
    let newest = ready_node(&env, "").await;
    env.redis.process.kill();

    let newest_by_name = newest.url.replace("127.0.0.1", "localhost");
    let peers = format!("--peer {} --peer {newest_by_name}", stale.url);
    for flags in ["", CACHE_FLAG] {
        let node = ready_node(&env, &format!("{peers} {flags}")).await;
        assert_eq!(node.version("items").await, Some(version));
        items(2).wait_until_served(&node).await;
    }

    let in_other_namespace = env.start_node(&format!("{peers} --namespace other")).await;
    in_other_namespace.process.wait_for_log("no peer answers").await;
    assert_eq!(in_other_namespace.get("/ready").await.status, 503);

    // When Redis is back but empty, a node finds its peers through their reports.
    env.redis.restart().await;
    assert_eq!(items(2).wait_until_served(&env.start_node("").await).await, version);
}

#[tokio::test]
async fn a_dataset_that_is_deleted_while_the_disk_is_full_stays_deleted() {
    let mut env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let first = env.start_node(CACHE_FLAG).await;
    wait_until("the cache is written", async || env.path(CACHE_FILE).exists()).await;
    drop(first);

    // As on a full disk, the node cannot create its temporary file. It does not append to the
    // file of an earlier process.
    fs::create_dir(env.path(&format!("{CACHE_FILE}.draft"))).unwrap();
    let node = ready_node(&env, &format!("{CACHE_FLAG} --name full")).await;
    let wait_for_failures = async |count: u32| {
        wait_until("the failures are counted", async || {
            let metrics = node.get("/metrics").await.text;
            let counted =
                metrics.lines().find_map(|line| line.split_once(r#"cause="disk_cache"} "#));
            counted.is_some_and(|(_, value)| value.parse::<u32>().unwrap() >= count)
        })
        .await;
    };
    items(2).publish(&env).await;
    wait_for_failures(1).await;
    wait_until("status shows the failure", async || {
        env.run("status").await.stdout.contains("the disk cache fails: cannot write")
    })
    .await;

    let length_with_records = env.path(CACHE_FILE).metadata().unwrap().len();
    env.run("delete items").await.succeeds();
    wait_for_failures(2).await;
    wait_until("the records are erased", async || {
        env.path(CACHE_FILE).metadata().unwrap().len() < length_with_records
    })
    .await;
    drop(node);
    env.redis.process.kill();
    let response = ready_node(&env, CACHE_FLAG).await.record("items", "0").await;
    assert_eq!((response.status, &response.json()["error"]["code"]), (404, &"deleted".into()));
}
