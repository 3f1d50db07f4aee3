//! The commands, as scripts and people use them.

use std::fs::{
    File, {self},
};

use serde_json::json;
use snapsync_tests::harness::{Answer, Node, Process, Run, TestEnv, until};

use crate::{LAB, config, items};

#[tokio::test]
async fn up_serves_the_example_without_redis_and_follows_an_edit() {
    let env = TestEnv::start(LAB).await;
    let example = |name| fs::read_to_string(format!("../example/{name}")).unwrap();
    env.write("snapsync.toml", example("snapsync.toml"));
    env.write("plans.csv", example("plans.csv"));
    let mut up = env.command("up -c snapsync.toml --listen 127.0.0.1:0");
    up.env_remove("SNAPSYNC_REDIS");
    let node = Node::of(Process::spawn(up)).await;
    let (_, line) = node.process.says("curl ").await;
    let suggested = node.client.get(line.rsplit(' ').next().unwrap());
    assert_eq!(Answer::to(suggested).await.unwrap().status, 200);

    env.write("plans.csv", example("plans.csv").replace("39.00", "42.50"));
    until("the edit shows", async || node.record("plans", "team").await.text.contains("42.50"))
        .await;
    assert_eq!(env.redis.ask::<u64>("DBSIZE").await.unwrap(), 0);
}

#[tokio::test]
async fn bad_input_exits_2_with_file_line_and_cause_and_leaves_the_head() {
    let env = TestEnv::start(LAB).await;
    let version = items(1).publish(&env).await;
    for (name, text, message) in [
        (
            "a.csv",
            &b"id,x\n1,a\n1,b\n"[..],
            "a.csv, line 3: the key \"1\" is already used on line 2",
        ),
        ("b.csv", b"id,x\n1,Zo\xEB\n", "b.csv, line 2: the text is not UTF-8: set `--encoding`"),
        ("c.jsonl", b"{\"id\":1}\n{\"x\":1}\n", "c.jsonl, line 2: the record has no key field"),
        ("d.json", b"[{\"id\":1},\n{\"id\"", "d.json, line 2: invalid JSON"),
        ("e.txt", b"id\n1\n", "e.txt: the name does not tell the format"),
    ] {
        env.write(name, text);
        env.run(&format!("publish items {name} --key id")).await.fails(2, message);
    }
    env.run("publish items missing.csv --key id").await.fails(2, "missing.csv: No such file");
    env.write("c.toml", config("1s") + "evry = '1s'");
    env.run("collector -c c.toml --once").await.fails(2, "c.toml, line 5: unknown field `evry`");
    assert_eq!(env.json("status").await["datasets"]["items"]["version"], version);
}

#[tokio::test]
async fn an_export_is_sorted_and_reads_back_as_the_same_content() {
    let env = TestEnv::start(LAB).await;
    env.write("t.csv", "shop;sku;n\nb;1;x\na;2;y\n");
    let first = env.json("publish t t.csv --key shop,sku").await["version"].clone();
    env.write("t.csv", "shop;sku;n\nb;1;x\na;2;z\n");
    assert_eq!(env.json("publish t t.csv --key shop,sku").await["changed"], 1);
    let earlier = env.run(&format!("export t --version {first}")).await.ok().stdout;
    let lines = [r#"{"shop":"a","sku":"2","n":"y"}"#, r#"{"shop":"b","sku":"1","n":"x"}"#];
    assert_eq!(earlier.lines().collect::<Vec<_>>(), lines);

    env.write("exported", env.run("export t").await.ok().stdout);
    let mut publish = env.command("publish t - --format jsonl --key shop,sku");
    publish.stdin(File::open(env.path("exported")).unwrap());
    let output = publish.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("unchanged"), "{output:?}");
    env.run("export t --version 5").await.fails(2, "no version 5");
    env.run("export nothing").await.fails(2, "no dataset nothing");
}

#[tokio::test]
async fn once_tries_every_dataset_and_exits_with_the_lowest_status() {
    let mut env = TestEnv::start(LAB).await;
    env.write("c.toml", config("1h") + "[datasets.bad]\nsource.file = 'bad.csv'\nkey = 'id'");
    env.write("bad.csv", "name\nx\n");
    items(1).write(&env);
    let run = env.run("collector -c c.toml --once --json").await.fails(2, "bad.csv, line 1");
    assert_eq!(run.json()["outcome"], "published");
    env.redis.process.kill();
    env.run("collector -c c.toml --once").await.fails(1, "Connection refused");
}

#[tokio::test]
async fn status_shows_each_nodes_version_and_lag() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let node = env.node("--name edge").await.ready().await;
    let position = async || env.json("status").await["nodes"][0]["datasets"]["items"].clone();
    let current = json!({ "version": first, "state": "current", "lag_seconds": 0, "error": null });
    until("the node reports", async || position().await == current).await;

    node.process.signal(snapsync_tests::harness::Signal::STOP);
    items(2).publish(&env).await;
    until("it lags", async || position().await["lag_seconds"].as_u64() > Some(0)).await;
    let table = env.run("status").await.ok().stdout;
    assert!(table.contains("edge") && table.contains("behind"), "{table}");
}

#[tokio::test]
async fn a_flag_beats_the_environment_which_beats_the_file() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", "namespace = 'file'\n".to_owned() + &config("1h"));
    items(1).write(&env);
    for (environment, flag, expected) in
        [(None, "", "file"), (Some("env"), "", "env"), (Some("env"), "--namespace flag", "flag")]
    {
        let mut command = env.command(&format!("collector -c c.toml --once {flag}"));
        command.envs(environment.map(|value| ("SNAPSYNC_NAMESPACE", value)));
        Run::of(command).await.ok();
        assert_eq!(env.redis.ask(&format!("EXISTS {expected}:datasets")).await, Ok(1));
    }
}
