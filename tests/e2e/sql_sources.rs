//! SQL queries as the sources of datasets.

use snapsync_tests::harness::{Certificates, CommandOutput, Database, DatabaseKind, TestEnv};

use crate::support::{COLLECT_ONCE, LAB};

/// Collects the dataset `t` once. `source` contains the keys of its `source` table.
async fn collect(env: &TestEnv, source: &str, extra_config: &str) -> CommandOutput {
    let config = format!("[datasets.t]\nkey = 'id'\nsource = {{ {source} }}\n{extra_config}");
    env.write("c.toml", config);
    env.run(COLLECT_ONCE).await
}

fn query_source(url: &str, query: &str) -> String {
    format!("sql = '{url}', query = \"{query}\"")
}

async fn exported_lines(env: &TestEnv) -> Vec<String> {
    env.run("export t").await.succeeds().stdout.lines().map(String::from).collect()
}

/// The queries of [`assert_failures_publish_nothing`] that differ between servers.
struct FailingQueries {
    /// Fails after it has returned some rows.
    fails_midway: &'static str,
    /// Takes a minute.
    slow: &'static str,
}

/// Runs queries that must fail. The database's table `t` must have the ids 1 and 2.
async fn assert_failures_publish_nothing(env: &TestEnv, url: &str, queries: FailingQueries) {
    let before = exported_lines(env).await;
    for (query, status, message) in [
        (queries.fails_midway, 1, "127.0.0.1"),
        ("SELECT * FROM nowhere", 1, "nowhere"),
        ("SELECT id FROM t WHERE id < 0", 3, "held"),
        ("SELECT 7 AS id FROM t", 2, "row 2: the key \"7\" is already used on row 1"),
        ("SELECT NULL AS id", 2, "row 1: the key field \"id\""),
        ("SELECT id, id FROM t", 2, "two columns are called \"id\""),
    ] {
        collect(env, &query_source(url, query), "").await.fails(status, message);
    }
    assert_ne!(collect(env, &query_source(url, "DELETE FROM t"), "").await.status, 0);

    let slow_source = query_source(url, queries.slow) + ", timeout = '300ms'";
    collect(env, &slow_source, "").await.fails(1, "timed out");

    let wrong_url = url.replace("root@", "root:hunter2@").replace("/shop", "/elsewhere");
    let output = collect(env, &query_source(&wrong_url, "SELECT 1"), "").await;
    assert!(!output.fails(1, "/elsewhere").stderr.contains("hunter2"));
    assert_eq!(exported_lines(env).await, before);
}

async fn assert_tls_needs_the_right_ca(env: &TestEnv, database: &Database) {
    let source = query_source(&database.url(), "SELECT id FROM t");
    let with_ca = |certificates: &Certificates| format!("{source}, ca = '{}'", certificates.ca);
    collect(env, &with_ca(&Certificates::new().await), "").await.fails(1, "certificate");
    collect(env, &with_ca(&database.certificates), "").await.succeeds();
    assert_eq!(exported_lines(env).await, [r#"{"id":1}"#, r#"{"id":2}"#]);
}

const MYSQL_TABLE: &str = r#"
    SET sql_mode = '', NAMES utf8mb4;
    CREATE TABLE t (
        id INT PRIMARY KEY, big BIGINT UNSIGNED, price DECIMAL(40,2), code INT(5) ZEROFILL, f FLOAT,
        bits BIT(10), y YEAR, day DATE, local DATETIME(3), at TIMESTAMP NULL, span TIME(1),
        size ENUM('s','m'), tags SET('a','b'), doc JSON, raw BINARY(3), name VARCHAR(9) CHARSET gbk
    );
    INSERT INTO t VALUES (
        1, 18446744073709551615, 12345678901234567890.10, 7, 1.2345678, b'1000000001', 2026,
        '0000-00-00', '2026-01-31 12:00:00.25', '2026-01-31 12:00:00', '-838:59:58.5', 'm', 'a,b',
        '{"a": [1, "x y"]}', 'a', '北京\n"'
    );
    INSERT INTO t (id) VALUES (2)"#;

const MYSQL_RECORD: &str = concat!(
    r#"{"id":1,"big":18446744073709551615,"price":12345678901234567890.10,"code":7,"f":1.2345678,"#,
    r#""bits":513,"y":2026,"day":"0000-00-00","local":"2026-01-31T12:00:00.250","#,
    r#""at":"2026-01-31T04:00:00Z","span":"-838:59:58.5","size":"m","tags":"a,b","#,
    r#""doc":{"a":[1,"x y"]},"raw":"YQAA","name":"北京\n\""}"#
);

async fn check_mysql_source(engine: DatabaseKind, extra_config: &str) {
    let (env, database) =
        tokio::join!(TestEnv::start(LAB), Database::start(engine, "--default-time-zone=+08:00"));
    let url = database.url();
    database.execute(MYSQL_TABLE).await;

    collect(&env, &query_source(&url, "SELECT * FROM t"), extra_config).await.succeeds();
    let records = exported_lines(&env).await;
    assert_eq!(records[0], MYSQL_RECORD);
    assert_eq!(records[1].matches(":null").count(), 15);

    let queries = FailingQueries {
        fails_midway: "SELECT id, REPEAT('x', 900000) AS s, \
                       (SELECT 1 FROM t u WHERE u.id <= t.id) AS x FROM t",
        slow: "SELECT 1 AS id, SLEEP(60) AS s",
    };
    assert_failures_publish_nothing(&env, &url, queries).await;
    assert_tls_needs_the_right_ca(&env, &database).await;
}

#[tokio::test]
async fn mariadb_values_are_exact_and_failed_queries_publish_nothing() {
    check_mysql_source(DatabaseKind::Mariadb, "types.doc = 'json'").await;
}

#[tokio::test]
async fn mysql_values_are_exact_and_failed_queries_publish_nothing() {
    check_mysql_source(DatabaseKind::Mysql, "").await;
}

const POSTGRES_TABLE: &str = r#"
    CREATE TABLE t (
        id int, big bigint, price numeric, ok bool, day date, at timestamptz, doc json,
        tags text[], raw bytea, result text
    );
    INSERT INTO t VALUES (
        1, 9223372036854775807, 12345678901234567890.10, true, '2026-01-31',
        '2026-01-31 12:00:00.25', E'{"b": 1.50,\n"a": 2}', '{x,"y z"}', 'a', E'北京\n'
    );
    INSERT INTO t (id) VALUES (2)"#;

const POSTGRES_RECORD: &str = concat!(
    r#"{"id":1,"big":9223372036854775807,"price":12345678901234567890.10,"ok":true,"#,
    r#""day":"2026-01-31","at":"2026-01-31T04:00:00.25+00:00","doc":{"b":1.50,"a":2},"#,
    r#""tags":["x","y z"],"raw":"\\x61","result":"北京\n"}"#
);

#[tokio::test]
async fn postgres_values_are_exact_and_failed_queries_publish_nothing() {
    let (env, database) = tokio::join!(
        TestEnv::start(LAB),
        Database::start(DatabaseKind::Postgres, "-c TimeZone=Asia/Shanghai")
    );
    let url = database.url();
    database.execute(POSTGRES_TABLE).await;

    for query in ["SELECT * FROM t;", "SELECT * FROM t -- all"] {
        collect(&env, &query_source(&url, query), "").await.succeeds();
    }
    assert_eq!(exported_lines(&env).await[0], POSTGRES_RECORD);

    let queries = FailingQueries {
        fails_midway: "SELECT id, 1 / (50000 - id) AS x FROM generate_series(1, 60000) id",
        slow: "SELECT 1 AS id, pg_sleep(60)::text AS s",
    };
    assert_failures_publish_nothing(&env, &url, queries).await;
    assert_tls_needs_the_right_ca(&env, &database).await;
}

#[tokio::test]
async fn sqlite_values_keep_their_types_and_a_missing_file_or_an_endless_query_fails() {
    let env = TestEnv::start(LAB).await;
    let source = |query: &str| query_source("sqlite://shop.db", query) + ", timeout = '5s'";
    collect(&env, &source("SELECT 1"), "").await.fails(1, "shop.db");

    env.write("shop.db", "");
    let row = "SELECT 9007199254740993 AS id, 0.1 AS r, x'61' AS raw, NULL AS n, 1 AS ok, \
               '[1, 2]' AS doc";
    collect(&env, &source(row), "types = { ok = 'boolean', doc = 'json' }").await.succeeds();
    let expected = r#"{"id":9007199254740993,"r":0.1,"raw":"YQ==","n":null,"ok":true,"doc":[1,2]}"#;
    assert_eq!(exported_lines(&env).await, [expected]);

    collect(&env, &source("SELECT * FROM nowhere"), "").await.fails(1, "no such table");
    let endless =
        "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n) SELECT * FROM n";
    collect(&env, &source(endless), "limits.dataset = '1MB'").await.fails(2, "`limits.dataset`");
}
