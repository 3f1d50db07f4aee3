//! A node's HTTP interface: reads, listings, errors, watching and shutdown.

use std::io::Read;

use flate2::read::GzDecoder;
use serde_json::{Value, json};
use snapsync_tests::harness::{HttpResponse, Signal, TestEnv, wait_until};

use crate::support::{LAB, disable_pubsub, items, ready_node, wait_for_current_report};

#[tokio::test]
async fn keys_may_contain_any_text_and_records_keep_their_field_order_and_digits() {
    let env = TestEnv::start(LAB).await;
    let keys = ["007", "a/b", "/", "a b+c", "100%", "?#&", "北京", "line\nbreak", "\"quoted\""];
    let record = |key: &str| format!(r#"{{"z":12345678901234567890.10,"k":{}}}"#, json!(key));
    env.write("t.jsonl", keys.map(record).join("\n"));
    let version = env.json("publish t t.jsonl --key k").await["version"].as_u64().unwrap();
    let node = ready_node(&env, "").await;

    for key in keys {
        let response = node.record("t", key).await;
        assert_eq!(response.version(), version);
        assert_eq!(response.text, record(key));
    }

    let lookup = node.post("/v1/datasets/t/lookup", json!({ "keys": ["a/b", 7, "a/b"] })).await;
    let expected =
        format!(r#"{{"version":{version},"records":{{"a/b":{},"7":null}}}}"#, record("a/b"));
    assert_eq!(lookup.text, expected);

    let (_, listed) = node.list("t", 2).await.unwrap();
    assert_eq!(listed.len(), keys.len());
}

#[tokio::test]
async fn an_etag_stays_valid_until_its_record_changes() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = ready_node(&env, "").await;
    let etag = async |key| node.record("items", key).await.headers["etag"].clone();
    let changed_etag = etag("0").await;
    let unchanged_etag = etag("1").await;

    items(2).publish(&env).await;
    items(2).wait_until_served(&node).await;
    for (key, etag, status) in [("0", changed_etag, 200), ("1", unchanged_etag, 304)] {
        let request = node.client.get(format!("{}/v1/datasets/items/records/{key}", node.url));
        assert_eq!(
            HttpResponse::fetch(request.header("if-none-match", etag)).await.unwrap().status,
            status
        );
    }
}

#[tokio::test]
async fn errors_tell_a_missing_record_from_a_missing_dataset_and_name_the_limit() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = env.start_node("--dataset items --dataset later").await;
    items(1).wait_until_served(&node).await;
    let lookup = async |body: String| node.post("/v1/datasets/items/lookup", body).await;
    for (response, status, text) in [
        (node.record("items", "absent").await, 404, "no record matches"),
        (node.record("other", "0").await, 404, "does not follow"),
        (node.record("later", "0").await, 503, "this node holds [items]"),
        (node.get("/ready").await, 503, "has not loaded later"),
        (node.get("/v1/datasets/items/records?limit=10001").await, 400, "10000"),
        (node.get("/v1/datasets/items/records?cursor=x").await, 400, "not a cursor"),
        (node.get("/v1/datasets/items/records/%FF").await, 400, "UTF-8"),
        (node.get("/v1/datasets/items/lookup").await, 405, "method"),
        (node.get("/nowhere").await, 404, "no such route"),
        (lookup("[".into()).await, 400, "keys"),
        (lookup(json!({ "keys": vec![1; 10_001] }).to_string()).await, 413, "10000 keys"),
    ] {
        let message = response.json()["error"]["message"].to_string();
        assert!(response.status == status && message.contains(text), "{response:?}");
    }
}

#[tokio::test]
async fn a_listing_continues_on_its_version_on_any_node_that_has_that_version() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let node = ready_node(&env, "").await;
    let other_node = ready_node(&env, "").await;
    let first_page = node.get("/v1/datasets/items/records?limit=10").await.json();
    let cursor = first_page["next"].as_str().unwrap();
    let next_path = format!("/v1/datasets/items/records?limit=10&cursor={cursor}");
    let second_page = other_node.get(&next_path).await.text;

    items(2).publish(&env).await;
    assert!(items(2).wait_until_served(&node).await > first);
    assert_eq!(node.get(&next_path).await.text, second_page);

    let new_node = ready_node(&env, "").await;
    assert_eq!(new_node.get(&next_path).await.status, 410);
}

#[tokio::test]
async fn a_listing_is_compressed_for_clients_that_accept_gzip() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = ready_node(&env, "").await;
    let client =
        reqwest::Client::builder().no_proxy().no_gzip().tls_certs_only([]).build().unwrap();
    let list = async |encodings| {
        let request = client.get(format!("{}/v1/datasets/items/records", node.url));
        let response = request.header("accept-encoding", encodings).send().await.unwrap();
        response.bytes().await.unwrap()
    };
    let plain = list("gzip;q=0").await;
    let compressed = list("br, GZIP;q=0.5").await;

    let mut decompressed = Vec::new();
    GzDecoder::new(&compressed[..]).read_to_end(&mut decompressed).unwrap();
    assert!(decompressed == plain);
    assert!(compressed.len() < plain.len() / 2);
}

#[tokio::test]
async fn min_version_waits_for_that_version_and_fails_if_it_never_comes() {
    let env = TestEnv::start(LAB).await;
    disable_pubsub(&env).await;
    items(1).publish(&env).await;
    let node = ready_node(&env, "--poll 1h").await;
    // The node's startup must be over, or its last look at Redis could find the next version.
    wait_for_current_report(&env, "items").await;
    let version = items(2).publish(&env).await;
    let read = async |min_version: u64| {
        node.get(&format!("/v1/datasets/items/records/0?min_version={min_version}")).await.json()
    };
    assert_eq!(node.record("items", "0").await.json()["revision"], 1);
    assert_eq!(read(version).await["revision"], 2);
    assert_eq!(read(version + 1).await["error"]["code"], "version_not_reached");
}

/// Returns the data of the next server-sent event, or `None` when the stream ends.
async fn next_event(events: &mut reqwest::Response) -> Option<Value> {
    loop {
        let chunk = events.chunk().await.unwrap()?;
        let mut lines = str::from_utf8(&chunk).unwrap().lines();
        // A chunk without data is a keep-alive comment.
        if let Some(data) = lines.find_map(|line| line.strip_prefix("data: ")) {
            return Some(data.parse().unwrap());
        }
    }
}

#[tokio::test]
async fn watch_sends_an_event_for_each_version_until_the_node_shuts_down() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let mut node = ready_node(&env, "").await;
    let request = node.client.get(format!("{}/v1/datasets/items/watch", node.url));
    let mut events = request.send().await.unwrap();
    let digest = node.get("/version").await.json()["datasets"]["items"]["digest"].clone();
    let first_event = json!({ "version": first, "records": 500, "digest": digest });
    assert_eq!(next_event(&mut events).await, Some(first_event));

    // These make new versions with the same records, so the digest stays the same.
    for command in ["pause items", "resume items"] {
        env.run(command).await.succeeds();
        let event = next_event(&mut events).await.unwrap();
        assert!(event["version"].as_u64().unwrap() > first);
        assert_eq!(event["digest"], digest);
    }

    let second = items(2).publish(&env).await;
    let event = next_event(&mut events).await.unwrap();
    assert_eq!(event["version"], second);
    assert_ne!(event["digest"], digest);
    env.run("delete items").await.succeeds();
    assert_eq!(next_event(&mut events).await.unwrap()["deleted"], true);

    node.process.signal(Signal::TERM);
    assert_eq!(next_event(&mut events).await, None);
    assert_eq!(node.process.wait_for_exit().await, Some(0));
}

#[tokio::test]
async fn on_sigterm_a_node_becomes_unready_but_answers_until_it_has_drained() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let mut node = ready_node(&env, "--drain 3s").await;

    node.process.signal(Signal::TERM);
    wait_until("the node is unready", async || node.get("/ready").await.status == 503).await;
    assert_eq!(node.record("items", "0").await.status, 200);
    assert_eq!(node.process.wait_for_exit().await, Some(0));
    assert_eq!(env.json("status").await["nodes"], json!([]));
}
