//! Tests of how the routes handle their parameters. Requests go to the router, with no socket.

use axum::{
    body::{Body, to_bytes},
    http::{Request, StatusCode},
};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use snapsync_common::store::seed;

use super::{MAX_RECORDS_PER_REQUEST, MAX_WAITING_REQUESTS, router};
use crate::{
    Node, NodeConfig, Running,
    testing::{ITEMS, publish_delta, start_node, store_with, wait_until},
};

const RED: &str = r#"{"color":"red"}"#;
const RECORDS: [(&str, &str); 3] = [("a", RED), ("7", RED), ("x/y", r#"{"color":"blue"}"#)];

struct Reply {
    status: StatusCode,
    text: String,
}

impl Reply {
    fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    fn assert_error(&self, status: StatusCode, code: &str) {
        assert_eq!(self.status, status, "{}", self.text);
        assert_eq!(self.json()["error"]["code"], code);
    }

    #[track_caller]
    fn assert_bad_request(&self) {
        self.assert_error(StatusCode::BAD_REQUEST, "bad_request");
    }
}

async fn send(node: &Node, request: Request<Body>) -> Reply {
    let response = TowerToHyperService::new(router::<()>(node)).call(request).await.unwrap();
    let status = response.status();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    Reply { status, text: String::from_utf8(body.into()).unwrap() }
}

/// Gets `path`, which is relative to the dataset [`ITEMS`].
async fn get(node: &Node, path: &str) -> Reply {
    let request = Request::get(format!("/v1/datasets/{ITEMS}/{path}"));
    send(node, request.body(Body::empty()).unwrap()).await
}

async fn lookup(node: &Node, body: &str) -> Reply {
    let request = Request::post(format!("/v1/datasets/{ITEMS}/lookup"));
    send(node, request.body(Body::from(body.to_owned())).unwrap()).await
}

/// Returns a node that serves [`RECORDS`] as version 2, with an index on `color`.
async fn node_with_records() -> Running {
    let store = store_with(&RECORDS).await;
    seed(&*store, ITEMS, &RECORDS, &["color"]).await.unwrap();
    start_node(&store, NodeConfig::default()).await
}

#[tokio::test(start_paused = true)]
async fn a_key_may_contain_slashes_and_escapes() {
    let node = node_with_records().await;
    assert_eq!(get(&node, "records/x/y").await.json()["color"], "blue");
    assert_eq!(get(&node, "records/x%2Fy").await.json()["color"], "blue");
    get(&node, "records/x").await.assert_error(StatusCode::NOT_FOUND, "no_such_record");
}

#[tokio::test(start_paused = true)]
async fn malformed_parameters_get_a_json_error() {
    let node = node_with_records().await;
    for path in [
        "records/%FF",
        "records/a?min_version=soon",
        "records/a?min_version=9007199254740992",
        "records?limit=0",
        "records?limit=10001",
        "records?limit=ten",
        "records?index=color",
        "records?value=red",
        "records?cursor=nonsense",
        "records?unknown=1",
        "records?index=color&value=red&to=",
        "records?order=desc",
    ] {
        get(&node, path).await.assert_bad_request();
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_limit_or_cursor_counts_as_absent() {
    let node = node_with_records().await;
    let page = get(&node, "records?limit=&cursor=").await.json();
    assert_eq!(page["records"].as_array().unwrap().len(), RECORDS.len());
    assert_eq!(page["next"], Value::Null);
}

#[tokio::test(start_paused = true)]
async fn a_read_waits_for_its_min_version_until_the_timeout() {
    let store = store_with(&RECORDS).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let publish_once_waiting = async {
        let permits = &node.state.http.wait_permits;
        wait_until(|| permits.available_permits() < MAX_WAITING_REQUESTS).await;
        publish_delta(&store, &[("new", Some(RED))]).await;
    };
    let (reply, ()) = tokio::join!(get(&node, "records/new?min_version=2"), publish_once_waiting);
    assert_eq!(reply.text, RED);

    let reply = get(&node, "records/new?min_version=3").await;
    reply.assert_error(StatusCode::SERVICE_UNAVAILABLE, "version_not_reached");
}

#[tokio::test(start_paused = true)]
async fn only_reads_that_must_wait_are_refused_when_too_many_wait() {
    let node = node_with_records().await;
    let _all_permits = node.state.http.wait_permits.try_acquire_many(MAX_WAITING_REQUESTS as u32);
    assert_eq!(get(&node, "records/a?min_version=2").await.text, RED);

    let reply = get(&node, "records/a?min_version=3").await;
    reply.assert_error(StatusCode::SERVICE_UNAVAILABLE, "busy");
}

#[tokio::test(start_paused = true)]
async fn a_cursor_continues_its_own_version_until_that_is_freed() {
    let store = store_with(&RECORDS).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let first = get(&node, "records?limit=2").await.json();
    let next_path = format!("records?cursor={}", first["next"].as_str().unwrap());
    publish_delta(&store, &RECORDS.map(|(key, _)| (key, None))).await;
    wait_until(|| node.snapshot(ITEMS).unwrap().records() == 0).await;

    let second = get(&node, &next_path).await.json();
    assert_eq!(second["version"], 1);
    assert_eq!(second["records"].as_array().unwrap().len(), 1);

    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    get(&node, &next_path).await.assert_error(StatusCode::GONE, "version_gone");
}

#[tokio::test(start_paused = true)]
async fn a_cursor_works_only_with_the_filter_that_made_it() {
    let node = node_with_records().await;
    let first = get(&node, "records?index=color&value=red&limit=1").await.json();
    let path = format!("records?cursor={}", first["next"].as_str().unwrap());

    let second = get(&node, &format!("{path}&index=color&value=red")).await.json();
    assert_eq!(second["records"].as_array().unwrap().len(), 1);
    assert_ne!(second["records"], first["records"]);
    get(&node, &format!("{path}&index=color&value=blue")).await.assert_bad_request();
    get(&node, &path).await.assert_bad_request();
}

#[tokio::test(start_paused = true)]
async fn a_lookup_accepts_strings_and_integers_and_answers_each_key_once() {
    let node = node_with_records().await;
    let reply = lookup(&node, r#"{"keys":[7,"7","missing"]}"#).await;
    assert_eq!(reply.text, r#"{"version":2,"records":{"7":{"color":"red"},"missing":null}}"#);
    assert_eq!(lookup(&node, r#"{"keys":[]}"#).await.text, r#"{"version":2,"records":{}}"#);
}

#[tokio::test(start_paused = true)]
async fn a_lookup_refuses_other_keys_and_too_many_keys() {
    let node = node_with_records().await;
    for body in [r#"{"keys":[1.5]}"#, r#"{"keys":[null]}"#, r#"["a"]"#] {
        lookup(&node, body).await.assert_bad_request();
    }
    let too_many = json!({ "keys": vec![1; MAX_RECORDS_PER_REQUEST + 1] }).to_string();
    lookup(&node, &too_many).await.assert_error(StatusCode::PAYLOAD_TOO_LARGE, "too_large");
}
