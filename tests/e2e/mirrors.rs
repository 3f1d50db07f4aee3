//! Mirrors: plain Redis hashes and sorted sets that contain a dataset's newest version.

use std::cell::Cell;

use serde_json::Value;
use snapsync_tests::harness::TestEnv;

use crate::support::{COLLECT_ONCE, Items, LAB, head_version, items_config};

/// Returns data in which every record, and the number of records, changes with each revision.
fn mirrored_items(revision: u64) -> Items {
    Items { records: 3000 + revision as usize % 2, revision, stride: 1 }
}

/// Returns the config of a dataset that has the same name as its mirror's type and key.
fn mirror_config(kind: &str) -> String {
    let dataset = items_config("1h").replace("items]", &format!("{kind}]"));
    format!("{dataset}mirror.{kind} = '{kind}'\n")
}

/// Reads a mirror with `command`, asserts that it is one complete revision, and returns that.
async fn read_revision(env: &TestEnv, command: &str) -> u64 {
    let records: Vec<String> = env.redis.query(command).await.unwrap();
    let revision_of = |json: &str| json.parse::<Value>().unwrap()["revision"].as_u64().unwrap();
    let revision = revision_of(&records[0]);
    assert!(records.iter().all(|record| revision_of(record) == revision));
    assert_eq!(records.len(), mirrored_items(revision).records);
    revision
}

#[tokio::test]
async fn a_mirror_is_always_complete_follows_rollbacks_and_is_restored_if_deleted() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", mirror_config("hash") + &mirror_config("zset"));
    let collect = async |revision| {
        mirrored_items(revision).write(&env);
        env.run(COLLECT_ONCE).await.succeeds();
    };
    let hash_revision = async || read_revision(&env, "HVALS hash").await;
    let zset_revision = async || read_revision(&env, "ZRANGE zset 0 -1").await;
    collect(1).await;

    let is_done = Cell::new(false);
    let keep_collecting = async {
        for revision in 2..=6 {
            collect(revision).await;
        }
        is_done.set(true);
    };
    let keep_reading = async {
        while !is_done.get() {
            hash_revision().await;
            zset_revision().await;
        }
    };
    tokio::join!(keep_collecting, keep_reading);
    let version = head_version(&env, "zset").await.unwrap();
    assert_eq!(env.redis.query(&format!("ZCOUNT zset {version} {version}")).await, Ok(3000));
    assert_eq!(env.redis.query("HGET hash 7").await, Ok(mirrored_items(6).record(7).to_string()));

    env.redis.execute("DEL zset").await;
    collect(6).await;
    env.run("rollback hash").await.succeeds();
    assert_eq!(hash_revision().await, 5);
    assert_eq!(zset_revision().await, 6);

    env.run("delete zset").await.succeeds();
    assert_eq!(env.redis.query("EXISTS zset").await, Ok(0));
    assert_eq!(env.redis.query("TTL hash").await, Ok(-1), "the mirror never expires");
}
