//! Comparing a table with its 16 shards, beside the database's own client reading both.

use std::time::{Duration, Instant};

use mysql_async::prelude::Queryable;

use super::{
    Bench,
    changes::{
        COLUMNS, stream, time_tool, {self},
    },
    report::Amount::Time,
};

pub(super) async fn measure(bench: &Bench) {
    let (env, rows, database) = (&bench.env, bench.records, changes::database(bench.records).await);
    let shards: Vec<_> = (0..16).map(|shard| format!("product_{shard}")).collect();
    database
        .run(
            &shards
                .iter()
                .map(|table| format!("CREATE TABLE {table} {COLUMNS};"))
                .collect::<String>(),
        )
        .await;
    bench.empty_redis().await;
    let route = format!(
        "target = {{ sql = '{}', table = 'product_{{shard}}', shard_by = 'id', shards = 16 }}",
        database.url()
    );
    let _stream = stream(bench, &database, &route).await;

    let queries: String = shards.iter().map(|table| format!("SELECT * FROM {table};")).collect();
    let read_both = async || {
        time_tool(
            &database,
            "mariadb",
            &format!("--quick --batch -e 'SELECT * FROM product; {queries}' shop"),
        )
        .await
    };
    let verify = async |flags: &str| {
        let began = Instant::now();
        (env.run(&format!("--json verify -c s.toml r {flags}")).await.json(), began.elapsed())
    };
    for _ in 0..bench.runs {
        let (read, (verdict, verified)) = (read_both().await, verify("").await);
        assert!(
            verdict["checked"] == rows && verdict["differences"].as_array().unwrap().is_empty(),
            "{verdict}"
        );
        bench.report.pair(
            "A table and its 16 shards: the client reading both, and `verify`",
            Time(read),
            Time(verified),
        );
    }

    // The faults have odd ids, and the writes have even ones, so that no write mends a fault.
    let planted: Vec<_> = (0..100).map(|index| (rows / 200 * index * 2 + 1, index % 3)).collect();
    let write = async {
        let (mut writer, mut tick) =
            (database.connect().await.unwrap(), tokio::time::interval(Duration::from_millis(5)));
        loop {
            tick.tick().await;
            let id = fastrand::usize(1..rows / 2) * 2;
            let statements = [
                "UPDATE product SET price = price + 1 WHERE id = ?",
                "DELETE FROM product WHERE id = ?",
                "REPLACE INTO product (id) VALUES (?)",
            ];
            writer.exec_drop(fastrand::choice(statements).unwrap(), (id,)).await.unwrap();
        }
    };
    let find = async {
        for (id, kind) in &planted {
            let shard = id % 16;
            let faults = [
                format!("DELETE FROM product_{shard}"),
                "DELETE FROM product".into(),
                format!("UPDATE product_{shard} SET stock = -1"),
            ];
            database.run(&format!("SET sql_log_bin = 0; {} WHERE id = {id}", faults[*kind])).await;
        }
        for _ in 0..bench.runs {
            let (read, (verdict, verified)) = (read_both().await, verify("").await);
            let fault = |found: &serde_json::Value| {
                (
                    found["key"].as_str().unwrap().parse().unwrap(),
                    ["missing", "extra", "different"]
                        .iter()
                        .position(|name| found["fault"] == *name)
                        .unwrap(),
                )
            };
            let mut found: Vec<(usize, usize)> =
                verdict["differences"].as_array().unwrap().iter().map(fault).collect();
            found.sort_unstable();
            assert_eq!(found, planted);
            bench.report.pair(
                "The same under 200 writes a second, finding 100 planted faults",
                Time(read),
                Time(verified),
            );
        }
        assert_eq!(verify("--repair").await.0["repaired"], 100);
        assert_eq!(verify("").await.0["differences"], serde_json::json!([]));
    };
    tokio::select! {
        () = find => {}
        never = write => never,
    }
}
