//! Changes that the binlog shows only as a statement, or not at all.

use mysql_async::prelude::Queryable;

use super::scenario::{FOLLOW_T, SMALL_TABLE};
use crate::streams::support::Shop;

#[tokio::test]
async fn a_table_is_read_again_after_any_statement_that_may_have_changed_it() {
    let mut shop = Shop::start().await;
    comments_hide_no_statement(&mut shop).await;
    an_unlogged_change_of_columns_is_noticed(&mut shop).await;
    triggers_views_and_functions_hide_no_write(&mut shop).await;
    a_statement_may_have_another_character_set(&mut shop).await;
    a_latin1_statement_resyncs_only_its_own_table(&mut shop).await;
}

async fn comments_hide_no_statement(shop: &mut Shop) {
    let _stream = shop.follow(SMALL_TABLE, FOLLOW_T).await;
    shop.execute("--\n-- note\n--\nTRUNCATE TABLE t; INSERT INTO t VALUES (3, 'three')").await;
    shop.wait_for_rows_of("SELECT * FROM t").await;
}

async fn an_unlogged_change_of_columns_is_noticed(shop: &mut Shop) {
    let stream = shop.follow("CREATE TABLE t (id INT PRIMARY KEY, v INT, w INT)", FOLLOW_T).await;
    // Neither of these changes the columns, although the table gets a new id in the binlog.
    shop.execute("INSERT INTO t VALUES (1, 1, 100); FLUSH TABLES; ALTER TABLE t ADD INDEX (v)")
        .await;
    shop.execute("INSERT INTO t VALUES (2, 2, 200)").await;
    shop.wait_for_rows_of("SELECT * FROM t").await;
    assert_eq!(stream.log_count("resyncing"), 0);

    shop.execute_unlogged("ALTER TABLE t MODIFY w INT AFTER id").await;
    shop.execute("INSERT INTO t (id, v, w) VALUES (3, 3, 300)").await;
    shop.wait_for_rows_of("SELECT * FROM t").await;
}

async fn triggers_views_and_functions_hide_no_write(shop: &mut Shop) {
    let objects = "CREATE TABLE sale (item INT); CREATE VIEW v AS SELECT * FROM t; \
        CREATE TRIGGER sold AFTER INSERT ON sale FOR EACH ROW \
            UPDATE t SET val = 'sold' WHERE id = NEW.item; \
        CREATE FUNCTION f(text CHAR(9)) RETURNS INT DETERMINISTIC \
            BEGIN UPDATE t SET val = text; RETURN 1; END";
    let _stream = shop.follow(&format!("{SMALL_TABLE}; {objects}"), FOLLOW_T).await;
    for statement in [
        "INSERT INTO sale VALUES (1)",
        "UPDATE v SET val = 'view'",
        "DO f('called')",
        "ANALYZE UPDATE t SET val = 'analyzed'",
        "CREATE TABLE made AS SELECT f('created') AS n",
    ] {
        shop.execute(&format!("SET binlog_format = STATEMENT; {statement}")).await;
        shop.wait_for_rows_of("SELECT * FROM t").await;
    }
}

async fn a_statement_may_have_another_character_set(shop: &mut Shop) {
    let create = "CREATE TABLE `库存` (id INT PRIMARY KEY); INSERT INTO `库存` VALUES (1), (2)";
    let _stream = shop.follow(create, "table = 'shop.库存'\nkey = 'id'").await;
    let mut session = shop.database.connect().await.unwrap();
    session.query_drop("SET NAMES gbk").await.unwrap();
    session.query_drop(&b"TRUNCATE TABLE `\xbf\xe2\xb4\xe6`"[..]).await.unwrap();
    session.query_drop(&b"INSERT INTO `\xbf\xe2\xb4\xe6` VALUES (3)"[..]).await.unwrap();
    shop.wait_for_rows_of("SELECT 3 AS id").await;
}

async fn a_latin1_statement_resyncs_only_its_own_table(shop: &mut Shop) {
    let create = "CREATE TABLE `café` (id INT PRIMARY KEY)";
    let stream = shop.follow(create, "table = 'shop.café'\nkey = 'id'").await;
    let mut session = shop.database.connect().await.unwrap();
    session.query_drop("SET NAMES latin1").await.unwrap();
    session.query_drop(&b"CREATE TABLE other (n INT COMMENT 'th\xe9')"[..]).await.unwrap();
    session.query_drop(&b"INSERT INTO `caf\xe9` VALUES (1)"[..]).await.unwrap();
    shop.wait_for_rows_of("SELECT 1 AS id").await;
    assert_eq!(stream.log_count("resyncing"), 0);

    session.query_drop(&b"TRUNCATE `caf\xe9`"[..]).await.unwrap();
    session.query_drop(&b"INSERT INTO `caf\xe9` VALUES (2)"[..]).await.unwrap();
    shop.wait_for_rows_of("SELECT 2 AS id").await;
}
