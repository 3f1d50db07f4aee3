//! The views that give each table of a dataset its own decoder.

use std::collections::BTreeMap;

use serde_json::json;
use snapsync_tests::harness::TestEnv;

use super::{
    drivers::Drivers,
    records::{Records, Version, start_env},
    status::wait_for_status,
};
use crate::support::ready_node;

/// Returns the records of one table, by their keys without its name.
fn table_of(version: &Version, table: &str) -> BTreeMap<String, String> {
    let prefix = format!("{table}:");
    let mut records = BTreeMap::new();
    for (key, text) in &version.records.0 {
        if let Some(short_key) = key.strip_prefix(&prefix) {
            records.insert(short_key.to_owned(), text.clone());
        }
    }
    records
}

/// Publishes the records, and returns them as the drivers decode them, with provinces in capitals.
async fn publish(records: &Records, env: &TestEnv) -> Version {
    let mut version = records.clone().publish(env).await;
    for (key, text) in &mut version.records.0 {
        if key.starts_with("provinces:") {
            text.make_ascii_uppercase();
        }
    }
    version
}

/// Asserts that the tables and the index of `cities` are those of `version`.
async fn assert_tables(drivers: &mut Drivers, version: &Version, held: bool) {
    for table in ["cities", "provinces"] {
        let records = table_of(version, table);
        let expected = json!({
            "version": version.number,
            "deleted": version.records.0.is_empty(),
            "size": records.len(),
            "records": records,
        });
        let command = json!({ "op": "table", "table": table, "held": held });
        drivers.assert_answer(command, expected).await;
    }
    let mut red = table_of(version, "cities");
    red.retain(|_, text| text.contains("group red"));
    let command = json!({ "op": "table", "table": "cities", "held": held, "group": "red" });
    drivers.assert_answer(command, json!({ "records": red })).await;
}

#[tokio::test]
async fn each_table_has_its_own_decoder_and_all_switch_together() {
    let (env, plain) = start_env().await;
    let records = plain.edit().with("cities:1", "group red").with("cities:a:b", "group red");
    let records = records.with("provinces:1", "group red").with("provinces:2", "south");
    // No declared table has these keys, so no decoder may get their records.
    let records = records.with("towns:1", "undecodable").with("cities", "undecodable");
    let first = publish(&records, &env).await;
    let node = ready_node(&env, "").await;
    let mut drivers = Drivers::start(json!({ "nodes": [node.url], "tables": true })).await;
    drivers.assert_answer(json!({ "op": "hold" }), json!({ "ok": true })).await;
    assert_tables(&mut drivers, &first, false).await;

    let records = records.with("cities:1", "group blue").with("cities:2", "group red");
    let records = records.without("provinces:2");
    let second = publish(&records, &env).await;
    for (language, state) in drivers.wait_for_switch(&first, &second).await {
        assert_eq!(state.decoded, 4 + 2, "{language}");
    }
    assert_tables(&mut drivers, &second, false).await;

    for (note, reason) in [
        ("undecodable", "cannot decode this"),
        ("unindexable", "cannot index this"),
        ("group closed", "closed group"),
    ] {
        records.clone().with("provinces:3", "east").with("cities:3", note).publish(&env).await;
        wait_for_status(&env, "rejected", &second, &[reason]).await;
        assert_tables(&mut drivers, &second, false).await;
    }

    // The view of `cities` takes the new version's number, although none of its records changes.
    let third = publish(&records.with("provinces:4", "west"), &env).await;
    drivers.wait_for_switch(&second, &third).await;
    assert_tables(&mut drivers, &third, false).await;

    let number = env.json("delete items").await["version"].as_u64().unwrap();
    let deleted = Version { number, records: Records::default() };
    drivers.wait_for_switch(&third, &deleted).await;
    assert_tables(&mut drivers, &deleted, false).await;
    assert_tables(&mut drivers, &first, true).await;
}
