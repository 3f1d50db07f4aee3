//! Server settings that must not change what a stream delivers, or that `check` must name.

use mysql_async::prelude::Queryable;
use serde_json::json;
use snapsync_tests::harness::{DatabaseKind, free_port, wait_until};

use super::scenario::{FOLLOW_T, SMALL_TABLE};
use crate::streams::support::{CHECK, Shop, route_config, wait_for_backfill};

#[tokio::test]
async fn unusual_server_settings_are_overridden_or_named_by_check() {
    let mut shop = Shop::start_with(DatabaseKind::Mariadb, "--binlog-ignore-db=scratch").await;
    an_event_may_exceed_the_packet_limit(&mut shop).await;
    the_server_id_zero_counts_as_unset(&mut shop).await;
    an_old_temporal_format_is_refused(&mut shop).await;
    a_glob_is_compared_with_the_binlog_filter(&mut shop).await;
    a_replica_must_log_what_it_replicates(&mut shop).await;
    a_privilege_with_a_longer_name_is_not_enough(&mut shop).await;
    session_defaults_change_no_result(&mut shop).await;
}

async fn an_event_may_exceed_the_packet_limit(shop: &mut Shop) {
    let big_row = "CREATE TABLE big (n INT, data LONGBLOB); \
                   INSERT INTO big VALUES (1, REPEAT('x', 9000000))";
    let _stream = shop.follow(&format!("{SMALL_TABLE}; {big_row}"), FOLLOW_T).await;
    shop.execute("UPDATE big SET n = 2; UPDATE t SET val = 'new'").await;
    shop.wait_for_rows_of("SELECT * FROM t").await;
}

async fn the_server_id_zero_counts_as_unset(shop: &mut Shop) {
    shop.reset(SMALL_TABLE, FOLLOW_T).await;
    let source = format!("source = {{ mysql = '{}', server_id = 0 }}", shop.database.url());
    let route = route_config("out", &format!("{FOLLOW_T}\ntarget.dataset = 'out'"));
    shop.env.write("s.toml", format!("[streams.shop]\n{source}\n{route}"));
    let stream = shop.start_stream().await;
    wait_for_backfill(&shop.env, "out").await;
    shop.execute("UPDATE t SET val = 'new'").await;
    shop.wait_for_rows_of("SELECT * FROM t").await;
    assert_eq!(stream.log_count("the binlog has ended"), 0);
}

async fn an_old_temporal_format_is_refused(shop: &mut Shop) {
    for column_type in ["DATETIME", "TIME(3)", "TIMESTAMP"] {
        let create = format!(
            "SET GLOBAL mysql56_temporal_format = OFF; \
             CREATE TABLE t (id INT PRIMARY KEY, at {column_type}); \
             SET GLOBAL mysql56_temporal_format = ON"
        );
        shop.reset(&create, FOLLOW_T).await;
        shop.env.run(CHECK).await.fails(2, "old temporal format");
    }
    shop.execute("ALTER TABLE t FORCE").await;
    shop.env.run(CHECK).await.succeeds();
}

async fn a_glob_is_compared_with_the_binlog_filter(shop: &mut Shop) {
    shop.reset(SMALL_TABLE, "table = 's*.t'\nkey = 'id'").await;
    shop.env.run(CHECK).await.succeeds();
    shop.execute("CREATE DATABASE scratch; CREATE TABLE scratch.t LIKE t").await;
    shop.env.run(CHECK).await.fails(2, "the binlog leaves scratch out");
}

async fn a_replica_must_log_what_it_replicates(shop: &mut Shop) {
    shop.reset(SMALL_TABLE, FOLLOW_T).await;
    let warns = async || {
        let output = shop.env.run(CHECK).await.succeeds();
        (output.stdout + &output.stderr).contains("log_slave_updates")
    };
    assert!(!warns().await);

    // The server is a replica even while it cannot reach its primary.
    let port = free_port();
    shop.execute(&format!("CHANGE MASTER 'a' TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}"))
        .await;
    assert!(warns().await);

    // This user has only the documented grants, and so may not see the replica's status.
    shop.execute(
        "CREATE USER sync@localhost; GRANT SELECT ON shop.* TO sync@localhost; \
         GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO sync@localhost; \
         START SLAVE 'a' SQL_THREAD",
    )
    .await;
    let route = route_config("out", &format!("{FOLLOW_T}\ntarget.dataset = 'out'"));
    shop.configure_with_url(&shop.database.url().replace("root@", "sync@"), &route);
    assert!(warns().await);
    shop.execute("STOP SLAVE 'a'; RESET SLAVE 'a' ALL").await;
    assert!(!warns().await);
}

async fn a_privilege_with_a_longer_name_is_not_enough(shop: &mut Shop) {
    let grants = "CREATE USER operator@localhost; GRANT SELECT ON shop.* TO operator@localhost; \
        GRANT REPLICATION SLAVE ADMIN, REPLICATION CLIENT ON *.* TO operator@localhost";
    shop.reset(&format!("{SMALL_TABLE}; {grants}"), FOLLOW_T).await;
    let route = route_config("out", &format!("{FOLLOW_T}\ntarget.dataset = 'out'"));
    shop.configure_with_url(&shop.database.url().replace("root@", "operator@"), &route);
    shop.env.run(CHECK).await.fails(2, "lacks REPLICATION SLAVE");
}

/// Runs on MySQL, where `log_replica_updates` is on by default.
pub(super) async fn a_replica_that_logs_what_it_replicates_passes(shop: &mut Shop) {
    shop.reset(SMALL_TABLE, FOLLOW_T).await;
    let primary = format!("SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}", free_port());
    shop.execute(&format!("CHANGE REPLICATION SOURCE TO {primary}")).await;
    assert!(!shop.env.run(CHECK).await.succeeds().stdout.contains("_updates"));
}

/// Runs on MySQL, which alone can hide a generated primary key.
pub(super) async fn a_hidden_primary_key_is_refused(shop: &mut Shop) {
    let create = "SET sql_generate_invisible_primary_key = ON; \
                  CREATE TABLE t (id INT, val INT, UNIQUE (id))";
    shop.reset(create, FOLLOW_T).await;
    shop.env.run(CHECK).await.succeeds();
    shop.execute("SET GLOBAL show_gipk_in_create_table_and_information_schema = OFF").await;
    shop.env.run(CHECK).await.fails(2, "invisible primary key");
    shop.reset(SMALL_TABLE, FOLLOW_T).await;
    shop.env.run(CHECK).await.succeeds();
}

async fn session_defaults_change_no_result(shop: &mut Shop) {
    let create = "CREATE TABLE t (id CHAR(6) PRIMARY KEY, val INT); \
                  INSERT INTO t SELECT seq, seq FROM seq_1_to_300; INSERT INTO t VALUES ('', 0)";
    shop.reset(create, FOLLOW_T).await;
    // This session keeps the usual settings.
    let mut session = shop.database.connect().await.unwrap();
    let mut uncommitted = shop.database.connect().await.unwrap();
    uncommitted.query_drop("BEGIN; INSERT INTO t VALUES ('dirty', 999)").await.unwrap();
    shop.execute(
        "SET GLOBAL autocommit = 0, GLOBAL sql_select_limit = 100, GLOBAL completion_type = CHAIN, \
         GLOBAL tx_isolation = 'READ-UNCOMMITTED', \
         GLOBAL sql_mode = 'PAD_CHAR_TO_FULL_LENGTH,EMPTY_STRING_IS_NULL,ANSI_QUOTES'",
    )
    .await;
    let route = route_config("out", &format!("{FOLLOW_T}\ntarget.dataset = 'out'"));
    // The query relies on ANSI_QUOTES, which must stay in force.
    let source = format!("sql = '{}', query = 'SELECT \"id\", val FROM t'", shop.database.url());
    shop.configure(&format!("{route}[datasets.queried]\nkey = 'val'\nsource = {{ {source} }}"));
    shop.env.run("collector -c s.toml --once").await.succeeds();
    let queried = shop.records("queried").await;
    assert_eq!(queried.len(), 301);
    assert_eq!(queried[1], json!({ "id": "1", "val": 1 }));
    uncommitted.query_drop("ROLLBACK").await.unwrap();

    session.query_drop("DELETE FROM t WHERE id = ''").await.unwrap();
    let _stream = shop.start_stream().await;
    for (val, format) in [(1, "ROW"), (2, "STATEMENT"), (3, "ROW"), (4, "STATEMENT")] {
        let update = format!("SET binlog_format = {format}; UPDATE t SET val = {val}");
        session.query_drop(update).await.unwrap();
        wait_until("each row has the new value once", async || {
            let records = shop.records("out").await;
            records.len() == 300 && records.iter().all(|record| record["val"] == val)
        })
        .await;
    }
    session.query_drop("SET lock_wait_timeout = 60; ALTER TABLE t ADD extra INT").await.unwrap();
}
