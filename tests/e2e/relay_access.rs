//! HTTPS on nodes, and the tokens of readers.

use std::fs;

use reqwest::Method;
use serde_json::json;
use snapsync_tests::harness::{Certificates, HttpResponse, Node, TestEnv, wait_until};

use crate::support::{LAB, PUBLISH_ITEMS, items, ready_node, wait_for_reports};

const READERS: &str = "node.token = 'admin-token'\n\
    [node.readers.shop]\ntoken = 'shop-token'\ndatasets = ['ite*', 'future']";

async fn as_reader(node: &Node, method: Method, path: &str, body: &str) -> HttpResponse {
    let request = node.client.request(method, format!("{}{path}", node.url));
    HttpResponse::fetch(request.bearer_auth("shop-token").body(body.to_owned())).await.unwrap()
}

/// Publishes `items`, and `salaries`, which the reader must never hear of. Starts a node with both.
async fn start_node_with_reader(env: &TestEnv) -> Node {
    items(1).publish(env).await;
    env.run("publish salaries items.jsonl --key id").await.succeeds();
    env.write("n.toml", READERS);
    ready_node(env, "-c n.toml --name hub").await
}

#[tokio::test]
async fn a_follower_trusts_only_its_ca_and_a_renewed_certificate_needs_no_restart() {
    let env = TestEnv::start(LAB).await;
    let (old, new) = tokio::join!(Certificates::new(), Certificates::new());
    items(1).publish(&env).await;
    let mismatched =
        format!("node --listen 127.0.0.1:0 --tls-cert {} --tls-key {}", old.cert, new.key);
    env.run(&mismatched).await.fails(2, "cannot be used together");
    env.run(&format!("node --listen 127.0.0.1:0 --tls-cert {}", old.cert))
        .await
        .fails(2, "needs both");
    env.run("status --ca items.jsonl").await.fails(2, "items.jsonl has no certificate");

    let relay = env.start_node(&format!("--tls-cert {} --tls-key {}", old.cert, old.key)).await;
    assert!(relay.url.starts_with("https://"));
    let trusting_old =
        ready_node(&env, &format!("{} --ca {}", relay.upstream_flag(), old.ca)).await;
    let trusting_new = env.start_node(&format!("{} --ca {}", relay.upstream_flag(), new.ca)).await;
    trusting_new.process.wait_for_log("invalid peer certificate").await;
    items(1).wait_until_served(&trusting_old).await;

    fs::copy(&new.cert, &old.cert).unwrap();
    relay.process.wait_for_log("the certificate is not renewed").await;
    fs::copy(&new.key, &old.key).unwrap();
    items(1).wait_until_served(&trusting_new).await;

    // A publisher copies what Redis has lost from a node that serves HTTPS.
    drop((trusting_old, trusting_new));
    env.redis.execute("FLUSHALL").await;
    env.run(&format!("resume items --ca {}", new.ca)).await.succeeds();
    assert_eq!(env.json("status").await["datasets"]["items"]["records"], 500);
}

#[tokio::test]
async fn a_reader_gets_only_its_own_datasets_and_learns_no_other_name() {
    let env = TestEnv::start(LAB).await;
    let node = start_node_with_reader(&env).await;
    let follow = "/v1/peer/snapsync/follow";
    for (status, method, path, body) in [
        (200, Method::GET, "/v1/datasets/items/records/0", ""),
        (200, Method::GET, "/v1/datasets/items/changes", ""),
        (503, Method::GET, "/v1/datasets/future/records/0", ""),
        (403, Method::GET, "/v1/datasets/salaries/records/0", ""),
        (403, Method::GET, "/v1/datasets/%73alaries/records", ""),
        (403, Method::GET, "/v1/datasets/unknown/records/0", ""),
        (403, Method::POST, "/v1/datasets/salaries/lookup", r#"{"keys": ["0"]}"#),
        (403, Method::GET, "/v1/peer/snapsync/report", ""),
        (403, Method::GET, "/v1/peer/snapsync/copies/salaries", ""),
        (403, Method::POST, "/v1/migrations/points/applications/a", ""),
        (403, Method::GET, "/v1/status", ""),
        (403, Method::GET, "/version", ""),
        (403, Method::GET, "/metrics", ""),
        (200, Method::POST, follow, r#"{"state": {"datasets": []}}"#),
        (200, Method::POST, follow, r#"{"notices": {"after": 0}}"#),
        (403, Method::POST, follow, r#"{"versions": {"dataset": "salaries", "since": 0}}"#),
        (
            403,
            Method::POST,
            follow,
            r#"{"forward": {"depth": 2, "request": {"overview": {"datasets": []}}}}"#,
        ),
    ] {
        let response = as_reader(&node, method, path, body).await;
        assert_eq!(response.status, status, "{path} {body}: {}", response.text);
        assert!(!response.text.contains("salaries"), "{}", response.text);
    }

    env.write("n.toml", READERS.replace("admin-token", "shop-token"));
    env.run("node -c n.toml --listen 127.0.0.1:0").await.fails(2, "needs a token of its own");
}

#[tokio::test]
async fn a_relay_with_a_readers_token_is_shown_but_cannot_change_what_is_published() {
    let env = TestEnv::start(LAB).await;
    let hub = start_node_with_reader(&env).await;
    let relay =
        ready_node(&env, &format!("{} --name relay --token shop-token", hub.upstream_flag())).await;
    let served = as_reader(&relay, Method::GET, "/version", "").await.json();
    assert_eq!(Vec::from_iter(served["datasets"].as_object().unwrap().keys()), ["items"]);
    wait_for_reports(&env, 2).await;
    env.run("publish salaries items.jsonl --key noise --force --wait").await.succeeds();

    // This report claims a far later version that is paused.
    let claim = json!({ "serving": { "version": 1_u64 << 52, "digest": "1" }, "records": 1, "controls": { "paused": true } });
    let report =
        json!({ "report": { "name": "liar", "datasets": { "items": claim, "salaries": claim } } });
    let accepted =
        as_reader(&hub, Method::POST, "/v1/peer/snapsync/follow", &report.to_string()).await;
    assert_eq!(accepted.status, 200);
    wait_for_reports(&env, 3).await;
    assert!(env.json("status").await["datasets"]["items"]["lost_version"].is_null());

    items(2).write(&env);
    let published = env.json(PUBLISH_ITEMS).await;
    assert_eq!(published["outcome"], "published");
    assert!(published["version"].as_u64().unwrap() < 1 << 52);
    wait_until("the relay follows", async || {
        as_reader(&relay, Method::GET, "/v1/datasets/items/records/0", "").await.json()["revision"]
            == 2
    })
    .await;
}
