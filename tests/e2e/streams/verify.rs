//! `verify`, which compares a target with its source and repairs the differences.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use axum::{Json, Router, routing::post};
use serde_json::json;
use snapsync_tests::harness::{Redis, Signal, wait_until};

use super::support::{
    CHECK, ITEMS_ROUTE, Shop, route_config, wait_for_backfill, wait_for_rows,
    wait_until_route_is_idle,
};
use crate::support::HttpServer;

#[tokio::test]
async fn check_warns_of_a_cascade_and_a_scheduled_verify_repairs_what_it_deletes() {
    let shop = Shop::start().await;
    let env = &shop.env;
    shop.execute("CREATE TABLE shop (id INT PRIMARY KEY)").await;
    shop.execute("INSERT INTO shop VALUES (0), (1), (2), (3)").await;
    shop.execute(
        "ALTER TABLE item ADD CONSTRAINT owner FOREIGN KEY (shop) REFERENCES shop (id) \
         ON DELETE CASCADE",
    )
    .await;
    shop.insert_items(0..40).await;
    shop.configure(ITEMS_ROUTE);
    let warnings = env.run(CHECK).await.succeeds().stdout;
    assert!(warnings.contains("the foreign key owner of shop.item has a cascade"), "{warnings}");
    let stream = shop.start_stream().await;
    shop.wait_until_synced().await;

    // The binlog does not have the rows that a cascade deletes.
    shop.execute("DELETE FROM shop WHERE id = 1").await;
    let report = env.run("verify -c s.toml items").await.fails(3, "10 differences").stdout;
    assert!(report.contains("extra     5\n"), "{report}");

    shop.configure(&format!("{ITEMS_ROUTE}verify = {{ cron = '* * * * * *', repair = true }}"));
    stream.wait_for_log("repaired=10 left=0").await;
    shop.wait_until_synced().await;
}

#[tokio::test]
async fn verify_reports_no_false_differences_when_collations_differ_or_rows_change() {
    let shop = Shop::start().await;
    let env = &shop.env;
    for (table, collation) in [("word", "utf8mb4_general_ci"), ("copy", "utf8mb4_bin")] {
        let create = format!(
            "CREATE TABLE {table} (id VARCHAR(9) CHARSET utf8mb4 COLLATE {collation} PRIMARY KEY, \
             hits INT, seen TIMESTAMP DEFAULT NOW() ON UPDATE NOW())"
        );
        shop.execute(&create).await;
    }
    shop.execute(
        "SET NAMES utf8mb4; INSERT INTO word \
         SELECT CONCAT(ELT(seq % 4 + 1, 'a', 'B', 'é', '_'), seq), 0, '2020-01-01' \
         FROM seq_1_to_5000",
    )
    .await;
    let settings = format!(
        "table = 'shop.word'\nkey = 'id'\ntarget = {{ sql = '{}', table = 'copy' }}\n\
         window.time = '700ms'\nverify = {{ settle = '50ms', time_column = 'seen' }}",
        shop.database.url()
    );
    shop.configure(&route_config("copy", &settings));
    let _stream = shop.start_stream().await;
    wait_for_backfill(env, "copy").await;

    // The writer is not cancelled, because its last statement could then commit at any later time.
    let is_verified = Cell::new(false);
    let keep_writing = async {
        let change = "UPDATE word SET hits = hits + 1, id = IF(hits % 2, UPPER(id), LOWER(id)) \
                      WHERE id LIKE 'a1%' ORDER BY RAND() LIMIT 5";
        while !is_verified.get() {
            shop.execute(change).await;
        }
    };
    let verify = async {
        let report = env.json("verify -c s.toml copy").await;
        is_verified.set(true);
        report
    };
    let (report, ()) = tokio::join!(verify, keep_writing);
    assert_eq!(report["differences"], json!([]));
    let expected = shop.query("SELECT id, hits FROM word").await;
    wait_for_rows(&expected, async || shop.query("SELECT id, hits FROM copy").await).await;

    // Only the first of these changes a source row, so `--since` finds only that.
    shop.execute_unlogged("UPDATE word SET id = 'b1' WHERE id = 'B1'").await;
    shop.execute_unlogged("UPDATE copy SET hits = 9 WHERE id = 'B5'").await;
    let recent = env.run("verify -c s.toml copy --since 1h").await.fails(3, "1 difference").stdout;
    assert!(recent.starts_with("missing   b1\n"), "{recent}");
    assert_eq!(env.json("verify -c s.toml copy --repair").await["repaired"], 3);
}

#[tokio::test]
async fn repair_and_refresh_report_only_the_work_that_was_done() {
    let (shop, mirror) = tokio::join!(Shop::start(), Redis::start(""));
    let env = &shop.env;
    let mirror = Arc::new(mirror);
    // Once this is set, the document has a new version in each answer after it has been repaired.
    let next_version = Arc::new(AtomicU64::new(0));
    let answer = {
        let mirror = mirror.clone();
        let next_version = next_version.clone();
        move || async move {
            let is_changing = next_version.load(Relaxed) > 0
                && mirror.query::<String>("HGET items 1").await.unwrap() != "{}";
            let version = if is_changing { next_version.fetch_add(1, Relaxed) } else { 0 };
            Json(json!({ "records": { "1": { "id": 1, "version": version } } }))
        }
    };
    let service = HttpServer::start(Router::new().route("/", post(answer))).await;
    shop.insert_items(1..2).await;
    let settings = format!(
        "table = 'shop.item'\nkey = 'id'\nfetch.http = '{}'\nverify.settle = '40ms'\n\
         target = {{ mirror = '{}', hash = 'items' }}",
        service.url,
        mirror.url()
    );
    shop.configure(&route_config("items", &settings));
    let mut stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;
    wait_until_route_is_idle(env, "items").await;

    // The leader is frozen, so Redis loses the request before anyone has seen it.
    mirror.execute("HSET items 1 {}").await;
    stream.signal(Signal::STOP);
    let (refresh, ()) = tokio::join!(env.run("refresh -c s.toml items --key 1"), async {
        wait_until("the request is stored", async || {
            env.redis.query("EXISTS snapsync:{.stream.shop}:requests").await == Ok(true)
        })
        .await;
        env.redis.execute("FLUSHALL").await;
    });
    refresh.succeeds();
    assert_eq!(mirror.query::<String>("HGET items 1").await.unwrap(), r#"{"id":1,"version":0}"#);
    stream.kill();

    let _stream = shop.start_stream().await;
    wait_until_route_is_idle(env, "items").await;
    mirror.execute("HSET items 1 {}").await;
    next_version.store(1, Relaxed);
    let repair = env.run("--json verify -c s.toml items --repair").await;
    assert_eq!(repair.fails(3, "1 difference").json()["repaired"], 0);
}

#[tokio::test]
async fn a_key_that_two_rows_share_is_named_and_is_verified_once() {
    let shop = Shop::start().await;
    shop.execute(
        "CREATE TABLE pair (a VARCHAR(9), b VARCHAR(9), PRIMARY KEY (a, b)); \
         INSERT INTO pair VALUES ('eu:de', 'tea'), ('eu', 'de:tea'), ('us:ny', 'tea'), ('a:b', 'c'); \
         CREATE TABLE t_0 (id VARCHAR(9) PRIMARY KEY, seen TIMESTAMP DEFAULT NOW()); \
         CREATE TABLE t_1 LIKE t_0; \
         INSERT INTO t_0 (id) VALUES ('order-7'), ('order-8'), ('moved'); \
         INSERT INTO t_1 (id) VALUES ('order-7')",
    )
    .await;
    let pairs = "table = 'shop.pair'\nkey = ['a', 'b']\ntarget.dataset = 'pairs'";
    let orders = "table = 'shop.t_*'\nkey = 'id'\ntarget.dataset = 'orders'\n\
                  verify = { settle = '40ms', time_column = 'seen' }";
    shop.configure(&(route_config("pairs", pairs) + &route_config("orders", orders)));
    let stream = shop.start_stream().await;
    for route in ["pairs", "orders"] {
        wait_for_backfill(&shop.env, route).await;
    }
    shop.env.run("verify -c s.toml orders --since 1h").await.succeeds();

    shop.execute(
        "BEGIN; INSERT INTO t_1 SELECT * FROM t_0 WHERE id = 'moved'; \
         DELETE FROM t_0 WHERE id = 'moved'; COMMIT; \
         INSERT INTO pair VALUES ('us', 'ny:tea'); INSERT INTO t_1 (id) VALUES ('order-8'); \
         INSERT INTO pair VALUES ('x:y', 'z'), ('x', 'y:z')",
    )
    .await;
    for key in ["eu:de:tea", "order-7", "us:ny:tea", "order-8", "x:y:z"] {
        stream.wait_for_log(&format!("share the key {key:?}")).await;
    }
    assert_eq!(stream.log_count("share the key"), 5);
}
