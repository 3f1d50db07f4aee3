//! Redis loses or damages data, and publishers die. Redis heals, and nodes never go back.

use std::time::Duration;

use redis::cmd;
use snapsync_tests::harness::{Node, Process, Proxy, ProxyFault, Redis, Signal, TestEnv, until};
use tokio::time::Instant;

use crate::{Items, LAB, config, items};

/// A collector whose next scheduled run is an hour away, and a node that serves `items(1)`.
async fn settled() -> (TestEnv, Process, Node, u64) {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", config("1h"));
    items(1).write(&env);
    let (collector, node) = (env.spawn("collector -c c.toml"), env.node("").await);
    let version = items(1).reaches(&node).await;
    (env, collector, node, version)
}

/// Waits until Redis alone can supply `content`, in a version above `version`.
async fn heals(env: &TestEnv, content: Items, version: u64) -> u64 {
    let head = async || env.json("status").await["datasets"]["items"]["version"].as_u64();
    until("Redis has a new head", async || head().await > Some(version)).await;
    let exported = env.run("export items").await.ok().stdout;
    assert_eq!(exported.lines().next(), Some(&*content.record(0).to_string()));
    assert_eq!(exported.lines().count(), content.records);
    head().await.unwrap()
}

#[tokio::test]
async fn a_running_collector_refills_an_empty_redis_at_once_and_without_its_source() {
    let (mut env, _collector, node, mut version) = settled().await;
    std::fs::remove_file(env.path("items.jsonl")).unwrap();
    env.redis.restart().await;
    version = heals(&env, items(1), version).await;
    env.redis.tell("FLUSHALL").await;
    version = heals(&env, items(1), version).await;
    until("the node follows", async || node.version("items").await == Some(version)).await;
}

#[tokio::test]
async fn cron_refills_an_empty_redis_from_a_node_even_if_the_source_fails() {
    let (mut env, collector, _node, version) = settled().await;
    drop(collector);
    env.write("items.jsonl", "broken");
    env.redis.restart().await;
    env.run("collector -c c.toml --once").await.fails(2, "items.jsonl, line 1");
    heals(&env, items(1), version).await;
}

#[tokio::test]
async fn after_an_older_dump_nodes_converge_even_if_the_source_equals_its_head() {
    let mut env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    env.redis.tell("SAVE").await;
    let lost = items(2).publish(&env).await;
    // Its report still counts, although no one can fetch a copy from it.
    let node = env.node("--advertise http://127.0.0.1:1").await;
    items(2).reaches(&node).await;

    env.redis.restart().await;
    assert_eq!(items(2).reaches(&node).await, lost);
    assert!(items(1).publish(&env).await > lost);
    items(1).reaches(&node).await;
}

#[tokio::test]
async fn an_evicted_key_is_noticed_and_written_again() {
    let (env, _collector, node, mut version) = settled().await;
    for (revision, key) in [(2, "deltas"), (3, "snapshots"), (4, "versions")] {
        version = version.max(items(revision).publish(&env).await);
        items(revision).reaches(&node).await;
        env.redis.tell(&format!("DEL snapsync:{{items}}:{key}")).await;
        version = heals(&env, items(revision), version).await;
    }
    env.redis.tell("DEL snapsync:datasets").await;
    until("it is listed again", async || env.redis.ask("EXISTS snapsync:datasets").await == Ok(1))
        .await;
}

/// Flips a bit in the last member of one of the dataset's keys.
async fn corrupt(redis: &Redis, key: &str) {
    let key = format!("snapsync:{{items}}:{key}");
    let last = redis.ask::<Vec<(Vec<u8>, u64)>>(&format!("ZRANGE {key} -1 -1 WITHSCORES")).await;
    let (mut member, score) = last.unwrap().remove(0);
    let mut swap = redis::pipe();
    swap.atomic().add_command(cmd("ZREM").arg(&key).arg(&member).clone());
    *member.last_mut().unwrap() ^= 1;
    swap.zadd(&key, member, score).exec_async(&mut redis.connect().await.unwrap()).await.unwrap();
}

#[tokio::test]
async fn a_corrupt_segment_or_manifest_is_noticed_and_written_again() {
    let (env, _collector, _node, mut version) = settled().await;
    for key in ["snapshots", "versions"] {
        corrupt(&env.redis, key).await;
        let restored = async || env.json("status").await["datasets"]["items"]["version"].as_u64();
        until("it is noticed", async || restored().await > Some(version)).await;
        version = heals(&env, items(1), version).await;
    }
}

#[tokio::test]
async fn a_node_that_cannot_apply_a_version_keeps_and_reports_the_old_one() {
    let env = TestEnv::start(LAB).await;
    let (old, link) = (items(1).publish(&env).await, Proxy::to(env.redis.port).await);
    let node = env.node(&link.flag()).await.ready().await;
    link.cut();
    items(2).publish(&env).await;
    corrupt(&env.redis, "deltas").await;
    link.mend();

    let position = async || env.json("status").await["nodes"][0]["datasets"]["items"].clone();
    until("it says why", async || position().await["error"].to_string().contains("checksum")).await;
    assert_eq!(position().await["version"], old);
    assert_eq!(items(1).reaches(&node).await, old);
    assert_eq!(node.get("/ready").await.status, 200);

    // The same flip mends the segment, and only a retry can find that out.
    corrupt(&env.redis, "deltas").await;
    items(2).reaches(&node).await;
    assert_eq!(node.process.log().matches("cannot switch").count(), 1);
}

#[tokio::test]
async fn a_publisher_killed_at_any_step_leaves_a_whole_head_and_no_litter() {
    let env = TestEnv::start(LAB).await;
    let (link, node) = (Proxy::to(env.redis.port).await, env.node("").await);
    let mut served = items(1);
    served.publish(&env).await;
    let steps = [("put", false), ("commit", false), ("published items", true), ("release", true)];
    for (revision, (step, is_committed)) in (2..).zip(steps) {
        items(revision).write(&env);
        link.trap(step, ProxyFault::Swallow);
        let publisher = env.spawn(&format!("publish items items.jsonl --key id {}", link.flag()));
        link.sprung().await;
        drop(publisher);
        served = if is_committed { items(revision) } else { served };
        served.reaches(&node).await;
        // Stands for the ten seconds in which the lease runs out.
        env.redis.tell("DEL snapsync:{items}:lease").await;
    }
    assert_eq!(env.redis.ask("ZCARD snapsync:{items}:deltas").await, Ok(2));
}

#[tokio::test]
async fn a_publisher_paused_past_its_lease_cannot_write_over_its_successor() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    env.write("c.toml", "[datasets.items]\nkey = 'id'\nsource.command = ['sh', 'slow.sh']");
    env.write(
        "slow.sh",
        "cp items.jsonl old; touch started; until [ -e go ]; do sleep 0.05; done; cat old",
    );
    items(2).write(&env);
    let mut loser = env.spawn("collector -c c.toml --once");
    until("it has the lease", async || env.path("started").exists()).await;
    loser.signal(Signal::STOP);

    let version = items(3).publish(&env).await;
    env.write("go", "");
    loser.signal(Signal::CONT);
    assert_eq!(loser.exit().await, Some(1));
    loser.says("the lease was lost").await;
    assert_eq!(items(3).reaches(&env.node("").await).await, version);
}

#[tokio::test]
async fn a_publisher_finds_out_whether_a_commit_without_a_reply_landed() {
    let env = TestEnv::start(LAB).await;
    let (first, link) = (items(1).publish(&env).await, Proxy::to(env.redis.port).await);
    let publish = format!("publish items items.jsonl --key id --json {}", link.flag());
    let head = async || env.json("status").await["datasets"]["items"]["version"].clone();
    items(2).write(&env);

    link.trap("commit", ProxyFault::Swallow);
    env.run(&publish).await.fails(1, "no answer");
    assert_eq!(head().await, first);

    link.trap("commit", ProxyFault::LoseReply);
    let published = env.run(&publish).await.ok().json();
    assert_eq!(
        (&published["outcome"], &published["version"]),
        (&"published".into(), &head().await)
    );
}

#[tokio::test]
async fn a_full_redis_fails_the_publish_clearly_and_keeps_the_head() {
    let env = TestEnv::start(LAB).await;
    let large = |revision| Items { records: 30_000, revision, stride: 1 };
    let version = large(1).publish(&env).await;
    let node = env.node("").await.ready().await;
    let limit = env.redis.info("used_memory").await + 200_000;
    env.redis.tell(&format!("CONFIG SET maxmemory {limit}")).await;
    for _again in 0..2 {
        Items { records: 59_000, ..large(2) }.write(&env);
        env.run("publish items items.jsonl --key id").await.fails(1, "Redis is out of memory");
        env.redis.tell("CONFIG SET maxmemory 1").await;
    }
    assert_eq!(large(1).reaches(&env.node("").await).await, version);
    assert_eq!(
        env.redis.ask("ZCOUNT snapsync:{items}:snapshots -inf +inf").await,
        env.redis
            .ask::<u64>(&format!("ZCOUNT snapsync:{{items}}:snapshots {version} {version}"))
            .await
    );

    env.redis.tell("CONFIG SET maxmemory 0").await;
    large(2).publish(&env).await;
    large(2).reaches(&node).await;
}

#[tokio::test]
async fn of_two_collectors_one_publishes_and_the_other_takes_over() {
    let env = TestEnv::start(LAB).await;
    let start = |name: &str| {
        let source = format!("['sh', '-c', 'echo {name} >> turns; cat items.jsonl']");
        env.write(
            name,
            format!("[datasets.items]\nkey = 'id'\nevery = '200ms'\nsource.command = {source}"),
        );
        env.spawn(&format!("collector -c {name}"))
    };
    items(1).write(&env);
    let (mut collectors, node) = ([start("a"), start("b")], env.node("").await);
    let turns = || std::fs::read_to_string(env.path("turns")).unwrap_or_default();
    until("one has twenty turns in a row", async || {
        ["a\n", "b\n"].iter().any(|one| turns().ends_with(&one.repeat(20)))
    })
    .await;

    collectors[usize::from(turns().ends_with("b\n"))].kill();
    let killed = Instant::now();
    items(2).write(&env);
    items(2).reaches(&node).await;
    // A lease, and as much again for a busy machine.
    assert!(killed.elapsed() < Duration::from_secs(20));
}
