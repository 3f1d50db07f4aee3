//! Datasets as the targets of routes.

use snapsync_tests::harness::{Node, Process, wait_until};

use super::support::{
    ITEMS_ROUTE, STREAM, Shop, export, wait_for_dataset, wait_for_route, wait_for_rows,
};
use crate::support::{MAX_PAGE_SIZE, head_version, ready_node};

#[tokio::test]
async fn up_serves_sharded_tables_in_whole_transactions() {
    let shop = Shop::start().await;
    shop.insert_items(0..2000).await;
    for table in ["item_0", "item_1", "old_item_1"] {
        shop.execute(&format!("CREATE TABLE {table} LIKE item")).await;
    }
    shop.execute("INSERT INTO item_0 SELECT * FROM item WHERE id % 2").await;
    shop.execute("INSERT INTO item_1 SELECT * FROM item WHERE id % 2 = 0").await;
    shop.configure(&ITEMS_ROUTE.replace("shop.item", "shop.item_*"));
    let mut up = shop.env.command("up -c s.toml --listen 127.0.0.1:0");
    up.env_remove("SNAPSYNC_REDIS");
    let node = Node::from_process(Process::spawn(up)).await.wait_until_ready().await;
    let list = async || node.list("items", MAX_PAGE_SIZE).await.map(|(_, records)| records);

    let write = async {
        // The pattern does not match this table.
        shop.execute("INSERT INTO old_item_1 VALUES (-1, 0, '', 0)").await;
        let raise_prices = "BEGIN; UPDATE item_0 SET price = price + 1; \
                            UPDATE item_1 SET price = price + 1; COMMIT";
        for _ in 0..30 {
            shop.execute(raise_prices).await;
        }
    };
    let read = wait_until("the last price is served", async || {
        let Some(records) = list().await else { return false };
        let price = &records["0"]["price"];
        assert_eq!(records.len(), 2000);
        assert!(records.values().all(|record| record["price"] == *price));
        *price == 31
    });
    tokio::join!(write, read);

    // A row arrives in one shard, and leaves the other in a later batch.
    shop.execute(
        "INSERT INTO item_0 VALUES (0, 0, 'moved', 1); DO SLEEP(0.1); \
         DELETE FROM item_1 WHERE id < 3",
    )
    .await;
    let expected = shop.query("SELECT * FROM item_0 UNION ALL SELECT * FROM item_1").await;
    wait_for_rows(&expected, async || list().await.unwrap_or_default()).await;
}

#[tokio::test]
async fn a_route_owns_its_dataset_and_limits_its_history() {
    let shop = Shop::start().await;
    let env = &shop.env;
    shop.insert_items(0..50).await;
    shop.configure(&format!("{ITEMS_ROUTE}target.keep = {{ versions = 1000, time = '30d' }}"));
    let _stream = shop.start_stream().await;
    shop.wait_until_synced().await;
    env.write("one.jsonl", r#"{"id":1}"#);
    env.run("publish items one.jsonl --key id").await.fails(2, "the route shop.items");

    // An operator can still override the route, which pauses it until `resume`.
    for (command, record_count) in
        [("publish items one.jsonl --key id --force", 1), ("rollback items", 50)]
    {
        shop.execute("UPDATE item SET price = price + 1").await;
        shop.wait_until_synced().await;
        env.run(command).await.succeeds();
        shop.execute("UPDATE item SET name = CONCAT(name, '!')").await;
        wait_for_route(env, "items", |route| route["error"].to_string().contains("paused")).await;
        assert_eq!(export(env, "items").await.len(), record_count);
        env.run("resume items").await.succeeds();
        shop.wait_until_synced().await;
    }

    let many_commits = "BEGIN NOT ATOMIC FOR i IN 1..200 DO \
                        UPDATE item SET price = price + 1 WHERE id = 1; DO SLEEP(0.002); \
                        END FOR; END";
    let first = head_version(env, "items").await.unwrap();
    while head_version(env, "items").await.unwrap() < first + 800 {
        shop.execute(many_commits).await;
    }
    shop.wait_until_synced().await;
    let kept: usize = env.redis.query("ZCARD snapsync:{items}:versions").await.unwrap();
    assert!((1..400).contains(&kept), "{kept} versions are kept");
}

#[tokio::test]
async fn a_checkpoint_or_a_manifest_in_a_newer_format_is_refused_and_not_overwritten() {
    const NEWER_FORMAT: &str = r#"{"requires":["telepathy"]}"#;
    const CHECKPOINTS: &str = "snapsync:{.stream.shop}:checkpoints";

    let shop = Shop::start().await;
    let env = &shop.env;
    shop.insert_items(0..5).await;
    shop.configure(ITEMS_ROUTE);
    let mut stream = shop.start_stream().await;
    let node = ready_node(env, "").await;
    stream.terminate().await;

    env.redis.execute(&format!("HSET {CHECKPOINTS} items {NEWER_FORMAT}")).await;
    env.run(STREAM).await.fails(2, "telepathy");
    let checkpoint: String = env.redis.query(&format!("HGET {CHECKPOINTS} items")).await.unwrap();
    assert_eq!(checkpoint, NEWER_FORMAT);

    env.redis.execute(&format!("DEL {CHECKPOINTS}")).await;
    env.redis
        .execute(&format!("ZADD snapsync:{{items}}:versions 9000000000000 {NEWER_FORMAT}"))
        .await;
    node.process.wait_for_log("telepathy").await;
    assert_eq!(node.record("items", "1").await.status, 200);
    assert_eq!(node.get("/ready").await.status, 200);
    env.run(STREAM).await.fails(2, "telepathy");
}

/// Waits until the dataset `items` is held for a reason that contains `text`.
async fn wait_until_held(shop: &Shop, text: &str) {
    wait_until(&format!("items is held for {text}"), async || {
        let status = shop.env.json("status").await;
        status["datasets"]["items"]["held"].as_str().is_some_and(|reason| reason.contains(text))
    })
    .await;
}

#[tokio::test]
async fn a_guard_holds_a_route_until_the_table_is_good_or_a_person_approves() {
    let shop = Shop::start().await;
    let env = &shop.env;
    shop.insert_items(0..50).await;
    let other_route =
        "[streams.shop.routes.other]\ntable = 'shop.item'\nkey = 'id'\ntarget.dataset = 'other'";
    shop.configure(&format!(
        "{ITEMS_ROUTE}target.guard.max_shrink = '20%'\ntarget.unique = ['name']\n{other_route}"
    ));
    let _stream = shop.start_stream().await;
    shop.wait_until_synced().await;
    let node = ready_node(env, "").await;

    shop.execute("DELETE FROM item WHERE id > 0").await;
    wait_until_held(&shop, "from 50 to 1 records").await;
    wait_for_dataset(env, "other", &shop.items().await).await;
    assert_eq!(node.record("items", "7").await.status, 200);
    assert_eq!(env.json("diff items --held").await["removed"], 49);
    wait_until("the stream's status has the hold", async || {
        let status = env.run("status --max-age 1h").await;
        status.status == 3 && status.stderr.contains("items is held")
    })
    .await;

    shop.insert_items(1..45).await;
    shop.wait_until_synced().await;
    env.run("approve items").await.fails(2, "nothing is held");

    shop.execute("DELETE FROM item WHERE id > 9").await;
    wait_until_held(&shop, "from 45 to 10 records").await;
    env.run("approve items --wait").await.succeeds();
    assert_eq!(node.record("items", "20").await.status, 404);

    // Two rows may swap their values in one transaction, and may not share one.
    shop.execute("UPDATE item SET name = CONCAT('item ', 1 - id) WHERE id < 2").await;
    shop.wait_until_synced().await;
    shop.execute("UPDATE item SET name = 'item 3' WHERE id = 4").await;
    wait_until_held(&shop, "with the keys \"3\" and \"4\"").await;
    env.run("approve items").await.fails(2, "the unique field");
    shop.execute("UPDATE item SET name = 'another' WHERE id = 3").await;
    shop.wait_until_synced().await;
}

#[tokio::test]
async fn a_row_that_does_not_fit_an_ordered_index_is_never_silently_left_out() {
    let shop = Shop::start().await;
    shop.execute("INSERT INTO item VALUES (1, 0, '5', 0), (2, 0, '7,50', 0)").await;
    shop.configure(ITEMS_ROUTE);
    let stream = shop.start_stream().await;
    shop.wait_until_synced().await;

    shop.reconfigure(&stream, &format!("{ITEMS_ROUTE}target.ordered = ['name:number']")).await;
    stream.wait_for_log_count("streaming", 2).await;
    shop.execute("UPDATE item SET price = 1 WHERE id = 1").await;
    wait_until_held(&shop, "key \"2\" does not fit").await;
    shop.execute("UPDATE item SET name = '7.50' WHERE id = 2").await;
    shop.wait_until_synced().await;

    shop.execute("INSERT INTO item VALUES (3, 0, 'many', 0)").await;
    wait_until("the row is parked", async || {
        shop.env.run("parked -c s.toml list").await.stdout.contains("is not a number")
    })
    .await;
}
