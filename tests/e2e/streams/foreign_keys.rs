//! Tables whose rows refer to the rows of another route's table.

use mysql_async::prelude::Queryable;
use snapsync_tests::harness::wait_until;

use super::support::{Shop, route_config, wait_for_rows};

#[tokio::test]
async fn a_row_that_waits_for_its_parent_does_not_lock_the_parent_out() {
    let shop = Shop::start().await;
    // The trigger keeps the route's transaction open at the last row, until the test lets it go on.
    shop.execute(
        "CREATE TABLE kid (id INT PRIMARY KEY, parent VARCHAR(9), up INT); \
         INSERT INTO kid VALUES (1, 'late', NULL), (2, 'EARLY', NULL), (3, NULL, 2); \
         CREATE TABLE parent (code VARCHAR(9) PRIMARY KEY); INSERT INTO parent VALUES ('early'); \
         CREATE TABLE copy (id INT PRIMARY KEY, parent VARCHAR(9), up INT, \
           FOREIGN KEY (parent) REFERENCES parent (code), FOREIGN KEY (up) REFERENCES copy (id)); \
         CREATE TRIGGER pause BEFORE INSERT ON copy FOR EACH ROW \
           SET @paused = IF(NEW.id = 3, GET_LOCK('pause', 600) + RELEASE_LOCK('pause'), 0)",
    )
    .await;
    let mut lock_holder = shop.database.connect().await.unwrap();
    lock_holder.query_drop("DO GET_LOCK('pause', 600)").await.unwrap();
    let target = format!("target = {{ sql = '{}', table = 'copy' }}", shop.database.url());
    shop.configure(&route_config("kids", &format!("table = 'shop.kid'\nkey = 'id'\n{target}")));
    let _stream = shop.start_stream().await;

    let paused = "SELECT state FROM information_schema.processlist WHERE state = 'User lock'";
    wait_until("the route is paused", async || !shop.query(paused).await.is_empty()).await;
    shop.execute("SET innodb_lock_wait_timeout = 1; INSERT INTO parent VALUES ('late')").await;
    lock_holder.disconnect().await.unwrap();
    let kids = shop.query("SELECT * FROM kid").await;
    wait_for_rows(&kids, async || shop.query("SELECT * FROM copy").await).await;

    // A row that the target already has without its parent can still be updated.
    shop.execute(
        "SET foreign_key_checks = 0; DELETE FROM parent WHERE code = 'late'; \
         UPDATE kid SET up = 2 WHERE id = 1",
    )
    .await;
    let kids = shop.query("SELECT * FROM kid").await;
    wait_for_rows(&kids, async || shop.query("SELECT * FROM copy").await).await;
}
