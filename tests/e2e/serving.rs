//! The node's HTTP interface.

use serde_json::json;
use snapsync_tests::harness::{Answer, Signal, TestEnv, until};

use crate::{LAB, items};

#[tokio::test]
async fn keys_may_hold_any_text_and_records_keep_their_order_and_digits() {
    let env = TestEnv::start(LAB).await;
    let keys = ["007", "a/b", "/", "a b+c", "100%", "?#&", "北京", "line\nbreak", "\"quoted\""];
    let record = |key: &str| format!(r#"{{"z":12345678901234567890.10,"k":{}}}"#, json!(key));
    env.write("t.jsonl", keys.map(record).join("\n"));
    let version = env.json("publish t t.jsonl --key k").await["version"].clone();
    let node = env.node("").await.ready().await;
    for key in keys {
        let answer = node.record("t", key).await;
        assert_eq!((answer.version().into(), answer.text), (version.clone(), record(key)));
    }
    let found = node.post("/v1/datasets/t/lookup", json!({ "keys": ["a/b", 7, "a/b"] })).await;
    let expected =
        format!(r#"{{"version":{version},"records":{{"a/b":{},"7":null}}}}"#, record("a/b"));
    assert_eq!(found.text, expected);
    assert_eq!(node.list("t", 2).await.unwrap().1.len(), keys.len());
}

#[tokio::test]
async fn an_etag_lasts_until_its_record_changes() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = env.node("").await.ready().await;
    let tag = async |key| node.record("items", key).await.headers["etag"].clone();
    let tags = [("0", tag("0").await, 200), ("1", tag("1").await, 304)];
    items(2).publish(&env).await;
    items(2).reaches(&node).await;
    for (key, tag, status) in tags {
        let request = node.client.get(format!("{}/v1/datasets/items/records/{key}", node.url));
        assert_eq!(Answer::to(request.header("if-none-match", tag)).await.unwrap().status, status);
    }
}

#[tokio::test]
async fn errors_tell_absent_from_not_held_and_name_the_limit() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = env.node("--dataset items --dataset later").await;
    items(1).reaches(&node).await;
    let lookup = async |body: String| node.post("/v1/datasets/items/lookup", body).await;
    for (answer, status, text) in [
        (node.record("items", "absent").await, 404, "no record matches"),
        (node.record("other", "0").await, 404, "does not follow"),
        (node.record("later", "0").await, 503, "it holds [items]"),
        (node.get("/ready").await, 503, "has not loaded later"),
        (node.get("/v1/datasets/items/records?limit=10001").await, 400, "10000"),
        (node.get("/v1/datasets/items/records?cursor=x").await, 400, "not a cursor"),
        (node.get("/v1/datasets/items/records/%FF").await, 400, "UTF-8"),
        (node.get("/v1/datasets/items/lookup").await, 405, "method"),
        (node.get("/nowhere").await, 404, "no such route"),
        (lookup("[".into()).await, 400, "keys"),
        (lookup(json!({ "keys": vec![1; 10_001] }).to_string()).await, 413, "10000 keys"),
    ] {
        let message = answer.json()["error"]["message"].to_string();
        assert!(answer.status == status && message.contains(text), "{answer:?}");
    }
}

#[tokio::test]
async fn a_listing_stays_on_its_version_on_any_node_that_has_it() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let (a, b) = (env.node("").await.ready().await, env.node("").await.ready().await);
    let page = a.get("/v1/datasets/items/records?limit=10").await.json();
    let next =
        format!("/v1/datasets/items/records?limit=10&cursor={}", page["next"].as_str().unwrap());
    let second_page = b.get(&next).await.text;

    items(2).publish(&env).await;
    assert!(items(2).reaches(&a).await > first);
    assert_eq!(a.get(&next).await.text, second_page);
    assert_eq!(env.node("").await.ready().await.get(&next).await.status, 410);
}

#[tokio::test]
async fn on_sigterm_a_node_turns_unready_but_answers_until_it_has_drained() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let mut node = env.node("--drain 3s").await.ready().await;
    node.process.signal(Signal::TERM);
    until("the node is unready", async || node.get("/ready").await.status == 503).await;
    assert_eq!(node.record("items", "0").await.status, 200);
    assert_eq!(node.process.exit().await, Some(0));
    assert_eq!(env.json("status").await["nodes"], json!([]));
}
