//! Nodes whose connection to Redis is silent, closed or slow.

use std::cell::Cell;

use futures_util::future::join_all;
use snapsync_tests::harness::{Node, Proxy, TestEnv};

use crate::support::{
    COLLECT_ONCE, Items, LAB, items, items_config, ready_node, wait_for_current_report,
};

#[tokio::test]
async fn a_node_replaces_a_silent_connection_and_logs_the_outage_once() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let proxy = Proxy::start(env.redis.port).await;
    let node = ready_node(&env, &format!("{} --poll 1h", proxy.redis_flag())).await;

    proxy.stop_forwarding();
    for revision in [2, 3] {
        items(revision).publish(&env).await;
        items(revision).wait_until_served(&node).await;
    }
    assert_eq!(node.process.log_count("no answer"), 1);
    assert_eq!(node.process.log_count("is back"), 1);
}

#[tokio::test]
async fn a_node_that_was_disconnected_until_its_deltas_were_trimmed_loads_a_snapshot() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", items_config("1h") + "keep.versions = 1");
    let first = items(1).publish(&env).await;
    let proxy = Proxy::start(env.redis.port).await;
    let node = ready_node(&env, &proxy.redis_flag()).await;
    // Until the node reports again, a trim would keep the snapshot that it was loading.
    wait_for_current_report(&env, "items").await;

    proxy.disconnect();
    for revision in 2..=8 {
        items(revision).write(&env);
        env.run(COLLECT_ONCE).await.succeeds();
    }
    env.run(&format!("export items --version {first}")).await.fails(2, "no version");
    proxy.restore();
    items(8).wait_until_served(&node).await;
}

#[tokio::test]
async fn a_slow_load_finishes_although_newer_versions_are_published_meanwhile() {
    const MAX_NODES: usize = 4;

    let env = TestEnv::start(LAB).await;
    env.write("c.toml", items_config("1h") + "keep.versions = 1");
    let proxy = Proxy::start(env.redis.port).await;
    // At this speed, the node's first attempt times out.
    proxy.throttle(400_000);

    // On a busy machine, publishing can be too slow to overtake a load. Another node then tries.
    let mut revision = 0;
    for _ in 0..MAX_NODES {
        let node = env.start_node(&proxy.redis_flag()).await;
        let is_ready = Cell::new(false);
        let publish_until_ready = async {
            while !is_ready.get() {
                revision += 1;
                Items { records: 60_000, revision, stride: 1 }.write(&env);
                env.run(COLLECT_ONCE).await.succeeds();
            }
        };
        let first_served_revision = async {
            let node = node.wait_until_ready().await;
            is_ready.set(true);
            node.record("items", "0").await.json()["revision"].as_u64().unwrap()
        };
        let ((), served) = tokio::join!(publish_until_ready, first_served_revision);
        if served + 1 < revision {
            return;
        }
    }
    panic!("nothing overtook the load of any node");
}

/// Returns a CSV file of 3000 records. Each has 4000 random bytes, which do not compress.
fn incompressible_csv() -> String {
    const NUMBERS_PER_RECORD: u64 = 250;

    let mut csv = String::from("id,noise\n");
    for id in 0..3000 {
        csv += &format!("{id},");
        for index in 0..NUMBERS_PER_RECORD {
            let noise = fastrand::Rng::with_seed(id * NUMBERS_PER_RECORD + index).u128(..);
            csv += &format!("{noise:032x}");
        }
        csv += "\n";
    }
    csv
}

#[tokio::test]
async fn fifty_nodes_that_reconnect_at_once_cost_redis_little_memory() {
    const NODES: u64 = 50;
    const DATASET_BYTES: u64 = 12_000_000;
    /// Each node has two segments in flight, and Redis rounds its buffers up.
    const MAX_BUFFER_BYTES_PER_NODE: u64 = 3_000_000;

    let env = TestEnv::start(LAB).await;
    env.write("t.csv", incompressible_csv());
    env.run("publish t t.csv --key id").await.succeeds();
    let proxy = Proxy::start(env.redis.port).await;
    proxy.disconnect();
    let redis_flag = proxy.redis_flag();
    let nodes = join_all((0..NODES).map(|_| env.start_node(&redis_flag))).await;

    let memory_before = env.redis.info("used_memory").await;
    proxy.restore();
    join_all(nodes.into_iter().map(Node::wait_until_ready)).await;

    let sent = proxy.take_reply_bytes() as u64;
    let growth = env.redis.info("used_memory_peak").await - memory_before;
    assert!(sent > NODES * DATASET_BYTES, "{sent} bytes were sent");
    assert!(growth < NODES * MAX_BUFFER_BYTES_PER_NODE, "{growth} bytes to send {sent}");
}
