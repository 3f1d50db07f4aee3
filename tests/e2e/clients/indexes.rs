//! The indexes that a program keeps by a function of the record.

use serde_json::json;

use super::{
    drivers::Drivers,
    records::{Records, Version, start_env},
    status::wait_for_status,
};
use crate::support::ready_node;

/// Asserts that each group has its records of `version`, in the held snapshot or in the served one.
async fn assert_groups(drivers: &mut Drivers, version: &Version, held: bool) {
    for group in ["red", "blue", "green", "closed"] {
        let note = format!("group {group}");
        let mut members = version.edit().0;
        members.retain(|_, text| text.contains(&note));
        let command = json!({ "op": "find", "group": group, "held": held });
        drivers.assert_answer(command, json!({ "records": members })).await;
    }
}

#[tokio::test]
async fn an_index_switches_with_the_version_and_its_failure_rejects_the_version() {
    let (env, ungrouped) = start_env().await;
    let red = ungrouped.edit().with("a", "group red").with("b", "group red").with("c", "group red");
    let first = red.with("d", "group blue").with("e", "group red").publish(&env).await;
    let node = ready_node(&env, "").await;
    let mut drivers = Drivers::start(json!({ "nodes": [node.url] })).await;
    drivers.assert_answer(json!({ "op": "hold" }), json!({ "ok": true })).await;
    assert_groups(&mut drivers, &first, false).await;

    // Records change within a group, move to another, leave the index, are deleted and are added.
    let changed = first.edit().with("a", "group red, changed").with("b", "group green");
    let second = changed.with("c", "").without("d").with("new", "group red").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;
    assert_groups(&mut drivers, &second, false).await;

    for (note, reason) in [("unindexable", "cannot index this"), ("group closed", "closed group")] {
        second.edit().with("a", "group blue").with("f", note).publish(&env).await;
        wait_for_status(&env, "rejected", &second, &[reason]).await;
        assert_groups(&mut drivers, &second, false).await;
    }

    let third = second.edit().with("f", "group blue").publish(&env).await;
    drivers.wait_for_switch(&second, &third).await;
    assert_groups(&mut drivers, &third, false).await;

    let number = env.json("delete items").await["version"].as_u64().unwrap();
    let deleted = Version { number, records: Records::default() };
    drivers.wait_for_switch(&third, &deleted).await;
    assert_groups(&mut drivers, &deleted, false).await;
    assert_groups(&mut drivers, &first, true).await;
}
