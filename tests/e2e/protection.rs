//! Tokens, and the limits that keep a node answering.

use futures_util::future::join_all;
use serde_json::json;
use snapsync_tests::harness::{Answer, Node, Run, TestEnv, until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{Items, LAB, config, items};

async fn with_token(node: &Node, path: &str, token: &str) -> Answer {
    Answer::to(node.client.get(format!("{}{path}", node.url)).bearer_auth(token)).await.unwrap()
}

/// A connection on which `text` has been sent.
async fn opened(node: &Node, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(node.url.trim_start_matches("http://")).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

#[tokio::test]
async fn either_of_two_tokens_opens_all_but_the_probes_and_works_for_peers_and_notices() {
    let mut env = TestEnv::start(LAB).await;
    env.redis.tell("ACL SETUSER default -subscribe").await;
    items(1).publish(&env).await;
    let node = env.node("--token old-secret --token new-secret --poll 1h").await.ready().await;
    let record = "/v1/datasets/items/records/0";
    for path in [
        record,
        "/v1/datasets/items/records",
        "/version",
        "/metrics",
        "/openapi.json",
        "/",
        "/v1/status",
        "/v1/peer/snapsync/copies/items",
    ] {
        let statuses = join_all(
            ["", "old", "old-secret!", "old-secret", "new-secret"]
                .map(|token| with_token(&node, path, token)),
        )
        .await;
        assert_eq!(
            statuses.iter().map(|answer| answer.status).collect::<Vec<_>>(),
            [401, 401, 401, 200, 200],
            "{path}"
        );
    }
    assert_eq!(
        [
            node.get("/health").await.status,
            node.get("/nowhere").await.status,
            node.post("/v1/notify", "").await.status
        ],
        [200, 401, 401]
    );

    env.write(
        "c.toml",
        format!("notify = ['{}']\nnode.token = 'new-secret'\n{}", node.url, config("1h")),
    );
    items(2).write(&env);
    env.run("collector -c c.toml --once").await.ok();
    until("the notice is heard", async || {
        with_token(&node, record, "old-secret").await.json()["revision"] == 2
    })
    .await;
    env.redis.process.kill();
    let copy = env.node(&format!("--token new-secret --peer {}", node.url)).await.ready().await;
    assert!(!(node.process.log() + &copy.process.log()).contains("secret"));

    let mut unset = env.command("node --listen 127.0.0.1:0");
    unset.env("SNAPSYNC_TOKEN", "");
    Run::of(unset).await.fails(2, "a token is");
}

#[tokio::test]
async fn past_its_connections_a_node_sheds_reads_answers_probes_and_drops_stalled_clients() {
    let env = TestEnv::start(LAB).await;
    let large = Items { records: 10_000, ..items(1) };
    large.publish(&env).await;
    let node = env.node("--max-connections 3").await;
    node.process.says("serving").await;
    let listings = "GET /v1/datasets/items/records?limit=10000 HTTP/1.1\r\n\r\n".repeat(100);
    let stalled = [
        opened(&node, "GET /version HTTP/1.1\r\nHost").await,
        opened(&node, "POST /v1/datasets/items/lookup HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
            .await,
        opened(&node, &listings).await,
    ];
    assert_eq!(node.record("items", "0").await.json()["error"]["code"], "busy");
    assert_eq!([node.get("/health").await.status, node.get("/ready").await.status], [200, 200]);

    // Three connections at once get through only when all three stalled ones have gone.
    until("the stalled clients are dropped", async || {
        let mut streams = Vec::new();
        for _ in 0..3 {
            streams.push(opened(&node, "GET /version HTTP/1.1\r\n\r\n").await);
        }
        let is_answered = async |stream: &mut TcpStream| {
            let mut start = [0; 12];
            stream.read_exact(&mut start).await.is_ok() && start.ends_with(b"200")
        };
        join_all(streams.iter_mut().map(is_answered)).await == [true; 3]
    })
    .await;
    drop(stalled);
}

#[tokio::test]
async fn large_requests_are_refused_or_shed_while_small_ones_go_on() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = env.node("").await.ready().await;
    let announce = |bytes: usize| {
        format!("POST /v1/datasets/items/lookup HTTP/1.1\r\nContent-Length: {bytes}\r\n\r\n")
    };
    let (mut refused, mut start) = (opened(&node, &announce((4 << 20) + 1)).await, [0; 12]);
    refused.read_exact(&mut start).await.unwrap();
    assert!(start.ends_with(b"413"));

    let header = announce(4 << 20);
    let uploads = join_all((0..64).map(|_| opened(&node, &header))).await;
    let lookup = async |keys| {
        node.post("/v1/datasets/items/lookup", json!({ "keys": vec![1; keys] })).await.status
    };
    until("the budget is spent", async || lookup(10_000).await == 503).await;
    assert_eq!([lookup(10).await, node.record("items", "0").await.status], [200, 200]);
    drop(uploads);
    until("the budget returns", async || lookup(10_000).await == 200).await;
}
