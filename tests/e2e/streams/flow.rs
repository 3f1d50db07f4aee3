//! Invalidation, and how changes are dropped, merged, scheduled and shown.

use serde_json::json;
use snapsync_tests::harness::{Engine, Proxy, Redis, Signal, free_port, until};

use super::{ITEMS, Shop, becomes, export, kill, route_status};

fn cache_route(url: &str, rest: &str) -> String {
    format!(
        "[streams.shop.routes.cache]\ntable = 'shop.item'\nkey = 'id'\ntarget.invalidate = '{url}'\n\
         target.keys = ['item:{{id}}', 'name:{{shop}}:{{name}}', 'home']\n{rest}\n"
    )
}

async fn fill(cache: &Redis, keys: &str) {
    cache.tell(&format!("MSET {} 1", keys.replace(' ', " 1 "))).await;
}

/// Waits until the cache has only `keys`, which are in order.
async fn is_left_with(cache: &Redis, keys: &str) {
    until(&format!("the cache has only {keys}"), async || {
        let mut left: Vec<String> = cache.ask("KEYS [^s]*").await.unwrap();
        left.sort();
        left.join(" ") == keys
    })
    .await;
}

#[tokio::test]
async fn s2_s8_a_cache_loses_old_and_new_keys_whatever_is_down() {
    let (shop, cache) = tokio::join!(Shop::open(Engine::Mariadb, ""), Redis::start(""));
    let (env, proxy) = (&shop.env, Proxy::to(cache.port).await);
    let url = format!("redis://127.0.0.1:{}", proxy.port);
    shop.run("INSERT INTO item VALUES (1, 1, 'a', 1), (2, 1, 'z', 1)").await;
    fill(&cache, "home item:1 item:2 item:3 name:1:a name:1:b name:1:c other").await;
    shop.configure(
        &(cache_route(&url, "columns = ['name']\nwindow = { time = '1h', keys = 2 }") + ITEMS),
    );
    let stream = shop.stream().await;

    shop.run("UPDATE item SET price = 2; UPDATE item SET name = 'b' WHERE id = 1; UPDATE item SET name = 'c' WHERE id = 1").await;
    let status = route_status(env, "cache", |route| route["received"] == 4).await;
    assert_eq!([&status["dropped"], &status["merged"], &status["backlog"]], [2, 1, 1]);
    kill(env, stream).await;
    is_left_with(&cache, "home item:1 item:2 item:3 name:1:a name:1:b name:1:c other").await;

    let stream = shop.stream().await;
    proxy.cut();
    shop.run("UPDATE item SET id = 3 WHERE id = 1").await;
    route_status(env, "cache", |route| route["error"].is_string()).await;
    shop.is_mirrored().await;
    env.run("status --max-age 1h").await.fails(3, "shop.cache: failing");
    proxy.mend();
    is_left_with(&cache, "item:2 other").await;

    // A reader that cached the old row just after the first delete is undone by the second.
    shop.configure(&(cache_route(&url, "target.again_after = '3s'") + ITEMS));
    stream.says("starting afresh").await;
    route_status(env, "cache", |route| route["resyncs"] == 1).await;
    fill(&cache, "item:2").await;
    shop.run("DELETE FROM item WHERE id = 2").await;
    is_left_with(&cache, "other").await;
    fill(&cache, "item:2").await;
    is_left_with(&cache, "other").await;

    // With its checkpoint lost, it cannot know which keys are stale.
    kill(env, stream).await;
    env.redis.tell("FLUSHALL").await;
    fill(&cache, "item:7 name:1:x").await;
    let _stream = shop.stream().await;
    is_left_with(&cache, "other").await;
    fill(&cache, "item:3 item:4 name:1:c").await;
    env.run("refresh -c s.toml cache --key 3").await.ok();
    is_left_with(&cache, "item:4 other").await;
}

#[tokio::test]
async fn tenants_are_let_in_shut_out_and_slowed_while_it_runs() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    let (env, port) = (&shop.env, free_port());
    shop.stock(0..4000).await;
    let configure = |rest: &str| shop.configure(&format!("{ITEMS}tenant.column = 'shop'\n{rest}"));
    let holds = async |condition: &str| {
        becomes(&shop.rows(&format!("SELECT * FROM item WHERE {condition}")).await, async || {
            export(env, "items").await
        })
        .await;
    };
    configure("tenant.allow = [0]");
    let _stream = env.spawn(&format!("stream -c s.toml --listen 127.0.0.1:{port}"));
    holds("shop = 0").await;
    configure("tenant.allow = [0, '1']");
    holds("shop < 2").await;
    configure("tenant.deny = [1]");
    holds("shop < 4").await;

    shop.run("DELETE FROM item WHERE id IN (1, 2); UPDATE item SET price = 2 WHERE id = 5").await;
    until("the other tenant's row goes", async || !export(env, "items").await.contains_key("2"))
        .await;
    assert!(export(env, "items").await.contains_key("1"));
    configure("tenant.rate = '100/s'");
    shop.is_mirrored().await;

    configure("tenant.rate = '100/s'\nrate = '20/s'");
    until("the rate applies", async || {
        shop.run("UPDATE item SET price = price + 1 WHERE shop = 3").await;
        // Without the rate there is such a backlog too, but only for a moment.
        let route = route_status(env, "items", |_| true).await;
        route["backlog"].as_u64() > Some(900) && route["lag_seconds"].as_f64() > Some(3.0)
    })
    .await;
    shop.run("UPDATE item SET price = 77 WHERE id = 0").await;
    until("the small tenant overtakes", async || export(env, "items").await["0"]["price"] == 77)
        .await;
    let status = route_status(env, "items", |_| true).await;
    assert!(status["backlog"].as_u64() > Some(500), "{status}");
    assert_eq!(
        [&status["tenants"][0]["tenant"], &status["tenants"][0]["overflow"]],
        [&json!("3"), &json!(true)]
    );
    assert!(env.run("status").await.stdout.contains("overflow"));
    snapsync_common::net::http::init_tls();
    let metrics = reqwest::get(format!("http://127.0.0.1:{port}/metrics"))
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    crate::features::has_what_the_alerts_use(&metrics, "snapsync_stream_");
    for line in [
        r#"snapsync_stream_tenant_backlog{stream="shop",route="items",tenant="3",lane="overflow"}"#,
        "snapsync_stream_dropped_total{",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
    configure("");
    shop.is_mirrored().await;
}

#[tokio::test]
async fn a_backlog_past_its_memory_becomes_a_resync_that_outlives_the_leader() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.stock(0..8000).await;
    let tenants = ITEMS.replace("items", "fair") + "tenant.column = 'shop'\n";
    shop.configure(&format!("memory = '1MB'\n{ITEMS}{tenants}"));
    let (mut first, second) = (shop.stream().await, shop.env.spawn("stream -c s.toml"));
    second.says("standing by").await;
    let agree = async || {
        shop.is_mirrored().await;
        becomes(&shop.items().await, async || export(&shop.env, "fair").await).await;
    };
    agree().await;
    shop.configure(&format!("memory = '1MB'\n{ITEMS}{tenants}rate = '10/s'"));
    first.says("reloaded").await;

    shop.run("BEGIN; DELETE FROM item WHERE shop = 1 AND id < 500; UPDATE item SET price = 2 WHERE shop = 1; COMMIT").await;
    first.says("resyncing \"1\": its backlog has outgrown `memory`").await;
    first.stop_with(Signal::TERM);
    assert_eq!(first.exit().await, Some(0));
    shop.configure(&format!("memory = '1MB'\n{ITEMS}{tenants}"));
    agree().await;
}

#[tokio::test]
async fn a_newer_format_is_refused_and_left_as_it_is() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.stock(0..5).await;
    shop.configure(ITEMS);
    let (env, mut stream) = (&shop.env, shop.stream().await);
    let node = env.node("").await.ready().await;
    stream.stop_with(Signal::TERM);

    let (newer, ledger) = (r#"{"requires":["telepathy"]}"#, "snapsync:{.stream.shop}:checkpoints");
    env.redis.tell(&format!("HSET {ledger} items {newer}")).await;
    env.run("stream -c s.toml").await.fails(2, "telepathy");
    assert_eq!(env.redis.ask::<String>(&format!("HGET {ledger} items")).await.unwrap(), newer);

    env.redis.tell(&format!("DEL {ledger}")).await;
    env.redis.tell(&format!("ZADD snapsync:{{items}}:versions 9000000000000 {newer}")).await;
    node.process.says("telepathy").await;
    assert_eq!(
        (node.record("items", "1").await.status, node.get("/ready").await.status),
        (200, 200)
    );
    env.run("stream -c s.toml").await.fails(2, "telepathy");
}
