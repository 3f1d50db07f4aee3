//! A route notices when its target goes back to an earlier state, also in a Redis Cluster.

use snapsync_tests::harness::{Redis, free_port, wait_until};

use super::support::{
    ITEM_COLUMNS, Shop, route_config, wait_for_backfill, wait_for_route, wait_for_rows,
    wait_until_route_is_idle,
};
use crate::support::{COLLECT_ONCE, items, items_config};

/// Keys whose braces are no hash tag, so that the whole key decides the slot.
const KEYS_WITH_STRAY_BRACES: [&str; 4] = ["a{b", "a}b", "a{}b", "a}b{"];

fn item_route(name: &str, target: &str) -> String {
    route_config(name, &format!("table = 'shop.item'\nkey = 'id'\ntarget = {{ {target} }}"))
}

/// Starts a Cluster of one server, and returns that server and the Cluster's URL.
async fn start_cluster() -> (Redis, String) {
    let port = free_port();
    let config = format!("cluster-enabled yes\ncluster-port {port}\nenable-debug-command yes");
    let redis = Redis::start(&config).await;
    redis.execute("CLUSTER ADDSLOTSRANGE 0 16383").await;
    redis.execute("CONFIG SET cluster-announce-ip 127.0.0.1").await;
    wait_until("the Cluster is up", async || redis.query::<()>("GET any").await.is_ok()).await;
    let url = format!("redis+cluster://127.0.0.1:{}", redis.port);
    (redis, url)
}

/// Deletes a counter, and waits until the route has continued its count.
async fn evict_counter(cache: &Redis, key: &str) {
    let read = async || cache.query::<Option<u64>>(&format!("GET {key}")).await.unwrap();
    let count = read().await;
    cache.execute(&format!("DEL {key}")).await;
    wait_until("the count goes on", async || read().await > count).await;
}

#[tokio::test]
async fn a_cache_and_a_table_that_are_restored_from_a_backup_are_resynced() {
    let (shop, mut cache) = tokio::join!(Shop::start(), Redis::start(""));
    shop.execute(&format!("CREATE DATABASE far; CREATE TABLE far.copy {ITEM_COLUMNS}")).await;
    shop.insert_items(1..3).await;
    let to_cache = format!("invalidate = '{}', keys = ['p:{{id}}']", cache.url());
    let to_table = format!("sql = '{}', table = 'far.copy'", shop.database.url());
    // This user may delete keys, and may not count the deletes.
    shop.env.redis.execute("ACL SETUSER narrow on >pw ~* +ping +setnx +exists +unlink +scan").await;
    shop.env.redis.execute("SET q:1 old").await;
    let narrow_url = shop.env.url.replace("//", "//narrow:pw@");
    let narrow = item_route("narrow", &format!("invalidate = '{narrow_url}', keys = ['q:{{id}}']"));
    shop.configure(&(narrow + &item_route("cache", &to_cache) + &item_route("copy", &to_table)));
    let stream = shop.start_stream().await;
    wait_for_backfill(&shop.env, "copy").await;
    let wait_until_copied = async || {
        wait_for_rows(&shop.items().await, async || shop.query("SELECT * FROM far.copy").await)
            .await;
    };

    cache.execute("MSET p:1 old p:2 current other 1").await;
    cache.execute("SAVE").await;
    shop.execute("UPDATE item SET price = 2 WHERE id = 1").await;
    wait_until("the key is deleted", async || cache.query("EXISTS p:1").await == Ok(0)).await;
    wait_until_copied().await;
    wait_until_route_is_idle(&shop.env, "cache").await;
    // An evicted counter brings no key back, so the other keys stay.
    evict_counter(&cache, "snapsync:invalidates:shop.cache").await;
    wait_until_route_is_idle(&shop.env, "cache").await;
    assert_eq!(cache.query("EXISTS p:2").await, Ok(1));

    let status = wait_for_route(&shop.env, "narrow", |status| status["delivered"] == 1).await;
    assert_eq!(status["failures"], 0);
    assert_eq!(stream.log_count("lost deletes may go unnoticed"), 1);
    assert_eq!(shop.env.redis.query("EXISTS q:1").await, Ok(0));

    cache.restart().await;
    stream.wait_for_log("the cache has lost writes").await;
    wait_until("it is deleted again", async || cache.query("EXISTS p:1").await == Ok(0)).await;
    assert_eq!(cache.query("EXISTS other").await, Ok(1));

    wait_until_route_is_idle(&shop.env, "copy").await;
    shop.execute(
        "BEGIN; UPDATE far.copy SET price = 1; \
         UPDATE far.snapsync_targets SET writes = writes - 1; COMMIT",
    )
    .await;
    wait_until_copied().await;
}

#[tokio::test]
async fn a_cluster_takes_mirrors_with_stray_braces_and_its_lost_deletes_are_repeated() {
    let (shop, (cluster, url)) = tokio::join!(Shop::start(), start_cluster());
    let env = &shop.env;
    items(1).write(env);
    let mut routes = item_route("cache", &format!("invalidate = '{url}', keys = ['p:{{id}}']"));
    for (index, key) in KEYS_WITH_STRAY_BRACES.iter().enumerate() {
        env.write("c.toml", format!("{}mirror.hash = 'dataset:{key}'", items_config("1h")));
        env.run(&format!("{COLLECT_ONCE} --redis {url}")).await.succeeds();
        assert_eq!(cluster.query(&format!("HLEN dataset:{key}")).await, Ok(500));
        routes += &item_route(&format!("r{index}"), &format!("mirror = '{url}', hash = '{key}'"));
    }

    shop.configure(&routes);
    let _stream = shop.start_stream().await;
    cluster.execute("SET p:1 old").await;
    shop.insert_items(1..3).await;
    for key in KEYS_WITH_STRAY_BRACES {
        let count = format!("HLEN {key}");
        wait_until("the hash is filled", async || cluster.query(&count).await == Ok(2)).await;
    }

    wait_until("the key is deleted", async || cluster.query("EXISTS p:1").await == Ok(0)).await;
    wait_until_route_is_idle(env, "cache").await;
    cluster.execute("SET p:1 old").await;
    let markers: Vec<String> = cluster.query("KEYS snapsync:invalidates:*}").await.unwrap();
    evict_counter(&cluster, &markers[1]).await;
    assert_eq!(cluster.query("EXISTS p:1").await, Ok(1));

    // A master that fails over takes only some of the markers back to an earlier state.
    cluster.execute("DEBUG CHANGE-REPL-ID").await;
    cluster.execute(&format!("DECR {}", markers[0])).await;
    wait_until("it is deleted again", async || cluster.query("EXISTS p:1").await == Ok(0)).await;
}
