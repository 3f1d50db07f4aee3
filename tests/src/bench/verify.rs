//! Measures `verify` on a table and its shards. The baseline is MariaDB's client reading them all.

use std::time::{Duration, Instant};

use mysql_async::prelude::Queryable;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Bench,
    report::Amount::Time,
    stream_support::{COLUMNS, start_database, start_stream, time_mariadb_tool},
};
use crate::harness::Database;

const SHARDS: usize = 16;
const INJECTED_DIFFERENCES: usize = 100;
/// The interval that gives 200 writes a second.
const WRITE_INTERVAL: Duration = Duration::from_millis(5);

/// A row that differs between the table and its shard.
#[derive(Debug, PartialEq)]
struct Difference {
    id: usize,
    kind: DifferenceKind,
}

/// The values of `fault` in the output of `verify`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum DifferenceKind {
    /// Only the table has the row.
    Missing,
    /// Only the shard has the row.
    Extra,
    /// Both have the row, with different values.
    Different,
}

pub(super) async fn measure(bench: &Bench) {
    let database = start_database(bench.records).await;
    let create_shards: String =
        (0..SHARDS).map(|shard| format!("CREATE TABLE product_{shard} {COLUMNS};")).collect();
    database.execute(&create_shards).await;
    bench.empty_redis().await;
    let route = format!(
        "target = {{ sql = '{}', table = 'product_{{shard}}', shard_by = 'id', \
         shards = {SHARDS} }}",
        database.url()
    );
    let _stream = start_stream(bench, &database, &route).await;

    measure_without_differences(bench, &database).await;
    tokio::select! {
        () = measure_with_differences(bench, &database) => {}
        () = write_even_rows_forever(&database, bench.records) => {}
    }
}

async fn measure_without_differences(bench: &Bench, database: &Database) {
    for _ in 0..bench.runs {
        let client_time = time_client(database).await;
        let started = Instant::now();
        let output = run_verify(bench, "").await;
        let verify_time = started.elapsed();

        assert_eq!(output["checked"], bench.records, "{output}");
        assert!(output["differences"].as_array().unwrap().is_empty(), "{output}");
        bench.report.add_pair(
            "A table and its 16 shards: the client reading both, and `verify`",
            Time(client_time),
            Time(verify_time),
        );
    }
}

/// Checks that `verify` finds exactly the injected differences, and that it can repair them.
async fn measure_with_differences(bench: &Bench, database: &Database) {
    let injected = inject_differences(database, bench.records).await;
    for _ in 0..bench.runs {
        let client_time = time_client(database).await;
        let started = Instant::now();
        let output = run_verify(bench, "").await;
        let verify_time = started.elapsed();

        assert_eq!(parse_differences(&output), injected);
        bench.report.add_pair(
            "The same under 200 writes a second, finding 100 planted faults",
            Time(client_time),
            Time(verify_time),
        );
    }
    assert_eq!(run_verify(bench, "--repair").await["repaired"], INJECTED_DIFFERENCES);
    assert_eq!(run_verify(bench, "").await["differences"], json!([]));
}

/// Changes rows without logging to the binlog, so that the stream does not see the changes.
/// Returns the resulting differences, sorted by id.
///
/// These rows have odd ids, and the concurrent writes have even ids. Therefore no write repairs a
/// difference.
async fn inject_differences(database: &Database, rows: usize) -> Vec<Difference> {
    use DifferenceKind::{Different, Extra, Missing};

    let even_step = rows / (2 * INJECTED_DIFFERENCES) * 2;
    let mut differences = Vec::new();
    for index in 0..INJECTED_DIFFERENCES {
        let id = index * even_step + 1;
        let kind = [Missing, Extra, Different][index % 3];
        let shard = id % SHARDS;
        let statement = match kind {
            Missing => format!("DELETE FROM product_{shard}"),
            Extra => "DELETE FROM product".into(),
            Different => format!("UPDATE product_{shard} SET stock = -1"),
        };
        database.execute(&format!("SET sql_log_bin = 0; {statement} WHERE id = {id}")).await;
        differences.push(Difference { id, kind });
    }
    differences
}

/// Returns the differences in the output of `verify`, sorted by id.
fn parse_differences(output: &Value) -> Vec<Difference> {
    let mut differences = Vec::new();
    for difference in output["differences"].as_array().unwrap() {
        let id = difference["key"].as_str().unwrap().parse().unwrap();
        let kind = DifferenceKind::deserialize(&difference["fault"]).unwrap();
        differences.push(Difference { id, kind });
    }
    differences.sort_unstable_by_key(|difference| difference.id);
    differences
}

/// Updates, deletes and replaces random rows that have even ids.
async fn write_even_rows_forever(database: &Database, rows: usize) {
    const STATEMENTS: [&str; 3] = [
        "UPDATE product SET price = price + 1 WHERE id = ?",
        "DELETE FROM product WHERE id = ?",
        "REPLACE INTO product (id) VALUES (?)",
    ];

    let mut writer = database.connect().await.unwrap();
    let mut interval = tokio::time::interval(WRITE_INTERVAL);
    loop {
        interval.tick().await;
        let id = fastrand::usize(1..rows / 2) * 2;
        let statement = fastrand::choice(STATEMENTS).unwrap();
        writer.exec_drop(statement, (id,)).await.unwrap();
    }
}

/// Returns how long MariaDB's client takes to read the table and all its shards.
async fn time_client(database: &Database) -> Duration {
    let read_shards: String =
        (0..SHARDS).map(|shard| format!("SELECT * FROM product_{shard};")).collect();
    let arguments = format!("--quick --batch -e 'SELECT * FROM product; {read_shards}' shop");
    time_mariadb_tool(database, "mariadb", &arguments).await
}

/// Runs `verify` on the route, and returns its JSON output.
async fn run_verify(bench: &Bench, flags: &str) -> Value {
    bench.env.run(&format!("--json verify -c s.toml r {flags}")).await.json()
}
