//! SQL queries as the sources of datasets.

use snapsync_tests::harness::{
    Certificates, CommandOutput, Database, DatabaseKind, PgBouncer, TestEnv,
};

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
    assert_bits_survive_expressions(&env, &database).await;
    assert_no_value_is_cut_short(&env, &database).await;
}

async fn assert_bits_survive_expressions(env: &TestEnv, database: &Database) {
    database
        .execute(
            "CREATE TABLE b (id INT PRIMARY KEY, mask BIT(8), wide BIT(64)); \
             INSERT INTO b VALUES (1, 49, 18446744073709551615), (2, 1, 1), (3, 200, NULL); \
             CREATE VIEW v AS SELECT id, IFNULL(mask, mask) AS mask, wide FROM b",
        )
        .await;
    let expected = [
        r#"{"id":1,"mask":49,"wide":18446744073709551615}"#,
        r#"{"id":2,"mask":1,"wide":1}"#,
        r#"{"id":3,"mask":200,"wide":null}"#,
    ];
    for query in [
        "SELECT * FROM b; -- all",
        "SELECT * FROM b UNION SELECT * FROM b;",
        "SELECT * FROM b UNION SELECT * FROM b; -- all; once",
        "SELECT * FROM b UNION SELECT * FROM b WHERE 'a' = 'b; -- c'",
        "SELECT * FROM b WHERE id = 1 UNION ALL SELECT * FROM b WHERE id > 1 -- all",
        "SELECT id, IFNULL(mask, mask) AS mask, COALESCE(wide, wide) AS wide FROM b",
        "SELECT id, MAX(mask) AS mask, IF(id, MAX(wide), NULL) AS wide FROM b GROUP BY id",
        "SELECT id, (SELECT mask FROM b c WHERE c.id = b.id) AS mask, wide FROM b",
        "SELECT * FROM v",
    ] {
        collect(env, &query_source(&database.url(), query), "").await.succeeds();
        assert_eq!(exported_lines(env).await, expected, "{query}");
    }
    database.execute("CREATE PROCEDURE p() SELECT id, IFNULL(mask, mask) AS m FROM b").await;
    collect(env, &query_source(&database.url(), "CALL p()"), "").await.fails(2, "\"m\"");
}

async fn assert_no_value_is_cut_short(env: &TestEnv, database: &Database) {
    let url = database.url();
    database.execute("SET GLOBAL group_concat_max_len = 1024").await;
    let query = "SELECT b.id, GROUP_CONCAT(REPEAT('x', 999)) AS tags FROM b, b c GROUP BY b.id";
    collect(env, &query_source(&url, query), "").await.succeeds();
    assert_eq!(exported_lines(env).await[0].matches('x').count(), 3 * 999);

    // The server answers with NULL, and only warns.
    let query = "SELECT id, REPEAT('x', 100000000) AS s FROM b";
    collect(env, &query_source(&url, query), "").await.fails(2, "max_allowed_packet");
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
    assert_a_pooled_connection_stays_as_it_was(&env, &database).await;
    assert_a_comment_may_follow_the_last_semicolon(&env, &database).await;
}

async fn assert_a_pooled_connection_stays_as_it_was(env: &TestEnv, database: &Database) {
    let pooler = PgBouncer::start(database).await;
    let url = database.url_at(pooler.port);
    // The driver would look up this type with a prepared statement of its own.
    database.execute("CREATE TYPE size AS ENUM ('s'); CREATE TABLE other (n int)").await;
    for _ in 0..2 {
        collect(env, &query_source(&url, "SELECT id, 's'::size FROM t"), "").await.succeeds();
        let other_client = "INSERT INTO other VALUES (1); DO $$ BEGIN \
            ASSERT current_setting('TimeZone') = 'Asia/Shanghai'; \
            ASSERT current_setting('statement_timeout') = '0'; \
            ASSERT NOT EXISTS (SELECT FROM pg_prepared_statements); END $$";
        database.execute_at(&url, other_client).await.unwrap();
    }
}

async fn assert_a_comment_may_follow_the_last_semicolon(env: &TestEnv, database: &Database) {
    let url = database.url();
    for ending in ["; -- note", ";", "; /* a; */ ;"] {
        let query = format!("SELECT id, '; -- kept' AS val FROM t{ending}");
        collect(env, &query_source(&url, &query), "").await.succeeds();
        assert_eq!(exported_lines(env).await[0], r#"{"id":1,"val":"; -- kept"}"#);
    }
    let two_statements = "SELECT 1 AS id) a; COMMIT; DELETE FROM t; SELECT * FROM (SELECT 1";
    collect(env, &query_source(&url, two_statements), "").await.fails(1, "127.0.0.1");
    database.execute("DO $$ BEGIN ASSERT EXISTS (SELECT FROM t); END $$").await;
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
