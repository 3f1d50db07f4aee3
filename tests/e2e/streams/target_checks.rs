//! What `check` says about targets that work, but perhaps not as their user expects.

use super::support::{CHECK, Shop, route_config};

#[tokio::test]
async fn check_shows_cache_keys_names_literal_patterns_and_counts_what_a_backfill_removes() {
    let shop = Shop::start().await;
    let env = &shop.env;
    let url = &env.url;
    let check = async |table: &str, target: &str| {
        let settings = format!("table = 'shop.{table}'\nkey = 'id'\ntarget = {{ {target} }}");
        shop.configure(&route_config("out", &settings));
        env.run(CHECK).await.succeeds().stdout
    };
    let assert_contains = |output: &str, text: &str| assert!(output.contains(text), "{output}");

    shop.execute("CREATE TABLE sale (id INT PRIMARY KEY, made DATETIME)").await;
    let by_time = format!("invalidate = '{url}', keys = ['sale:{{id}}', 'at:{{made}}']");
    assert_contains(&check("sale", &by_time).await, "at:2000-01-31T23:59:59");
    shop.execute("INSERT INTO sale VALUES (7, '2026-03-04 05:06:07')").await;
    let output = check("sale", &by_time).await;
    assert_contains(&output, "sale:7");
    assert_contains(&output, "at:2026-03-04T05:06:07");
    assert!(!output.contains("warning"), "{output}");

    let with_star = format!("invalidate = '{url}', keys = ['list:{{shop}}:page:*']");
    assert_contains(&check("item", &with_star).await, "`*` is no wildcard");
    let with_column = format!("mirror = '{url}', hash = 'h_{{shop}}'");
    assert_contains(&check("item", &with_column).await, "braces");
    let with_hash_tag = format!("mirror = '{url}', hash = '{{app}}:h'");
    assert!(!check("item", &with_hash_tag).await.contains("warning"));

    shop.insert_items(1..3).await;
    shop.execute("CREATE TABLE copy LIKE item; INSERT INTO copy (id) VALUES (1), (8), (9)").await;
    let to_table = format!("sql = '{}', table = 'copy'", shop.database.url());
    assert_contains(&check("item", &to_table).await, "would remove 2 ");
    env.redis.execute("HSET h 1 old x 1 y 1 z 1").await;
    let to_hash = format!("mirror = '{url}', hash = 'h'");
    assert_contains(&check("item", &to_hash).await, "would remove 3 ");
    assert_eq!(env.redis.query("HLEN h").await, Ok(4));

    let stream = shop.start_stream().await;
    stream.wait_for_log("removed 3 ").await;
    assert!(!check("item", &to_hash).await.contains("warning"));
}
