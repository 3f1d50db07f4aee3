//! Secondary indexes and unique fields.

use serde_json::{Value, json};
use snapsync_tests::harness::{Node, TestEnv};

use crate::support::{LAB, ready_node, wait_for_reports};

fn record(id: u32, code: &str, tags: &[&str], zone: u32) -> Value {
    json!({ "id": id, "code": code, "tags": tags, "at": { "zone": zone } })
}

/// Returns the sorted keys that `filter` selects in the dataset `t`. It reads one key per page.
async fn matching_keys(node: &Node, filter: &str) -> Vec<String> {
    let mut keys = Vec::new();
    let mut cursor = String::new();
    loop {
        let path = format!("/v1/datasets/t/records?limit=1&{filter}&cursor={cursor}");
        let page = node.get(&path).await.json();
        for record in page["records"].as_array().unwrap() {
            keys.push(record["key"].as_str().unwrap().to_owned());
        }
        let Some(next) = page["next"].as_str() else { break };
        cursor = next.into();
    }
    keys.sort();
    keys
}

#[tokio::test]
async fn indexes_cover_nested_fields_and_arrays_and_switch_with_the_data() {
    let env = TestEnv::start(LAB).await;
    let publish = async |records: &[Value], flags: &str| {
        env.write("t.json", json!(records).to_string());
        env.run(&format!("publish t t.json --key id --wait {flags}")).await
    };
    let node = env.start_node("").await;
    wait_for_reports(&env, 1).await;

    let first =
        [record(1, "A/B", &["x", "y"], 7), record(2, "", &["x", "x"], 8), record(3, "", &[], 7)];
    publish(&first, "--index tags --index at.zone --unique code").await.succeeds();
    assert_eq!(matching_keys(&node, "index=tags&value=x").await, ["1", "2"]);
    assert_eq!(matching_keys(&node, "index=at.zone&value=7").await, ["1", "3"]);
    assert_eq!(node.get("/v1/datasets/t/by/code/A%2FB").await.json(), first[0]);

    let second = [record(1, "C", &["y"], 7), first[1].clone(), record(4, "A/B", &["x"], 9)];
    publish(&second, "").await.succeeds();
    assert_eq!(matching_keys(&node, "index=tags&value=x").await, ["2", "4"]);
    assert_eq!(matching_keys(&node, "index=at.zone&value=7").await, ["1"]);
    assert_eq!(node.get("/v1/datasets/t/by/code/A%2FB").await.json()["id"], 4);

    for (path, status) in
        [("by/code/none", 404), ("by/tags/x", 400), ("by/id/1", 400), ("records?index=tags", 400)]
    {
        assert_eq!(node.get(&format!("/v1/datasets/t/{path}")).await.status, status, "{path}");
    }

    // The cursor of a filtered listing is not valid without the filter.
    let page = node.get("/v1/datasets/t/records?limit=1&index=tags&value=x").await.json();
    let cursor = page["next"].as_str().unwrap();
    assert_eq!(node.get(&format!("/v1/datasets/t/records?cursor={cursor}")).await.status, 400);

    let duplicates = [record(1, "C", &[], 0), record(2, "C", &[], 0)];
    let output = publish(&duplicates, "--force").await;
    output.fails(2, "\"code\" is \"C\" in two records, with the keys \"1\" and \"2\"");
}

#[tokio::test]
async fn a_field_is_no_longer_unique_after_a_rollback_to_records_with_duplicates() {
    let env = TestEnv::start(LAB).await;
    let publish = async |csv: &str, flags: &str| {
        env.write("t.csv", csv);
        env.run(&format!("publish t t.csv --key id {flags}")).await
    };
    let with_duplicates = "id,u\n1,a\n2,a\n";
    publish(with_duplicates, "").await.succeeds();
    let warnings = publish("id,u\n1,a\n2,b\n", "--unique u --index typo").await.succeeds().stderr;
    assert!(warnings.contains("\"typo\""), "{warnings}");

    env.run("rollback t").await.succeeds();
    let node = ready_node(&env, "").await;
    assert_eq!(node.get("/v1/datasets/t/by/u/a").await.status, 400);
    publish(with_duplicates, "--unique u --force").await.fails(2, "two records");
}

const RATES: &str = "currency,valid_from,rate,code\n\
    EUR,2026-01-01,1.10,e1\nEUR,2026-03-01,1.08,e2\nEUR,2026-06-01,1.12,e3\nGBP,2026-02-01,1.3,g1\n";

#[tokio::test]
async fn the_rate_on_a_date_is_found_through_an_ordered_index_from_the_config() {
    let env = TestEnv::start(LAB).await;
    env.write("rates.csv", RATES);
    env.write(
        "c.toml",
        r#"
        [datasets.t]
        source = { file = "rates.csv" }
        key = ["currency", "valid_from"]
        unique = ["code", ["currency", "rate"]]
        ordered = [["currency", "valid_from"], "rate:number"]
        "#,
    );
    env.run("collector -c c.toml --once").await.succeeds();
    let node = ready_node(&env, "").await;
    let get = async |path: &str| node.get(&format!("/v1/datasets/t/{path}")).await;

    let on_date = "index=currency,valid_from&value=EUR&to=2026-05-31&order=desc&limit=1";
    let page = get(&format!("records?{on_date}&fields=rate")).await.json();
    assert_eq!(page["records"], json!([{ "key": "EUR:2026-03-01", "value": { "rate": "1.08" } }]));
    assert_eq!(matching_keys(&node, "index=rate&value=1.1").await, ["EUR:2026-01-01"]);
    assert_eq!(matching_keys(&node, "index=currency,rate&value=GBP").await, ["GBP:2026-02-01"]);

    assert_eq!(get("records/GBP:2026-02-01?fields=code,none").await.text, r#"{"code":"g1"}"#);
    assert_eq!(get("by/code/e3?fields=rate").await.text, r#"{"rate":"1.12"}"#);
    let lookup = async |body| node.post("/v1/datasets/t/lookup?fields=rate", body).await;
    let found = lookup(json!({ "by": "code", "keys": ["g1", "x"] })).await.json();
    assert_eq!(found["records"], json!({ "g1": { "rate": "1.3" }, "x": null }));
    assert_eq!(lookup(json!({ "by": "rate", "keys": [] })).await.status, 400);

    for (more_rows, message) in [
        ("GBP,2026-09-01,n/a,g2", "key \"GBP:2026-09-01\" does not fit the index on \"rate\""),
        ("GBP,2026-09-01,1.3,g2", "the unique field \"currency,rate\""),
    ] {
        env.write("rates.csv", format!("{RATES}{more_rows}\n"));
        env.run("collector -c c.toml --once").await.fails(2, message);
    }
}

#[tokio::test]
async fn a_rollback_drops_an_ordered_index_that_the_earlier_records_do_not_fit() {
    let env = TestEnv::start(LAB).await;
    env.write("t.csv", "id,n\n1,many\n");
    env.run("publish t t.csv --key id").await.succeeds();
    env.write("t.csv", "id,n\n1,7\n");
    env.run("publish t t.csv --key id --ordered n:number --ordered id:number").await.succeeds();

    let warnings = env.run("rollback t").await.succeeds().stderr;
    assert!(warnings.contains("this drops the index on \"n\""), "{warnings}");
    let node = ready_node(&env, "").await;
    assert_eq!(node.get("/v1/datasets/t/records?index=n").await.status, 400);
    assert_eq!(matching_keys(&node, "index=id&from=0").await, ["1"]);
}
