//! `verify`, which compares a target with its source and repairs the differences.

use std::cell::Cell;

use serde_json::json;

use super::support::{CHECK, ITEMS_ROUTE, Shop, route_config, wait_for_backfill, wait_for_rows};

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
