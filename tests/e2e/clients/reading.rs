//! What a program reads from a client while all is well.

use serde_json::json;
use snapsync_tests::harness::{TestEnv, wait_until};

use super::{
    drivers::Drivers,
    records::{Records, Version, start_env_with_node},
};
use crate::support::{LAB, ready_node};

const ODD_KEYS: [&str; 11] = [
    "__proto__",
    "constructor",
    "a \"quoted\" key",
    "\",\"value\":null}",
    "back\\slash\\",
    "line\nfeed\tand\u{1}",
    "separator\u{2028}",
    "😀 größe 中",
    " a/b?c=%20 ",
    // These two have the same hash code in Java.
    "Aa",
    "BB",
];

#[tokio::test]
async fn the_decoder_gets_the_exact_text_of_each_record_whatever_its_key() {
    let env = TestEnv::start(LAB).await;
    let note = "\u{2028}\u{2029}\u{85}\r\n😀 \\ \"value\":null}";
    let mut records = Records::default();
    for key in ODD_KEYS {
        records = records.with(key, note);
    }
    let numbers = r#"{"id":"n","long":123456789012345678901234567890,"price":39.00,"tiny":1e-400}"#;
    records.0.insert("n".into(), numbers.into());
    let first = records.publish(&env).await;
    let node = ready_node(&env, "").await;

    let mut drivers = Drivers::start(json!({ "nodes": [node.url], "name": null })).await;
    for (language, state) in drivers.assert_serve(&first).await {
        assert_eq!(state.error, None, "{language}");
        assert_eq!(state.changes, [], "{language}");
    }
    for key in ODD_KEYS.into_iter().chain(["", "absent", "toString"]) {
        let expected = json!({ "value": first.records.0.get(key) });
        drivers.assert_answer(json!({ "op": "get", "key": key }), expected).await;
    }

    let without_odd_keys = ODD_KEYS.into_iter().fold(first.edit(), Records::without);
    let second = without_odd_keys.publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;
}

#[tokio::test]
async fn a_record_of_the_largest_size_arrives_whole() {
    let env = TestEnv::start(LAB).await;
    // The characters have three bytes, so that buffers end within them.
    let note = "中".repeat((8 << 20) / 3 - 100);
    let version = Records::default().with("large", &note).with("small", "").publish(&env).await;
    let node = ready_node(&env, "").await;

    let mut drivers = Drivers::start(json!({ "nodes": [node.url] })).await;
    for (language, state) in drivers.states().await {
        assert!(state.records == version.records, "{language}");
    }
}

#[tokio::test]
async fn each_change_is_decoded_once_and_reported_while_a_held_snapshot_stays_as_it_was() {
    let (env, node, first) = start_env_with_node().await;
    let mut drivers = Drivers::start(json!({ "nodes": [node.url] })).await;
    drivers.assert_answer(json!({ "op": "hold" }), json!({ "ok": true })).await;

    let second = first.edit().with("a", "second").with("new", "").without("b").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;
    drivers.assert_answer(json!({ "op": "get", "key": "b" }), json!({ "value": null })).await;

    let third = second.edit().with("b", "back").without("new").publish(&env).await;
    drivers.wait_for_switch(&second, &third).await;

    // A pause is a version that changes no record.
    let number = env.json("pause items").await["version"].as_u64().unwrap();
    let paused = Version { number, records: third.edit() };
    for (language, state) in drivers.wait_for_switch(&third, &paused).await {
        assert_eq!(state.decoded, first.records.0.len() + 3, "{language}");
        assert_eq!(state.changes.len(), 3, "{language}");
        assert_eq!(state.error, None, "{language}");
    }

    let held = json!({ "version": first.number, "deleted": false, "size": 26, "records": first.records.0 });
    drivers.assert_answer(json!({ "op": "held" }), held).await;
}

#[tokio::test]
async fn a_deleted_dataset_is_empty_and_has_no_cache_file_until_it_is_published_again() {
    let (env, node, first) = start_env_with_node().await;
    let mut drivers = Drivers::spawn().await;
    let folder = |language| env.path(&format!("cache-{language}"));
    drivers.open(|language| json!({ "nodes": [node.url], "cache_dir": folder(language) })).await;

    let number = env.json("delete items").await["version"].as_u64().unwrap();
    let deleted = Version { number, records: Records::default() };
    for (language, state) in drivers.wait_for_switch(&first, &deleted).await {
        assert!(state.deleted, "{language}");
        let file = folder(language).join("items.ndjson");
        wait_until(&format!("{language} removes its cache file"), async || !file.exists()).await;
    }

    let again = Records::default().with("a", "again").publish(&env).await;
    for (language, state) in drivers.wait_for_switch(&deleted, &again).await {
        assert!(!state.deleted, "{language}");
        let file = folder(language).join("items.ndjson");
        wait_until(&format!("{language} writes its cache file"), async || file.exists()).await;
    }
}
