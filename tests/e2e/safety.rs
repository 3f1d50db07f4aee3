//! Guards, rollbacks, pauses and plain copies.

use std::cell::Cell;

use serde_json::{Value, json};
use snapsync_tests::harness::{Answer, Signal, TestEnv, until};

use crate::{Items, LAB, config, items};

const PUBLISH: &str = "publish items items.jsonl --key id --json";

async fn state(env: &TestEnv) -> Value {
    env.json("status").await["datasets"]["items"].take()
}

#[tokio::test]
async fn nothing_half_or_double_is_held_even_when_only_a_node_remembers() {
    let mut env = TestEnv::start(LAB).await;
    let version = items(1).publish(&env).await;
    let node = env.node("--advertise http://127.0.0.1:1").await.ready().await;
    for _before_and_after_the_loss in 0..2 {
        for (records, why) in [(0, "no records"), (250, "shrink from 500 to 250"), (1000, "grow")] {
            Items { records, ..items(2) }.write(&env);
            let held = env.run(PUBLISH).await.fails(3, "snapsync diff items --held").json();
            assert_eq!((&held["outcome"], &held["version"]), (&json!("held"), &json!(version)));
            assert!(held["reason"].as_str().unwrap().contains(why), "{held}");
        }
        env.redis.restart().await;
    }
    assert_eq!(items(1).reaches(&node).await, version);
}

#[tokio::test]
async fn what_is_held_can_be_seen_and_approved_and_a_good_collection_drops_it() {
    let env = TestEnv::start(LAB).await;
    env.write(
        "c.toml",
        "[datasets.t]\nsource.file = 't.csv'\nkey = 'id'\nguard.required = ['name']",
    );
    let collect = async |csv: &str| {
        env.write("t.csv", csv);
        env.run("collector -c c.toml --once").await
    };
    let (good, bad) = ("id,name\n1,a\n2,b\n", "id,name\n1,\n3,c\n");
    collect(good).await.ok();
    collect(bad).await.fails(3, "held");
    assert!(env.run("status").await.ok().stdout.contains("held: the required field \"name\""));
    collect(good).await.ok();
    env.run("approve t").await.fails(2, "nothing is held");

    collect(bad).await.fails(3, "held");
    let diff = env.json("diff t --held").await;
    let expected = json!([
        { "key": "1", "change": "changed", "fields": { "name": { "from": "a", "to": "" } } },
        { "key": "2", "change": "removed", "value": { "id": "2", "name": "b" } },
        { "key": "3", "change": "added", "value": { "id": "3", "name": "c" } },
    ]);
    assert_eq!(diff["records"], expected);
    env.run("approve t --digest 1f").await.fails(2, "look again");
    env.run(&format!("approve t --digest {}", diff["digest"].as_str().unwrap())).await.ok();
    assert_eq!(env.json("diff t").await["records"], expected);
    assert!(collect(bad).await.ok().stdout.contains("unchanged"));
}

#[tokio::test]
async fn rolled_back_data_never_returns_and_a_second_rollback_goes_further() {
    let mut env = TestEnv::start(LAB).await;
    env.write("c.toml", config("50ms"));
    let (mut collector, node) = (env.spawn("collector -c c.toml"), env.node("").await);
    for revision in 1..=3 {
        items(revision).write(&env);
        items(revision).reaches(&node).await;
    }
    for revision in [2, 1] {
        env.run("rollback items --wait").await.ok();
        assert_eq!(node.record("items", "0").await.json()["revision"], revision);
    }
    env.run("rollback items").await.fails(2, "no earlier content");
    let history = env.json("history items").await["versions"].take();
    let column = |name: &str| {
        history.as_array().unwrap().iter().map(|row| row[name].clone()).collect::<Value>()
    };
    assert_eq!(column("rejected"), json!([false, true, true, true, false]));
    assert_eq!(column("reason")[0], "rolled_back");

    collector.says("paused").await;
    collector.kill();
    env.redis.restart().await;
    assert_eq!(
        env.run("collector -c c.toml --once --json").await.fails(3, "paused").json()["outcome"],
        "paused"
    );
    env.run("resume items").await.ok();
    env.run("collector -c c.toml --once").await.fails(3, "held");
    items(1).reaches(&node).await;
    items(4).publish(&env).await;
    items(4).reaches(&node).await;
}

#[tokio::test]
async fn force_passes_a_pause_and_only_delete_takes_data_from_nodes() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let node = env.node("").await.ready().await;
    assert_eq!(env.json("pause items").await["outcome"], "published");
    assert_eq!(env.json("pause items").await["outcome"], "unchanged");
    items(2).write(&env);
    env.run(PUBLISH).await.fails(3, "paused");
    env.run(&format!("{PUBLISH} --force")).await.ok();
    items(2).reaches(&node).await;
    assert_eq!(state(&env).await["paused"], true);

    env.run("delete items").await.ok();
    until("it is gone", async || node.get("/v1/datasets/items/records").await.status == 404).await;
    assert_eq!((node.version("items").await, node.get("/ready").await.status), (None, 200));
    env.run(PUBLISH).await.fails(3, "paused");
    env.run(&format!("rollback items --to {first}")).await.ok();
    items(1).reaches(&node).await;
    env.run("pause typo").await.fails(2, "no dataset typo");
}

#[tokio::test]
async fn an_operator_does_not_wait_for_a_slow_collection() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    items(2).publish(&env).await;
    env.write(
        "c.toml",
        "[datasets.items]\nkey = 'id'\nsource.command = ['sh', '-c', 'touch started; sleep 600']",
    );
    let _collector = env.spawn("collector -c c.toml");
    until("it has the lease", async || env.path("started").exists()).await;
    assert_eq!(env.json("collector -c c.toml --once").await["outcome"], "busy");
    env.run("rollback items").await.ok();
    items(1).reaches(&env.node("").await).await;
}

#[tokio::test]
async fn keep_bounds_the_history_and_commands_without_the_config_respect_it() {
    let env = TestEnv::start(LAB).await;
    for (keep, expected) in [("versions = 2", 2), ("versions = 2, time = '1h'", 14)] {
        env.write("c.toml", format!("{}keep = {{ {keep} }}", config("1h")));
        for revision in 1..=12 {
            Items { stride: 1, ..items(revision) }.write(&env);
            env.run(if revision == 1 { "collector -c c.toml --once" } else { PUBLISH }).await.ok();
        }
        assert_eq!(env.json("history items").await["versions"].as_array().unwrap().len(), expected);
    }
}

#[tokio::test]
async fn wait_names_the_nodes_that_lag_and_max_age_raises_the_alarm() {
    let env = TestEnv::start(LAB).await;
    env.run("status --max-age 1h").await.fails(3, "no datasets");
    let (quick, stuck) = (env.node("").await, env.node("--name stuck").await);
    items(1).write(&env);
    env.run(&format!("{PUBLISH} --wait")).await.ok();
    assert!(quick.version("items").await.is_some() && stuck.version("items").await.is_some());
    env.run("status --max-age 1h").await.ok();

    stuck.process.signal(Signal::STOP);
    items(2).write(&env);
    env.run(&format!("{PUBLISH} --wait=2s")).await.fails(1, "not served by all: stuck (at version");
    env.run("status --max-age 1s").await.fails(3, "items is").fails(3, "stuck lags on items");
}

#[tokio::test]
async fn a_mirror_is_always_whole_follows_rollbacks_and_comes_back() {
    let env = TestEnv::start(LAB).await;
    let sets = ["hash", "zset"].map(|kind| {
        config("1h").replace("items]", &format!("{kind}]")) + &format!("mirror.{kind} = '{kind}'\n")
    });
    env.write("c.toml", sets.concat());
    let content = |revision| Items { records: 3000 + revision as usize % 2, revision, stride: 1 };
    let collect = async |revision| {
        content(revision).write(&env);
        env.run("collector -c c.toml --once").await.ok();
    };
    let revision_of = async |command| {
        let records: Vec<String> = env.redis.ask(command).await.unwrap();
        let revisions = records
            .iter()
            .map(|record| record.parse::<Value>().unwrap()["revision"].as_u64().unwrap());
        let (lowest, highest) = (revisions.clone().min().unwrap(), revisions.max().unwrap());
        assert!(lowest == highest && records.len() == content(lowest).records);
        lowest
    };
    let revisions =
        async || [revision_of("HVALS hash").await, revision_of("ZRANGE zset 0 -1").await];
    collect(1).await;
    let done = Cell::new(false);
    tokio::join!(
        async {
            for revision in 2..=6 {
                collect(revision).await
            }
            done.set(true)
        },
        async {
            while !done.get() {
                revisions().await;
            }
        },
    );
    let version = env.json("status").await["datasets"]["zset"]["version"].clone();
    assert_eq!(env.redis.ask(&format!("ZCOUNT zset {version} {version}")).await, Ok(3000));
    assert_eq!(env.redis.ask("HGET hash 7").await, Ok(content(6).record(7).to_string()));

    env.redis.tell("DEL zset").await;
    collect(6).await;
    env.run("rollback hash").await.ok();
    assert_eq!(revisions().await, [5, 6]);
    env.run("delete zset").await.ok();
    assert_eq!(
        (env.redis.ask("EXISTS zset").await, env.redis.ask("TTL hash").await),
        (Ok(0), Ok(-1))
    );
}

#[tokio::test]
async fn check_previews_every_dataset_and_writes_nothing() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let writes = env.redis.info("rdb_changes_since_last_save").await;
    env.write("c.toml", config("1h"));
    items(2).write(&env);
    assert!(
        env.run("check -c c.toml")
            .await
            .ok()
            .stdout
            .contains("would be published (0 added, 50 changed")
    );
    Items { records: 5, ..items(2) }.write(&env);
    assert!(env.run("check -c c.toml").await.fails(3, "items").stdout.contains("would be held"));
    env.write("c.toml", config("1h") + "[datasets.b]\nkey = 'id'\nsource.command = ['false']");
    env.run("check -c c.toml").await.fails(1, "b: false: it failed");
    assert_eq!(env.redis.info("rdb_changes_since_last_save").await, writes);
}

#[tokio::test]
async fn the_config_is_reloaded_unless_it_is_broken_and_the_probes_tell_the_state() {
    let env = TestEnv::start(LAB).await;
    let first = "collector.listen = '127.0.0.1:0'\n".to_owned() + &config("50ms");
    env.write("c.toml", &first);
    items(1).write(&env);
    let (collector, node) = (env.spawn("collector -c c.toml"), env.node("").await);
    items(1).reaches(&node).await;

    env.write("c.toml", format!("{first}nonsense"));
    collector.says("the old config stays: c.toml, line 6").await;
    items(2).write(&env);
    items(2).reaches(&node).await;

    env.write(
        "c.toml",
        format!("{first}[datasets.b]\nkey = 'id'\nsource.file = 'b.csv'\ncron = '* * * * * *'"),
    );
    let probes = collector.says("probes are at").await.1.rsplit(' ').next().unwrap().to_owned();
    let state =
        async || Answer::to(node.client.get(format!("{probes}/version"))).await.unwrap().json();
    until("the failure shows", async || state().await["datasets"]["b"]["outcome"] == "failed")
        .await;
    env.write("b.csv", "id\n1\n");
    until("cron comes round", async || node.version("b").await.is_some()).await;
    assert_eq!(state().await["datasets"]["items"]["records"], 500);

    collector.signal(Signal::HUP);
    until("it reloads again", async || collector.log().matches("reloaded c.toml").count() == 2)
        .await;
}

#[tokio::test]
async fn a_first_collection_that_is_held_shows_in_status_and_reaches_no_node() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    env.write("new.csv", "id\n");
    env.run("publish new new.csv --key id").await.fails(3, "held");
    env.run("status --max-age 1h").await.fails(3, "new is held, and has no version");
    assert_eq!(env.node("").await.ready().await.record("new", "1").await.status, 503);
    env.run("delete new").await.ok();
    env.run("status --max-age 1h").await.ok();
}

#[tokio::test]
async fn a_fault_in_redis_does_not_make_the_collector_hammer_its_source() {
    let env = TestEnv::start(LAB).await;
    env.redis.tell("ACL SETUSER default -rename").await;
    items(1).write(&env);
    let source = "source.command = ['sh', '-c', 'date +%s >> turns; cat items.jsonl']";
    env.write(
        "c.toml",
        format!("[datasets.items]\nkey = 'id'\nevery = '1h'\nmirror.hash = 'm'\n{source}"),
    );
    let collector = env.spawn("collector -c c.toml");
    collector.says("the head is published, but its mirror is not").await;
    let turns = || {
        std::fs::read_to_string(env.path("turns"))
            .unwrap()
            .lines()
            .map(|line| line.parse().unwrap())
            .collect::<Vec<u64>>()
    };
    until("it has tried twice more", async || turns().len() >= 3).await;
    assert!(turns()[2] - turns()[1] >= 4, "{:?}", turns());
}
