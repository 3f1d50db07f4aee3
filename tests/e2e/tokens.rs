//! Bearer tokens on a node's routes.

use snapsync_tests::harness::{CommandOutput, HttpResponse, Node, TestEnv, wait_until};

use crate::support::{COLLECT_ONCE, LAB, disable_pubsub, items, items_config, ready_node};

async fn get_with_token(node: &Node, path: &str, token: &str) -> HttpResponse {
    let request = node.client.get(format!("{}{path}", node.url)).bearer_auth(token);
    HttpResponse::fetch(request).await.unwrap()
}

#[tokio::test]
async fn every_route_but_the_probes_needs_one_of_the_tokens_and_peers_and_notices_send_it() {
    let mut env = TestEnv::start(LAB).await;
    disable_pubsub(&env).await;
    items(1).publish(&env).await;
    let node = ready_node(&env, "--token old-secret --token new-secret --poll 1h").await;
    let record_path = "/v1/datasets/items/records/0";
    for path in [
        record_path,
        "/v1/datasets/items/records",
        "/version",
        "/metrics",
        "/openapi.json",
        "/",
        "/v1/status",
        "/v1/peer/snapsync/copies/items",
    ] {
        for token in ["", "old", "old-secret!"] {
            assert_eq!(get_with_token(&node, path, token).await.status, 401, "{path} {token}");
        }
        for token in ["old-secret", "new-secret"] {
            assert_eq!(get_with_token(&node, path, token).await.status, 200, "{path} {token}");
        }
    }
    assert_eq!(node.get("/health").await.status, 200);
    assert_eq!(node.get("/nowhere").await.status, 401);
    assert_eq!(node.post("/v1/notify", "").await.status, 401);

    let notify = format!("notify = ['{}']\nnode.token = 'new-secret'\n", node.url);
    env.write("c.toml", notify + &items_config("1h"));
    items(2).write(&env);
    env.run(COLLECT_ONCE).await.succeeds();
    wait_until("the node follows the notice", async || {
        get_with_token(&node, record_path, "old-secret").await.json()["revision"] == 2
    })
    .await;

    env.redis.process.kill();
    let peer = ready_node(&env, &format!("--token new-secret --peer {}", node.url)).await;
    assert!(!node.process.log().contains("secret"));
    assert!(!peer.process.log().contains("secret"));

    let mut with_empty_token = env.command("node --listen 127.0.0.1:0");
    with_empty_token.env("SNAPSYNC_TOKEN", "");
    CommandOutput::capture(with_empty_token).await.fails(2, "a token is");
}
