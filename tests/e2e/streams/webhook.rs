//! Routes that post their changes to a user's service.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use parking_lot::Mutex;
use serde_json::Value;
use snapsync_tests::harness::wait_until;

use super::support::{
    CHECK, Rows, Shop, kill_stream, route_config, to_text, wait_for_backfill, wait_for_route,
    wait_for_rows,
};
use crate::support::HttpServer;

/// A service that keeps a copy of the rows, as the manual describes.
#[derive(Default)]
struct Consumer {
    is_down: bool,
    /// The body of the last request for each key, without the other keys' changes.
    latest: BTreeMap<String, Received>,
}

struct Received {
    row: Value,
    version: u64,
    resync_id: Value,
}

async fn receive(
    State(consumer): State<Arc<Mutex<Consumer>>>,
    Json(body): Json<Value>,
) -> StatusCode {
    let mut consumer = consumer.lock();
    let changes = body["changes"].as_array().unwrap();
    if consumer.is_down || body["route"] != "shop.items" {
        return StatusCode::SERVICE_UNAVAILABLE;
    }
    if changes.iter().any(|change| change["row"]["name"] == "refused") {
        return StatusCode::UNPROCESSABLE_ENTITY;
    }
    let version = body["version"].as_u64().unwrap();
    let resync_id = &body["resync"]["id"];
    for change in changes {
        let key = to_text(&change["key"]);
        if consumer.latest.get(&key).is_none_or(|known| known.version < version) {
            let row = change["row"].clone();
            consumer.latest.insert(key, Received { row, version, resync_id: resync_id.clone() });
        }
    }
    if body["resync"]["complete"] == true {
        consumer.latest.retain(|_, received| received.resync_id == *resync_id);
    }
    StatusCode::NO_CONTENT
}

#[tokio::test]
async fn a_service_gets_every_change_despite_outages_and_learns_which_rows_a_resync_has_left() {
    let shop = Shop::start().await;
    let env = &shop.env;
    let consumer = Arc::new(Mutex::new(Consumer::default()));
    let router = Router::new().route("/changes", post(receive)).with_state(consumer.clone());
    let server = HttpServer::start(router).await;
    let rows = async || -> Rows {
        let consumer = consumer.lock();
        let present = consumer.latest.iter().filter(|(_, received)| !received.row.is_null());
        present.map(|(key, received)| (key.clone(), received.row.clone())).collect()
    };
    shop.insert_items(0..3000).await;
    let settings =
        format!("table = 'shop.item'\nkey = 'id'\ntarget.webhook = '{}/changes'", server.url);
    shop.configure(&format!("memory = '1MB'\n{}", route_config("items", &settings)));
    env.run(CHECK).await.succeeds();
    env.run("verify -c s.toml items").await.fails(2, "holds no rows");
    let stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;
    assert_eq!(rows().await, shop.items().await);

    // The backlog outgrows `memory`, and the deletes must still arrive one by one.
    consumer.lock().is_down = true;
    shop.execute("DELETE FROM item WHERE id >= 100; UPDATE item SET price = 7").await;
    wait_for_route(env, "items", |route| route["error"].is_string()).await;
    kill_stream(env, stream).await;
    let stream = shop.start_stream().await;
    wait_for_route(env, "items", |route| route["error"].is_string()).await;
    consumer.lock().is_down = false;
    wait_for_rows(&shop.items().await, rows).await;
    assert_eq!(stream.log_count("resyncing"), 0);

    shop.execute("UPDATE item SET price = 2, name = IF(id = 7, 'refused', name)").await;
    wait_for_route(env, "items", |route| route["parked"] == 1).await;
    wait_until("the other rows arrive", async || {
        rows().await.values().filter(|row| row["price"] == 2).count() == 99
    })
    .await;

    shop.execute_unlogged("DELETE FROM item WHERE id < 10").await;
    env.run("refresh -c s.toml items --all").await.succeeds();
    assert_eq!(rows().await, shop.items().await);
}
