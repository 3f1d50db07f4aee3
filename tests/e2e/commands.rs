//! The command line: its input, its output and its exit statuses.

use std::fs::{self, File};

use snapsync_tests::harness::{CommandOutput, HttpResponse, Node, Process, TestEnv, wait_until};

use crate::support::{COLLECT_ONCE, Items, LAB, head_version, items, items_config};

#[tokio::test]
async fn up_serves_the_example_without_redis_and_follows_an_edit() {
    let env = TestEnv::start(LAB).await;
    let example = |name| fs::read_to_string(format!("../example/{name}")).unwrap();
    env.write("snapsync.toml", example("snapsync.toml"));
    env.write("plans.csv", example("plans.csv"));
    let mut up = env.command("up -c snapsync.toml --listen 127.0.0.1:0");
    up.env_remove("SNAPSYNC_REDIS");
    let node = Node::from_process(Process::spawn(up)).await;

    let suggested_url = node.process.wait_for_url("curl ").await;
    assert_eq!(HttpResponse::fetch(node.client.get(suggested_url)).await.unwrap().status, 200);
    let metrics = node.get("/metrics").await.text;
    assert!(metrics.contains("reads_total{dataset=\"plans\"} 1\n"), "{metrics}");

    env.write("plans.csv", example("plans.csv").replace("39.00", "42.50"));
    wait_until("the edit is served", async || {
        node.record("plans", "team").await.text.contains("42.50")
    })
    .await;
    assert_eq!(env.redis.query::<u64>("DBSIZE").await.unwrap(), 0);
}

#[tokio::test]
async fn bad_input_exits_with_2_names_the_file_and_line_and_publishes_nothing() {
    let env = TestEnv::start(LAB).await;
    let version = items(1).publish(&env).await;
    let bad_files: [(&str, &[u8], &str); _] = [
        ("a.csv", b"id,x\n1,a\n1,b\n", "a.csv, line 3: the key \"1\" is already used on line 2"),
        ("b.csv", b"id,x\n1,Zo\xEB\n", "b.csv, line 2: the text is not UTF-8: set `--encoding`"),
        ("c.jsonl", b"{\"id\":1}\n{\"x\":1}\n", "c.jsonl, line 2: the record has no key field"),
        ("d.json", b"[{\"id\":1},\n{\"id\"", "d.json, line 2: invalid JSON"),
        ("e.txt", b"id\n1\n", "e.txt: the name does not tell the format"),
    ];
    for (name, contents, message) in bad_files {
        env.write(name, contents);
        env.run(&format!("publish items {name} --key id")).await.fails(2, message);
    }
    env.run("publish items missing.csv --key id").await.fails(2, "missing.csv: No such file");
    env.write("c.toml", items_config("1s") + "evry = '1s'");
    env.run(COLLECT_ONCE).await.fails(2, "c.toml, line 5: unknown field `evry`");
    assert_eq!(head_version(&env, "items").await, Some(version));
}

#[tokio::test]
async fn an_export_is_sorted_and_publishing_it_changes_nothing() {
    let env = TestEnv::start(LAB).await;
    env.write("t.csv", "shop;sku;n\nb;1;x\na;2;y\n");
    let first = env.json("publish t t.csv --key shop,sku").await["version"].clone();
    env.write("t.csv", "shop;sku;n\nb;1;x\na;2;z\n");
    assert_eq!(env.json("publish t t.csv --key shop,sku").await["changed"], 1);

    let exported = env.run(&format!("export t --version {first}")).await.succeeds().stdout;
    let expected = [r#"{"shop":"a","sku":"2","n":"y"}"#, r#"{"shop":"b","sku":"1","n":"x"}"#];
    assert_eq!(exported.lines().collect::<Vec<_>>(), expected);

    env.write("exported", env.run("export t").await.succeeds().stdout);
    let mut publish = env.command("publish t - --format jsonl --key shop,sku");
    publish.stdin(File::open(env.path("exported")).unwrap());
    let output = CommandOutput::capture(publish).await;
    assert!(output.stdout.contains("unchanged"), "{output:?}");

    env.run("export t --version 5").await.fails(2, "no version 5");
    env.run("export nothing").await.fails(2, "no dataset nothing");
}

#[tokio::test]
async fn check_previews_every_dataset_and_writes_nothing() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let writes_before = env.redis.info("rdb_changes_since_last_save").await;
    env.write("c.toml", items_config("1h"));

    items(2).write(&env);
    let preview = env.run("check -c c.toml").await.succeeds().stdout;
    assert!(preview.contains("would be published (0 added, 50 changed"), "{preview}");

    Items { records: 5, ..items(2) }.write(&env);
    let preview = env.run("check -c c.toml").await.fails(3, "items").stdout;
    assert!(preview.contains("would be held"), "{preview}");

    let failing = "[datasets.b]\nkey = 'id'\nsource.command = ['false']";
    env.write("c.toml", items_config("1h") + failing);
    env.run("check -c c.toml").await.fails(1, "b: false: it failed");
    assert_eq!(env.redis.info("rdb_changes_since_last_save").await, writes_before);
}

#[tokio::test]
async fn a_flag_overrides_the_environment_which_overrides_the_config_file() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", format!("namespace = 'file'\n{}", items_config("1h")));
    items(1).write(&env);
    for (variable, flag, namespace) in
        [(None, "", "file"), (Some("env"), "", "env"), (Some("env"), "--namespace flag", "flag")]
    {
        let mut command = env.command(&format!("{COLLECT_ONCE} {flag}"));
        if let Some(value) = variable {
            command.env("SNAPSYNC_NAMESPACE", value);
        }
        CommandOutput::capture(command).await.succeeds();
        assert_eq!(env.redis.query(&format!("EXISTS {namespace}:datasets")).await, Ok(1));
    }
}
