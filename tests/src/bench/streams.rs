//! Measures how fast a stream drains a binlog, how much memory it uses, and how soon a node serves
//! a commit.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use mysql_async::prelude::Queryable;
use serde_json::Value;
use snapsync_node::Node;

use super::{
    Bench,
    report::Amount::{Bytes, Time},
    stream_support::{
        BinlogPosition, STREAM_MEMORY_LIMIT, binlog_end, read_binlog, route_status, start_database,
        start_stream, time_mariadb_tool,
    },
    timing::percentile,
};
use crate::harness::{Database, Redis, Signal, wait_until};

/// The Redis hash that has the checkpoint of each route.
const CHECKPOINTS_KEY: &str = "snapsync:{.stream.shop}:checkpoints";
const COMMIT_INTERVAL: Duration = Duration::from_millis(1);

pub(super) async fn measure(bench: &Bench) {
    let database = start_database(bench.records).await;
    measure_cache_invalidation(bench, &database).await;
    measure_commit_to_served(bench, &database).await;
}

/// Changes every row, and measures how long a stream takes to delete the rows' keys from a cache.
async fn measure_cache_invalidation(bench: &Bench, database: &Database) {
    let Bench { env, report, .. } = bench;
    let rows = bench.records;
    let cache = Redis::start("enable-debug-command local").await;
    let route = format!("target = {{ invalidate = '{}', keys = ['product:{{id}}'] }}", cache.url());

    // Run the stream once, to get a checkpoint from before the changes. Each measurement restores
    // that checkpoint, so that the stream reads the same changes again.
    bench.empty_redis().await;
    start_stream(bench, database, &route).await.stop_with(Signal::TERM);
    let start = binlog_end(database).await;
    let checkpoint: String = env.redis.query(&format!("HGET {CHECKPOINTS_KEY} r")).await.unwrap();

    // Change every row, in transactions of 1,000 rows.
    let update = "UPDATE product SET price = 1 WHERE id BETWEEN i * 1000 + 1 AND i * 1000 + 1000";
    let updates = format!("BEGIN NOT ATOMIC FOR i IN 0..{} DO {update}; END FOR; END", rows / 1000);
    database.execute(&updates).await;

    for _ in 0..bench.runs {
        fill_cache(&cache, rows).await;
        let one_by_one_time = time_deleting_one_by_one(database, &start, &cache, rows).await;
        wait_until_invalidated(&cache).await;

        let arguments = format!("-v --start-position={} {}", start.offset, start.file);
        let binlog_tool_time = time_mariadb_tool(database, "mariadb-binlog", &arguments).await;

        fill_cache(&cache, rows).await;
        env.redis.execute(&format!("HSET {CHECKPOINTS_KEY} r {checkpoint}")).await;
        let started = Instant::now();
        let mut stream = env.spawn("stream -c s.toml");
        wait_until_invalidated(&cache).await;
        let stream_time = started.elapsed();
        stream.stop_with(Signal::TERM);
        assert!(!stream.log().contains("resync"), "{}", stream.log());

        report.add_pair(
            "A change to every row, into a cache: one DEL at a time, and a stream",
            Time(one_by_one_time),
            Time(stream_time),
        );
        report.add_pair(
            "The same: `mariadb-binlog -v`, and a stream",
            Time(binlog_tool_time),
            Time(stream_time),
        );
    }

    fill_cache(&cache, rows).await;
    let stream = start_stream(bench, database, &route).await;
    database.execute("UPDATE product SET price = 2").await;
    wait_until_invalidated(&cache).await;
    report.add_pair(
        "`memory`, and a stream's peak with all rows in one transaction",
        Bytes(STREAM_MEMORY_LIMIT),
        Bytes(stream.peak_memory()),
    );
}

/// Creates the keys from `product:0` to `product:{rows}`.
async fn fill_cache(cache: &Redis, rows: usize) {
    cache.execute(&format!("DEBUG POPULATE {} product", rows + 1)).await;
}

/// Waits until the key of every row is deleted.
async fn wait_until_invalidated(cache: &Redis) {
    // Two keys remain: the route's marker, and `product:0`, because no row has the id 0.
    wait_until("the cache is empty", async || cache.query::<usize>("DBSIZE").await == Ok(2)).await;
}

/// Reads the binlog, sends one DEL at a time for its rows, and returns how long that took.
async fn time_deleting_one_by_one(
    database: &Database,
    start: &BinlogPosition,
    cache: &Redis,
    rows: usize,
) -> Duration {
    let started = Instant::now();
    let mut connection = cache.connect().await.unwrap();
    read_binlog(database, start, async |id| {
        let key = format!("product:{id}");
        redis::cmd("DEL").arg(key).exec_async(&mut connection).await.unwrap();
        id < rows as i64
    })
    .await;
    started.elapsed()
}

/// Commits 1,000 changes a second, and measures how soon a node serves each one. The baseline is
/// how soon a bare binlog reader sees it. Both delays start when the statement is sent.
async fn measure_commit_to_served(bench: &Bench, database: &Database) {
    bench.empty_redis().await;
    let _stream = start_stream(bench, database, "target.dataset = 'product'").await;
    let node = Node::connect(&bench.env.url).unwrap();
    let commits = bench.scaled(10_000).max(100);
    let mut writer = database.connect().await.unwrap();
    node.ready().await;

    // The commits change different rows, which are spread evenly over the table.
    let row_id = |commit: usize| commit * (bench.records / commits) + 1;
    for run in 0..bench.runs {
        let start = binlog_end(database).await;
        // No row has this price yet, so the price shows whether a change has arrived.
        let price = run + 10;
        let sent_at = RefCell::new(Vec::<Instant>::new());
        let mut binlog_delays = Vec::new();
        let mut node_delays = Vec::new();

        let write = async {
            let mut interval = tokio::time::interval(COMMIT_INTERVAL);
            for commit in 0..commits {
                interval.tick().await;
                sent_at.borrow_mut().push(Instant::now());
                let update = "UPDATE product SET price = ? WHERE id = ?";
                writer.exec_drop(update, (price, row_id(commit))).await.unwrap();
            }
        };
        let watch_binlog = read_binlog(database, &start, async |_| {
            let commit = binlog_delays.len();
            binlog_delays.push(sent_at.borrow()[commit].elapsed());
            binlog_delays.len() < commits
        });
        let watch_node = async {
            let mut snapshot = node.snapshot("product").unwrap();
            while node_delays.len() < commits {
                let commit = node_delays.len();
                let key = row_id(commit).to_string();
                let record: Value = snapshot.get(&key).unwrap().parse().unwrap();
                if record["price"] == price {
                    node_delays.push(sent_at.borrow()[commit].elapsed());
                } else {
                    snapshot = node.next("product", snapshot.version()).await.unwrap();
                }
            }
        };
        tokio::join!(write, watch_binlog, watch_node);

        for percent in [50, 99] {
            let label = format!(
                "1,000 commits a second, p{percent}: \
                 seen by a bare binlog reader, and served by a node"
            );
            bench.report.add_pair(
                &label,
                Time(percentile(&mut binlog_delays, percent)),
                Time(percentile(&mut node_delays, percent)),
            );
        }
    }
    // The only resync must be the one that first filled the dataset.
    assert_eq!(route_status(bench).await["resyncs"], 1);
}
