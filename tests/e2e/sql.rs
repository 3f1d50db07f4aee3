//! Databases as sources.

use snapsync_tests::harness::{Certificates, Database, Engine, Run, TestEnv};

use crate::LAB;

/// Collects the dataset `t` once, with `source` as the inside of its table.
async fn collect(env: &TestEnv, source: &str, rest: &str) -> Run {
    env.write("c.toml", format!("[datasets.t]\nkey = 'id'\nsource = {{ {source} }}\n{rest}"));
    env.run("collector -c c.toml --once").await
}

async fn exported(env: &TestEnv) -> Vec<String> {
    env.run("export t").await.ok().stdout.lines().map(String::from).collect()
}

/// What every server must get right. Its table `t` has the ids 1 and 2, and `dies` fails midway.
async fn meets_every_fault(env: &TestEnv, database: &Database, dies: &str) {
    let (url, before) = (database.url(), exported(env).await);
    let query = |query: &str| format!("sql = '{url}', query = \"{query}\"");
    for (query_text, status, message) in [
        (dies, 1, "127.0.0.1"),
        ("SELECT * FROM nowhere", 1, "nowhere"),
        ("SELECT id FROM t WHERE id < 0", 3, "held"),
        ("SELECT 7 AS id FROM t", 2, "row 2: the key \"7\" is already used on row 1"),
        ("SELECT NULL AS id", 2, "row 1: the key field \"id\""),
        ("SELECT id, id FROM t", 2, "two columns are called \"id\""),
    ] {
        collect(env, &query(query_text), "").await.fails(status, message);
    }
    assert_ne!(collect(env, &query("DELETE FROM t"), "").await.status, 0);
    let slow = if url.starts_with("postgres") { "pg_sleep(60)::text" } else { "SLEEP(60)" };
    collect(env, &(query(&format!("SELECT 1 AS id, {slow} AS s")) + ", timeout = '300ms'"), "")
        .await
        .fails(1, "timed out");
    let stranger =
        query("SELECT 1").replace("root@", "root:hunter2@").replace("/shop", "/elsewhere");
    assert!(!collect(env, &stranger, "").await.fails(1, "/elsewhere").stderr.contains("hunter2"));
    assert_eq!(exported(env).await, before);

    let over_tls = |ca: &str| query("SELECT id FROM t") + &format!(", ca = '{ca}'");
    collect(env, &over_tls(&Certificates::new().await.ca), "").await.fails(1, "certificate");
    collect(env, &over_tls(&database.certificates.ca), "").await.ok();
    assert_eq!(exported(env).await, [r#"{"id":1}"#, r#"{"id":2}"#]);
}

async fn mysql_family(engine: Engine, types: &str) {
    let (env, database) =
        tokio::join!(TestEnv::start(LAB), Database::start(engine, "--default-time-zone=+08:00"));
    database
        .run(
            r#"SET sql_mode = '', NAMES utf8mb4;
            CREATE TABLE t (id INT PRIMARY KEY, big BIGINT UNSIGNED, price DECIMAL(40,2), code INT(5) ZEROFILL, f FLOAT,
                bits BIT(10), y YEAR, day DATE, local DATETIME(3), at TIMESTAMP NULL, span TIME(1),
                size ENUM('s','m'), tags SET('a','b'), doc JSON, raw BINARY(3), name VARCHAR(9) CHARSET gbk);
            INSERT INTO t VALUES (1, 18446744073709551615, 12345678901234567890.10, 7, 1.2345678, b'1000000001', 2026,
                '0000-00-00', '2026-01-31 12:00:00.25', '2026-01-31 12:00:00', '-838:59:58.5', 'm', 'a,b',
                '{"a": [1, "x y"]}', 'a', '北京\n"');
            INSERT INTO t (id) VALUES (2)"#,
        )
        .await;
    collect(&env, &format!("sql = '{}', query = 'SELECT * FROM t'", database.url()), types)
        .await
        .ok();
    let rows = exported(&env).await;
    assert_eq!(
        rows[0],
        concat!(
            r#"{"id":1,"big":18446744073709551615,"price":12345678901234567890.10,"code":7,"f":1.2345678,"#,
            r#""bits":513,"y":2026,"day":"0000-00-00","local":"2026-01-31T12:00:00.250","#,
            r#""at":"2026-01-31T04:00:00Z","span":"-838:59:58.5","size":"m","tags":"a,b","#,
            r#""doc":{"a":[1,"x y"]},"raw":"YQAA","name":"北京\n\""}"#
        )
    );
    assert_eq!(rows[1].matches(":null").count(), 15);
    let dies =
        "SELECT id, REPEAT('x', 900000) AS s, (SELECT 1 FROM t u WHERE u.id <= t.id) AS x FROM t";
    meets_every_fault(&env, &database, dies).await;
}

#[tokio::test]
async fn mariadb_values_survive_and_its_faults_publish_nothing() {
    mysql_family(Engine::Mariadb, "types.doc = 'json'").await;
}

#[tokio::test]
async fn mysql_values_survive_and_its_faults_publish_nothing() {
    mysql_family(Engine::Mysql, "").await;
}

#[tokio::test]
async fn postgres_values_survive_and_its_faults_publish_nothing() {
    let (env, database) = tokio::join!(
        TestEnv::start(LAB),
        Database::start(Engine::Postgres, "-c TimeZone=Asia/Shanghai")
    );
    database
        .run(
            "CREATE TABLE t (id int, big bigint, price numeric, ok bool, day date, at timestamptz, doc json, tags text[], raw bytea, result text);
            INSERT INTO t VALUES (1, 9223372036854775807, 12345678901234567890.10, true, '2026-01-31', '2026-01-31 12:00:00.25',
                E'{\"b\": 1.50,\\n\"a\": 2}', '{x,\"y z\"}', 'a', E'北京\\n');
            INSERT INTO t (id) VALUES (2)",
        )
        .await;
    for query in ["SELECT * FROM t;", "SELECT * FROM t -- all"] {
        collect(&env, &format!("sql = '{}', query = '{query}'", database.url()), "").await.ok();
    }
    assert_eq!(
        exported(&env).await[0],
        concat!(
            r#"{"id":1,"big":9223372036854775807,"price":12345678901234567890.10,"ok":true,"day":"2026-01-31","#,
            r#""at":"2026-01-31T04:00:00.25+00:00","doc":{"b":1.50,"a":2},"tags":["x","y z"],"raw":"\\x61","result":"北京\n"}"#
        )
    );
    meets_every_fault(
        &env,
        &database,
        "SELECT id, 1 / (50000 - id) AS x FROM generate_series(1, 60000) id",
    )
    .await;
}

#[tokio::test]
async fn sqlite_is_read_with_types_and_never_created_or_left_running() {
    let env = TestEnv::start(LAB).await;
    let source =
        |query: &str| format!("sql = 'sqlite://shop.db', timeout = '5s', query = \"{query}\"");
    collect(&env, &source("SELECT 1"), "").await.fails(1, "shop.db");
    env.write("shop.db", "");
    let row = "SELECT 9007199254740993 AS id, 0.1 AS r, x'61' AS raw, NULL AS n, 1 AS ok, '[1, 2]' AS doc";
    collect(&env, &source(row), "types = { ok = 'boolean', doc = 'json' }").await.ok();
    assert_eq!(
        exported(&env).await,
        [r#"{"id":9007199254740993,"r":0.1,"raw":"YQ==","n":null,"ok":true,"doc":[1,2]}"#]
    );
    collect(&env, &source("SELECT * FROM nowhere"), "").await.fails(1, "no such table");
    let endless =
        "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n) SELECT * FROM n";
    collect(&env, &source(endless), "limits.dataset = '1MB'").await.fails(2, "`limits.dataset`");
}
