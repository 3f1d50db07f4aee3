//! Nodes on bad links, in the dark, and short of memory.

use std::{cell::Cell, fs, os::unix::fs::MetadataExt};

use futures_util::future::join_all;
use snapsync_tests::harness::{Proxy, TestEnv, until};

use crate::{Items, LAB, config, items};

fn large(revision: u64) -> Items {
    Items { records: 30_000, revision, stride: 1000 }
}

#[tokio::test]
async fn a_node_notices_a_silent_connection_and_logs_it_once() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let link = Proxy::to(env.redis.port).await;
    let node = env.node(&format!("{} --poll 1h", link.flag())).await.ready().await;
    link.silence();
    for revision in [2, 3] {
        items(revision).publish(&env).await;
        items(revision).reaches(&node).await;
    }
    let log = node.process.log();
    assert_eq!([log.matches("no answer").count(), log.matches("is back").count()], [1, 1], "{log}");
}

#[tokio::test]
async fn a_node_that_was_away_until_its_deltas_were_trimmed_loads_a_snapshot() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", config("1h") + "keep.versions = 1");
    let (first, link) = (items(1).publish(&env).await, Proxy::to(env.redis.port).await);
    let node = env.node(&link.flag()).await.ready().await;
    // Until it has reported, a trim would spare the snapshot that it was loading.
    until("it has reported", async || {
        env.json("status").await["nodes"][0]["datasets"]["items"]["state"] == "current"
    })
    .await;
    link.cut();
    for revision in 2..=8 {
        items(revision).write(&env);
        env.run("collector -c c.toml --once").await.ok();
    }
    env.run(&format!("export items --version {first}")).await.fails(2, "no version");
    link.mend();
    items(8).reaches(&node).await;
}

#[tokio::test]
async fn a_load_finishes_although_publishes_overtake_it() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", config("1h") + "keep.versions = 1");
    let (link, is_ready) = (Proxy::to(env.redis.port).await, Cell::new(false));
    // So slow that the first attempt passes its deadline.
    link.throttle(400_000);
    let node = env.node(&link.flag()).await;
    let publish = async {
        let mut revision = 0;
        while !is_ready.get() {
            revision += 1;
            Items { records: 60_000, revision, stride: 1 }.write(&env);
            env.run("collector -c c.toml --once").await.ok();
        }
        revision
    };
    let ready = async {
        let node = node.ready().await;
        is_ready.set(true);
        node.record("items", "0").await.json()["revision"].as_u64().unwrap()
    };
    let (published, served) = tokio::join!(publish, ready);
    assert!(served + 1 < published, "nothing overtook the load: {served} of {published}");
}

#[tokio::test]
async fn a_node_starts_in_the_dark_from_its_disk_where_changes_are_appended() {
    let mut env = TestEnv::start(LAB).await;
    let file = env.path("cache/snapsync/items.copy");
    large(1).publish(&env).await;
    let node = env.node("--cache-dir cache").await;
    until("the copy is written", async || file.exists()).await;
    let (whole, mut length) = (file.metadata().unwrap(), file.metadata().unwrap().len());
    for revision in [2, 3] {
        large(revision).publish(&env).await;
        until("the change is appended", async || file.metadata().unwrap().len() > length).await;
        length = file.metadata().unwrap().len();
    }
    assert!(file.metadata().unwrap().ino() == whole.ino() && length < whole.len() + 10_000);
    let version = large(3).reaches(&node).await;
    drop(node);
    env.redis.process.kill();
    assert_eq!(large(3).reaches(&env.node("--cache-dir cache").await.ready().await).await, version);

    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    let node = env.node("--cache-dir cache").await;
    node.process.says("ignoring the end of").await;
    large(2).reaches(&node).await;

    let mut flipped = bytes.clone();
    flipped[bytes.len() / 2] ^= 1;
    for broken in
        [&bytes[..bytes.len() / 2], &flipped, b"", b"not a copy at all, but some other file"]
    {
        fs::write(&file, broken).unwrap();
        let node = env.node("--cache-dir cache").await;
        node.process.says("ignoring cache/snapsync/items.copy").await;
        assert_eq!(node.record("items", "0").await.status, 503);
    }
}

#[tokio::test]
async fn a_node_starts_in_the_dark_from_the_peer_with_the_newest_copy() {
    let mut env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let link = Proxy::to(env.redis.port).await;
    let stale = env.node(&format!("{} --cache-dir cache", link.flag())).await.ready().await;
    until("the copy is written", async || env.path("cache/snapsync/items.copy").exists()).await;
    link.cut();
    let (version, fresh) = (items(2).publish(&env).await, env.node("").await.ready().await);
    env.redis.process.kill();

    let by_name = fresh.url.replace("127.0.0.1", "localhost");
    let peers = format!("--peer {} --peer {by_name}", stale.url);
    for flags in ["", "--cache-dir cache"] {
        let node = env.node(&format!("{peers} {flags}")).await.ready().await;
        assert_eq!(node.version("items").await, Some(version));
        items(2).reaches(&node).await;
    }
    let stranger = env.node(&format!("{peers} --namespace other")).await;
    stranger.process.says("no peer answers").await;
    assert_eq!(stranger.get("/ready").await.status, 503);

    // With Redis back but empty, the reports lead the way.
    env.redis.restart().await;
    assert_eq!(items(2).reaches(&env.node("").await).await, version);
}

#[tokio::test]
async fn fifty_nodes_that_reconnect_at_once_cost_redis_little_memory() {
    let env = TestEnv::start(LAB).await;
    let noise = |id: u64| {
        (0..250)
            .map(|n| format!("{:032x}", fastrand::Rng::with_seed(id * 250 + n).u128(..)))
            .collect::<String>()
    };
    env.write(
        "t.csv",
        (0..3000).fold("id,noise\n".to_owned(), |csv, id| csv + &format!("{id},{}\n", noise(id))),
    );
    env.run("publish t t.csv --key id").await.ok();
    let link = Proxy::to(env.redis.port).await;
    link.cut();
    let flag = link.flag();
    let nodes = join_all((0..50).map(|_| env.node(&flag))).await;
    let before = env.redis.info("used_memory").await;
    link.mend();
    join_all(nodes.into_iter().map(|node| node.ready())).await;

    // Two segments in flight for each node, and Redis's buffers round up.
    let (pulled, growth) =
        (link.pulled() as u64, env.redis.info("used_memory_peak").await - before);
    assert!(pulled > 50 * 12_000_000 && growth < 50 * 3_000_000, "{growth} bytes to send {pulled}");
}

#[tokio::test]
async fn a_node_refuses_what_does_not_fit_and_stays_ready() {
    let env = TestEnv::start(LAB).await;
    let small = items(1).publish(&env).await;
    let node = env.node("--max-memory 500KB").await.ready().await;
    large(2).write(&env);
    env.run("publish other items.jsonl --key id").await.ok();
    env.run("publish items items.jsonl --key id --force").await.ok();
    let refusals = async || env.run("status").await.stdout.matches("--max-memory").count();
    until("it says so", async || refusals().await == 2).await;
    assert_eq!(items(1).reaches(&node).await, small);
    assert_eq!(node.get("/ready").await.status, 200);
    assert_eq!(node.record("other", "0").await.status, 503);

    items(3).write(&env);
    env.run("publish items items.jsonl --key id --force").await.ok();
    items(3).reaches(&node).await;
}
