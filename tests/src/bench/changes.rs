//! What the measures of streams share: a table that changes, and a way to time single changes.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use mysql_async::{
    BinlogStreamRequest,
    binlog::{events::EventData, value::BinlogValue},
    prelude::Queryable,
};
use serde_json::Value;

use super::{Bench, life};
use crate::harness::{Database, Engine, Process, found};

/// Rows of about 190 bytes as JSON. All but the first hundred belong to the tenant 0.
pub(super) const COLUMNS: &str = "(id INT PRIMARY KEY, price INT, tenant INT, title VARCHAR(80), barcode CHAR(13), \
    category VARCHAR(20), stock INT, updated_at DATETIME, KEY (tenant))";

/// A MariaDB with a binlog, and `rows` rows in the table `product`.
pub(super) async fn database(rows: usize) -> Database {
    let database = Database::with_binlog(
        Engine::Mariadb,
        "--innodb-buffer-pool-size=2G --innodb-log-file-size=1G",
    )
    .await;
    let row = "seq, 0, seq <= 100, CONCAT('Product ', MD5(seq)), LPAD(seq, 13, '69'), 'groceries', seq % 500, '2026-01-01' + INTERVAL seq SECOND";
    database.run(&format!("SET sql_log_bin = 0; CREATE TABLE product {COLUMNS}; INSERT INTO product SELECT {row} FROM seq_1_to_{rows}")).await;
    database
}

/// Starts a stream with one route from that table, and waits until its target is filled.
pub(super) async fn stream(bench: &Bench, database: &Database, route: &str) -> Process {
    let config = format!(
        "[streams.shop]\nsource.mysql = '{}'\n[streams.shop.routes.r]\ntable = 'shop.product'\nkey = 'id'\n{route}",
        database.url()
    );
    bench.env.write("s.toml", config);
    let stream = bench.env.spawn("stream -c s.toml");
    stream.says("streaming").await;
    status(bench, |route| route["resyncing"] == false).await;
    stream
}

/// The status of the one route that runs, once it satisfies `holds`.
pub(super) async fn status(bench: &Bench, holds: impl Fn(&Value) -> bool) -> Value {
    loop {
        let read = async || {
            bench
                .env
                .redis
                .ask::<Vec<String>>("HVALS snapsync:{.streams}:status")
                .await
                .unwrap()
                .pop()
        };
        let stream: Value = serde_json::from_str(&found("a status", read).await).unwrap();
        let route = stream["routes"].as_object().unwrap().values().next().unwrap();
        assert!(route["error"].is_null(), "{stream}");
        if holds(route) {
            return route.clone();
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// A bare binlog reader. `each` gets the id and the price of every updated row, and says whether to go on.
pub(super) async fn read_binlog(
    database: &Database,
    (file, offset): &(String, u64),
    mut each: impl AsyncFnMut(i64, i64) -> bool,
) {
    let request = BinlogStreamRequest::new(1).with_filename(file.as_bytes()).with_pos(*offset);
    let mut events = database.connect().await.unwrap().get_binlog_stream(request).await.unwrap();
    while let Some(event) = events.next().await {
        let event = event.unwrap();
        let Ok(Some(EventData::RowsEvent(rows))) = event.read_data() else { continue };
        for row in rows.rows(events.get_tme(rows.table_id()).unwrap()) {
            let after = row.unwrap().1.unwrap();
            let number = |at| {
                if let Some(BinlogValue::Value(mysql_async::Value::Int(number))) = after.as_ref(at)
                {
                    *number
                } else {
                    0
                }
            };
            if !each(number(0), number(1)).await {
                return;
            }
        }
    }
}

/// The file and the offset at which the binlog ends.
pub(super) async fn binlog_end(database: &Database) -> (String, u64) {
    let row: mysql_async::Row =
        database.connect().await.unwrap().query_first("SHOW MASTER STATUS").await.unwrap().unwrap();
    (row.get(0).unwrap(), row.get(1).unwrap())
}

/// How long one of MariaDB's own programs takes, with its output thrown away.
pub(super) async fn time_tool(database: &Database, program: &str, arguments: &str) -> Duration {
    let mut command = Command::new("sh");
    let server = format!(
        "--no-defaults --protocol=tcp -h 127.0.0.1 -P {} -u root --skip-ssl",
        database.port
    );
    command
        .arg("-c")
        .arg(format!("{program} {server} {arguments} > /dev/null"))
        .current_dir(database.folder().join("data"));
    life::timed(command).await
}

/// The time until `has_arrived`, which is asked about five times a millisecond.
pub(super) async fn delay(since: Instant, mut has_arrived: impl AsyncFnMut() -> bool) -> Duration {
    while !has_arrived().await {
        std::thread::sleep(Duration::from_micros(150));
    }
    since.elapsed()
}

pub(super) fn percentile(delays: &mut [Duration], percent: usize) -> Duration {
    delays.sort();
    delays[(delays.len() * percent).div_ceil(100) - 1]
}
