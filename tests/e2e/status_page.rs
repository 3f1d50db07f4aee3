//! A node's status page, in a real browser.

use std::process::Command;

use snapsync_tests::harness::{CommandOutput, Node, TestEnv, wait_until};

use crate::support::{LAB, items, ready_node, wait_for_current_report};

const CHROMIUM_FLAGS: &str = "--headless --disable-gpu --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync --no-proxy-server \
    --virtual-time-budget=1500 --dump-dom";

/// Returns the page's markup after its script has run, without the style and the script.
async fn render(env: &TestEnv, node: &Node, fragment: &str) -> String {
    let mut chromium = Command::new("chromium");
    chromium.args(CHROMIUM_FLAGS.split_whitespace());
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    if rustix::process::geteuid().is_root() {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", env.path("browser").display()));
    chromium.arg(format!("{}/{fragment}", node.url));
    let document = CommandOutput::capture(chromium).await.succeeds().stdout;
    document.split("<style>").next().unwrap().into()
}

#[tokio::test]
async fn the_status_page_escapes_markup_and_works_without_redis() {
    let mut env = TestEnv::start(LAB).await;
    env.write("t.jsonl", r#"{"id":"<b>\n","html":"<img src=x>","n":1.10}"#);
    env.run("publish t t.jsonl --key id").await.succeeds();
    env.write("t.jsonl", "");
    env.run("publish t t.jsonl --key id").await.fails(3, "held");
    let node = ready_node(&env, "--name <i>edge").await;
    wait_for_current_report(&env, "t").await;

    let record_fragment = "#dataset=t&key=%3Cb%3E%0A";
    let page = render(&env, &node, record_fragment).await;
    for text in [
        "snapsync approve t",
        ">&lt;i&gt;edge</td>",
        "class=\"bar\"",
        "&lt;img src=x&gt;",
        "\"n\": 1.10",
    ] {
        assert!(page.contains(text), "{text} in {page}");
    }

    let page = render(&env, &env.start_node("--token secret").await, "").await;
    assert!(page.contains("<form id=\"login\" class=\"card\">"), "{page}");
    assert!(!page.contains("approve"), "{page}");

    env.redis.process.kill();
    wait_until("the node notices", async || {
        node.get("/health").await.json()["redis"] == "unreachable"
    })
    .await;
    let page = render(&env, &node, record_fragment).await;
    assert!(page.contains("Redis is down") && page.contains("\"n\": 1.10"), "{page}");
}

#[tokio::test]
async fn the_status_route_names_only_the_datasets_that_the_node_follows() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    env.run("publish salaries items.jsonl --key id").await.succeeds();
    let general = ready_node(&env, "--name general").await;
    wait_for_current_report(&env, "salaries").await;
    let restricted = ready_node(&env, "--name restricted --dataset items").await;

    let response = restricted.get("/v1/status").await;
    assert!(!response.text.contains("salaries"), "{}", response.text);
    let overview = &response.json()["overview"];
    assert_eq!(overview["datasets"]["items"]["records"], 500);
    assert_eq!(overview["nodes"][0]["name"], "general");
    assert!(overview["nodes"][0]["datasets"]["items"].is_object());

    let overview = &general.get("/v1/status").await.json()["overview"];
    assert_eq!(overview["datasets"]["salaries"]["records"], 500);
    assert_eq!(env.json("status").await["datasets"]["salaries"]["records"], 500);
}
