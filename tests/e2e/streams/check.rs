//! Setups that cannot work. `check` names the problem, and other routes keep running.

use super::support::{CHECK, ITEMS_ROUTE, Shop, route_config, wait_for_backfill, wait_for_route};

/// Returns a route that has the same name as the table that it reads.
fn table_route(table: &str, settings: &str) -> String {
    route_config(table, &format!("table = 'shop.{table}'\nkey = 'id'\n{settings}"))
}

/// Returns a route whose documents come from a query of `columns`.
fn query_route(columns: &str) -> String {
    let query = format!("SELECT {columns} FROM shop.item WHERE id IN ({{keys}})");
    table_route("item", &format!("target.dataset = 'd'\nfetch.query = '{query}'"))
}

#[tokio::test]
async fn check_names_each_invalid_route_and_an_invalid_route_does_not_block_the_others() {
    let shop = Shop::start().await;
    let env = &shop.env;
    shop.execute("CREATE TABLE odd (id FLOAT PRIMARY KEY)").await;
    shop.execute("CREATE TABLE packed (id INT PRIMARY KEY, t TEXT COMPRESSED)").await;
    shop.execute("CREATE TABLE narrow (id INT PRIMARY KEY)").await;
    let to_table = format!("target = {{ sql = '{}', table = 'narrow' }}", shop.database.url());
    let to_hash = format!("target = {{ mirror = '{}', hash = 'h' }}", env.url);
    for (config, message) in [
        (table_route("odd", "target.dataset = 'd'"), "is a FLOAT"),
        (table_route("packed", "target.dataset = 'd'"), "is COMPRESSED"),
        (table_route("item", &to_table), "add the column"),
        (table_route("item", &to_hash) + &table_route("narrow", &to_hash), "erase each other"),
        (query_route("name"), "must return the key"),
        (query_route("id, price AS id"), "two columns named"),
        (query_route("id") + "patch = ['prize']", "no column \"prize\""),
    ] {
        shop.configure(&config);
        env.run(CHECK).await.fails(2, message);
    }

    shop.configure(&(table_route("later", "target.dataset = 'later'") + ITEMS_ROUTE));
    let _stream = shop.start_stream().await;
    wait_for_route(env, "later", |route| route["error"].to_string().contains("no table matches"))
        .await;
    shop.insert_items(0..5).await;
    shop.wait_until_synced().await;
}

#[tokio::test]
async fn check_gives_the_statement_that_fixes_each_wrong_setting_and_missing_grant() {
    let shop = Shop::start().await;
    let env = &shop.env;
    shop.configure(ITEMS_ROUTE);
    let mut stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;
    shop.execute("SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10").await;
    shop.insert_items(0..50).await;
    stream.wait_for_log("SET GLOBAL log_bin_compress = 'OFF';").await;
    assert_eq!(stream.wait_for_exit().await, Some(2));

    shop.execute("SET GLOBAL binlog_format = MIXED").await;
    shop.execute("CREATE USER canal@localhost IDENTIFIED BY 'hunter2'").await;
    let url = format!("mysql://canal:hunter2@127.0.0.1:{}", shop.database.port);
    shop.configure_with_url(&url, ITEMS_ROUTE);
    let problems = env.run(CHECK).await.fails(2, "GRANT REPLICATION SLAVE").stderr;
    assert!(!problems.contains("hunter2"), "{problems}");

    for problem in problems.lines() {
        let (_, fix) = problem.rsplit_once(" run ").unwrap();
        shop.execute(fix).await;
    }
    assert!(env.run(CHECK).await.succeeds().stdout.contains("the stream is ready"));
    let _stream = shop.start_stream().await;
    shop.wait_until_synced().await;
}
