//! Redis as it runs in production: with ACLs and TLS, behind Sentinel, or as a cluster.

use std::{fs, time::Instant};

use snapsync_common::store::{Notice, RedisStore, VersionStore, contract};
use snapsync_tests::harness::{
    Certificates, Node, Process, Redis, Signal, TestEnv, free_port, wait_until,
};

use crate::support::{COLLECTOR, LAB, PUBLISH_ITEMS, items, items_config};

async fn run_store_contract(url: &str) {
    let store = RedisStore::new(url.parse().unwrap(), "contract".parse().unwrap());
    contract::run(&store).await;
    let subscribers = store.notify(&Notice::ReportRequest).await.unwrap();
    assert_eq!(subscribers.is_none(), url.starts_with("redis+cluster"));
}

/// Starts a collector with a mirror, and a node that polls so rarely that it depends on notices.
async fn start_collector_and_node(
    env: &TestEnv,
    collector_flags: &str,
    node_flags: &str,
) -> (Process, Node) {
    env.write("c.toml", items_config("200ms") + "mirror.hash = 'items'");
    let collector = env.spawn(&format!("{COLLECTOR} {collector_flags}"));
    let node = env.start_node(&format!("--dataset items --poll 1h {node_flags}")).await;
    assert_change_reaches(env, &node, 1).await;
    (collector, node)
}

/// Changes the collector's source, and waits until `node` serves the change.
async fn assert_change_reaches(env: &TestEnv, node: &Node, revision: u64) {
    items(revision).write(env);
    items(revision).wait_until_served(node).await;
}

/// Waits until the reply to `command` contains `text`.
async fn wait_for_reply(redis: &Redis, command: &str, text: &str) {
    let what = format!("{command} on port {} shows {text}", redis.port);
    wait_until(&what, async || redis.query::<String>(command).await.unwrap().contains(text)).await;
}

#[tokio::test]
async fn a_single_redis_passes_the_store_contract() {
    let redis = Redis::start("").await;
    run_store_contract(&redis.url()).await;
}

/// Creates the users that the manual recommends, with the password `s3cr@t`.
async fn create_documented_users(redis: &Redis) {
    let manual = fs::read_to_string("../docs/redis.md").unwrap();
    for command in manual.lines().filter(|line| line.starts_with("ACL SETUSER ")) {
        redis.execute(&command.replace("PASSWORD", "s3cr@t").replace("MIRROR", "items")).await;
    }
}

#[tokio::test]
async fn the_documented_acls_are_sufficient_over_tls_with_a_custom_ca() {
    let certificates = Certificates::new().await;
    let tls_port = free_port();
    let env = TestEnv::with_redis(LAB, Redis::start(&certificates.redis_config(tls_port)).await);
    create_documented_users(&env.redis).await;
    let redis_flag = |login: &str, certificates: &Certificates| {
        format!("--redis rediss://{login}@localhost:{tls_port}/2?ca={}", certificates.ca)
    };
    let as_collector = redis_flag("collector:s3cr%40t", &certificates);
    let as_node = redis_flag("node:s3cr%40t", &certificates);

    let (collector, mut node) = start_collector_and_node(&env, &as_collector, &as_node).await;
    assert_change_reaches(&env, &node, 2).await;
    env.write("empty.csv", "id\n");
    env.run(&format!("publish items empty.csv --key id {as_collector}")).await.fails(3, "held");
    for command in ["rollback items --wait", "history items", "status", "delete items"] {
        env.run(&format!("{command} {as_collector}")).await.succeeds();
    }
    node.process.terminate().await;
    let denials = env.redis.query::<Vec<redis::Value>>("ACL LOG").await;
    assert_eq!(denials, Ok(Vec::new()), "{}", collector.log());

    env.run(&format!("{PUBLISH_ITEMS} {as_node}")).await.fails(1, "permissions");

    let wrong_password = redis_flag("node:hunter2", &certificates);
    let output = env.run(&format!("status {wrong_password}")).await.fails(1, "WRONGPASS");
    assert!(!output.stderr.contains("hunter2"));

    let other_certificates = Certificates::new().await;
    let wrong_ca = redis_flag("node:s3cr%40t", &other_certificates);
    env.run(&format!("status {wrong_ca}")).await.fails(1, "certificate");
}

#[tokio::test]
async fn the_collector_and_nodes_follow_a_sentinel_failover() {
    let mut env = TestEnv::with_redis(LAB, Redis::start("repl-diskless-sync-delay 0").await);
    let master_port = env.redis.port;
    let replica = Redis::start(&format!("replicaof 127.0.0.1 {master_port}")).await;
    // Sentinel can only promote a replica that has synced, and that Sentinel has discovered.
    wait_for_reply(&replica, "INFO replication", "master_link_status:up").await;
    let sentinel_config = format!(
        "sentinel monitor main 127.0.0.1 {master_port} 1\n\
         sentinel down-after-milliseconds main 2000"
    );
    let sentinel = Redis::start(&sentinel_config).await;
    wait_for_reply(&sentinel, "INFO sentinel", "slaves=1").await;

    let dead_port = free_port();
    env.url = format!("redis+sentinel://127.0.0.1:{dead_port},127.0.0.1:{}/main", sentinel.port);
    let (_collector, node) = start_collector_and_node(&env, "", "").await;

    // The master is frozen rather than killed, so that no closed connection reveals the failure.
    env.redis.process.signal(Signal::STOP);
    assert_change_reaches(&env, &node, 2).await;
    // The collector writes the mirror after the version, so a node can be faster.
    wait_until("the new master has the mirror", async || {
        replica.query("HLEN items").await == Ok(500)
    })
    .await;
    assert_change_reaches(&env, &node, 3).await;
}

#[tokio::test]
async fn a_node_follows_a_replica_quietly_and_reports_once_that_is_promoted() {
    let env = TestEnv::with_redis(LAB, Redis::start("repl-diskless-sync-delay 0").await);
    let replica = Redis::start(&format!("replicaof 127.0.0.1 {}", env.redis.port)).await;
    wait_for_reply(&replica, "INFO replication", "master_link_status:up").await;
    let node = env.start_node(&format!("--redis {}", replica.url())).await;
    node.process.wait_for_log("replica").await;

    let started = Instant::now();
    let connections_before = replica.info("total_connections_received").await;
    for revision in [1, 2] {
        items(revision).publish(&env).await;
        items(revision).wait_until_served(&node).await;
    }
    let connections = replica.info("total_connections_received").await - connections_before;
    assert!(connections <= 2 * started.elapsed().as_secs() + 4, "{connections}");
    assert_eq!(node.process.log_count("is a read-only replica"), 1, "{}", node.process.log());
    assert_eq!(node.process.log_count("`status` and `--wait`"), 1);

    replica.execute("REPLICAOF NO ONE").await;
    wait_until("the node reports", async || replica.query("HLEN snapsync:nodes").await == Ok(1))
        .await;
}

/// A server in a Redis cluster.
struct ClusterMember {
    redis: Redis,
    id: String,
    bus_port: u16,
}

impl ClusterMember {
    async fn start() -> Self {
        let bus_port = free_port();
        let config = format!(
            "cluster-enabled yes\ncluster-port {bus_port}\ncluster-node-timeout 2000\n\
             repl-diskless-sync-delay 0"
        );
        let redis = Redis::start(&config).await;
        let id = redis.query("CLUSTER MYID").await.unwrap();
        Self { redis, id, bus_port }
    }
}

/// Three masters and a replica. At first, `source` has all the slots but two.
struct Cluster {
    source: ClusterMember,
    destination: ClusterMember,
    /// A third master, which a failover needs for its majority.
    voter: ClusterMember,
    /// The replica of `destination`.
    replica: ClusterMember,
}

impl Cluster {
    async fn start() -> Self {
        let (source, destination, voter, replica) = tokio::join!(
            ClusterMember::start(),
            ClusterMember::start(),
            ClusterMember::start(),
            ClusterMember::start(),
        );
        for (master, slots) in [(&source, "2 16383"), (&destination, "1 1"), (&voter, "0 0")] {
            master.redis.execute(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
        }
        let meet = format!("CLUSTER MEET 127.0.0.1 {} {}", source.redis.port, source.bus_port);
        for member in [&destination, &voter, &replica] {
            member.redis.execute(&meet).await;
        }
        let replicate = format!("CLUSTER REPLICATE {}", destination.id);
        wait_until("the replica joins", async || {
            replica.redis.query::<()>(&replicate).await.is_ok()
        })
        .await;
        for member in [&source, &destination, &voter, &replica] {
            wait_for_reply(&member.redis, "CLUSTER INFO", "known_nodes:4").await;
            wait_for_reply(&member.redis, "CLUSTER INFO", "state:ok").await;
        }
        Self { source, destination, voter, replica }
    }

    /// Returns a URL that does not name `source`, so that clients must discover it.
    fn url(&self) -> String {
        let Self { destination, voter, .. } = self;
        format!(
            "redis+cluster://127.0.0.1:{},127.0.0.1:{}",
            destination.redis.port, voter.redis.port
        )
    }

    async fn begin_slot_move(&self, slot: u16) {
        let Self { source, destination, .. } = self;
        destination.redis.execute(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", source.id)).await;
        source.redis.execute(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", destination.id)).await;
    }

    async fn finish_slot_move(&self, slot: u16) {
        let Self { source, destination, voter, .. } = self;
        let port = destination.redis.port;
        let get_one_key = format!("CLUSTER GETKEYSINSLOT {slot} 1");
        while let Some(key) = source.redis.query::<Vec<String>>(&get_one_key).await.unwrap().pop() {
            source.redis.execute(&format!("MIGRATE 127.0.0.1 {port} {key} 0 5000 REPLACE")).await;
        }
        for master in [destination, source, voter] {
            master.redis.execute(&format!("CLUSTER SETSLOT {slot} NODE {}", destination.id)).await;
        }
    }
}

#[tokio::test]
async fn the_collector_and_nodes_follow_a_slot_move_and_a_failover_in_a_cluster() {
    let mut cluster = Cluster::start().await;
    let mut env = TestEnv::start(LAB).await;
    env.url = cluster.url();
    let ((_collector, node), ()) =
        tokio::join!(start_collector_and_node(&env, "", ""), run_store_contract(&env.url));

    let slot = cluster.source.redis.query("CLUSTER KEYSLOT items").await.unwrap();
    cluster.begin_slot_move(slot).await;
    items(2).write(&env);
    cluster.finish_slot_move(slot).await;
    assert_change_reaches(&env, &node, 2).await;

    let replica = &cluster.replica.redis;
    wait_until("the replica has data", async || replica.query::<u64>("DBSIZE").await.unwrap() > 0)
        .await;
    cluster.destination.redis.process.kill();
    assert_change_reaches(&env, &node, 3).await;
    assert_eq!(replica.query("EXISTS snapsync:{items}:versions").await, Ok(1));
    assert_change_reaches(&env, &node, 4).await;
}
