//! Redis as it runs in production.

use futures_util::future::join_all;
use snapsync_common::{
    Namespace,
    store::{RedisStore, contract},
};
use snapsync_tests::harness::{
    Certificates, Node, Process, Redis, Signal, TestEnv, free_port, until,
};

use crate::{LAB, config, items};

async fn keeps_the_contract(url: &str) {
    contract::run(&RedisStore::new(url.parse().unwrap(), "contract".parse::<Namespace>().unwrap()))
        .await;
}

/// A running collector and a node that polls so rarely that it depends on notices.
async fn running(env: &TestEnv, collector: &str, node: &str) -> (Process, Node) {
    env.write("c.toml", config("200ms") + "mirror.hash = 'items'");
    let collector = env.spawn(&format!("collector -c c.toml {collector}"));
    let node = env.node(&format!("--dataset items --poll 1h {node}")).await;
    follows(env, &node, 1).await;
    (collector, node)
}

async fn follows(env: &TestEnv, node: &Node, revision: u64) {
    items(revision).write(env);
    items(revision).reaches(node).await;
}

#[tokio::test]
async fn redis_keeps_the_contract() {
    keeps_the_contract(&Redis::start("").await.url()).await;
}

#[tokio::test]
async fn the_documented_acls_suffice_over_tls_with_a_custom_ca() {
    let manual = std::fs::read_to_string("../docs/redis.md").unwrap();
    let users: Vec<_> =
        manual.lines().filter_map(|line| line.strip_prefix("ACL SETUSER ")).collect();
    let (certificates, port) = (Certificates::new().await, free_port());
    let env = TestEnv::on(LAB, Redis::start(&certificates.for_redis(port)).await);
    for user in users {
        env.redis
            .tell(&format!(
                "ACL SETUSER {}",
                user.replace("PASSWORD", "s3cr@t").replace("MIRROR", "items")
            ))
            .await;
    }
    let flag =
        |login: &str, ca: &str| format!("--redis rediss://{login}@localhost:{port}/2?ca={ca}");
    let (writer, reader) =
        (flag("collector:s3cr%40t", &certificates.ca), flag("node:s3cr%40t", &certificates.ca));
    let (collector, mut node) = running(&env, &writer, &reader).await;
    follows(&env, &node, 2).await;
    env.write("empty.csv", "id\n");
    env.run(&format!("publish items empty.csv --key id {writer}")).await.fails(3, "held");
    for command in ["rollback items --wait", "history items", "status", "delete items"] {
        env.run(&format!("{command} {writer}")).await.ok();
    }
    node.process.signal(Signal::TERM);
    node.process.exit().await;
    assert_eq!(
        env.redis.ask::<Vec<redis::Value>>("ACL LOG").await,
        Ok(Vec::new()),
        "{}",
        collector.log()
    );

    env.run(&format!("publish items items.jsonl --key id {reader}")).await.fails(1, "permissions");
    let refused = env.run(&format!("status {}", flag("node:hunter2", &certificates.ca))).await;
    assert!(!refused.fails(1, "WRONGPASS").stderr.contains("hunter2"));
    let other = Certificates::new().await;
    env.run(&format!("status {}", flag("node:s3cr%40t", &other.ca))).await.fails(1, "certificate");
}

#[tokio::test]
async fn sentinel_is_followed_through_a_failover() {
    let mut env = TestEnv::on(LAB, Redis::start("repl-diskless-sync-delay 0").await);
    let replica = Redis::start(&format!("replicaof 127.0.0.1 {}", env.redis.port)).await;
    until("the replica is there", async || env.redis.info("connected_slaves").await == 1).await;
    let monitor = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 2000",
        env.redis.port
    );
    let sentinel = Redis::start(&monitor).await;
    env.url =
        format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", free_port(), sentinel.port);
    let (_collector, node) = running(&env, "", "").await;

    // Frozen rather than killed, so that no closed connection gives it away.
    env.redis.process.signal(Signal::STOP);
    follows(&env, &node, 2).await;
    assert_eq!(replica.ask("HLEN items").await, Ok(500));
    follows(&env, &node, 3).await;
}

#[tokio::test]
async fn a_cluster_is_followed_through_a_slot_move_and_a_failover() {
    let start = async |_| {
        let bus = free_port();
        let settings = format!(
            "cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 2000\nrepl-diskless-sync-delay 0"
        );
        (Redis::start(&settings).await, bus)
    };
    let (mut members, buses): (Vec<_>, Vec<_>) =
        join_all((0..4).map(start)).await.into_iter().unzip();
    let id = async |member: &Redis| member.ask::<String>("CLUSTER MYID").await.unwrap();
    let slot: u16 = members[0].ask("CLUSTER KEYSLOT items").await.unwrap();
    for (member, slots) in members.iter().zip(["2 16383", "1 1", "0 0"]) {
        member.tell(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
    }
    for member in &members[1..] {
        member.tell(&format!("CLUSTER MEET 127.0.0.1 {} {}", members[0].port, buses[0])).await;
    }
    let (from, to) = (id(&members[0]).await, id(&members[1]).await);
    until("the replica joins", async || {
        members[3].ask::<()>(&format!("CLUSTER REPLICATE {to}")).await.is_ok()
    })
    .await;
    for member in &members {
        let info = async || member.ask::<String>("CLUSTER INFO").await.unwrap();
        until("the cluster is up", async || {
            ["state:ok", "known_nodes:4"].iter().all({
                let info = info().await;
                move |line| info.contains(line)
            })
        })
        .await;
    }
    let mut env = TestEnv::start(LAB).await;
    env.url =
        format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", members[1].port, members[2].port);
    let ((_collector, node), ()) =
        tokio::join!(running(&env, "", ""), keeps_the_contract(&env.url));

    members[1].tell(&format!("CLUSTER SETSLOT {slot} IMPORTING {from}")).await;
    members[0].tell(&format!("CLUSTER SETSLOT {slot} MIGRATING {to}")).await;
    items(2).write(&env);
    while let Some(key) = members[0]
        .ask::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))
        .await
        .unwrap()
        .pop()
    {
        members[0]
            .tell(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000 REPLACE", members[1].port))
            .await;
    }
    for index in [1, 0, 2] {
        members[index].tell(&format!("CLUSTER SETSLOT {slot} NODE {to}")).await;
    }
    follows(&env, &node, 2).await;
    until("the replica has it", async || members[3].ask::<u64>("DBSIZE").await.unwrap() > 0).await;

    members[1].process.kill();
    follows(&env, &node, 3).await;
    assert_eq!(members[3].ask("EXISTS snapsync:{items}:versions").await, Ok(1));
    follows(&env, &node, 4).await;
}
