//! Tests of the change feed through the router, with no socket.

use std::{collections::BTreeMap, io::Read, time::Duration};

use axum::{
    body::{Body, to_bytes},
    http::{HeaderMap, Request, StatusCode, header::ACCEPT_ENCODING},
    response::Response,
};
use flate2::read::GzDecoder;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use snapsync_common::{Version, VersionId, store::seed};
use tokio::time::{Instant, sleep};

use super::clients::MAX_CLIENTS;
use crate::{
    Node, NodeConfig,
    http::{cursor, router},
    testing::{EncodedVersion, ITEMS, head, publish_delta, start_node, store_with, wait_until},
};

/// An answer of the feed whose form has been checked.
struct Changes {
    first_line: Value,
    values: BTreeMap<String, Value>,
}

impl Changes {
    fn parse(text: &str) -> Self {
        let mut lines: Vec<Value> =
            text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let first_line = lines.remove(0);
        let last_line = lines.pop().unwrap();
        let key_and_value =
            |line: &Value| (line["key"].as_str().unwrap().into(), line["value"].clone());
        let values: BTreeMap<_, _> = lines.iter().map(key_and_value).collect();
        assert_eq!(last_line, json!({ "end": lines.len() }));
        assert_eq!(values.len(), lines.len(), "a key is listed twice");
        Self { first_line, values }
    }

    fn cursor(&self) -> &str {
        self.first_line["cursor"].as_str().unwrap()
    }
}

async fn request(node: &Node, query: &str, encoding: &str) -> Response {
    let request = Request::get(format!("/v1/datasets/{ITEMS}/changes?{query}"))
        .header(ACCEPT_ENCODING, encoding)
        .body(Body::empty());
    TowerToHyperService::new(router::<()>(node)).call(request.unwrap()).await.unwrap()
}

/// Reads an answer with and without compression, which must give the same records.
async fn changes(node: &Node, query: &str) -> Changes {
    let plain = request(node, query, "identity").await;
    assert_eq!(plain.status(), StatusCode::OK);
    let plain = to_bytes(plain.into_body(), usize::MAX).await.unwrap();
    let plain = Changes::parse(str::from_utf8(&plain).unwrap());

    let compressed = request(node, query, "gzip").await;
    let compressed = to_bytes(compressed.into_body(), usize::MAX).await.unwrap();
    let mut text = String::new();
    GzDecoder::new(&compressed[..]).read_to_string(&mut text).unwrap();
    assert_eq!(Changes::parse(&text).values, plain.values);
    plain
}

async fn no_content(node: &Node, query: &str) -> HeaderMap {
    let response = request(node, query, "identity").await;
    assert_eq!(response.status(), StatusCode::NO_CONTENT);
    response.headers().clone()
}

async fn wait_for_version(node: &Node, version: u64) {
    wait_until(|| node.snapshot(ITEMS).unwrap().version() == Version(version)).await;
}

/// Returns records that fill several chunks.
fn large_records(filler: char) -> Vec<(String, String)> {
    let value = json!({ "text": filler.to_string().repeat(1000) }).to_string();
    (0..400).map(|key| (key.to_string(), value.clone())).collect()
}

fn borrowed(records: &[(String, String)]) -> Vec<(&str, &str)> {
    records.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect()
}

#[tokio::test(start_paused = true)]
async fn the_changes_of_several_versions_are_merged() {
    let store = store_with(&[("a", "{}"), ("b", "{}"), ("c", "{}"), ("same", "{\n}")]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let first = changes(&node, "").await;
    assert_eq!(first.first_line["full"], true);
    assert_eq!(first.values.len(), 4);

    publish_delta(&store, &[("a", Some(r#"{"n":1}"#)), ("b", None), ("c", None)]).await;
    publish_delta(&store, &[("a", Some(r#"{"n":2}"#)), ("c", Some(r#"{"n":3}"#))]).await;
    wait_for_version(&node, 3).await;
    let merged = changes(&node, &format!("since={}", first.cursor())).await;
    assert_eq!(json!(merged.values), json!({ "a": { "n": 2 }, "b": null, "c": { "n": 3 } }));
    assert_eq!(merged.first_line["full"], false);
    assert_eq!(merged.first_line["records"], 3);
}

#[tokio::test]
async fn a_cursor_works_on_a_node_that_skipped_its_version() {
    let records = large_records('x');
    let store = store_with(&borrowed(&records)).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let second = EncodedVersion::delta(&head(&store).await, &[("1", None), ("2", None)]);
    let third = EncodedVersion::delta(&second.loaded(), &[("1", Some(&records[1].1))]);
    // Publishing never waits on this store, so the node sees both versions at once.
    second.publish(&store).await;
    third.publish(&store).await;
    wait_for_version(&node, 3).await;

    let since = cursor::encode_for_feed(second.manifest.id());
    let answer = changes(&node, &format!("since={since}")).await;
    assert_eq!(Vec::from_iter(answer.values.keys()), ["1"]);
}

#[tokio::test]
async fn long_answers_have_each_key_once_also_after_a_snapshot() {
    let store = store_with(&borrowed(&large_records('x'))).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let first = changes(&node, "").await;
    assert_eq!(first.values.len(), 400);

    seed(&*store, ITEMS, &borrowed(&large_records('y')[100..]), &[]).await.unwrap();
    wait_for_version(&node, 2).await;
    let second = changes(&node, &format!("since={}", first.cursor())).await;
    assert_eq!(second.first_line["full"], false);
    assert_eq!(second.values.len(), 400);
    assert_eq!(second.values.values().filter(|value| value.is_null()).count(), 100);
}

#[tokio::test]
async fn a_long_answer_stays_on_its_version_and_then_lets_it_go() {
    let store = store_with(&borrowed(&large_records('x'))).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let unread = request(&node, "", "identity").await;
    publish_delta(&store, &[("1", None)]).await;
    wait_for_version(&node, 2).await;
    sleep(Duration::from_millis(200)).await;

    let body = to_bytes(unread.into_body(), usize::MAX).await.unwrap();
    assert_eq!(Changes::parse(str::from_utf8(&body).unwrap()).values.len(), 400);
    wait_until(|| !node.state.datasets.load()[ITEMS].has_replaced_versions()).await;
}

#[tokio::test(start_paused = true)]
async fn other_records_under_the_same_number_get_a_full_answer() {
    let node = start_node(&store_with(&[("a", "{}")]).await, NodeConfig::default()).await;
    let since = cursor::encode_for_feed(VersionId { version: Version(1), digest: 7.into() });
    assert_eq!(changes(&node, &format!("since={since}")).await.first_line["full"], true);
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_for_a_newer_version_or_answers_204() {
    let store = store_with(&[("a", "{}")]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let query = format!("since={}&wait=30s", changes(&node, "").await.cursor());
    let started = Instant::now();
    let headers = no_content(&node, &query).await;
    assert_eq!(started.elapsed().as_secs(), 30);
    assert!(headers.contains_key("snapsync-age") && !headers.contains_key("snapsync-stale"));

    let publish = publish_delta(&store, &[("b", Some("{}"))]);
    let (answer, ()) = tokio::join!(biased; changes(&node, &query), publish);
    assert_eq!(Vec::from_iter(answer.values.keys()), ["b"]);
}

#[tokio::test(start_paused = true)]
async fn a_node_behind_the_cursor_waits_and_says_that_it_is_behind() {
    let node = start_node(&store_with(&[("a", "{}")]).await, NodeConfig::default()).await;
    let since = cursor::encode_for_feed(VersionId { version: Version(9), digest: 7.into() });
    let started = Instant::now();
    let headers = no_content(&node, &format!("since={since}&wait=5s")).await;
    assert_eq!(started.elapsed().as_secs(), 5);
    assert_eq!(headers["snapsync-stale"], "behind");
}

#[tokio::test(start_paused = true)]
async fn a_client_is_live_then_silent_and_then_forgotten() {
    let node = start_node(&store_with(&[("a", "{}")]).await, NodeConfig::default()).await;
    let rejected = changes(&node, "").await.cursor().to_owned();
    let reason = "%C3%A9".repeat(200);
    no_content(&node, &format!("client=api&rejected={rejected}&reason=%0A{reason}")).await;
    let client = node.client_reports()[ITEMS][0].clone();
    assert!(!client.silent);
    assert_eq!(client.rejected.unwrap().reason, format!(" {}", "é".repeat(149)));

    sleep(Duration::from_secs(11)).await;
    assert!(node.client_reports()[ITEMS][0].silent);
    sleep(Duration::from_secs(62)).await;
    assert!(node.client_reports().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_full_list_of_clients_refuses_only_new_names() {
    let node = start_node(&store_with(&[("a", "{}")]).await, NodeConfig::default()).await;
    for number in 0..MAX_CLIENTS {
        let id = super::ClientId::new(ITEMS.parse().unwrap(), number.to_string(), String::new());
        let clients = &node.state.http.clients;
        clients.begin_request(id.unwrap(), None, None, &node.state.report_now).unwrap();
    }
    let status = async |query| request(&node, query, "identity").await.status();
    assert_eq!(status("client=new").await, StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(status("client=7").await, StatusCode::OK);
    assert_eq!(status("").await, StatusCode::OK);
}

#[tokio::test(start_paused = true)]
async fn malformed_parameters_are_refused() {
    let node = start_node(&store_with(&[("a", "{}")]).await, NodeConfig::default()).await;
    let long_name = format!("client={}", "n".repeat(129));
    for query in ["since=17", "rejected=x", "wait=61s", "wait=soon", "client=a%0Ab", &long_name] {
        let status = request(&node, query, "identity").await.status();
        assert_eq!(status, StatusCode::BAD_REQUEST, "{query}");
    }
}
