//! Nodes that lag, are cut off from Redis, restart or are down.

use serde_json::json;
use snapsync_tests::harness::{Node, Proxy, TestEnv, free_port, wait_until};

use super::{
    drivers::{Drivers, languages},
    records::{start_env, start_env_with_node},
    relay::{Relay, url_at},
};
use crate::support::{disable_pubsub, ready_node};

/// A way to a node that a test can close. With it, a test decides on which node the clients start.
struct Link {
    url: String,
    proxy: Proxy,
    relay: Relay,
}

impl Link {
    async fn to(node: &Node) -> Self {
        let relay = Relay::start(node).await;
        let proxy = Proxy::start(relay.server.port).await;
        Self { url: url_at(proxy.port), proxy, relay }
    }
}

async fn start_node_on(env: &TestEnv, port: u16) -> Node {
    let process = env.spawn(&format!("node --listen 127.0.0.1:{port}"));
    Node::from_process(process).await.wait_until_ready().await
}

#[tokio::test]
async fn a_client_keeps_its_version_on_a_node_that_lags_and_follows_that_node_once_it_catches_up() {
    let (env, first) = start_env().await;
    disable_pubsub(&env).await;
    let lagging_node = ready_node(&env, "--poll 1h").await;
    let second = first.edit().with("a", "second").publish(&env).await;
    let current_node = ready_node(&env, "").await;
    let lagging = Link::to(&lagging_node).await;
    let current = Link::to(&current_node).await;
    lagging.proxy.disconnect();
    let mut drivers = Drivers::start(json!({ "nodes": [lagging.url, current.url] })).await;

    current.proxy.disconnect();
    lagging.proxy.restore();
    lagging.relay.wait_for_requests(2).await;
    assert_eq!(lagging_node.version("items").await, Some(first.number));
    for (language, state) in drivers.assert_serve(&second).await {
        assert!(state.error.is_some(), "{language}");
        let first_wait = lagging.relay.requests(language)[0].get("wait").cloned();
        assert!(
            matches!(first_wait.as_deref(), None | Some("0s" | "0ms")),
            "{language}: {first_wait:?}"
        );
    }

    let third = second.edit().with("b", "third").publish(&env).await;
    lagging_node.post("/v1/notify", "").await;
    drivers.wait_for_switch(&second, &third).await;
    drivers.wait_until("it has no error", |state| state.error.is_none()).await;
}

#[tokio::test]
async fn a_client_leaves_a_node_that_is_cut_off_from_redis() {
    let (env, healthy_node, first) = start_env_with_node().await;
    let redis_proxy = Proxy::start(env.redis.port).await;
    let cut_off_node = ready_node(&env, &redis_proxy.redis_flag()).await;
    let healthy = Link::to(&healthy_node).await;
    healthy.proxy.disconnect();
    let mut drivers = Drivers::start(json!({ "nodes": [cut_off_node.url, healthy.url] })).await;
    drivers.wait_until("it has no error", |state| state.error.is_none()).await;

    redis_proxy.disconnect();
    healthy.proxy.restore();
    let second = first.edit().with("a", "second").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;
    drivers.wait_until("it has no error", |state| state.error.is_none()).await;
    assert_eq!(cut_off_node.version("items").await, Some(first.number));
}

#[tokio::test]
async fn a_client_serves_its_last_version_while_all_nodes_are_down_and_catches_up_after_a_restart()
{
    let (env, first) = start_env().await;
    let ports = [free_port(), free_port()];
    let mut killed_node = start_node_on(&env, ports[0]).await;
    let mut stopped_node = start_node_on(&env, ports[1]).await;
    let mut drivers = Drivers::start(json!({ "nodes": [killed_node.url, stopped_node.url] })).await;

    killed_node.process.kill();
    let second = first.edit().with("a", "second").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;

    assert_eq!(stopped_node.process.terminate().await, Some(0));
    let states = drivers.wait_until("it has an error", |state| state.error.is_some()).await;
    let age = states.iter().map(|(_, state)| state.age_seconds).fold(0.0, f64::max);
    drivers.wait_until("its data gets older", |state| state.age_seconds > age + 1.0).await;
    drivers.assert_serve(&second).await;

    // A new node cannot reach back to the clients' version, so it sends all records.
    let third = second.edit().with("b", "third").without("c").publish(&env).await;
    let _restarted_node = start_node_on(&env, ports[0]).await;
    for (language, state) in drivers.wait_for_switch(&second, &third).await {
        assert_eq!(state.decoded, first.records.0.len() + 2, "{language}");
    }
    drivers.wait_until("it has no error", |state| state.error.is_none()).await;
}

#[tokio::test]
async fn the_age_starts_again_when_the_source_is_seen_to_have_the_same_records() {
    let (env, node, first) = start_env_with_node().await;
    let relay = Relay::start(&node).await;
    let mut drivers = Drivers::start(json!({ "nodes": [relay.url], "wait_seconds": 1 })).await;
    let states = drivers.wait_until("its data is old", |state| state.age_seconds > 4.0).await;
    let age = states.iter().map(|(_, state)| state.age_seconds).fold(f64::MAX, f64::min);

    // The publish is repeated, because a busy machine may take longer than that age to pass it on.
    wait_until("every client's age has fallen", async || {
        first.edit().publish(&env).await;
        drivers.assert_serve(&first).await.iter().all(|(_, state)| state.age_seconds < age)
    })
    .await;
    for language in languages() {
        let requests = relay.requests(language);
        assert!(requests[1..].iter().all(|request| request.contains_key("since")), "{language}");
    }
}
