//! What an earlier release stored still opens, whole.
//!
//! The release with format 1 wrote the Redis dump and the disk cache in `tests/format-1`. Never
//! regenerate them. They hold these datasets:
//!
//! - `prices`: a snapshot and two deltas, with two indexes, a mirror and a held collection.
//! - `rates`: rolled back, and therefore paused.
//! - `retired`: deleted.
//! - `items`: fed by the stream `shop`, which has a checkpoint and one parked message.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Value, json};
use snapsync_tests::harness::{Node, Redis, TestEnv};

use crate::support::{LAB, MAX_PAGE_SIZE, ready_node};

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/format-1");

const FIRST_PRICES_VERSION: u64 = 1_798_319_424_958;
const LAST_PRICES_VERSION: u64 = 1_798_319_428_211;

const STREAM_CONFIG: &str = "
    [streams.shop]
    source = { file = 'changes.jsonl', format = 'maxwell' }
    routes.items = { table = 'shop.item', key = 'id', target.dataset = 'items' }";

/// Starts a Redis from the stored dump. It saves nothing, so the dump stays as it is.
async fn env_with_stored_dump() -> TestEnv {
    let redis = Redis::start(&format!("dir '{FORMAT_1}'")).await;
    TestEnv::with_redis(LAB, redis)
}

/// Returns the first `count` records of `prices`, of which the first `raised` cost 1,000 more.
fn prices(count: u32, raised: u32) -> BTreeMap<String, Value> {
    let record = |id: u32| {
        let price = if id <= raised { id + 1000 } else { id };
        let name = format!("élan {id}");
        let group = format!("g{}", id % 3);
        json!({ "id": id.to_string(), "name": name, "group": group, "price": price })
    };
    (1..=count).map(|id| (id.to_string(), record(id))).collect()
}

async fn assert_serves_stored_data(node: &Node) {
    let listing = node.list("prices", MAX_PAGE_SIZE).await.unwrap();
    assert_eq!(listing, (LAST_PRICES_VERSION, prices(300, 4)));
    let by_name = node.get("/v1/datasets/prices/by/name/élan 7").await;
    assert_eq!(by_name.json()["price"], 7);
    assert_eq!(node.record("rates", "eur").await.json()["rate"], "1.1");
    assert_eq!(node.record("retired", "eur").await.status, 404);
    assert_eq!(node.record("items", "2").await.json(), json!({ "id": 2, "name": "desk" }));
}

#[tokio::test]
async fn a_format_1_dump_is_served_and_keeps_its_pause_its_held_data_and_its_history() {
    let env = env_with_stored_dump().await;
    let node = ready_node(&env, "").await;
    assert_serves_stored_data(&node).await;
    assert_eq!(env.json("status").await["datasets"]["rates"]["paused"], true);

    env.run("approve prices").await.succeeds();
    assert_exports(&env, "prices", &prices(10, 4)).await;
    let mirrored: u64 = env.redis.query("HLEN prices-copy").await.unwrap();
    assert_eq!(mirrored, 10);

    env.run(&format!("rollback prices --to {FIRST_PRICES_VERSION}")).await.succeeds();
    assert_exports(&env, "prices", &prices(300, 0)).await;
}

#[tokio::test]
async fn a_stream_continues_from_a_format_1_dump() {
    let env = env_with_stored_dump().await;
    env.write("s.toml", STREAM_CONFIG);
    let parked = env.run("parked -c s.toml list").await.succeeds();
    assert!(parked.stdout.contains("#66335235df8b63ac"), "{parked:?}");

    let sofa = json!({ "id": 3, "name": "sofa" });
    let insert = json!({ "database": "shop", "table": "item", "type": "insert", "data": sofa });
    env.write("changes.jsonl", insert.to_string());
    env.run("stream -c s.toml").await.fails(3, "1 parked");
    let expected = [
        ("1".into(), json!({ "id": 1, "name": "lamp" })),
        ("2".into(), json!({ "id": 2, "name": "desk" })),
        ("3".into(), sofa),
    ];
    assert_exports(&env, "items", &expected.into()).await;
}

#[tokio::test]
async fn a_node_starts_from_a_format_1_disk_cache() {
    let mut env = TestEnv::start(LAB).await;
    env.redis.process.kill();
    let cache = env.path("cache/snapsync");
    fs::create_dir_all(&cache).unwrap();
    for file in fs::read_dir(Path::new(FORMAT_1).join("cache/snapsync")).unwrap() {
        let file = file.unwrap();
        fs::copy(file.path(), cache.join(file.file_name())).unwrap();
    }
    let node = ready_node(&env, "--cache-dir cache").await;
    assert_serves_stored_data(&node).await;
}

async fn assert_exports(env: &TestEnv, dataset: &str, expected: &BTreeMap<String, Value>) {
    let export = env.run(&format!("export {dataset}")).await.succeeds();
    let records: Vec<Value> =
        export.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(records.iter().eq(expected.values()), "{records:?}");
}
