//! Statements that change a table without sending its rows.

use serde_json::Value;
use snapsync_tests::harness::{Redis, wait_until};

use super::{start_shop, wait_for_mirror, wait_until_true};
use crate::streams::support::{
    ITEMS_ROUTE, kill_stream, mirror_route, route_config, wait_for_backfill, wait_for_dataset,
    wait_for_route, wait_until_route_is_idle,
};

const PARTITIONED_ITEMS: &str = "DROP TABLE item; CREATE TYPE mood AS ENUM ('good'); \
    CREATE TABLE item (id int PRIMARY KEY, price int, mood mood DEFAULT 'good') \
        PARTITION BY RANGE (id); \
    CREATE TABLE low PARTITION OF item FOR VALUES FROM (0) TO (100); \
    CREATE TABLE high (mood mood, price int, id int PRIMARY KEY); \
    INSERT INTO item VALUES (1, 1), (2, 1), (3, 1); INSERT INTO high VALUES ('good', 1, 101)";

/// Each of these changes the rows of `item`.
const CHANGES: [&str; 14] = [
    "ALTER TABLE item ATTACH PARTITION high FOR VALUES FROM (100) TO (200)",
    "UPDATE item SET id = 102 WHERE id = 2; UPDATE item SET price = 2 WHERE id = 101",
    "UPDATE item SET price = 3; ALTER TABLE item DETACH PARTITION high",
    "ALTER TABLE item ATTACH PARTITION high FOR VALUES FROM (100) TO (200)",
    "ALTER TABLE item DETACH PARTITION high; DELETE FROM high WHERE id = 101; \
     ALTER TABLE item ATTACH PARTITION high FOR VALUES FROM (100) TO (200)",
    "TRUNCATE high",
    "UPDATE item SET price = 4; ALTER TABLE item ALTER price TYPE int USING price * 10",
    "ALTER TYPE mood RENAME VALUE 'good' TO 'fine'",
    "ALTER TYPE mood RENAME VALUE 'fine' TO 'odd'; INSERT INTO item VALUES (9, 1); \
     ALTER TYPE mood RENAME VALUE 'odd' TO 'fine'",
    "ALTER TABLE item ADD note text DEFAULT 'a'",
    "ALTER TABLE item DROP note, ADD note text DEFAULT 'b'",
    "ALTER PUBLICATION snapsync_shop DROP TABLE item; UPDATE item SET price = 5; \
     ALTER PUBLICATION snapsync_shop ADD TABLE item",
    "DROP TABLE item; CREATE TABLE item (id int PRIMARY KEY); INSERT INTO item VALUES (7)",
    "TRUNCATE item; INSERT INTO item VALUES (8)",
];

async fn the_target_follows_every_change(is_stopped: bool) {
    let (shop, mirror) = tokio::join!(start_shop(""), Redis::start(""));
    let env = &shop.env;
    shop.execute(PARTITIONED_ITEMS).await;
    shop.configure(&mirror_route(&mirror, ""));
    let mut stream = shop.start_stream().await;
    for change in CHANGES {
        wait_until_route_is_idle(env, "items").await;
        if is_stopped {
            kill_stream(env, stream).await;
            shop.execute(change).await;
            stream = shop.start_stream().await;
        } else {
            shop.execute(change).await;
        }
        println!("waiting for the effect of: {change}");
        wait_for_mirror(&shop, &mirror, "SELECT * FROM item").await;
    }
}

#[tokio::test]
async fn the_target_follows_partitions_and_schema_changes() {
    the_target_follows_every_change(false).await;
}

#[tokio::test]
async fn the_target_follows_what_happened_to_a_table_while_the_stream_was_stopped() {
    the_target_follows_every_change(true).await;
}

#[tokio::test]
async fn routine_ddl_deletes_no_cache_key() {
    let (shop, cache) = tokio::join!(start_shop(""), Redis::start(""));
    let env = &shop.env;
    shop.execute(PARTITIONED_ITEMS).await;
    let target = format!("target = {{ invalidate = '{}', keys = ['item:{{id}}'] }}", cache.url());
    shop.configure(&route_config("cache", &format!("table = 'shop.item*'\nkey = 'id'\n{target}")));
    let mut stream = shop.start_stream().await;
    wait_until_route_is_idle(env, "cache").await;
    cache.execute("SET item:kept 1").await;

    for (round, is_stopped) in [(2, false), (3, true)] {
        let ddl = format!(
            "CREATE TABLE part_{round} PARTITION OF item FOR VALUES FROM ({round}00) TO ({round}99); \
             CREATE TABLE item_{round} (id int PRIMARY KEY); CREATE INDEX ON item (price); \
             ALTER TABLE item ADD note_{round} text, ALTER price TYPE bigint"
        );
        if is_stopped {
            kill_stream(env, stream).await;
            shop.execute(&ddl).await;
            stream = shop.start_stream().await;
        } else {
            shop.execute(&ddl).await;
        }
        stream.wait_for_log(&format!("ADD TABLE shop.item_{round}")).await;
        // The slot passes this point only when the stream has handled the statements.
        shop.execute(
            "SELECT pg_sleep(0.5); DROP TABLE IF EXISTS mark; \
                      CREATE TABLE mark AS SELECT pg_current_wal_insert_lsn() AS lsn",
        )
        .await;
        wait_until_true(&shop, "SELECT confirmed_flush_lsn > lsn FROM pg_replication_slots, mark")
            .await;

        cache.execute(&format!("MSET item:{round}00 old item:-{round} old")).await;
        shop.execute(&format!(
            "INSERT INTO item VALUES ({round}00); INSERT INTO item_{round} VALUES (-{round})"
        ))
        .await;
        let exists = format!("EXISTS item:{round}00 item:-{round}");
        wait_until("the new rows' keys are deleted", async || cache.query(&exists).await == Ok(0))
            .await;
        assert_eq!(cache.query("EXISTS item:kept").await, Ok(1), "{}", stream.log());
    }
}

#[tokio::test]
async fn a_transaction_that_wrote_before_its_table_was_published_is_not_lost() {
    let (shop, mirror) = tokio::join!(start_shop(""), Redis::start(""));
    let env = &shop.env;
    shop.execute("CREATE TABLE other (id int PRIMARY KEY)").await;
    let other_route = ITEMS_ROUTE.replace("shop.item'", "shop.other'").replace("items", "other");
    shop.configure(&other_route);
    let stream = shop.start_stream().await;

    let client = shop.database.connect_to_postgres().await;
    client.batch_execute("BEGIN; INSERT INTO item VALUES (1)").await.unwrap();
    shop.execute("ALTER PUBLICATION snapsync_shop ADD TABLE item").await;
    shop.reconfigure(&stream, &(other_route + &mirror_route(&mirror, ""))).await;
    let is_waiting = |route: &Value| route["error"].to_string().contains("the open transaction");
    wait_for_route(env, "items", is_waiting).await;
    shop.execute("INSERT INTO other VALUES (1)").await;
    wait_for_dataset(env, "other", &shop.query("SELECT * FROM other").await).await;
    client.batch_execute("COMMIT").await.unwrap();
    wait_for_mirror(&shop, &mirror, "SELECT * FROM item").await;
}

#[tokio::test]
async fn rows_can_take_each_others_keys_if_the_key_is_deferrable() {
    let (shop, mirror) = tokio::join!(start_shop(""), Redis::start(""));
    shop.execute(
        "ALTER TABLE item DROP CONSTRAINT item_pkey, ADD PRIMARY KEY (id) DEFERRABLE, \
         REPLICA IDENTITY FULL",
    )
    .await;
    shop.insert_items(1..4).await;
    shop.configure(&mirror_route(&mirror, ""));
    let _stream = shop.start_stream().await;
    wait_for_backfill(&shop.env, "items").await;
    shop.execute("UPDATE item SET id = id + 1").await;
    wait_for_mirror(&shop, &mirror, "SELECT * FROM item").await;
}
