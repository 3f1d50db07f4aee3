//! How an operator learns that collections fail, or that a config file was refused.

use serde_json::Value;
use snapsync_tests::harness::{HttpResponse, TestEnv, wait_until};

use crate::support::{COLLECT_ONCE, COLLECTOR, LAB};

const CONFIG: &str = "collector.listen = '127.0.0.1:0'\n\
                      [datasets.goods]\nkey = 'id'\nsource.file = 'goods.csv'\nevery = '100ms'\n";
const GOOD_ROWS: &str = "id,name\n1,tea\n";
const REPEATED_KEY: &str = "id,name\n1,tea\n1,rice\n";

async fn dataset_error(env: &TestEnv) -> Value {
    env.json("status").await["datasets"]["goods"]["collection_error"].take()
}

async fn status_text(env: &TestEnv) -> String {
    env.run("status").await.succeeds().stdout
}

#[tokio::test]
async fn status_shows_why_collections_fail_until_one_succeeds() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", CONFIG);
    env.write("goods.csv", REPEATED_KEY);
    env.run(COLLECT_ONCE).await.fails(2, "already used");
    assert!(status_text(&env).await.contains("failing: goods.csv, line 3"));
    env.write("goods.csv", GOOD_ROWS);
    env.run(COLLECT_ONCE).await.succeeds();

    // A person sees the failure of their own `publish`, and it says nothing about the source.
    env.write("goods.csv", REPEATED_KEY);
    env.run("publish goods goods.csv --key id").await.fails(2, "already used");
    assert_eq!(dataset_error(&env).await, Value::Null);

    env.run(COLLECT_ONCE).await.fails(2, "already used");
    assert!(dataset_error(&env).await.as_str().unwrap().contains("already used"));
    assert!(status_text(&env).await.contains("failing: goods.csv, line 3"));
    env.run("status --max-age 1h").await.succeeds();

    env.write("goods.csv", GOOD_ROWS);
    let collector = env.spawn(COLLECTOR);
    wait_until("the failure is cleared", async || dataset_error(&env).await.is_null()).await;
    env.write("goods.csv", REPEATED_KEY);
    wait_until("the failure is shown", async || dataset_error(&env).await.is_string()).await;

    // A later version makes the failure obsolete, although its publisher does not remove it.
    drop(collector);
    env.run("delete goods").await.succeeds();
    assert_eq!(dataset_error(&env).await, Value::Null);
}

#[tokio::test]
async fn status_and_the_probes_show_a_refused_config_until_it_is_mended() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", CONFIG);
    env.write("goods.csv", GOOD_ROWS);
    let collector = env.spawn(COLLECTOR);
    let probes_url = collector.wait_for_url("probes are at").await;
    let client = snapsync_common::net::http::client_builder(None).unwrap().no_proxy();
    let client = client.build().unwrap();
    let probe = async |path: &str| {
        HttpResponse::fetch(client.get(format!("{probes_url}/{path}"))).await.unwrap()
    };

    env.write("c.toml", format!("{CONFIG}evrey = '2s'"));
    wait_until("the refusal is shown", async || status_text(&env).await.contains("evrey")).await;
    assert!(status_text(&env).await.contains("refused"));
    let status = env.json("status").await;
    assert!(status["refused_configs"][0]["error"].as_str().unwrap().contains("evrey"));
    assert!(probe("version").await.json()["config"]["error"].as_str().unwrap().contains("evrey"));
    assert_eq!(probe("health").await.status, 200);

    env.write("c.toml", CONFIG);
    wait_until("the refusal is gone", async || !status_text(&env).await.contains("evrey")).await;
    assert_eq!(probe("version").await.json()["config"]["error"], Value::Null);
}
