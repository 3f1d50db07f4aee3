//! Serving one file with no config and no Redis.

use axum::{Router, routing::get};
use snapsync_tests::harness::{Node, Process, TestEnv, wait_until};

use super::{copy_fixture, gzip};
use crate::support::{HttpServer, LAB};

async fn up(env: &TestEnv, args: &str) -> Node {
    let mut command = env.command(&format!("up --listen 127.0.0.1:0 {args}"));
    command.env_remove("SNAPSYNC_REDIS");
    let node = Node::from_process(Process::spawn(command)).await;
    node.process.wait_for_url("curl ").await;
    node
}

#[tokio::test]
async fn a_file_is_served_under_its_name_and_followed() {
    let env = TestEnv::start(LAB).await;
    copy_fixture(&env, "prices.xlsx");
    let node = up(&env, "prices.xlsx --key sku").await;
    assert_eq!(node.record("prices", "12345").await.json()["price"], 2.5);

    env.write("ranges.csv.gz", gzip("# Made by hand\n10.0.0.0;DE\n"));
    let node = up(&env, "ranges.csv.gz --key ip --columns ip,country --comment #").await;
    env.write("ranges.csv.gz", gzip("10.0.0.0;FR\n"));
    wait_until("the edit is served", async || {
        node.record("ranges", "10.0.0.0").await.json()["country"] == "FR"
    })
    .await;
}

#[tokio::test]
async fn a_url_is_served_too() {
    let env = TestEnv::start(LAB).await;
    let router = Router::new().route("/fx/rates.json", get(async || r#"{"EUR": 1.08}"#));
    let server = HttpServer::start(router).await;
    let node = up(&env, &format!("{}/fx/rates.json?day=1 --key code --keyed", server.url)).await;
    assert_eq!(node.record("rates", "EUR").await.text.trim(), r#"{"code":"EUR","value":1.08}"#);
}

#[tokio::test]
async fn without_a_key_the_unique_columns_are_listed() {
    let env = TestEnv::start(LAB).await;
    copy_fixture(&env, "prices.ods");
    env.write("a.csv", "Goods,,\nsku,group,ean,note\n1,tea,40,x\n2,tea,41,\n");
    env.write("b.csv", "day,shop\n1,a\n1,b\n2,a\n");
    env.write("c.jsonl", "{\"p\":{\"code\":1},\"n\":1.5}\n{\"p\":{\"code\":2},\"n\":2.5}\n");
    for (file, expected) in [
        ("prices.ods", r#"unique values are ["SKU", "name", "since", "opens"]"#),
        ("a.csv", r#"unique values are ["sku", "ean"]"#),
        ("b.csv", r#"several of ["day", "shop"]"#),
        ("c.jsonl", r#"unique values are ["p.code"]"#),
    ] {
        for command in ["up", "publish d"] {
            env.run(&format!("{command} {file}")).await.fails(2, "--key").fails(2, expected);
        }
    }
}

#[tokio::test]
async fn a_file_that_would_not_be_served_ends_the_command() {
    let env = TestEnv::start(LAB).await;
    env.write("a.csv", "sku,ean\n1,40\n");
    env.write("empty.csv", "sku,ean\n");
    env.run("up a.csv --key id").await.fails(2, "no header has the key");
    env.run("up empty.csv --key sku").await.fails(2, "no records");
    env.run("publish a a.csv --key ean").await.succeeds();
    env.run("up a.csv --key sku").await.fails(2, "with another key");
    env.run("up --key id").await.fails(2, "FILE");
}
