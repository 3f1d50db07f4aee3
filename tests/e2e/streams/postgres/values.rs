//! A streamed row is the JSON that a query source gives for it.

use snapsync_tests::harness::{Database, DatabaseKind, wait_until};

use super::{start_shop, value_of, wait_for_mirror};
use crate::streams::support::{
    CHECK, export, mirror_route, route_config, wait_for_backfill, wait_for_dataset, wait_for_route,
};

/// Each type with some of its values. The stream converts these by itself.
const CONVERTED: &[(&str, &[&str])] = &[
    ("bool", &["t", "f"]),
    ("int2", &["-32768"]),
    ("int4", &["2147483647"]),
    ("int8", &["-9223372036854775808"]),
    ("float4", &["0.1", "NaN", "-Infinity", "1e30"]),
    ("float8", &["0.30000000000000004", "-0", "5e-324", "Infinity"]),
    ("numeric", &["123456789012345678901234567890.1230", "NaN", "-Infinity"]),
    ("numeric(6,2)", &["1.5"]),
    ("money", &["-1234.5"]),
    ("text", &["", "NULL", "a \"b\" \\ {c,d}\n\t\u{1} é 中 😀 +00"]),
    ("varchar(9)", &["x"]),
    ("char(4)", &["a"]),
    ("\"char\"", &["c"]),
    ("name", &["a name"]),
    ("bytea", &["\\x00ff5c", ""]),
    ("date", &["2026-03-04", "0044-03-15 BC", "infinity", "12345-01-01"]),
    ("time", &["24:00", "01:02:03.5"]),
    ("timetz", &["01:02:03+05:30"]),
    ("timestamp", &["2026-03-04 05:06:07.120", "0001-01-01 00:00 BC", "-infinity"]),
    ("timestamptz", &["2026-03-04 05:06:07.5+08", "1800-01-01 00:00", "0044-03-15 BC"]),
    ("interval", &["1 year -2 days 03:04:05.6"]),
    ("uuid", &["A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"]),
    ("json", &[" {\"b\": 1.10,\n\"a\": [null]} ", "null", "\"s\""]),
    ("jsonb", &["{\"b\": 1.10, \"a\": \"\\\"\"}", "1"]),
    ("jsonpath", &["$.a[*] ? (@ > 1)"]),
    ("xml", &["<a b=\"c\">d</a>"]),
    ("inet", &["10.0.0.1", "::1/64"]),
    ("cidr", &["10.1/16"]),
    ("macaddr", &["08-00-2B-01-02-03"]),
    ("macaddr8", &["08002b0102030405"]),
    ("bit(3)", &["101"]),
    ("varbit", &["", "0011"]),
    ("point", &["(1.5,2)"]),
    ("line", &["{1,2,3}"]),
    ("lseg", &["(0,0),(1,1)"]),
    ("box", &["(0,0),(1,1)"]),
    ("path", &["[(0,0),(1,1)]"]),
    ("polygon", &["(0,0),(1,1),(1,0)"]),
    ("circle", &["<(0,0),2>"]),
    ("tsvector", &["a:1 fat:2B"]),
    ("tsquery", &["fat & !rat"]),
    ("oid", &["4294967295"]),
    ("regclass", &["pg_class"]),
    ("regtype", &["int4"]),
    ("regproc", &["now"]),
    ("regprocedure", &["abs(int4)"]),
    ("regoperator", &["+(int4,int4)"]),
    ("regconfig", &["english"]),
    ("regdictionary", &["simple"]),
    ("regnamespace", &["public"]),
    ("regrole", &["root"]),
    ("regcollation", &["\"C\""]),
    ("xid", &["7"]),
    ("xid8", &["7"]),
    ("cid", &["7"]),
    ("tid", &["(1,2)"]),
    ("pg_lsn", &["16/B374D848"]),
    ("pg_snapshot", &["10:20:14"]),
    ("txid_snapshot", &["10:20:"]),
    ("aclitem", &["root=r/root"]),
    ("refcursor", &["c"]),
    ("mood", &["so so"]),
    ("positive", &["5"]),
    ("moment", &["2026-03-04 05:06:07"]),
    ("numbers", &["[0:1][1:2]={{1,NULL},{3,4}}", "{}"]),
];

/// The stream converts these if the server's dates are ISO, and otherwise fetches their rows.
const RANGES: &[(&str, &[&str])] = &[
    ("int4range", &["[1,5]", "empty"]),
    ("int8range", &["(,5)"]),
    ("numrange", &["(1.50,)"]),
    ("daterange", &["[2026-03-04,2026-04-05]"]),
    ("tsrange", &["[2026-03-04 05:06,infinity)"]),
    ("tstzrange", &["[2026-03-04 05:06+08,)"]),
    ("int4multirange", &["{[1,2],[5,6]}"]),
    ("int8multirange", &["{}"]),
    ("nummultirange", &["{[1.5,2]}"]),
    ("datemultirange", &["{[2026-03-04,2026-04-05]}"]),
    ("tsmultirange", &["{[2026-03-04,)}"]),
    ("tstzmultirange", &["{[2026-03-04,)}"]),
];

/// Only the server can convert these.
const FETCHED: &[(&str, &[&str])] = &[
    ("pair", &["(1,\"2026-03-04 05:06\")"]),
    ("hstore", &["a=>1,b=>NULL"]),
    ("int2vector", &["1 2"]),
    ("oidvector", &["1 2"]),
];

const OWN_TYPES: &str = "CREATE TYPE mood AS ENUM ('so so'); CREATE EXTENSION hstore; \
    CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE DOMAIN moment AS timestamptz; \
    CREATE DOMAIN numbers AS int[]; CREATE TYPE pair AS (a int, b timestamptz)";

/// Returns the statement that creates a table with each type and an array of it, and one that
/// inserts a row for each value and a row of nulls.
fn table_statements(table: &str, types: &[(&str, &[&str])]) -> (String, String) {
    let column =
        |(index, (name, _)): (usize, &(&str, _))| format!("c{index} {name}, a{index} {name}[]");
    let columns: Vec<_> = types.iter().enumerate().map(column).collect();
    let create = format!("CREATE TABLE {table} (id serial PRIMARY KEY, {})", columns.join(", "));
    let mut insert = format!("INSERT INTO {table} DEFAULT VALUES;");
    for (index, (name, values)) in types.iter().enumerate() {
        for value in *values {
            let value = format!("$v${value}$v$::{name}");
            // An array of `numbers` or of a vector would become one array of more dimensions.
            let is_nested = *name == "numbers" || name.ends_with("2vector") || *name == "oidvector";
            let array = if is_nested { "NULL".into() } else { format!("ARRAY[{value}, NULL]") };
            insert +=
                &format!("INSERT INTO {table} (c{index}, a{index}) VALUES ({value}, {array});");
        }
    }
    (create, insert)
}

async fn rows_equal_those_of_a_query_source(server_args: &str, converted_tables: &[&str]) {
    let shop = start_shop(server_args).await;
    let env = &shop.env;
    shop.execute(OWN_TYPES).await;
    let tables = [("converted", CONVERTED), ("ranges", RANGES), ("fetched", FETCHED)];
    let mut routes = String::new();
    let mut datasets = String::new();
    for (name, types) in tables {
        shop.execute(&table_statements(name, types).0).await;
        let settings = format!("table = 'shop.{name}'\nkey = 'id'\ntarget.dataset = '{name}'");
        routes += &route_config(name, &settings);
        let source = format!("sql = '{}', query = 'SELECT * FROM {name}'", shop.database.url());
        datasets += &format!(
            "[datasets.{name}-query]\nkey = 'id'\nevery = '1h'\nsource = {{ {source} }}\n"
        );
    }
    shop.configure(&routes);
    let stream = shop.start_stream().await;
    for (name, types) in tables {
        wait_for_backfill(env, name).await;
        shop.execute(&table_statements(name, types).1).await;
    }
    env.write("q.toml", datasets);
    env.run("collector -c q.toml --once").await.succeeds();
    for (name, types) in tables {
        let expected = export(env, &format!("{name}-query")).await;
        assert!(expected.len() > types.len());
        wait_for_dataset(env, name, &expected).await;
        env.run(&format!("verify -c s.toml {name}")).await.succeeds();
    }

    // While a table is locked, a row can arrive only if the stream does not fetch it.
    let client = shop.database.connect_to_postgres().await;
    for name in converted_tables {
        let mut expected = export(env, name).await;
        let moved = expected.remove("2").map(|mut row| {
            row["id"] = 0.into();
            ("0".into(), row)
        });
        expected.extend(moved);
        let change = format!("UPDATE {name} SET id = 0 WHERE id = 2");
        client
            .batch_execute(&format!("BEGIN; {change}; COMMIT; BEGIN; LOCK {name}"))
            .await
            .unwrap();
        wait_for_dataset(env, name, &expected).await;
        client.batch_execute("COMMIT").await.unwrap();
    }
    assert_eq!(stream.log_count("resyncing"), 0, "{}", stream.log());
}

#[tokio::test]
async fn every_type_gives_the_json_of_a_query_source() {
    rows_equal_those_of_a_query_source("", &["converted", "ranges"]).await;
}

#[tokio::test]
async fn every_type_gives_the_json_of_a_query_source_whatever_the_servers_settings() {
    let settings = "-c TimeZone=Asia/Kathmandu -c DateStyle=German,DMY -c bytea_output=escape \
                    -c IntervalStyle=iso_8601 -c extra_float_digits=-3";
    rows_equal_those_of_a_query_source(settings, &["converted"]).await;
}

#[tokio::test]
async fn large_and_generated_values_are_fetched_and_never_null() {
    let shop = start_shop("").await;
    let env = &shop.env;
    shop.execute(
        "ALTER TABLE item ADD body text, ALTER body SET STORAGE EXTERNAL; \
         INSERT INTO item VALUES (1, 1, 'a', 1, repeat('x', 50000))",
    )
    .await;
    shop.configure(&mirror_route(&env.redis, ""));
    let _stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;
    for statement in [
        "UPDATE item SET price = 2",
        "UPDATE item SET id = 2",
        "ALTER TABLE item REPLICA IDENTITY FULL; UPDATE item SET price = 3",
        "ALTER TABLE item REPLICA IDENTITY DEFAULT",
        "ALTER TABLE item ADD double int GENERATED ALWAYS AS (price * 2) STORED",
        "UPDATE item SET price = 4; INSERT INTO item VALUES (3, 1, 'b', 5)",
    ] {
        shop.execute(statement).await;
        wait_for_mirror(&shop, &env.redis, "SELECT * FROM item").await;
    }
    assert_eq!(value_of(&shop, "SELECT max(length(body)) FROM item").await, 50000);
}

#[tokio::test]
async fn an_old_value_that_the_log_lacks_is_asked_for_and_never_taken_for_null() {
    let shop = start_shop("").await;
    let env = &shop.env;
    shop.insert_items(1..3).await;
    let target =
        format!("target = {{ invalidate = '{}', keys = ['shop:{{shop}}'] }}", env.redis.url());
    shop.configure(&route_config("cache", &format!("table = 'shop.item'\nkey = 'id'\n{target}")));
    let fix = "ALTER TABLE shop.item REPLICA IDENTITY FULL;";
    env.run(CHECK).await.fails(2, fix);
    shop.execute(fix).await;
    let stream = shop.start_stream().await;

    env.redis.execute("MSET shop:1 stale shop:7 stale").await;
    shop.execute("UPDATE item SET shop = 7 WHERE id = 1").await;
    let is_deleted = async || env.redis.query("EXISTS shop:1 shop:7").await == Ok(0);
    wait_until("both keys are deleted", is_deleted).await;

    shop.execute("ALTER TABLE item REPLICA IDENTITY DEFAULT; UPDATE item SET shop = 8").await;
    stream.wait_for_log(fix).await;
    wait_for_route(env, "cache", |route| route["parked"] == 2).await;
    let shows_fix = async || env.run("status --max-age 1h").await.stderr.contains(fix);
    wait_until("the status has the statement", shows_fix).await;
}

#[tokio::test]
async fn rows_reach_a_mariadb_table() {
    let (shop, target) = tokio::join!(start_shop(""), Database::start(DatabaseKind::Mariadb, ""));
    let env = &shop.env;
    shop.execute(
        "CREATE TABLE t (id int PRIMARY KEY, b bool, n numeric(6,2), at timestamptz, j jsonb)",
    )
    .await;
    target
        .execute(
            "CREATE TABLE t (id INT PRIMARY KEY, b BOOL, n DECIMAL(6,2), at DATETIME(3), j JSON)",
        )
        .await;
    let target = format!("target = {{ sql = '{}', table = 't' }}", target.url());
    shop.configure(&route_config("t", &format!("table = 'shop.t'\nkey = 'id'\n{target}")));
    let _stream = shop.start_stream().await;
    wait_for_backfill(env, "t").await;
    shop.execute("INSERT INTO t VALUES (1, true, 1.5, '2026-03-04 05:06:07.5+08', '{\"a\": [1]}')")
        .await;
    wait_for_route(env, "t", |route| route["delivered"] == 1).await;
    assert_eq!(env.json("verify -c s.toml t").await["checked"], 1);
}
