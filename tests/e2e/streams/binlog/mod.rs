//! Reading a binlog: its values, its schema changes, its gaps and its settings.
//!
//! - `text`: character sets, labels and addresses.
//! - `statements`: changes that the binlog has no rows for.
//! - `settings`: unusual server settings.
//! - `tables`: which tables a route follows, and how it finds rows by key.
//! - `scenario`: the helpers that these files share.

mod scenario;
mod settings;
mod statements;
mod tables;
mod text;

use snapsync_tests::harness::{Database, DatabaseKind, Proxy, Signal, wait_until};

use super::support::{
    ITEMS_ROUTE, Shop, kill_stream, route_config, wait_for_backfill, wait_for_route,
    wait_until_route_is_idle,
};

/// Column types, each with two values that are easy to decode wrongly.
const EDGE_CASES: [(&str, &str, &str); 43] = [
    ("TINYINT UNSIGNED", "255", "0"),
    ("TINYINT(1)", "-128", "1"),
    ("SMALLINT UNSIGNED", "65535", "NULL"),
    ("MEDIUMINT", "-8388608", "-1"),
    ("MEDIUMINT UNSIGNED", "16777215", "8388608"),
    ("INT UNSIGNED", "4294967295", "1"),
    ("BIGINT UNSIGNED", "18446744073709551615", "0"),
    ("BIGINT", "-9223372036854775808", "7"),
    ("DECIMAL(65,30)", "-12345678901234567890123456789012345.000000000000000000000000000001", "0"),
    ("DECIMAL(10,2)", "1000000.50", "-0.05"),
    ("FLOAT", "0.1", "-3.4e38"),
    ("DOUBLE", "1e-300", "123456789.125"),
    ("YEAR", "0", "2155"),
    ("DATE", "'0000-00-00'", "'2026-00-09'"),
    ("DATETIME", "'0000-00-00 00:00:00'", "'9999-12-31 23:59:59'"),
    ("DATETIME(3)", "'2026-01-02 03:04:05.060'", "'1000-01-01 00:00:00'"),
    ("TIMESTAMP(6) NULL", "'2026-01-01 07:00:00.000001'", "'0000-00-00 00:00:00'"),
    ("TIME(1)", "'-00:00:00.5'", "'-838:59:58.9'"),
    ("TIME(4)", "'-12:34:56.7891'", "'100:00:00'"),
    ("TIME", "'-00:00:01'", "'838:59:59'"),
    ("ENUM('a','it''s','x,y')", "'it''s'", "'no member'"),
    ("SET('a','b','c','d','e','f','g','h','i')", "'a,i'", "''"),
    ("BIT(1)", "b'1'", "b'0'"),
    ("BIT(64)", "18446744073709551615", "256"),
    (
        "JSON",
        r#"'{"b": [1.5, true, null, "é\\n"], "a": {"big": 18446744073709551615, "n": -1}}'"#,
        "'\"text\"'",
    ),
    ("BINARY(4)", "x'ff00'", "''"),
    ("BLOB", "x'00fffe'", "''"),
    ("CHAR(100) CHARSET utf8mb4", "'😀 '", "''"),
    ("VARCHAR(20) CHARSET gbk", "'价格表'", "'a\"b'"),
    ("TEXT CHARSET latin1", "'€ ÿ'", "''"),
    ("POINT", "POINT(1, 2)", "NULL"),
    ("GEOMETRY", "ST_GeomFromText('POLYGON((0 0,1 0,1 1,0 0))')", "NULL"),
    ("SMALLINT", "-32768", "32767"),
    ("INT(5) ZEROFILL", "7", "4294967295"),
    ("DECIMAL(6,2) ZEROFILL", "1.5", "0"),
    ("FLOAT(7,2)", "12345.67", "-0.01"),
    ("DOUBLE(10,3)", "1.005", "0"),
    ("VARBINARY(300)", "x'00ff00'", "''"),
    ("TINYBLOB", "x'00'", "''"),
    ("MEDIUMBLOB", "x'ff'", "''"),
    ("LONGBLOB", "REPEAT(x'fe', 70000)", "''"),
    ("TINYTEXT", "'a '", "''"),
    ("LONGTEXT", "REPEAT('é', 70000)", "''"),
];

async fn check_values(engine: DatabaseKind) -> Shop {
    let shop = Shop::start_with(engine, "--default-time-zone=+08:00 --sql-mode=").await;
    let env = &shop.env;
    let url = shop.database.url();
    let mut columns = String::from("id INT PRIMARY KEY");
    for (index, (column_type, ..)) in EDGE_CASES.iter().enumerate() {
        columns += &format!(", c{index} {column_type}");
    }
    shop.execute(&format!("CREATE TABLE odd ({columns}); CREATE TABLE copy LIKE odd")).await;

    let dataset_route = ITEMS_ROUTE.replace("shop.item", "shop.odd");
    let table_route = route_config(
        "copy",
        &format!("table = 'shop.odd'\nkey = 'id'\ntarget = {{ sql = '{url}', table = 'copy' }}"),
    );
    let queried_dataset = format!(
        "[datasets.queried]\nkey = 'id'\nsource = {{ sql = '{url}', query = 'SELECT * FROM odd' }}"
    );
    shop.configure(&format!("{dataset_route}{table_route}{queried_dataset}"));
    let _stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;
    wait_for_backfill(env, "copy").await;

    let first = EDGE_CASES.map(|(_, value, _)| value).join(",");
    let second = EDGE_CASES.map(|(_, _, value)| value).join(",");
    shop.execute(&format!("SET NAMES utf8mb4; INSERT INTO odd VALUES (1, {first}), (2, {second})"))
        .await;
    env.run("collector -c s.toml --once").await.succeeds();
    let status = wait_for_route(env, "items", |route| route["delivered"] == 2).await;
    assert_eq!(status["resyncs"], 1, "the rows came from the binlog");
    assert_eq!(env.run("export items").await.stdout, env.run("export queried").await.stdout);

    // Writing the values to a table loses nothing either. Only the invalid ENUM value is refused.
    wait_for_route(env, "copy", |route| route["delivered"] == 1 && route["parked"] == 1).await;
    shop.execute("UPDATE odd SET c20 = 'a' WHERE id = 2").await;
    wait_for_route(env, "copy", |route| route["delivered"] == 2 && route["parked"] == 0).await;
    assert_eq!(env.json("verify -c s.toml copy").await["checked"], 2);
    shop
}

#[tokio::test]
async fn mariadb_binlog_values_equal_queried_values() {
    let mut shop = check_values(DatabaseKind::Mariadb).await;
    text::every_character_set_is_decoded(&mut shop).await;
    text::labels_keep_all_their_characters(&mut shop).await;
    text::a_label_that_no_row_has_causes_no_resync(&mut shop).await;
    text::mariadb_types_are_decoded(&mut shop).await;
}

#[tokio::test]
async fn mysql_binlog_values_equal_queried_values() {
    let mut shop = check_values(DatabaseKind::Mysql).await;
    text::every_character_set_is_decoded(&mut shop).await;
    text::labels_keep_all_their_characters(&mut shop).await;
    text::values_inside_mysql_json_are_decoded(&mut shop).await;
    tables::long_decimal_keys_are_exact(&mut shop).await;
    settings::a_hidden_primary_key_is_refused(&mut shop).await;
    settings::a_replica_that_logs_what_it_replicates_passes(&mut shop).await;
}

const SCHEMA_CHANGES: [&str; 5] = [
    "ALTER TABLE item ADD note VARCHAR(9) DEFAULT 'new' AFTER id",
    // The order of the types stays the same, so only the names reveal this change.
    "ALTER TABLE item MODIFY price INT AFTER note, MODIFY shop INT AFTER name",
    "ALTER TABLE item DROP note",
    // This is how gh-ost replaces a table.
    "CREATE TABLE _item_gho LIKE item; INSERT INTO _item_gho SELECT * FROM item WHERE id > 5; \
     RENAME TABLE item TO _item_del, _item_gho TO item",
    "TRUNCATE item; INSERT INTO item (id, price) VALUES (99, 5)",
];

async fn check_schema_changes(engine: DatabaseKind) {
    let shop = Shop::start_with(engine, "").await;
    shop.insert_items(0..20).await;
    shop.configure(ITEMS_ROUTE);
    let mut stream = shop.start_stream().await;
    shop.wait_until_synced().await;

    for (round, schema_change) in SCHEMA_CHANGES.into_iter().enumerate() {
        // The stream reads the change while it is behind, or after a restart.
        stream.signal(Signal::STOP);
        shop.execute("UPDATE item SET price = price + 100").await;
        shop.execute(schema_change).await;
        shop.execute("UPDATE item SET price = price + 7 WHERE id % 2").await;
        if round % 2 == 0 {
            stream.signal(Signal::CONT);
        } else {
            kill_stream(&shop.env, stream).await;
            stream = shop.start_stream().await;
        }
        shop.wait_until_synced().await;
    }
    shop.execute("UPDATE item SET price = 6").await;
    shop.wait_until_synced().await;
}

#[tokio::test]
async fn a_stream_follows_mariadb_schema_changes() {
    check_schema_changes(DatabaseKind::Mariadb).await;
}

#[tokio::test]
async fn a_stream_follows_mysql_schema_changes() {
    check_schema_changes(DatabaseKind::Mysql).await;
}

#[tokio::test]
async fn a_purged_binlog_causes_a_resync_and_a_warning() {
    let shop = Shop::start().await;
    shop.insert_items(0..20).await;
    shop.configure(ITEMS_ROUTE);
    let stream = shop.start_stream().await;
    shop.wait_until_synced().await;
    // Otherwise the next process would resync because the backfill was interrupted.
    wait_for_backfill(&shop.env, "items").await;
    kill_stream(&shop.env, stream).await;

    shop.execute("DELETE FROM item WHERE id < 5; FLUSH LOGS; UPDATE item SET price = 2").await;
    // The server keeps a file for as long as it is in use, and reports no error.
    wait_until("the binlog is purged", async || {
        shop.execute("PURGE BINARY LOGS TO 'binlog.000002'").await;
        !shop.query("SHOW BINARY LOGS").await.contains_key("binlog.000001")
    })
    .await;

    let stream = shop.start_stream().await;
    stream.wait_for_log("it was purged").await;
    shop.wait_until_synced().await;
}

#[tokio::test]
async fn a_stream_continues_on_a_new_primary_by_gtid_without_a_resync() {
    let server_args = "--gtid-mode=ON --enforce-gtid-consistency=ON";
    let (mut shop, replica) = tokio::join!(
        Shop::start_with(DatabaseKind::Mysql, server_args),
        Database::with_change_log(DatabaseKind::Mysql, server_args)
    );
    let primary_port = shop.database.port;
    let replicate = format!(
        "DROP DATABASE shop; RESET BINARY LOGS AND GTIDS; FLUSH LOGS; \
         CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {primary_port}, \
         SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1; \
         START REPLICA"
    );
    replica.execute(&replicate).await;
    shop.insert_items(0..20).await;
    let proxy = Proxy::start(primary_port).await;
    shop.configure_with_url(&shop.database.url_at(proxy.port), ITEMS_ROUTE);
    let stream = shop.start_stream().await;
    shop.wait_until_synced().await;
    wait_for_backfill(&shop.env, "items").await;

    // The stream misses one change on the old primary, and one on the new primary.
    proxy.disconnect();
    shop.execute("DELETE FROM item WHERE id < 5").await;
    let (gtids, _) = shop.query("SELECT @@gtid_executed").await.pop_first().unwrap();
    replica.execute(&format!("DO WAIT_FOR_EXECUTED_GTID_SET('{gtids}'); STOP REPLICA")).await;
    replica.execute("UPDATE item SET price = 2").await;

    shop.configure_with_url(&replica.url(), ITEMS_ROUTE);
    shop.database = replica;
    shop.wait_until_synced().await;
    assert_eq!(stream.log_count("resyncing"), 0);
}

#[tokio::test]
async fn compressed_and_xa_transactions_are_decoded_and_incomplete_events_are_never_skipped() {
    let server_args = "--binlog-transaction-compression=ON --binlog-row-metadata=FULL";
    let shop = Shop::start_with(DatabaseKind::Mysql, server_args).await;
    shop.configure(ITEMS_ROUTE);
    let mut stream = shop.start_stream().await;
    wait_for_backfill(&shop.env, "items").await;

    shop.insert_items(0..3000).await;
    for (id, statement, end) in [
        ("a", "UPDATE item SET price = 9", "ROLLBACK"),
        ("b", "UPDATE item SET price = 2 WHERE id = 1", "COMMIT"),
    ] {
        let prepare = format!("XA START '{id}'; {statement}; XA END '{id}'; XA PREPARE '{id}'");
        shop.execute(&format!("{prepare}; XA {end} '{id}'")).await;
    }
    shop.wait_until_synced().await;
    assert_eq!(stream.log_count("resyncing"), 0);

    // A resync makes up for the wrong setting of one session.
    for setting in ["binlog_format = STATEMENT", "binlog_row_image = MINIMAL"] {
        shop.execute(&format!("SET {setting}; UPDATE item SET price = price + 1 WHERE id < 9"))
            .await;
        shop.wait_until_synced().await;
    }
    wait_until_route_is_idle(&shop.env, "items").await;

    // A wrong setting of the whole server stops the stream, which says how to fix it.
    shop.execute("SET GLOBAL binlog_row_image = MINIMAL").await;
    shop.execute("UPDATE item SET price = 0 WHERE id = 1").await;
    stream.wait_for_log("SET PERSIST binlog_row_image = 'FULL';").await;
    assert_eq!(stream.wait_for_exit().await, Some(2));

    shop.execute("SET GLOBAL binlog_row_image = FULL").await;
    let _stream = shop.start_stream().await;
    shop.wait_until_synced().await;
}

#[tokio::test]
async fn rows_that_a_savepoint_undoes_or_an_alter_drops_do_not_stay_in_the_target() {
    let shop = Shop::start().await;
    shop.execute("CREATE TABLE log (id INT) ENGINE MyISAM").await;
    shop.insert_items(0..8).await;
    shop.configure(ITEMS_ROUTE);
    let _stream = shop.start_stream().await;
    shop.wait_until_synced().await;

    // The write to the MyISAM table makes the server log the row that is rolled back.
    shop.execute(
        "BEGIN; INSERT INTO item (id) VALUES (8); \
         SAVEPOINT s; INSERT INTO item (id) VALUES (9); INSERT INTO log VALUES (1); ROLLBACK TO s; \
         COMMIT",
    )
    .await;
    shop.wait_until_synced().await;

    shop.execute("ALTER IGNORE TABLE item ADD UNIQUE (shop)").await;
    shop.wait_until_synced().await;
    assert_eq!(shop.items().await.len(), 5);
}
