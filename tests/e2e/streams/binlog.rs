//! Reading a binlog: its values, its schema changes, its gaps and its settings.

use snapsync_tests::harness::{Database, Engine, Node, Proxy, Signal, until};

use super::{ITEMS, Shop, becomes, export, kill, route_status};

/// Each column, and two awkward values for it.
const AWKWARD: [(&str, &str, &str); 31] = [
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
];

async fn reads_what_a_query_gives(engine: Engine) {
    let shop = Shop::open(engine, "--default-time-zone=+08:00 --sql-mode=").await;
    let columns: String =
        AWKWARD.iter().enumerate().map(|(at, (kind, ..))| format!(", c{at} {kind}")).collect();
    shop.run(&format!(
        "CREATE TABLE odd (id INT PRIMARY KEY{columns}); CREATE TABLE copy LIKE odd"
    ))
    .await;
    let url = shop.database.url();
    shop.configure(&format!(
        "{}[streams.shop.routes.copy]\ntable = 'shop.odd'\nkey = 'id'\ntarget = {{ sql = '{url}', table = 'copy' }}\n\
         [datasets.queried]\nkey = 'id'\nsource = {{ sql = '{url}', query = 'SELECT * FROM odd' }}",
        ITEMS.replace("shop.item", "shop.odd")
    ));
    let _stream = shop.stream().await;
    for route in ["items", "copy"] {
        route_status(&shop.env, route, |route| route["resyncs"] == 1).await;
    }

    let [first, second] = [AWKWARD.map(|column| column.1), AWKWARD.map(|column| column.2)]
        .map(|values| values.join(","));
    shop.run(&format!("SET NAMES utf8mb4; INSERT INTO odd VALUES (1, {first}), (2, {second})"))
        .await;
    shop.env.run("collector -c s.toml --once").await.ok();
    let status = route_status(&shop.env, "items", |route| route["delivered"] == 2).await;
    assert_eq!(status["resyncs"], 1, "the rows came from the binlog");
    assert_eq!(
        shop.env.run("export items").await.stdout,
        shop.env.run("export queried").await.stdout
    );

    // The way back into a table loses nothing either, but for the one value that is no value.
    route_status(&shop.env, "copy", |route| route["delivered"] == 1 && route["parked"] == 1).await;
    shop.run("UPDATE odd SET c20 = 'a' WHERE id = 2").await;
    route_status(&shop.env, "copy", |route| route["delivered"] == 2 && route["parked"] == 0).await;
    assert_eq!(shop.env.json("verify -c s.toml copy").await["checked"], 2);
}

#[tokio::test]
async fn s1_mariadb_values() {
    reads_what_a_query_gives(Engine::Mariadb).await;
}

#[tokio::test]
async fn s1_mysql_values() {
    reads_what_a_query_gives(Engine::Mysql).await;
}

async fn survives_schema_changes(engine: Engine) {
    let shop = Shop::open(engine, "").await;
    shop.stock(0..20).await;
    shop.configure(ITEMS);
    let mut stream = shop.stream().await;
    for (round, change) in [
        "ALTER TABLE item ADD note VARCHAR(9) DEFAULT 'new' AFTER id",
        // The types stay in their order, so only the names tell.
        "ALTER TABLE item MODIFY price INT AFTER note, MODIFY shop INT AFTER name",
        "ALTER TABLE item DROP note",
        "CREATE TABLE _item_gho LIKE item; INSERT INTO _item_gho SELECT * FROM item WHERE id > 5; \
         RENAME TABLE item TO _item_del, _item_gho TO item",
        "TRUNCATE item; INSERT INTO item (id, price) VALUES (99, 5)",
    ]
    .into_iter()
    .enumerate()
    {
        shop.is_mirrored().await;
        // It meets the change while it is behind, or after a restart.
        stream.signal(Signal::STOP);
        shop.run(&format!("UPDATE item SET price = price + 100; {change}; UPDATE item SET price = price + 7 WHERE id % 2")).await;
        if round % 2 == 1 {
            kill(&shop.env, stream).await;
            stream = shop.stream().await;
        }
        stream.signal(Signal::CONT);
    }
    shop.is_mirrored().await;
    shop.run("UPDATE item SET price = 6").await;
    shop.is_mirrored().await;
}

#[tokio::test]
async fn s3_mariadb_schema_changes() {
    survives_schema_changes(Engine::Mariadb).await;
}

#[tokio::test]
async fn s3_mysql_schema_changes() {
    survives_schema_changes(Engine::Mysql).await;
}

#[tokio::test]
async fn s4_a_purged_binlog_means_a_loud_resync() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.stock(0..20).await;
    shop.configure(ITEMS);
    let stream = shop.stream().await;
    shop.is_mirrored().await;
    kill(&shop.env, stream).await;
    shop.run("DELETE FROM item WHERE id < 5; FLUSH LOGS; UPDATE item SET price = 2").await;
    let purge = async || {
        shop.run("PURGE BINARY LOGS TO 'binlog.000002'").await;
        !shop.rows("SHOW BINARY LOGS").await.contains_key("binlog.000001")
    };
    until("the binlog is purged", purge).await;
    let stream = shop.stream().await;
    stream.says("it was purged").await;
    shop.is_mirrored().await;
}

#[tokio::test]
async fn s4_a_new_primary_is_followed_by_gtid() {
    let settings = "--gtid-mode=ON --enforce-gtid-consistency=ON";
    let (mut shop, replica) = tokio::join!(
        Shop::open(Engine::Mysql, settings),
        Database::with_binlog(Engine::Mysql, settings)
    );
    let port = shop.database.port;
    replica.run(&format!(
        "DROP DATABASE shop; RESET BINARY LOGS AND GTIDS; FLUSH LOGS; \
         CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'root', SOURCE_AUTO_POSITION = 1; \
         START REPLICA"
    )).await;
    shop.stock(0..20).await;
    let write = |url: String| {
        shop.env.write("s.toml", format!("[streams.shop]\nsource.mysql = '{url}'\n{ITEMS}"))
    };
    let proxy = Proxy::to(port).await;
    write(shop.database.url_at(proxy.port));
    let stream = shop.stream().await;
    shop.is_mirrored().await;
    route_status(&shop.env, "items", |route| route["resyncs"] == 1).await;

    proxy.cut();
    shop.run("DELETE FROM item WHERE id < 5").await;
    let executed = shop.rows("SELECT @@gtid_executed").await.pop_first().unwrap().0;
    replica
        .run(&format!(
            "DO WAIT_FOR_EXECUTED_GTID_SET('{executed}'); STOP REPLICA; UPDATE item SET price = 2"
        ))
        .await;
    write(replica.url());
    shop.database = replica;
    shop.is_mirrored().await;
    assert!(!stream.log().contains("resyncing"), "{}", stream.log());
}

#[tokio::test]
async fn s5_mysql_events_are_decoded_or_named() {
    let shop =
        Shop::open(Engine::Mysql, "--binlog-transaction-compression=ON --binlog-row-metadata=FULL")
            .await;
    shop.configure(ITEMS);
    let mut stream = shop.stream().await;
    route_status(&shop.env, "items", |route| route["resyncs"] == 1).await;
    shop.stock(0..3000).await;
    shop.run(
        "XA START 'a'; UPDATE item SET price = 9; XA END 'a'; XA PREPARE 'a'; XA ROLLBACK 'a'",
    )
    .await;
    shop.run("XA START 'b'; UPDATE item SET price = 2 WHERE id = 1; XA END 'b'; XA PREPARE 'b'; XA COMMIT 'b'").await;
    shop.is_mirrored().await;
    assert!(!stream.log().contains("resyncing"), "{}", stream.log());

    // One session's setting is made up for; the server's is named.
    for setting in ["binlog_format = STATEMENT", "binlog_row_image = MINIMAL"] {
        shop.run(&format!("SET {setting}; UPDATE item SET price = price + 1 WHERE id < 9")).await;
        shop.is_mirrored().await;
    }
    shop.run("SET GLOBAL binlog_row_image = MINIMAL").await;
    shop.run("UPDATE item SET price = 0 WHERE id = 1").await;
    stream.says("SET PERSIST binlog_row_image = 'FULL';").await;
    assert_eq!(stream.exit().await, Some(2));
    shop.run("SET GLOBAL binlog_row_image = FULL").await;
    let _stream = shop.stream().await;
    shop.is_mirrored().await;
}

#[tokio::test]
async fn s5_check_names_each_setting_and_grant() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.configure(ITEMS);
    let mut stream = shop.stream().await;
    route_status(&shop.env, "items", |route| route["resyncs"] == 1).await;
    shop.run("SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10").await;
    shop.stock(0..50).await;
    stream.says("SET GLOBAL log_bin_compress = 'OFF';").await;
    assert_eq!(stream.exit().await, Some(2));

    shop.run(
        "SET GLOBAL binlog_format = MIXED; CREATE USER canal@localhost IDENTIFIED BY 'hunter2'",
    )
    .await;
    let url = format!("mysql://canal:hunter2@127.0.0.1:{}", shop.database.port);
    shop.env.write("s.toml", format!("[streams.shop]\nsource.mysql = '{url}'\n{ITEMS}"));
    let said = shop.env.run("check -c s.toml").await.fails(2, "GRANT REPLICATION SLAVE").stderr;
    assert!(!said.contains("hunter2"), "{said}");
    for line in said.lines() {
        shop.run(line.rsplit_once(" run ").unwrap().1).await;
    }
    assert!(shop.env.run("check -c s.toml").await.ok().stdout.contains("the stream is ready"));
    let _stream = shop.stream().await;
    shop.is_mirrored().await;
}

#[tokio::test]
async fn up_serves_sharded_tables_in_whole_transactions() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.stock(0..2000).await;
    shop.run("CREATE TABLE item_0 LIKE item; CREATE TABLE item_1 LIKE item; CREATE TABLE old_item_1 LIKE item").await;
    shop.run("INSERT INTO item_0 SELECT * FROM item WHERE id % 2; INSERT INTO item_1 SELECT * FROM item WHERE id % 2 = 0").await;
    shop.configure(&ITEMS.replace("shop.item", "shop.item_*"));
    let mut up = shop.env.command("up -c s.toml --listen 127.0.0.1:0");
    up.env_remove("SNAPSYNC_REDIS");
    let node = Node::of(snapsync_tests::harness::Process::spawn(up)).await.ready().await;

    let write = async {
        shop.run("INSERT INTO old_item_1 VALUES (-1, 0, '', 0)").await;
        for _ in 0..30 {
            shop.run("BEGIN; UPDATE item_0 SET price = price + 1; UPDATE item_1 SET price = price + 1; COMMIT").await;
        }
    };
    let watch = until("the last price is served", async || {
        let Some((_, records)) = node.list("items", 10_000).await else { return false };
        assert!(
            records.len() == 2000
                && records.values().all(|record| record["price"] == records["0"]["price"])
        );
        records["0"]["price"] == 31
    });
    tokio::join!(write, watch);
    // It arrives in one table before it leaves the other.
    shop.run("INSERT INTO item_0 VALUES (0, 0, 'moved', 1); DO SLEEP(0.1); DELETE FROM item_1 WHERE id < 3").await;
    let both = shop.rows("SELECT * FROM item_0 UNION ALL SELECT * FROM item_1").await;
    becomes(&both, async || node.list("items", 10_000).await.unwrap_or_default().1).await;
}

#[tokio::test]
async fn a_route_owns_its_dataset_and_bounds_its_history() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.stock(0..50).await;
    shop.configure(&format!("{ITEMS}target.keep = {{ versions = 1000, time = '30d' }}"));
    let (env, _stream) = (&shop.env, shop.stream().await);
    shop.is_mirrored().await;
    env.write("one.jsonl", r#"{"id":1}"#);
    env.run("publish items one.jsonl --key id").await.fails(2, "the route shop.items");

    for (interference, left) in
        [("publish items one.jsonl --key id --force", 1), ("rollback items", 50)]
    {
        shop.run("UPDATE item SET price = price + 1").await;
        shop.is_mirrored().await;
        env.run(interference).await.ok();
        shop.run("UPDATE item SET name = CONCAT(name, '!')").await;
        route_status(env, "items", |route| {
            route["error"].as_str().is_some_and(|error| error.contains("paused"))
        })
        .await;
        assert_eq!(export(env, "items").await.len(), left);
        env.run("resume items").await.ok();
        shop.is_mirrored().await;
    }

    let newest =
        async || env.json("status").await["datasets"]["items"]["version"].as_u64().unwrap();
    let first = newest().await;
    let busy = "BEGIN NOT ATOMIC FOR i IN 1..200 DO UPDATE item SET price = price + 1 WHERE id = 1; DO SLEEP(0.002); END FOR; END";
    while newest().await < first + 800 {
        shop.run(busy).await;
    }
    shop.is_mirrored().await;
    let kept: usize = env.redis.ask("ZCARD snapsync:{items}:versions").await.unwrap();
    assert!((1..400).contains(&kept), "{kept} versions are kept");
}
