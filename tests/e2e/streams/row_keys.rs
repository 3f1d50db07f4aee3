//! A mirror that keeps each row under a Redis key of its own.

use snapsync_tests::harness::Redis;

use super::support::{
    CHECK, Rows, Shop, route_config, wait_for_backfill, wait_for_route, wait_for_rows,
};

fn route(url: &str, key: &str, target_settings: &str) -> String {
    let target = format!("target = {{ mirror = '{url}', {target_settings} }}");
    let settings = format!("table = 'shop.item'\nkey = {key}\n{target}\nverify.settle = '50ms'");
    route_config("items", &settings)
}

/// Returns the values of the keys that match `pattern`, by the last part of their names.
async fn rows(redis: &Redis, pattern: &str) -> Rows {
    let mut rows = Rows::new();
    for name in redis.query::<Vec<String>>(&format!("KEYS {pattern}")).await.unwrap() {
        if let Ok(json) = redis.query::<String>(&format!("GET {name}")).await
            && let Ok(row) = json.parse()
        {
            rows.insert(name.rsplit(':').next().unwrap().into(), row);
        }
    }
    rows
}

#[tokio::test]
async fn each_row_has_a_key_that_follows_it_and_other_keys_are_left_alone() {
    let (shop, redis) = tokio::join!(Shop::start(), Redis::start(""));
    let env = &shop.env;
    let url = redis.url();
    shop.insert_items(1..20).await;
    shop.configure(&route(&url, "'id'", "key = 'item:{name}'"));
    env.run(CHECK).await.fails(2, "each column of the route's `key`");

    redis.execute(r#"MSET item:99 {"id":99} item:1:views many"#).await;
    redis.execute("SADD item:all 1").await;
    shop.configure(&route(&url, "'id'", "key = 'item:{id}'"));
    let stream = shop.start_stream().await;
    shop.execute("UPDATE item SET id = 50 WHERE id = 1; DELETE FROM item WHERE id = 2").await;
    wait_for_rows(&shop.items().await, async || rows(&redis, "item:*").await).await;
    wait_for_backfill(env, "items").await;
    assert_eq!(redis.query("EXISTS item:1:views item:all").await, Ok(2));
    assert_eq!(redis.query("TTL item:3").await, Ok(-1));

    redis.execute("DEL item:3").await;
    redis.execute("MSET item:4 junk item:98 junk").await;
    env.run("verify -c s.toml items").await.fails(3, "3 differences");
    env.run("verify -c s.toml items --repair").await.succeeds();
    redis.execute("FLUSHALL").await;
    wait_for_route(env, "items", |route| route["resyncs"] == 2).await;
    assert_eq!(rows(&redis, "item:*").await, shop.items().await);

    // A key that may have expired is no difference.
    let target = "key = 'shop:{shop}:item:{id}', ttl = '1h'";
    shop.reconfigure(&stream, &route(&url, "['id', 'shop']", target)).await;
    shop.execute("UPDATE item SET shop = 9 WHERE id = 3").await;
    wait_for_rows(&shop.items().await, async || rows(&redis, "shop:*").await).await;
    assert!(redis.query::<i64>("TTL shop:9:item:3").await.unwrap() > 3000);
    redis.execute("DEL shop:9:item:3").await;
    env.run("verify -c s.toml items").await.succeeds();
}
