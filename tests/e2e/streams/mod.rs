//! Streams, on real databases and brokers. `S1` to `S11` number the faults that they must survive.

mod binlog;
mod brokers;
mod chaos;
mod documents;
mod flow;
mod migration;
mod mistakes;
mod targets;

use std::collections::BTreeMap;

use mysql_async::prelude::Queryable;
use serde_json::{Value, json};
use snapsync_tests::harness::{Database, Engine, Process, TestEnv, found, until};

use crate::LAB;

type Rows = BTreeMap<String, Value>;

const COLUMNS: &str = "(id INT PRIMARY KEY, shop INT, name VARCHAR(40), price INT)";
/// A route from the table `item` to the dataset `items`.
const ITEMS: &str =
    "[streams.shop.routes.items]\ntable = 'shop.item'\nkey = 'id'\ntarget.dataset = 'items'\n";

/// A env, and a database with a binlog and the table `item`.
struct Shop {
    env: TestEnv,
    database: Database,
}

impl Shop {
    async fn open(engine: Engine, settings: &str) -> Self {
        let (env, database) =
            tokio::join!(TestEnv::start(LAB), Database::with_binlog(engine, settings));
        database.run(&format!("CREATE TABLE item {COLUMNS}")).await;
        Self { env, database }
    }

    /// Adds the items with these ids, to the shop `id % 4`.
    async fn stock(&self, ids: std::ops::Range<u32>) {
        let values: Vec<_> = ids.map(|id| format!("({id}, {}, 'item {id}', 1)", id % 4)).collect();
        self.run(&format!("INSERT INTO item VALUES {}", values.join(","))).await;
    }

    async fn run(&self, sql: &str) {
        self.database.run(sql).await;
    }

    /// Writes `s.toml`, in which the stream `shop` reads the binlog.
    fn configure(&self, rest: &str) {
        self.env.write(
            "s.toml",
            format!("[streams.shop]\nsource.mysql = '{}'\n{rest}", self.database.url()),
        );
    }

    async fn stream(&self) -> Process {
        stream(&self.env).await
    }

    /// The rows of a query, by their first column. Integers are numbers, and all else is text.
    async fn rows(&self, query: &str) -> Rows {
        let rows: Vec<mysql_async::Row> =
            self.database.connect().await.unwrap().exec(query, ()).await.unwrap();
        let value = |value: &mysql_async::Value| match value {
            mysql_async::Value::Int(number) => json!(number),
            mysql_async::Value::Bytes(text) => json!(str::from_utf8(text).unwrap()),
            _ => Value::Null,
        };
        let object = |row: &mysql_async::Row| -> Value {
            row.columns_ref()
                .iter()
                .enumerate()
                .map(|(at, column)| (column.name_str().into_owned(), value(&row[at])))
                .collect()
        };
        rows.iter().map(|row| (value(&row[0]).to_string().replace('"', ""), object(row))).collect()
    }

    async fn items(&self) -> Rows {
        self.rows("SELECT * FROM item").await
    }

    /// Waits until the dataset `items` equals the table.
    async fn is_mirrored(&self) {
        becomes(&self.items().await, async || export(&self.env, "items").await).await;
    }
}

/// Starts the streams of `s.toml`, and waits until they read.
async fn stream(env: &TestEnv) -> Process {
    let stream = env.spawn("stream -c s.toml");
    stream.says("streaming").await;
    stream
}

/// Kills a stream, and lets its lease lapse at once.
async fn kill(env: &TestEnv, mut stream: Process) {
    stream.kill();
    env.redis.tell("DEL snapsync:{.stream.shop}:lease").await;
}

/// A dataset's records, by their `id`.
async fn export(env: &TestEnv, dataset: &str) -> Rows {
    let lines = env.run(&format!("export {dataset}")).await.stdout;
    let records = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    records.map(|record| (record["id"].to_string().replace('"', ""), record)).collect()
}

/// Waits until `read` gives `expected`, and names some keys that differ if it never does.
async fn becomes(expected: &Rows, read: impl AsyncFn() -> Rows) {
    let deadline = tokio::time::Instant::now() + std::time::Duration::from_secs(80);
    until("the target equals its source", async || {
        let rows = read().await;
        let differing =
            expected.keys().chain(rows.keys()).filter(|key| rows.get(*key) != expected.get(*key));
        let shown: Vec<_> =
            differing.take(3).map(|key| (key, expected.get(key), rows.get(key))).collect();
        assert!(
            shown.is_empty() || tokio::time::Instant::now() < deadline,
            "key, source and target: {shown:?}"
        );
        shown.is_empty()
    })
    .await;
}

/// Waits until the status of a route of the stream `shop` satisfies `holds`, and gives it.
async fn route_status(env: &TestEnv, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let status = async || {
        Some(env.json("status").await["streams"]["shop"]["routes"][route].clone())
            .filter(|route| route.is_object() && holds(route))
    };
    found(&format!("the status of {route} changes"), status).await
}

/// A Canal message about `shop.item`.
fn canal(kind: &str, row: &Value, old: Option<&Value>) -> String {
    let strings = |row: &Value| -> Value {
        let text = |value: &Value| json!(value.as_str().map_or(value.to_string(), String::from));
        row.as_object().unwrap().iter().map(|(name, value)| (name.clone(), text(value))).collect()
    };
    let types =
        json!({ "id": "int(11)", "shop": "int(11)", "name": "varchar(40)", "price": "int(11)" });
    let (data, old) = ([strings(row)], old.map(|old| [strings(old)]));
    json!({ "database": "shop", "table": "item", "type": kind, "isDdl": false, "mysqlType": types, "data": data, "old": old }).to_string()
}
