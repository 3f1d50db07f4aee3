//! The collector process: when it collects, how it reloads its config, and how it fails over.

use std::{fs, time::Duration};

use snapsync_tests::harness::{HttpResponse, Signal, TestEnv, wait_for, wait_until};
use tokio::time::Instant;

use crate::support::{COLLECT_ONCE, COLLECTOR, LAB, items, items_config};

/// Returns the file to which a test's source command appends a line at each collection.
fn collection_log(env: &TestEnv) -> String {
    fs::read_to_string(env.path("collections")).unwrap_or_default()
}

#[tokio::test]
async fn once_tries_every_dataset_and_exits_with_the_lowest_failure_status() {
    let mut env = TestEnv::start(LAB).await;
    env.write("c.toml", items_config("1h") + "[datasets.bad]\nsource.file = 'bad.csv'\nkey = 'id'");
    env.write("bad.csv", "name\nx\n");
    items(1).write(&env);
    let output = env.run(&format!("{COLLECT_ONCE} --json")).await.fails(2, "bad.csv, line 1");
    assert_eq!(output.json()["outcome"], "published");

    env.redis.process.kill();
    env.run(COLLECT_ONCE).await.fails(1, "Connection refused");
}

#[tokio::test]
async fn a_valid_config_is_reloaded_and_the_probes_show_each_dataset() {
    let env = TestEnv::start(LAB).await;
    let config = format!("collector.listen = '127.0.0.1:0'\n{}", items_config("50ms"));
    env.write("c.toml", &config);
    items(1).write(&env);
    let collector = env.spawn(COLLECTOR);
    let node = env.start_node("").await;
    items(1).wait_until_served(&node).await;

    env.write("c.toml", format!("{config}nonsense"));
    collector.wait_for_log("the old config stays: c.toml, line 6").await;
    items(2).write(&env);
    items(2).wait_until_served(&node).await;

    let added = "[datasets.b]\nkey = 'id'\nsource.file = 'b.csv'\ncron = '* * * * * *'";
    env.write("c.toml", config + added);
    let probes_url = collector.wait_for_url("probes are at").await;
    let datasets = async || {
        let request = node.client.get(format!("{probes_url}/version"));
        HttpResponse::fetch(request).await.unwrap().json()["datasets"].take()
    };
    wait_until("the failure is shown", async || datasets().await["b"]["outcome"] == "failed").await;
    env.write("b.csv", "id\n1\n");
    wait_until("cron collects again", async || node.version("b").await.is_some()).await;
    assert_eq!(datasets().await["items"]["records"], 500);

    collector.signal(Signal::HUP);
    collector.wait_for_log_count("reloaded c.toml", 2).await;
}

#[tokio::test]
async fn a_collector_backs_off_from_its_source_while_redis_refuses_a_write() {
    let env = TestEnv::start(LAB).await;
    // Writing a mirror needs RENAME.
    env.redis.execute("ACL SETUSER default -rename").await;
    items(1).write(&env);
    env.write(
        "c.toml",
        "[datasets.items]\nkey = 'id'\nevery = '1h'\nmirror.hash = 'm'\n\
         source.command = ['sh', '-c', 'date +%s >> collections; cat items.jsonl']",
    );
    let collector = env.spawn(COLLECTOR);
    collector.wait_for_log("the head is published, but its mirror is not").await;

    wait_until("it has tried twice more", async || collection_log(&env).lines().count() >= 3).await;
    let seconds: Vec<u64> =
        collection_log(&env).lines().map(|line| line.parse().unwrap()).collect();
    assert!(seconds[2] - seconds[1] >= 4, "{seconds:?}");
}

#[tokio::test]
async fn only_one_of_two_collectors_collects_and_the_other_takes_over_when_it_dies() {
    /// The ten seconds of a lease, and as much again for a busy machine.
    const MAX_TAKEOVER_TIME: Duration = Duration::from_secs(20);

    let env = TestEnv::start(LAB).await;
    let start_collector = |name: &str| {
        let config = format!(
            "[datasets.items]\nkey = 'id'\nevery = '200ms'\n\
             source.command = ['sh', '-c', 'echo {name} >> collections; cat items.jsonl']"
        );
        env.write(name, config);
        env.spawn(&format!("collector -c {name}"))
    };
    items(1).write(&env);
    let names = ["a", "b"];
    let mut collectors = names.map(start_collector);
    let node = env.start_node("").await;
    let active = wait_for("one collector has collected twenty times in a row", async || {
        let log = collection_log(&env);
        names.iter().position(|name| log.ends_with(&format!("{name}\n").repeat(20)))
    })
    .await;

    collectors[active].kill();
    let killed_at = Instant::now();
    let standby = names[1 - active];
    let earlier_collections = collection_log(&env).matches(standby).count();
    items(2).write(&env);
    wait_until("the other collector collects", async || {
        collection_log(&env).matches(standby).count() > earlier_collections
    })
    .await;
    items(2).wait_until_served(&node).await;
    assert!(killed_at.elapsed() < MAX_TAKEOVER_TIME);
}
