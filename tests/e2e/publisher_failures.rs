//! A publisher dies, stalls, loses a reply or runs out of room. The head stays complete.

use snapsync_tests::harness::{Proxy, ProxyFault, Signal, TestEnv, wait_until};

use crate::support::{
    COLLECT_ONCE, Items, LAB, PUBLISH_ITEMS, expire_lease, head_version, items, ready_node,
};

#[tokio::test]
async fn a_publisher_killed_at_any_step_leaves_a_complete_head_and_no_orphaned_segments() {
    let env = TestEnv::start(LAB).await;
    let proxy = Proxy::start(env.redis.port).await;
    let node = env.start_node("").await;
    let mut committed = items(1);
    committed.publish(&env).await;

    for (revision, last_request, is_committed) in [
        (2, "put", false),
        (3, "commit", false),
        (4, "published items", true),
        (5, "release", true),
    ] {
        items(revision).write(&env);
        proxy.inject_fault(last_request, ProxyFault::LoseRequest);
        let mut publisher = env.spawn(&format!("{PUBLISH_ITEMS} {}", proxy.redis_flag()));
        proxy.wait_for_fault().await;
        publisher.kill();

        if is_committed {
            committed = items(revision);
        }
        committed.wait_until_served(&node).await;
        expire_lease(&env, "items").await;
    }
    assert_eq!(env.redis.query("ZCARD snapsync:{items}:deltas").await, Ok(2));
}

#[tokio::test]
async fn a_publisher_that_stalls_past_its_lease_cannot_overwrite_its_successor() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    env.write("c.toml", "[datasets.items]\nkey = 'id'\nsource.command = ['sh', 'slow.sh']");
    env.write(
        "slow.sh",
        "cp items.jsonl old; touch started; until [ -e go ]; do sleep 0.05; done; cat old",
    );
    items(2).write(&env);
    let mut stalled = env.spawn(COLLECT_ONCE);
    wait_until("the publisher has the lease", async || env.path("started").exists()).await;
    // It reads the head while its source runs. If it were stopped during such a call, it would
    // report a timeout instead of the lost lease.
    stalled.wait_until_idle().await;
    stalled.signal(Signal::STOP);

    let version = items(3).publish(&env).await;
    env.write("go", "");
    stalled.signal(Signal::CONT);
    assert_eq!(stalled.wait_for_exit().await, Some(1));
    stalled.wait_for_log("the lease was lost").await;
    assert_eq!(items(3).wait_until_served(&env.start_node("").await).await, version);
}

#[tokio::test]
async fn a_publisher_finds_out_whether_a_commit_without_a_reply_succeeded() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let proxy = Proxy::start(env.redis.port).await;
    let publish = format!("{PUBLISH_ITEMS} --json {}", proxy.redis_flag());
    items(2).write(&env);

    proxy.inject_fault("commit", ProxyFault::LoseRequest);
    env.run(&publish).await.fails(1, "no answer");
    assert_eq!(head_version(&env, "items").await, Some(first));

    proxy.inject_fault("commit", ProxyFault::LoseReply);
    let published = env.run(&publish).await.succeeds().json();
    assert_eq!(published["outcome"], "published");
    assert_eq!(published["version"], head_version(&env, "items").await.unwrap());
}

#[tokio::test]
async fn a_full_redis_fails_the_publish_clearly_and_keeps_the_head() {
    let env = TestEnv::start(LAB).await;
    let large = |revision| Items { records: 30_000, revision, stride: 1 };
    let version = large(1).publish(&env).await;
    let node = ready_node(&env, "").await;

    // First Redis fills up in the middle of the publish, and then it is full from the start.
    let used_memory = env.redis.info("used_memory").await;
    Items { records: 59_000, ..large(2) }.write(&env);
    for max_memory in [used_memory + 200_000, 1] {
        env.redis.execute(&format!("CONFIG SET maxmemory {max_memory}")).await;
        env.run(PUBLISH_ITEMS).await.fails(1, "Redis is out of memory");
    }
    assert_eq!(large(1).wait_until_served(&env.start_node("").await).await, version);

    let count_segments = async |range: &str| {
        env.redis
            .query::<u64>(&format!("ZCOUNT snapsync:{{items}}:snapshots {range}"))
            .await
            .unwrap()
    };
    let segments_of_head = count_segments(&format!("{version} {version}")).await;
    assert_eq!(count_segments("-inf +inf").await, segments_of_head);

    env.redis.execute("CONFIG SET maxmemory 0").await;
    large(2).publish(&env).await;
    large(2).wait_until_served(&node).await;
}
