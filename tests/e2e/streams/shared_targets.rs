//! Two streams that each own a part of one hash or index.

use snapsync_tests::harness::{Redis, wait_until};

use super::support::{
    CHECK, ITEM_COLUMNS, Rows, STREAM, Shop, mirrored_items, wait_for_route, wait_for_rows,
};

/// Returns the stream `name`, from `table` to the part of `target` whose ids have `remainder`.
fn stream_config(shop: &Shop, name: &str, target: &str, remainder: Option<u32>) -> String {
    let table = if name == "shop" { "item" } else { "odd_item" };
    let part = |value| format!(", part = {{ column = 'id', modulo = 2, values = [{value}] }}");
    format!(
        "[streams.{name}]\nsource.mysql = '{}'\n[streams.{name}.routes.items]\n\
         table = 'shop.{table}'\nkey = 'id'\nverify.settle = '50ms'\ntarget = {{ {target}{} }}\n",
        shop.database.url(),
        remainder.map(part).unwrap_or_default()
    )
}

/// Runs the stream `shop` for the even ids and the stream `odd` for the others, both into `target`.
///
/// `read` returns the target's rows, and `lose_rows` empties it.
pub(super) async fn check_sharing(
    shop: &Shop,
    target: &str,
    read: impl AsyncFn() -> Rows,
    lose_rows: impl AsyncFn(),
) {
    let env = &shop.env;
    let all_rows = "SELECT * FROM item WHERE id % 2 = 0 UNION SELECT * FROM odd_item";
    let wait_until_synced = async || wait_for_rows(&shop.query(all_rows).await, &read).await;
    shop.execute(&format!("DELETE FROM item; CREATE TABLE odd_item {ITEM_COLUMNS}")).await;
    shop.insert_items(0..40).await;
    shop.execute(
        "INSERT INTO odd_item SELECT * FROM item WHERE id % 2; DELETE FROM item WHERE id % 2",
    )
    .await;
    let even = stream_config(shop, "shop", target, Some(0));
    env.write("s.toml", even.clone() + &stream_config(shop, "odd", target, Some(0)));
    env.run(CHECK).await.fails(2, "give each a `part`");
    env.write("s.toml", even + &stream_config(shop, "odd", target, Some(1)));
    let stream = env.spawn(STREAM);
    stream.wait_for_log_count("the target is in sync", 2).await;
    wait_until_synced().await;

    for command in ["refresh shop.items --all", "refresh shop.items --key 1", "verify odd.items"] {
        env.run(&format!("{command} -c s.toml")).await.succeeds();
    }
    assert_eq!(read().await, shop.query(all_rows).await);

    // A row outside the part neither replaces nor deletes the other stream's entry.
    shop.execute("INSERT INTO item VALUES (3, 0, 'misplaced', 0)").await;
    wait_for_route(env, "items", |route| route["parked"] == 1).await;
    shop.execute("DELETE FROM item WHERE id IN (2, 3); UPDATE odd_item SET price = 2 WHERE id = 5")
        .await;
    wait_until_synced().await;

    // The marker keeps out a route of another config file that would take the same entries.
    for remainder in [None, Some(1)] {
        env.write("other.toml", stream_config(shop, "other", target, remainder));
        wait_until("the other route is refused", async || {
            let output = env.run("check -c other.toml").await;
            output.status == 2 && (output.stdout + &output.stderr).contains("part id % 2 in")
        })
        .await;
    }

    lose_rows().await;
    wait_until_synced().await;
}

#[tokio::test]
async fn two_streams_share_a_hash_and_leave_each_others_entries_alone() {
    let (shop, redis) = tokio::join!(Shop::start(), Redis::start(""));
    let target = format!("mirror = '{}', hash = 'items'", redis.url());
    let read = async || mirrored_items(&redis).await;
    check_sharing(&shop, &target, read, async || redis.execute("DEL items").await).await;
}
