//! A hash or a table has one writer: the present leader of the route that owns it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use axum::{Json, Router, extract::State};
use serde_json::{Value, json};
use snapsync_tests::harness::{Proxy, Redis, wait_until};
use tokio_util::sync::CancellationToken;

use super::support::{
    CHECK, ITEM_COLUMNS, STREAM, Shop, route_config, wait_for_backfill, wait_for_route,
    wait_until_route_is_idle,
};
use crate::support::{COLLECT_ONCE, HttpServer, expire_lease, items, items_config};

/// Returns routes from `table` to the hash `items` and to the table `copy`. Their names end in
/// `suffix`.
fn routes(shop: &Shop, redis: &Redis, table: &str, suffix: &str, settings: &str) -> String {
    let source = format!("table = 'shop.{table}'\nkey = 'id'\n{settings}\n");
    let hash = format!("target = {{ mirror = '{}', hash = 'items' }}", redis.url());
    let copy = format!("target = {{ sql = '{}', table = 'copy' }}", shop.database.url());
    route_config(&format!("hash{suffix}"), &format!("{source}{hash}"))
        + &route_config(&format!("copy{suffix}"), &format!("{source}{copy}"))
}

/// Returns the price of the item 1 in the hash and in the table.
async fn prices(shop: &Shop, redis: &Redis) -> [Value; 2] {
    let json: Option<String> = redis.query("HGET items 1").await.unwrap();
    let in_hash: Value = json.map(|json| json.parse().unwrap()).unwrap_or_default();
    let in_table = shop.query("SELECT * FROM copy").await.remove("1").unwrap_or_default();
    [in_hash["price"].clone(), in_table["price"].clone()]
}

async fn wait_for_prices(shop: &Shop, redis: &Redis, price: u64) {
    wait_until("both targets have the price", async || prices(shop, redis).await == [price; 2])
        .await;
}

async fn start_servers() -> (Shop, Redis) {
    let (shop, redis) = tokio::join!(Shop::start(), Redis::start(""));
    shop.execute(&format!("CREATE TABLE copy {ITEM_COLUMNS}")).await;
    shop.insert_items(1..2).await;
    (shop, redis)
}

#[tokio::test]
async fn a_second_route_is_refused_until_the_target_is_handed_over() {
    let (shop, redis) = start_servers().await;
    let env = &shop.env;
    shop.configure(&routes(&shop, &redis, "item", "", ""));
    let mut stream = shop.start_stream().await;
    wait_for_prices(&shop, &redis, 1).await;
    stream.terminate().await;

    // A route that only has a new name keeps its target.
    shop.configure(&routes(&shop, &redis, "item", "_a", ""));
    env.run(CHECK).await.succeeds();
    let mut stream = shop.start_stream().await;
    shop.execute("UPDATE item SET price = 2").await;
    wait_for_prices(&shop, &redis, 2).await;
    stream.terminate().await;

    shop.execute("CREATE TABLE other LIKE item; INSERT INTO other VALUES (1, 1, 'x', 9)").await;
    shop.configure(&routes(&shop, &redis, "other", "_b", ""));
    let problems = env.run(CHECK).await.fails(2, "belongs to the route shop.hash_a").stderr;
    assert!(problems.contains("belongs to the route shop.copy_a"), "{problems}");
    let _stream = shop.start_stream().await;
    for route in ["hash_b", "copy_b"] {
        wait_for_route(env, route, |status| status["error"].to_string().contains("belongs to"))
            .await;
    }
    assert_eq!(prices(&shop, &redis).await, [2; 2]);

    let cure_of = |route: &str| {
        let problem = problems.lines().find(|line| line.contains(route)).unwrap();
        problem.rsplit_once(" run ").unwrap().1
    };
    redis.execute(cure_of("hash_a")).await;
    shop.execute(cure_of("copy_a")).await;
    wait_for_prices(&shop, &redis, 9).await;
}

/// A service for `fetch`, which can delay answers that it has already computed.
#[derive(Default)]
struct PriceService {
    price: AtomicU64,
    /// The answers with this price wait until `release` is cancelled.
    delayed_price: AtomicU64,
    delayed_answers: AtomicU64,
    release: CancellationToken,
}

async fn answer(State(service): State<Arc<PriceService>>) -> Json<Value> {
    let price = service.price.load(SeqCst);
    if price == service.delayed_price.load(SeqCst) {
        service.delayed_answers.fetch_add(1, SeqCst);
        service.release.cancelled().await;
    }
    Json(json!({ "records": { "1": { "id": 1, "price": price } } }))
}

#[tokio::test]
async fn a_late_write_of_an_earlier_leader_is_refused() {
    let (shop, redis) = start_servers().await;
    let env = &shop.env;
    let service = Arc::new(PriceService::default());
    let server =
        HttpServer::start(Router::new().fallback(answer).with_state(service.clone())).await;
    let set_price = async |price: u64| {
        service.price.store(price, SeqCst);
        shop.execute(&format!("UPDATE item SET price = {price}")).await;
    };
    set_price(1).await;
    // With one request at a time, no heartbeat can notice the new leader before the late write.
    let settings = format!("fetch.http = '{}'\nconcurrency = 1", server.url);
    shop.configure(&routes(&shop, &redis, "item", "", &settings));
    let proxy = Proxy::start(env.redis.port).await;
    let first = env.spawn(&format!("{STREAM} {}", proxy.redis_flag()));
    wait_for_backfill(env, "hash").await;
    wait_for_backfill(env, "copy").await;

    service.delayed_price.store(2, SeqCst);
    set_price(2).await;
    wait_until("both writes have begun", async || service.delayed_answers.load(SeqCst) >= 2).await;
    // The first leader cannot learn that it has lost its lease.
    proxy.disconnect();
    expire_lease(env, ".stream.shop").await;
    set_price(3).await;
    let _second = shop.start_stream().await;
    wait_for_prices(&shop, &redis, 3).await;
    wait_until_route_is_idle(env, "hash").await;
    wait_until_route_is_idle(env, "copy").await;

    service.release.cancel();
    wait_until("both late writes are refused", async || {
        let is_done = first.log_count("cannot deliver") >= 2;
        assert_eq!(prices(&shop, &redis).await, [3; 2]);
        is_done
    })
    .await;
}

#[tokio::test]
async fn a_target_without_a_claim_is_adopted_and_the_two_kinds_of_mirror_name_their_marker() {
    let (shop, redis) = start_servers().await;
    let env = &shop.env;
    // This user may write the table, and may not create the table of markers.
    shop.execute("CREATE USER narrow@localhost; GRANT ALL ON shop.copy TO narrow@localhost").await;
    let config = routes(&shop, &redis, "item", "", "").replace("root", "narrow");
    shop.configure(&config);
    let mut stream = shop.start_stream().await;
    wait_for_backfill(env, "hash").await;
    wait_for_backfill(env, "copy").await;
    stream.terminate().await;

    // This leaves the marker as an earlier release wrote it.
    redis.execute("HDEL {items}:snapsync claim").await;
    shop.configure(&config.replace("narrow", "root"));
    let mut stream = shop.start_stream().await;
    shop.execute("UPDATE item SET price = 2").await;
    wait_for_prices(&shop, &redis, 2).await;
    stream.terminate().await;
    assert_eq!(stream.log_count("resyncing"), 0, "{}", stream.log());

    items(1).write(env);
    env.write("c.toml", items_config("1h") + "mirror.hash = 'items'");
    let collect = format!("{COLLECT_ONCE} --redis {}", redis.url());
    env.run(&collect).await.fails(1, "DEL {items}:snapsync");
    redis.execute("DEL {items}:snapsync").await;
    env.run(&collect).await.succeeds();
    env.run(CHECK).await.fails(2, "DEL {items}:snapsync");
}
