//! Opening, closing, exiting and forking, and the examples.

use futures_util::future::join_all;
use serde_json::json;
use snapsync_tests::harness::{
    ClientDriver, CommandOutput, Language, TestEnv, free_port, wait_until,
};

use super::{
    drivers::{Drivers, languages},
    records::{start_env, start_env_with_node},
    status::{client_status, wait_for_status},
};
use crate::support::{LAB, PUBLISH_ITEMS, ready_node};

#[tokio::test]
async fn opening_fails_with_the_cause_if_an_option_is_bad_or_no_node_follows_the_dataset() {
    let (env, _) = start_env().await;
    let node = ready_node(&env, "--dataset items").await;
    let mut drivers = Drivers::spawn().await;
    let url = &node.url;
    for (options, text) in [
        (json!({ "nodes": [] }), "node"),
        (json!({ "nodes": ["not a URL"] }), "URL"),
        (json!({ "nodes": [url], "name": "é".repeat(65) }), "name"),
        (json!({ "nodes": [url], "name": "a\nb" }), "name"),
        (json!({ "nodes": [url], "wait_seconds": 61 }), "60"),
        (json!({ "nodes": [url], "dataset": "../items" }), "dataset"),
        (json!({ "nodes": [url], "dataset": "other" }), "not_followed"),
    ] {
        drivers.assert_open_fails(options, &[text]).await;
    }

    let address = format!("127.0.0.1:{}", free_port());
    let options = json!({ "nodes": [format!("http://{address}")], "timeout_seconds": 1 });
    drivers.assert_open_fails(options, &[&address]).await;
    drivers.close().await;
}

#[tokio::test]
async fn a_client_sends_its_token_and_never_shows_it() {
    let (env, first) = start_env().await;
    let node = ready_node(&env, "--token right-secret").await;
    let mut drivers = Drivers::spawn().await;
    let with_token = |token: Option<&str>| json!({ "nodes": [node.url], "token": token });

    let mut messages = drivers.assert_open_fails(with_token(None), &["401"]).await;
    messages.extend(drivers.assert_open_fails(with_token(Some("wrong-secret")), &["401"]).await);
    // HTTP libraries quote a header's value when they refuse it.
    messages.extend(drivers.assert_open_fails(with_token(Some("bad\nsecret")), &["token"]).await);
    drivers.open(|_| with_token(Some("right-secret"))).await;
    drivers.assert_serve(&first).await;

    messages
        .extend(drivers.0.iter().map(|driver| format!("{}: {}", driver.language, driver.log())));
    for message in messages {
        assert!(!message.contains("secret"), "{message}");
    }
}

#[tokio::test]
async fn a_closed_client_leaves_nothing_behind_and_keeps_serving_its_last_version() {
    let (env, node, first) = start_env_with_node().await;
    let mut drivers = Drivers::start(json!({ "nodes": [node.url] })).await;
    wait_for_status(&env, "current", &first, &[]).await;

    drivers.close().await;
    drivers.close().await;
    for language in languages() {
        wait_until(&format!("status no longer lists {language}"), async || {
            client_status(&env, language.name()).await.is_none()
        })
        .await;
    }
    first.edit().with("a", "second").write(&env);
    env.run(&format!("{PUBLISH_ITEMS} --wait=60s")).await.succeeds();
    drivers.assert_serve(&first).await;
}

#[tokio::test]
async fn a_client_that_is_never_closed_lets_its_process_exit() {
    let (env, node, first) = start_env_with_node().await;
    let options = json!({ "nodes": [node.url], "cache_dir": env.path("cache") });
    let mut drivers = Drivers::start(options).await;
    let second = first.edit().with("a", "second").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;

    for driver in &mut drivers.0 {
        assert_eq!(driver.wait_for_exit().await, Some(0), "{}", driver.language);
    }
}

#[tokio::test]
async fn a_python_client_goes_on_following_in_a_forked_child() {
    let (env, node, first) = start_env_with_node().await;
    let mut drivers = Drivers(vec![ClientDriver::spawn(Language::Python).await]);
    drivers.open(|_| json!({ "nodes": [node.url], "cache_dir": env.path("cache") })).await;

    drivers.assert_answer(json!({ "op": "fork" }), json!({ "ok": true })).await;
    drivers.assert_serve(&first).await;
    let second = first.edit().with("a", "second").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;
    drivers.close().await;
}

#[tokio::test]
async fn each_example_runs_from_its_package_outside_the_checkout() {
    let env = TestEnv::start(LAB).await;
    env.write("plans.csv", include_str!("../../../example/plans.csv"));
    env.run("publish plans plans.csv --key id").await.succeeds();
    let node = ready_node(&env, "").await;

    let run_example = async |language: Language| {
        language.build().await;
        let mut command = language.dev_command("example");
        command.arg(env.path(language.name())).arg(&node.url);
        let output = CommandOutput::capture(command).await;
        assert!(output.status == 0 && output.stdout == "Team\n", "{language}: {output:#?}");
    };
    join_all(languages().into_iter().map(run_example)).await;
}
