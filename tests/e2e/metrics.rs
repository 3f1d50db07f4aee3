//! The metrics and the logs that monitoring systems read.

use serde_json::Value;
use snapsync_common::net::http::init_tls;
use snapsync_tests::harness::{HttpResponse, Process, TestEnv, wait_until};

use crate::support::{COLLECTOR, LAB, items, items_config, ready_node, wait_for_current_report};

/// Waits for a log line that contains `text`, and parses it.
async fn json_log_line(process: &Process, text: &str) -> Value {
    let (_, line) = process.wait_for_log(text).await;
    line.parse().unwrap()
}

#[tokio::test]
async fn metrics_count_what_happens_and_logs_can_be_json() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", format!("collector.listen = '127.0.0.1:0'\n{}", items_config("1h")));
    items(1).write(&env);
    let collector = env.spawn(&format!("{COLLECTOR} --log-format json"));
    let node = env.start_node("--max-memory 1GB").await;
    let version = items(1).wait_until_served(&node).await;
    // A node serves a version before it counts the switch in its metrics.
    wait_for_current_report(&env, "items").await;
    for path in ["/v1/datasets/items/records/1", "/v1/datasets/a%22b/records/1", "/no%0Awhere"] {
        node.get(path).await;
    }

    let published = json_log_line(&collector, "\"published\"").await;
    assert_eq!(published["level"], "INFO");
    assert_eq!(published["records"], 500);

    let started = json_log_line(&collector, "probes are at").await;
    let probes_url = started["message"].as_str().unwrap().rsplit(' ').next().unwrap();
    let request = node.client.get(format!("{probes_url}/metrics"));
    let collector_metrics = HttpResponse::fetch(request).await.unwrap().text;
    let metrics = node.get("/metrics").await.text + &collector_metrics;
    for line in [
        &format!("snapsync_node_version{{dataset=\"items\"}} {version}"),
        "snapsync_node_apply_seconds_count 1",
        "snapsync_node_requests_total{route=\"none\",status=\"404\"} 1",
        "snapsync_collector_collections_total{dataset=\"items\",result=\"published\"} 1",
    ] {
        assert!(metrics.contains(line), "{line} in {metrics}");
    }
    // The paths that clients send must not become labels.
    assert!(!metrics.contains("where") && !metrics.contains("a%22b"));
}

#[tokio::test]
async fn a_hold_shows_while_the_source_fails_and_ends_when_it_is_approved() {
    let env = TestEnv::start(LAB).await;
    let guard = "guard.min_records = 1000";
    env.write("c.toml", format!("collector.listen = '127.0.0.1:0'\n{}{guard}", items_config("1s")));
    items(1).write(&env);
    let collector = env.spawn(COLLECTOR);
    let url = collector.wait_for_url("probes are at").await + "/metrics";
    init_tls();
    let client = reqwest::Client::new();
    let wait_for_gauges = async |held: u8, failing: u8| {
        wait_until(&format!("held is {held}, and failing is {failing}"), async || {
            let metrics = HttpResponse::fetch(client.get(&url)).await.unwrap().text;
            metrics.contains(&format!("collector_held{{dataset=\"items\"}} {held}"))
                && metrics.contains(&format!("collector_failing{{dataset=\"items\"}} {failing}"))
        })
        .await;
    };
    wait_for_gauges(1, 0).await;
    std::fs::remove_file(env.path("items.jsonl")).unwrap();
    wait_for_gauges(1, 1).await;
    env.run("approve items").await.succeeds();
    wait_for_gauges(0, 1).await;
}

#[tokio::test]
async fn each_read_counts_once_for_its_dataset_and_probes_do_not() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    env.run("publish unused items.jsonl --key id").await.succeeds();
    let node = ready_node(&env, "").await;
    for read in ["records/1", "records/absent", "records/1?fields=id", "records", "changes"] {
        node.get(&format!("/v1/datasets/items/{read}")).await;
    }
    node.post("/v1/datasets/items/lookup", r#"{"keys": [1, 2]}"#).await;
    for probe in ["/version", "/metrics", "/v1/status/summary", "/v1/datasets/unused/history"] {
        node.get(probe).await;
    }
    let metrics = node.get("/metrics").await.text;
    assert!(metrics.contains("reads_total{dataset=\"items\"} 6\n"), "{metrics}");
    assert!(metrics.contains("reads_total{dataset=\"unused\"} 0\n"), "{metrics}");
}
