//! The cache folder, from which a client starts while the nodes are down.

use std::{
    fs::{self, File},
    path::Path,
    time::Duration,
};

use serde_json::{Value, json};
use snapsync_tests::harness::Proxy;

use super::{
    drivers::{Drivers, languages},
    records::start_env_with_node,
    relay::{Relay, url_at},
};

const FULL_ANSWER: &str = "/v1/datasets/items/changes";

/// Returns the version and the cursor of a full answer, and its other lines in sorted order.
fn contents(answer: &str) -> (Value, Vec<&str>) {
    let (first_line, rest) = answer.split_once('\n').unwrap();
    let mut header: Value = serde_json::from_str(first_line).unwrap();
    header["age_seconds"].take();
    let mut lines: Vec<_> = rest.split_inclusive('\n').collect();
    lines.sort_unstable();
    (header, lines)
}

/// Returns the text of the cache file, which must be the only file in `folder`.
fn read_only_file(folder: &Path) -> String {
    let entries = fs::read_dir(folder).unwrap();
    let names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(names, ["items.ndjson"], "{}", folder.display());
    fs::read_to_string(folder.join("items.ndjson")).unwrap()
}

#[tokio::test]
async fn a_client_starts_from_the_file_of_another_language_while_the_nodes_are_down() {
    let (env, mut node, first) = start_env_with_node().await;
    let folder = |language| env.path(&format!("cache-{language}"));
    let mut writers = Drivers::spawn().await;
    writers.open(|language| json!({ "nodes": [node.url], "cache_dir": folder(language) })).await;
    let second = first.edit().with("\"😀\"\n", "\u{2028}").without("b").publish(&env).await;
    writers.wait_for_switch(&first, &second).await;
    let third = second.edit().with("a", "third").with("\"😀\"\n", "third").publish(&env).await;
    writers.wait_for_switch(&second, &third).await;
    let accepted_answer = node.get(FULL_ANSWER).await.text;

    third.edit().with("forbidden", "").publish(&env).await;
    writers.wait_until("it rejects the version", |state| state.error.is_some()).await;
    writers.close().await;
    let languages = languages();
    for &language in &languages {
        let file = read_only_file(&folder(language));
        assert_eq!(contents(&file), contents(&accepted_answer), "{language}");
    }

    let relay = Relay::start(&node).await;
    node.process.kill();
    let mut readers = Drivers::spawn().await;
    let options = |reader| {
        let position = languages.iter().position(|&language| language == reader).unwrap();
        let writer = languages[(position + 1) % languages.len()];
        json!({ "nodes": [relay.url], "cache_dir": folder(writer) })
    };
    readers.open(options).await;
    readers.assert_serve(&third).await;
    readers.wait_until("it has an error", |state| state.error.is_some()).await;
}

#[tokio::test]
async fn clients_that_share_a_folder_ignore_a_damaged_file_and_continue_from_a_good_one() {
    let (env, node, first) = start_env_with_node().await;
    let answer = node.get(FULL_ANSWER).await.text;
    let relay = Relay::start(&node).await;
    let proxy = Proxy::start(relay.server.port).await;
    proxy.disconnect();
    let folder = env.path("cache");
    fs::create_dir(&folder).unwrap();
    let mut options = json!({ "nodes": [url_at(proxy.port)], "cache_dir": folder });
    options["timeout_seconds"] = 1.into();

    let mut drivers = Drivers::spawn().await;
    let damaged_files = [
        &answer[..answer.len() / 2],
        &answer[..answer.rfind("{\"end\"").unwrap()],
        &answer.replacen("first", "undecodable", 1),
        &answer.replace("\"key\":\"a\"", "\"key\":\"forbidden\""),
    ];
    for damaged in damaged_files {
        env.write("cache/items.ndjson", damaged);
        drivers.assert_open_fails(options.clone(), &[]).await;
    }

    env.write("cache/items.ndjson", &answer);
    let file = File::open(folder.join("items.ndjson")).unwrap();
    let written_at = file.metadata().unwrap().modified().unwrap();
    file.set_modified(written_at - Duration::from_secs(3600)).unwrap();
    options["timeout_seconds"] = 60.into();
    drivers.open(|_| options.clone()).await;
    for (language, state) in drivers.assert_serve(&first).await {
        assert!((3600.0..4000.0).contains(&state.age_seconds), "{language}: {state:?}");
    }

    let second = first.edit().with("a", "second").publish(&env).await;
    proxy.restore();
    for (language, state) in drivers.wait_for_switch(&first, &second).await {
        assert!(state.age_seconds < 3600.0, "{language}");
        assert_eq!(
            relay.requests(language)[0]["since"],
            contents(&answer).0["cursor"],
            "{language}"
        );
    }
    drivers.close().await;
    assert_eq!(contents(&read_only_file(&folder)), contents(&node.get(FULL_ANSWER).await.text));
}

#[tokio::test]
async fn a_cached_cursor_that_the_node_refuses_does_not_stop_a_client() {
    let (env, node, first) = start_env_with_node().await;
    let answer = node.get(FULL_ANSWER).await.text;
    let second = first.edit().with("a", "second").publish(&env).await;
    let folder = |language| env.path(&format!("cache-{language}"));
    for language in languages() {
        fs::create_dir(folder(language)).unwrap();
        let damaged = answer.replacen("\"cursor\":\"", "\"cursor\":\"x", 1);
        fs::write(folder(language).join("items.ndjson"), damaged).unwrap();
    }
    let mut drivers = Drivers::spawn().await;
    drivers.open(|language| json!({ "nodes": [node.url], "cache_dir": folder(language) })).await;
    drivers
        .wait_until("it serves the newest version", |state| state.version == second.number)
        .await;
    drivers.assert_serve(&second).await;
}

#[tokio::test]
async fn a_cache_folder_that_cannot_be_written_harms_nothing() {
    let (env, node, first) = start_env_with_node().await;
    env.write("file", "");
    let options = json!({ "nodes": [node.url], "cache_dir": env.path("file/cache") });
    let mut drivers = Drivers::start(options).await;

    let second = first.edit().with("a", "second").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;
    drivers.close().await;
}
