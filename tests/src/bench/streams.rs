//! How fast a stream drains a binlog, how soon a node serves a commit, and how much memory it takes.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use mysql_async::prelude::Queryable;
use serde_json::Value;
use snapsync_node::Node;

use super::{
    Bench,
    changes::{
        binlog_end, percentile, read_binlog, status, stream, time_tool, {self},
    },
    report::Amount::{Bytes, Time},
};
use crate::harness::{Database, Redis, Signal, until};

pub(super) async fn measure(bench: &Bench) {
    let database = changes::database(bench.records).await;
    drain(bench, &database).await;
    serve(bench, &database).await;
}

async fn drain(bench: &Bench, database: &Database) {
    let (rows, cache) = (bench.records, Redis::start("enable-debug-command local").await);
    let fill = async || cache.tell(&format!("DEBUG POPULATE {} product", rows + 1)).await;
    // What remains is the route's marker, and the key of the id 0, which no row has.
    let is_emptied = async || {
        until("the cache is empty", async || cache.ask::<usize>("DBSIZE").await == Ok(2)).await
    };
    let route = format!("target = {{ invalidate = '{}', keys = ['product:{{id}}'] }}", cache.url());
    bench.empty_redis().await;
    stream(bench, database, &route).await.stop_with(Signal::TERM);
    let (start, ledger) = (binlog_end(database).await, "snapsync:{.stream.shop}:checkpoints");
    let checkpoint: String = bench.env.redis.ask(&format!("HGET {ledger} r")).await.unwrap();
    let update = "UPDATE product SET price = 1 WHERE id BETWEEN i * 1000 + 1 AND i * 1000 + 1000";
    database
        .run(&format!("BEGIN NOT ATOMIC FOR i IN 0..{} DO {update}; END FOR; END", rows / 1000))
        .await;

    for _ in 0..bench.runs {
        fill().await;
        let (began, mut connection) = (Instant::now(), cache.connect().await.unwrap());
        read_binlog(database, &start, async |id, _| {
            redis::cmd("DEL")
                .arg(format!("product:{id}"))
                .exec_async(&mut connection)
                .await
                .unwrap();
            id < rows as i64
        })
        .await;
        let one_by_one = began.elapsed();
        is_emptied().await;
        let printed = time_tool(
            database,
            "mariadb-binlog",
            &format!("-v --start-position={} {}", start.1, start.0),
        )
        .await;

        fill().await;
        bench.env.redis.tell(&format!("HSET {ledger} r {checkpoint}")).await;
        let (began, mut stream) = (Instant::now(), bench.env.spawn("stream -c s.toml"));
        is_emptied().await;
        let drained = began.elapsed();
        stream.stop_with(Signal::TERM);
        assert!(!stream.log().contains("resync"), "{}", stream.log());
        bench.report.pair(
            "A change to every row, into a cache: one DEL at a time, and a stream",
            Time(one_by_one),
            Time(drained),
        );
        bench.report.pair(
            "The same: `mariadb-binlog -v`, and a stream",
            Time(printed),
            Time(drained),
        );
    }

    fill().await;
    let stream = stream(bench, database, &route).await;
    database.run("UPDATE product SET price = 2").await;
    is_emptied().await;
    bench.report.pair(
        "`memory`, and a stream's peak with all rows in one transaction",
        Bytes(256_000_000),
        Bytes(stream.peak_memory()),
    );
}

/// A thousand commits a second, each timed from when it is sent.
async fn serve(bench: &Bench, database: &Database) {
    bench.empty_redis().await;
    let (_stream, node) = (
        stream(bench, database, "target.dataset = 'product'").await,
        Node::connect(&bench.env.url).unwrap(),
    );
    let (count, mut writer) = (bench.scaled(10_000).max(100), database.connect().await.unwrap());
    node.ready().await;
    for run in 0..bench.runs {
        let (start, sent, price) =
            (binlog_end(database).await, RefCell::new(Vec::<Instant>::new()), run + 10);
        let id = |index: usize| index * (bench.records / count) + 1;
        let write = async {
            let mut tick = tokio::time::interval(Duration::from_millis(1));
            for index in 0..count {
                tick.tick().await;
                sent.borrow_mut().push(Instant::now());
                writer
                    .exec_drop("UPDATE product SET price = ? WHERE id = ?", (price, id(index)))
                    .await
                    .unwrap();
            }
        };
        let (mut read, mut served) = (Vec::new(), Vec::new());
        let bare = read_binlog(database, &start, async |_, _| {
            read.push(sent.borrow()[read.len()].elapsed());
            read.len() < count
        });
        let follow = async {
            let mut snapshot = node.snapshot("product").unwrap();
            while served.len() < count {
                match snapshot.get(&id(served.len()).to_string()).unwrap().parse::<Value>().unwrap()
                    ["price"]
                    == price
                {
                    true => served.push(sent.borrow()[served.len()].elapsed()),
                    false => snapshot = node.next("product", snapshot.version()).await.unwrap(),
                }
            }
        };
        tokio::join!(write, bare, follow);
        for percent in [50, 99] {
            let measure = format!(
                "1,000 commits a second, p{percent}: seen by a bare binlog reader, and served by a node"
            );
            bench.report.pair(
                &measure,
                Time(percentile(&mut read, percent)),
                Time(percentile(&mut served, percent)),
            );
        }
    }
    assert_eq!(status(bench, |_| true).await["resyncs"], 1);
}
