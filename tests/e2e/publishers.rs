//! Publishers with wrong clocks or long histories, and operators' commands during a collection.

use std::{future::ready, sync::Arc};

use snapsync_collector::{Collection, LeaseGuard, PublishContext, PublishPolicy, Publisher};
use snapsync_common::{
    Clock, DatasetName, History, Services, Timestamp, Version,
    format::Retention,
    store::{RedisStore, Store},
};
use snapsync_node::{Node, NodeConfig};
use snapsync_tests::harness::{TestEnv, wait_until};

use crate::support::{COLLECT_ONCE, LAB, items};

const HOUR_MILLIS: i64 = 3_600_000;

fn dataset() -> DatasetName {
    "items".parse().unwrap()
}

fn store(env: &TestEnv) -> Arc<dyn Store> {
    Arc::new(RedisStore::new(env.url.parse().unwrap(), Default::default()))
}

/// Returns the services of a process whose clock is `hours_ahead` of the true time.
fn services(store: &Arc<dyn Store>, hours_ahead: i64) -> Services {
    let mut services = Services::new(store.clone());
    let skew = hours_ahead * HOUR_MILLIS;
    services.clock =
        Clock::new(move || Timestamp(Clock::system().now().0.saturating_add_signed(skew)));
    services
}

/// Publishes one record that has `revision`, as a new process would. Returns the version.
async fn publish(services: Services, keep: Retention, revision: u32) -> Version {
    let context = PublishContext::new(services);
    let mut policy = PublishPolicy::default();
    policy.settings.get_or_insert_default().keep = keep;
    let collection = Collection::from_records([("a", format!(r#"{{"n":{revision}}}"#))]);
    let lease = LeaseGuard::force_acquire(&context, &dataset()).await.unwrap();
    let mut publisher = Publisher::new(context, dataset(), policy);
    publisher.publish(&lease, ready(collection)).await.unwrap().version
}

async fn stored_versions(store: &Arc<dyn Store>) -> Vec<Version> {
    let history = History::read(&**store, &dataset(), Version(0)).await.unwrap();
    history.manifests().iter().map(|manifest| manifest.version).collect()
}

#[tokio::test]
async fn numbers_ages_and_retention_do_not_depend_on_the_clock_of_a_publisher_or_a_node() {
    let env = TestEnv::start(LAB).await;
    let store = store(&env);
    let keep = Retention { versions: 2, seconds: 3600 };
    let node = Node::new(NodeConfig::default(), services(&store, 5)).spawn();
    let mut versions = Vec::new();
    for (revision, hours_ahead) in (0..).zip([-5, -5, 0, 0, 5]) {
        let before = Clock::system().now();
        let version = publish(services(&store, hours_ahead), keep, revision).await;
        let after = Clock::system().now();
        assert!((before.0..=after.0).contains(&version.0), "{hours_ahead} hours ahead");
        versions.push(version);
        let age = env.json("status").await["datasets"]["items"]["age_seconds"].as_u64().unwrap();
        assert!(age <= Clock::system().now().since(before).as_secs());
    }
    assert_eq!(stored_versions(&store).await, versions);
    wait_until("the node's age is right, and rises", async || {
        node.age("items").is_some_and(|age| (1..3_600_000).contains(&age.as_millis()))
    })
    .await;

    node.stop().await;
    env.redis.execute("FLUSHALL").await;
    assert!(publish(services(&store, 0), keep, 9).await > versions[4]);
}

#[tokio::test]
async fn a_publish_reads_only_the_ends_of_a_long_history() {
    let env = TestEnv::start(LAB).await;
    let store = store(&env);
    let keep = Retention { versions: 200, seconds: 0 };
    let mut versions = Vec::new();
    for revision in 0..210 {
        versions.push(publish(services(&store, 0), keep, revision).await);
    }
    let sent = async || env.redis.info("total_net_output_bytes").await;
    let at_start = sent().await;
    versions.push(publish(services(&store, 0), keep, 210).await);
    let after_publish = sent().await;
    assert_eq!(stored_versions(&store).await, versions[11..]);
    let whole_history = sent().await - after_publish;
    assert!(after_publish - at_start < whole_history / 3, "{at_start} {after_publish}");

    let rollback = format!("rollback items --to {}", versions[100]);
    env.run(&rollback).await.succeeds();
    assert_eq!(env.run("export items").await.stdout.trim(), r#"{"n":100}"#);
}

#[tokio::test]
async fn only_a_command_that_acts_stops_a_collection() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let script = "touch started; until [ -e finish ]; do sleep 0.05; done; rm started finish; cat items.jsonl";
    let source = format!("source = {{ command = ['sh', '-c', '{script}'], format = 'jsonl' }}");
    env.write("c.toml", format!("[datasets.items]\nkey = 'id'\n{source}\n"));
    let collect_during = async |commands: &[(&str, i32)]| {
        let operate = async {
            wait_until("the source is being read", async || env.path("started").exists()).await;
            for (command, status) in commands {
                assert_eq!(env.run(command).await.status, *status, "{command}");
            }
            env.write("finish", "");
        };
        tokio::join!(env.run(COLLECT_ONCE), operate).0
    };

    items(2).write(&env);
    let refused = [("approve items", 2), ("rollback items --to 5", 2), ("rollback items", 2)];
    collect_during(&refused).await.succeeds();
    items(3).write(&env);
    collect_during(&[("resume items", 0)]).await.succeeds();
    items(4).write(&env);
    collect_during(&[("pause items", 0)]).await.fails(1, "lease was lost");
    let exported = env.run("export items").await.succeeds().stdout;
    assert_eq!(exported.lines().next(), Some(items(3).record(0).to_string().as_str()));
}
