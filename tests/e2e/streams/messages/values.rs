//! Messages that must agree with the stream's origin, and messages that must cause no resync.

use serde_json::json;
use snapsync_tests::harness::TestEnv;

use crate::{
    streams::support::{STREAM, Shop, canal_message, route_config},
    support::LAB,
};

/// For each column: its type, a value in SQL, and that value from Maxwell and from Debezium.
const COLUMNS: [[&str; 4]; 12] = [
    ["DATE", "'2026-03-04'", r#""2026-03-04""#, "20516"],
    ["DATETIME", "'2026-03-04 05:06:07'", r#""2026-03-04 05:06:07""#, "1772600767000"],
    ["DATETIME(3)", "'1970-01-01 00:00:01.5'", r#""1970-01-01 00:00:01.500000""#, "1500"],
    [
        "TIMESTAMP(2) NULL",
        "FROM_UNIXTIME(60)",
        r#""1970-01-01 00:01:00""#,
        r#""1970-01-01T00:01:00Z""#,
    ],
    ["TIME(1)", "'01:00:00'", r#""01:00:00""#, "3600000000"],
    ["DECIMAL(8,2)", "12.50", "12.5", r#""BOI=""#],
    ["FLOAT", "3.14", "3.14", "3.140000104904175"],
    ["DOUBLE", "1e10", "1.0E10", "1.0E10"],
    ["BIT(1)", "1", "true", "true"],
    ["SET('a','b')", "'a,b'", r#"["a","b"]"#, r#""a,b""#],
    ["BINARY(3)", "x'ff'", r#""/w==""#, r#""/wAA""#],
    ["VARCHAR(9)", "'12.5'", r#""12.5""#, r#""12.5""#],
];

#[tokio::test]
async fn maxwell_and_debezium_messages_give_the_same_values_as_the_origin() {
    let shop = Shop::start().await;
    let env = &shop.env;
    let list = |format: &dyn Fn(usize, &[&str; 4]) -> String| {
        let parts: Vec<_> =
            COLUMNS.iter().enumerate().map(|(n, column)| format(n, column)).collect();
        parts.join(",")
    };
    let definitions = list(&|n, column| format!("c{n} {}", column[0]));
    let values = list(&|_, column| column[1].to_owned());
    let maxwell = list(&|n, column| format!(r#""c{n}":{}"#, column[2]));
    let debezium = list(&|n, column| format!(r#""c{n}":{}"#, column[3]));
    let replay = async |format: &str, key: &str, message: String| {
        let source =
            format!("file = 'changes', format = '{format}', origin = '{}'", shop.database.url());
        let route =
            route_config("t", &format!("table = 'shop.t'\nkey = {key}\ntarget.dataset = 't'"));
        env.write("s.toml", format!("[streams.shop]\nsource = {{ {source} }}\n{route}"));
        env.write("changes", message);
        env.run(STREAM).await
    };
    let assert_equal_to_backfilled_row = async |id: u32| {
        let lines = env.run("export t").await.stdout;
        let values_of = |id| {
            let prefix = format!(r#"{{"id":{id},"#);
            lines.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap()
        };
        assert_eq!(values_of(id), values_of(1));
    };
    shop.execute(&format!("CREATE TABLE t (id INT PRIMARY KEY, {definitions})")).await;
    shop.execute(&format!("INSERT INTO t VALUES (1, {values})")).await;
    replay("maxwell", "'id'", String::new()).await.succeeds();

    // The origin lacks this row, so its values can only come from the message.
    let message =
        format!(r#"{{"type":"insert","database":"shop","table":"t","data":{{"id":2,{maxwell}}}}}"#);
    replay("maxwell", "'id'", message).await.succeeds();
    assert_equal_to_backfilled_row(2).await;

    shop.execute(&format!("INSERT INTO t VALUES (3, {values})")).await;
    let message = format!(
        r#"{{"op":"c","source":{{"db":"shop","table":"t"}},"after":{{"id":3,{debezium}}}}}"#
    );
    replay("debezium", "'id'", message.clone()).await.succeeds();
    assert_equal_to_backfilled_row(3).await;

    // A row cannot be fetched by a key whose value is not known.
    replay("debezium", "['id', 'c5']", String::new()).await.succeeds();
    replay("debezium", "['id', 'c5']", message).await.fails(3, "lacks a schema");
    env.run("parked -c s.toml retry").await.fails(3, "1 parked again");
}

#[tokio::test]
async fn a_canal_statement_causes_a_resync_only_if_its_rows_do_not_follow() {
    let env = TestEnv::start(LAB).await;
    let target = format!("target = {{ invalidate = '{}', keys = ['item:{{id}}'] }}", env.url);
    let route = route_config("cache", &format!("table = 'shop.item'\nkey = 'id'\n{target}"));
    env.write("s.toml", format!("[streams.shop]\nsource.file = 'changes'\n{route}"));
    let statement = json!({
        "type": "QUERY", "database": "", "table": "item", "isDdl": false, "data": null,
        "sql": "UPDATE shop.item SET price = 2 WHERE id = 1",
    });
    let rows =
        canal_message("UPDATE", &json!({ "id": 1, "price": 2 }), Some(&json!({ "price": 1 })));
    for (messages, kept) in
        [(format!("{statement}\n{rows}"), &["item:2"][..]), (statement.to_string(), &[])]
    {
        env.redis.execute("MSET item:1 x item:2 x").await;
        env.write("changes", messages);
        env.run(STREAM).await.succeeds();
        assert_eq!(env.redis.query::<Vec<String>>("KEYS item:*").await.unwrap(), kept);
    }
}
