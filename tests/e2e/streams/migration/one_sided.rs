//! A migration with no application, in which the test writes the tables directly.

use serde_json::{Value, json};
use snapsync_tests::harness::{CommandOutput, Process, wait_until};

use super::{BLOCKED, run_when_allowed};
use crate::streams::support::{CHECK, ITEM_COLUMNS, Shop, route_config};

const RUN: &str = "migrate -c s.toml m run";

/// Configures the migration `m` from `item` to `moved`, with a user of its own.
fn configure(shop: &Shop, route_settings: &str) {
    let url = shop.database.url().replace("root@", "mover@");
    let target = format!("target = {{ sql = '{url}', table = 'moved' }}");
    let settings = format!("table = 'shop.item'\nkey = 'id'\n{target}\n{route_settings}");
    let route = route_config("r", &settings);
    shop.configure_with_url(&url, &format!("{route}[migrations.m]\nroute = 'r'"));
}

async fn migrate(shop: &Shop, args: &str) -> CommandOutput {
    shop.env.run(&format!("--json migrate -c s.toml m {args}")).await
}

async fn advance(shop: &Shop, args: &str) -> Value {
    run_when_allowed(args, async || migrate(shop, &format!("advance {args}")).await).await
}

async fn wait_until_sides_are_equal(shop: &Shop) {
    wait_until("the sides are equal", async || {
        shop.items().await == shop.query("SELECT * FROM moved").await
    })
    .await;
}

/// Returns each key that was kept in `phase`, with the price that the old table had for it.
async fn kept_prices(shop: &Shop, phase: &str) -> Value {
    let query = format!(
        "SELECT row_key, old_row FROM snapsync_one_sided_rows \
         WHERE phase = '{phase}' AND written_side = 'old'"
    );
    let price = |row: &Value| {
        let old_row: Value = serde_json::from_str(row["old_row"].as_str()?).unwrap();
        old_row["price"].as_i64()
    };
    shop.query(&query).await.iter().map(|(key, row)| (key, price(row))).collect()
}

async fn check_names_the_missing_privileges(shop: &Shop) {
    shop.execute(
        "CREATE USER mover@'127.0.0.1'; \
         GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO mover@'127.0.0.1'; \
         GRANT SELECT, INSERT, UPDATE ON shop.* TO mover@'127.0.0.1'",
    )
    .await;
    let output = shop.env.run(CHECK).await;
    output
        .fails(2, "lacks CREATE on `shop`.snapsync_migrations")
        .fails(2, "lacks DELETE on `shop`.`item`")
        .fails(2, "lacks DELETE on `shop`.`moved`");
    shop.env.run(RUN).await.fails(2, "lacks CREATE");

    shop.execute("GRANT CREATE, DELETE ON shop.* TO mover@'127.0.0.1'").await;
    shop.env.run(CHECK).await.succeeds();
    assert!(shop.query("SHOW TABLES LIKE 'snapsync%'").await.is_empty());
    assert_eq!(shop.items().await.len(), 20);
}

/// Steps back from the flip and forward again, and checks that no stream copies the table for that.
async fn a_step_back_copies_nothing(shop: &Shop, runner: &Process) {
    let backfills = runner.log_count("the target is in sync");
    run_when_allowed("back", async || migrate(shop, "back dual").await).await;
    advance(shop, "flipped").await;
    assert_eq!(runner.log_count("the target is in sync"), backfills, "{}", runner.log());
}

async fn a_write_in_dual_blocks_the_flip(shop: &Shop) {
    advance(shop, "dual").await;
    shop.execute("INSERT INTO item (id, price) VALUES (50, 5)").await;
    migrate(shop, "advance flipped").await.fails(BLOCKED, "--force");
    wait_until_sides_are_equal(shop).await;
    assert_eq!(migrate(shop, "status").await.json()["one_sided"], 1);
}

async fn an_idle_table_flips_with_a_warning(shop: &Shop) {
    migrate(shop, "back copy").await.succeeds();
    advance(shop, "dual").await;
    let output = migrate(shop, "advance flipped").await.succeeds();
    assert!(output.stderr.contains("no application has registered"), "{output:?}");
}

async fn writes_after_the_flip_are_kept_and_block_the_next_step(shop: &Shop, runner: &Process) {
    wait_until("flipped is verified", async || {
        migrate(shop, "status").await.json()["blockers"] == json!([])
    })
    .await;
    let verifies = runner.log_count("verified");
    shop.execute(
        "INSERT INTO item (id, price) VALUES (60, 6); UPDATE item SET price = 7 WHERE id = 1; \
         DELETE FROM item WHERE id = 2; UPDATE moved SET price = 8 WHERE id = 3",
    )
    .await;
    wait_until_sides_are_equal(shop).await;
    assert_eq!(kept_prices(shop, "flipped").await, json!({ "60": 6, "1": 7, "2": null }));
    assert_eq!(runner.log_count("verified"), verifies, "this needs no verify");

    let status = migrate(shop, "status").await.json();
    assert_eq!(status["kept"], 3);
    assert!(status["blockers"].to_string().contains("snapsync_one_sided_rows"), "{status}");
    migrate(shop, "advance new").await.fails(BLOCKED, "--force");
    advance(shop, "new --force").await;
}

async fn writes_to_the_new_tables_are_just_copied_back(shop: &Shop) {
    let writes = "UPDATE moved SET price = 1 - price WHERE id BETWEEN 10 AND 15; \
        INSERT INTO moved (id, price) VALUES (70, 1); DO SLEEP(0.005); \
        DELETE FROM moved WHERE id = 70;";
    shop.execute(&format!("{} UPDATE moved SET price = 2", writes.repeat(100))).await;
    wait_until_sides_are_equal(shop).await;
    assert_eq!(kept_prices(shop, "new").await, json!({}));
}

#[tokio::test]
async fn no_write_to_the_old_table_alone_is_lost_or_goes_unnoticed() {
    let shop = Shop::start().await;
    shop.insert_items(0..20).await;
    shop.execute(&format!("CREATE TABLE moved {ITEM_COLUMNS}")).await;
    configure(&shop, "");
    check_names_the_missing_privileges(&shop).await;

    let mut runner = shop.env.spawn(RUN);
    a_write_in_dual_blocks_the_flip(&shop).await;
    an_idle_table_flips_with_a_warning(&shop).await;
    a_step_back_copies_nothing(&shop, &runner).await;
    writes_after_the_flip_are_kept_and_block_the_next_step(&shop, &runner).await;
    writes_to_the_new_tables_are_just_copied_back(&shop).await;

    // The old row is kept even if the same key changes in the new tables before anyone looks.
    runner.terminate().await;
    shop.execute(
        "UPDATE item SET price = 9 WHERE id = 4; UPDATE moved SET price = 10 WHERE id = 4",
    )
    .await;
    configure(&shop, "verify.cron = '* * * * * *'");
    let runner = shop.env.spawn(RUN);
    wait_until_sides_are_equal(&shop).await;
    assert_eq!(kept_prices(&shop, "new").await, json!({ "4": 9 }));
    migrate(&shop, "advance done --yes").await.fails(BLOCKED, "--force");

    // Only the schedule can find a write that is not in the binlog.
    runner.wait_for_log("verified").await;
    shop.execute_unlogged("UPDATE item SET price = 11 WHERE id = 5").await;
    wait_until_sides_are_equal(&shop).await;
    assert_eq!(kept_prices(&shop, "new").await, json!({ "4": 9, "5": 11 }));
}
