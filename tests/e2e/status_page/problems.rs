//! The first screen: every problem of the fleet, with its cause and its command.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use snapsync_common::{
    format::{Document, ReceivedReport, Report},
    store::{NodeRegistry, RedisStore},
};
use snapsync_tests::harness::{Node, Process, TestEnv};
use tokio_util::task::AbortOnDropHandle;

use super::{copy_items, open_page, run_suggested, wait_until_page_agrees_with_status};
use crate::support::{Items, LAB, PUBLISH_ITEMS, items, many_items, ready_node};

const FEW_ITEMS: Items = Items { records: 3, revision: 1, stride: 1 };

#[tokio::test]
async fn one_node_that_fails_or_dies_among_many_is_named_on_the_first_screen() {
    let env = TestEnv::start(LAB).await;
    FEW_ITEMS.publish(&env).await;
    copy_items(&env, 59).await;
    let flags = ["a", "b", "c", "d", "doomed", "small --max-memory 1MB"];
    let start = async |flags| ready_node(&env, &format!("--name {flags}")).await;
    let mut nodes = join_all(flags.map(start)).await;
    let mut browser = open_page(&nodes[0], "").await;
    browser.wait_for_text("#totals", "6 nodes").await;
    browser.wait_for_text("#verdict", "No problems").await;
    assert!(env.run("status").await.stdout.ends_with("There are no problems.\n"));

    nodes[4].process.kill();
    many_items(2).write(&env);
    env.run("publish copy-42 items.jsonl --force").await.succeeds();
    let problems = browser.wait_for_text("#problems", "The node small cannot load copy-42").await;
    let cause = nodes[5].get("/version").await.json()["datasets"]["copy-42"]["error"].take();
    assert!(problems.contains(&cause.as_str().unwrap().replace('`', "")), "{cause} in {problems}");
    let problems = browser.wait_for_text("#problems", "The node doomed is silent").await;
    assert!(problems.contains("It followed copy-1, ") && problems.contains("and 50 more"));
    wait_until_page_agrees_with_status(&mut browser, &env, "").await;

    let worst_dataset = browser.text("#datasets tbody tr:first-child").await;
    assert!(worst_dataset.starts_with("copy-42\tnode failing"), "{worst_dataset}");
    run_suggested(&mut browser, &env, "rollback").await;
    browser.wait_for_text("#datasets tbody tr:first-child", "copy-42\tpaused").await;
}

#[tokio::test]
async fn the_suggested_commands_act_on_the_namespace_of_the_page() {
    let env = TestEnv::start(LAB).await;
    for flag in ["", "--namespace staging"] {
        items(1).write(&env);
        env.run(&format!("{PUBLISH_ITEMS} {flag}")).await.succeeds();
        Items { records: 5, ..items(2) }.write(&env);
        env.run(&format!("{PUBLISH_ITEMS} {flag}")).await.fails(3, flag);
    }
    let relay = ready_node(&env, "--namespace staging").await;
    let node = ready_node(&env, &format!("--namespace staging {}", relay.upstream_flag())).await;
    let mut browser = open_page(&node, "").await;
    browser.wait_for_text("#identity", "Namespace staging").await;
    browser.wait_for_text("#problems", "items is held").await;
    wait_until_page_agrees_with_status(&mut browser, &env, "--namespace staging").await;

    browser.activate("#problems a").await;
    let held = browser.wait_for_text("#pending-change", "500 records would become 5").await;
    assert!(held.contains("0 added, 1 changed, 495 removed"), "{held}");
    assert!(held.contains("~ 0  revision: 1 -> 2") && held.contains("485 other changes"), "{held}");
    let diff = run_suggested(&mut browser, &env, "diff").await;
    assert!(diff.ends_with("--namespace staging\n"), "{diff}");

    run_suggested(&mut browser, &env, "approve").await;
    browser.wait_for_text("#history", "approved").await;
    assert_eq!(env.json("status --namespace staging").await["datasets"]["items"]["records"], 5);
    assert_eq!(env.json("status").await["datasets"]["items"]["records"], 500);
}

#[tokio::test]
async fn the_page_of_an_embedded_store_suggests_no_command_that_would_reach_redis() {
    let env = TestEnv::start(LAB).await;
    items(1).write(&env);
    let mut up = env.command("up items.jsonl --key id --listen 127.0.0.1:0");
    up.env_remove("SNAPSYNC_REDIS");
    let node = Node::from_process(Process::spawn(up)).await.wait_until_ready().await;
    FEW_ITEMS.write(&env);

    let mut browser = open_page(&node, "").await;
    let problems = browser.wait_for_text("#problems", "items is held").await;
    assert!(problems.contains("restart snapsync up"), "{problems}");
    assert_eq!(browser.text(".command").await, "");
    assert!(browser.text("#health").await.contains("embedded store"));
}

#[tokio::test]
async fn a_follower_shows_its_failure_with_a_dataset_that_its_relay_lacks() {
    let env = TestEnv::start(LAB).await;
    FEW_ITEMS.publish(&env).await;
    copy_items(&env, 1).await;
    let relay = ready_node(&env, "--dataset items").await;
    let flags = format!("--name edge --dataset items --dataset copy-1 {}", relay.upstream_flag());
    let node = env.start_node(&flags).await;
    let mut browser = open_page(&node, "").await;
    browser.wait_for_text("#problems", "The node edge cannot load copy-1").await;
}

/// Reports as ten relays with 99 followers each, all of which serve what `template` does.
fn report_as_a_thousand_nodes(env: &TestEnv, template: &Report) -> AbortOnDropHandle<()> {
    let mut relays = Vec::new();
    for relay in 0..10 {
        let name = format!("relay-{relay}");
        let follower = |number| {
            let via = Some(name.clone());
            let mut report =
                Report { name: format!("edge-{relay}-{number}"), via, ..template.clone() };
            if (relay, number) == (7, 70) {
                let datasets = Arc::make_mut(&mut report.datasets);
                datasets.get_mut("copy-777").unwrap().cache_error = Some("the disk is full".into());
            }
            ReceivedReport { age: Duration::ZERO, report }
        };
        let followers = (0..99).map(follower).collect();
        relays.push(Report { name, followers, ..template.clone() });
    }
    let store = RedisStore::new(env.url.parse().unwrap(), Default::default());
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            // A report that fails on a busy machine is sent again, as a real relay's is.
            join_all(relays.iter().map(|relay| store.put_report(relay))).await;
            tokio::time::sleep(Report::INTERVAL).await;
        }
    }))
}

#[tokio::test]
async fn a_thousand_datasets_on_a_thousand_nodes_stay_readable() {
    let env = TestEnv::start(LAB).await;
    FEW_ITEMS.publish(&env).await;
    copy_items(&env, 999).await;
    let node = ready_node(&env, "").await;
    let template = node.get("/v1/peer/snapsync/report").await.text;
    let _relays = report_as_a_thousand_nodes(&env, &Report::decode(template.as_bytes()).unwrap());

    let mut browser = open_page(&node, "").await;
    browser.wait_for_text("#totals", "1,000 datasets\n1,001 nodes").await;
    browser.wait_for_text("#problems", "The node edge-7-70 cannot save copy-777").await;
    browser.wait_for_text("#nodes summary", "Behind relay-7").await;
    assert!(browser.text("#nodes summary").await.starts_with("Behind relay-7"));
    assert!(node.get("/v1/status/summary").await.text.len() < 1_000_000);

    assert_eq!(browser.text("#datasets tbody th").await.lines().count(), 100);
    browser.activate("#datasets button").await;
    assert_eq!(browser.text("#datasets tbody th").await.lines().count(), 1000);
    browser.fill("#dataset-filter", "COPY-998").await;
    assert_eq!(browser.text("#datasets tbody th").await, "copy-998");
    browser.fill("#node-filter", "edge-3-33").await;
    assert_eq!(browser.wait_for_text("#nodes tbody th", "edge-3-33").await, "edge-3-33");

    browser.activate("#problems a").await;
    browser.activate("#readers summary").await;
    browser.wait_for_text("#readers tbody tr:first-child", "the disk is full").await;
}
