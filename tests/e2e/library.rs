//! A node that an application embeds as a library.

use axum::Router;
use serde_json::Value;
use snapsync_node::{Node, Snapshot, Version, http};
use snapsync_tests::harness::TestEnv;

use crate::support::{HttpServer, LAB, items};

fn revision(snapshot: &Snapshot) -> Value {
    let mut record: Value = snapshot.get("0").unwrap().parse().unwrap();
    record["revision"].take()
}

#[tokio::test]
async fn an_application_embeds_a_node_and_mounts_its_routes() {
    let env = TestEnv::start(LAB).await;
    let node = Node::connect(&env.url).unwrap();
    let (version, ()) = tokio::join!(items(1).publish(&env), node.ready());
    let first = node.snapshot("items").unwrap();
    let (second, _) = tokio::join!(node.next("items", first.version()), items(2).publish(&env));
    assert_eq!(first.version().0, version);
    assert_eq!(revision(&first), 1);
    assert_eq!(revision(&second.unwrap()), 2);

    let server = HttpServer::start(Router::new().nest("/data", http::router(&node))).await;
    env.redis.execute("FLUSHALL").await;
    let handle = node.clone();
    node.stop().await;
    assert!(!handle.is_ready());
    assert!(handle.next("items", Version::MAX).await.is_err());

    // Redis is empty, so this node can get the records only from the mounted routes.
    let other_node = env.start_node(&format!("--peer {}/data", server.url)).await;
    items(2).wait_until_served(&other_node).await;
}
