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
