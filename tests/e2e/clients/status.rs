//! Rejected versions, and what `status` and `publish --wait` say about clients.

use serde_json::{Value, json};
use snapsync_tests::harness::{Signal, TestEnv, wait_for};

use super::{
    drivers::{Drivers, languages},
    records::{Version, start_env_with_node},
};
use crate::support::PUBLISH_ITEMS;

/// Returns what `status` says about the dataset `items` of the client `name`, if it lists it.
pub(super) async fn client_status(env: &TestEnv, name: &str) -> Option<Value> {
    let status = env.json("status").await;
    let client = status["clients"].as_array().unwrap().iter().find(|it| it["name"] == name)?;
    Some(client["datasets"]["items"].clone())
}

/// Waits until `status` shows each client in `state` at `version`, with an error that has `texts`.
pub(super) async fn wait_for_status(env: &TestEnv, state: &str, version: &Version, texts: &[&str]) {
    for language in languages() {
        let what = format!("{language} is {state} at {} with {texts:?}", version.number);
        let status = wait_for(&what, async || {
            let status = client_status(env, language.name()).await?;
            let error = status["error"].as_str().unwrap_or_default();
            let has_texts = texts.iter().all(|text| error.contains(text));
            let has_state = status["state"] == state && status["version"] == version.number;
            (has_state && has_texts).then_some(status)
        })
        .await;
        assert!(state != "current" || status["error"].is_null(), "{language}: {status}");
    }
}

#[tokio::test]
async fn a_rejected_version_is_not_served_and_shows_in_status_until_the_next_good_one() {
    let (env, node, first) = start_env_with_node().await;
    let mut drivers = Drivers::start(json!({ "nodes": [node.url] })).await;
    wait_for_status(&env, "current", &first, &[]).await;

    // The key makes the reason longer than a node keeps, and it needs escaping in a URL.
    let key = format!("bad&key= {}", "😀".repeat(100));
    let undecodable = first.edit().with("a", "changed").with(&key, "undecodable");
    undecodable.publish(&env).await;
    wait_for_status(&env, "rejected", &first, &["bad&key= 😀"]).await;
    drivers.assert_serve(&first).await;

    first.edit().with("a", "changed").with("b", "undecodable").publish(&env).await;
    wait_for_status(&env, "rejected", &first, &["cannot decode this"]).await;

    let forbidden = first.edit().with("a", "changed").with("forbidden", "");
    forbidden.write(&env);
    let mut output = env.run(&format!("{PUBLISH_ITEMS} --wait=60s")).await;
    output = output.fails(1, "has a forbidden key");
    let names_a_client = languages().iter().any(|language| output.stderr.contains(language.name()));
    assert!(names_a_client, "{output:?}");
    wait_for_status(&env, "rejected", &first, &["has a forbidden key"]).await;
    for (language, state) in drivers.assert_serve(&first).await {
        assert!(state.error.unwrap().contains("has a forbidden key"), "{language}");
        assert_eq!(state.changes, [], "{language}");
    }

    let good = forbidden.without("forbidden").with("c", "good").publish(&env).await;
    drivers.wait_for_switch(&first, &good).await;
    drivers.wait_until("it has no error", |state| state.error.is_none()).await;
    wait_for_status(&env, "current", &good, &[]).await;
}

#[tokio::test]
async fn opening_fails_with_the_reason_if_the_only_version_is_rejected() {
    let (env, node, first) = start_env_with_node().await;
    let mut drivers = Drivers::spawn().await;
    first.edit().with("forbidden", "").write(&env);
    env.run(&format!("{PUBLISH_ITEMS} --wait=60s")).await.succeeds();

    let options = json!({ "nodes": [node.url], "timeout_seconds": 10 });
    drivers.assert_open_fails(options, &["has a forbidden key"]).await;
}

#[tokio::test]
async fn wait_names_the_clients_that_are_stopped_and_returns_once_all_serve_the_version() {
    let (env, node, first) = start_env_with_node().await;
    let mut drivers = Drivers::start(json!({ "nodes": [node.url] })).await;
    wait_for_status(&env, "current", &first, &[]).await;

    drivers.signal(Signal::STOP);
    let records = first.edit().with("a", "second");
    records.write(&env);
    let mut output = env.run(&format!("{PUBLISH_ITEMS} --wait=2s")).await;
    for language in languages() {
        output = output.fails(1, language.name());
    }
    drivers.signal(Signal::CONT);
    let second = records.publish(&env).await;
    wait_for_status(&env, "current", &second, &[]).await;

    let records = second.edit().with("a", "third");
    records.write(&env);
    let outcome = env.json(&format!("{PUBLISH_ITEMS} --wait=60s")).await;
    drivers.assert_serve(&Version { number: outcome["version"].as_u64().unwrap(), records }).await;
}
