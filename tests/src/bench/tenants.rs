//! Measures a small tenant's delay on an idle stream and behind a hot tenant's backlog, and how
//! much the small one slows the hot one down.

use std::time::{Duration, Instant};

use mysql_async::prelude::Queryable;
use serde_json::Value;

use super::{
    Bench,
    report::Amount::{Bytes, Count, Time},
    stream_support::{
        STREAM_MEMORY_LIMIT, route_status, start_database, start_stream, wait_for_route,
        wait_until_idle,
    },
    timing::{percentile, time_until},
};
use crate::harness::{Database, OpenSearch, Process, Redis, Signal};

const SEARCH_EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../example/search");
/// The rows at the start of the table `product` that belong to the small tenant.
const SMALL_TENANT_ROWS: usize = 100;
/// Each tenant's `rate` in keys a second. The search example sets the same rate.
const TENANT_RATE: f64 = 500.0;
/// The pause before each change of the small tenant.
const CHANGE_PAUSE: Duration = Duration::from_millis(5);
/// How many changes of the small tenant come between two looks at the backlog.
const CHANGES_PER_STATUS: usize = 20;
/// For this long after its last change, a stream still leaves room for the small tenant.
const SMALL_TENANT_TTL: Duration = Duration::from_secs(2);
/// A backlog counts as drained when it has at most this many keys.
const MAX_DRAINED_BACKLOG: u64 = 100;

pub(super) async fn measure(bench: &Bench) {
    let database = start_database(bench.records + SMALL_TENANT_ROWS).await;
    let mirror = Redis::start("").await;
    measure_mirror(bench, &database, &mirror).await;
    measure_search_example(bench, &database).await;
}

/// Measures a route to a Redis hash, first without and then with a rate limit for the whole route.
async fn measure_mirror(bench: &Bench, database: &Database, mirror: &Redis) {
    let route = format!(
        "target = {{ mirror = '{}', hash = 'product' }}\n\
         tenant = {{ column = 'tenant', rate = '{TENANT_RATE}/s' }}\n",
        mirror.url()
    );
    let mut connection = mirror.connect().await.unwrap();
    bench.empty_redis().await;

    let variants = [("A mirror", ""), ("A mirror at 5,000 keys a second", "rate = '5000/s'")];
    for (label, route_rate) in variants {
        let mut stream = start_stream(bench, database, &format!("{route}{route_rate}")).await;
        let scenario = TenantScenario {
            bench,
            database,
            label,
            small_change: "UPDATE product SET price = ? WHERE id = 1",
            bulk_change: "UPDATE product SET price = price + 1 WHERE id > 100",
            waits_for_drain: route_rate.is_empty(),
        };
        let read_price = async || {
            let json: String =
                redis::cmd("HGET").arg(("product", 1)).query_async(&mut connection).await.unwrap();
            let row: Value = serde_json::from_str(&json).unwrap();
            row["price"].as_f64()
        };
        scenario.measure(&stream, read_price).await;
        stream.stop_with(Signal::TERM);
    }
}

/// Measures the route to a search index that is in `example/search`.
async fn measure_search_example(bench: &Bench, database: &Database) {
    bench.empty_redis().await;
    let search = OpenSearch::start().await;
    let tables = std::fs::read_to_string(format!("{SEARCH_EXAMPLE}/shop.sql")).unwrap();
    database.execute(&tables).await;
    let hot_rows = format!("SELECT seq + 100, 9, MD5(seq) FROM seq_1_to_{}", bench.records);
    database.execute(&format!("INSERT INTO mall.goods (id, merchant_id, title) {hot_rows}")).await;
    let mut command = bench.env.command(&format!("stream -c {SEARCH_EXAMPLE}/snapsync.toml"));
    command.env("DATABASE", database.url()).env("SEARCH", search.url());
    let stream = Process::spawn(command);
    stream.wait_for_log("in sync").await;

    let scenario = TenantScenario {
        bench,
        database,
        label: "The search example",
        small_change: "UPDATE mall.price SET price = ? WHERE goods_id = 1",
        bulk_change: "UPDATE mall.goods SET title = MD5(title) WHERE merchant_id = 9",
        waits_for_drain: true,
    };
    let read_price = async || {
        let document = search.request("GET /goods/_doc/1", Value::Null).await;
        document["_source"]["price"].as_f64()
    };
    scenario.measure(&stream, read_price).await;
}

/// The writes of a small tenant and a hot tenant that share one route.
struct TenantScenario<'a> {
    bench: &'a Bench,
    database: &'a Database,
    /// The start of each row's label in the report.
    label: &'a str,
    /// A statement that sets the price of one row of the small tenant to its parameter.
    small_change: &'a str,
    /// A statement that changes `--records` rows of the hot tenant, in one transaction.
    bulk_change: &'a str,
    /// Whether the whole backlog is waited for, both beside the small tenant and alone.
    waits_for_drain: bool,
}

impl TenantScenario<'_> {
    /// Times the small tenant's changes before and after the bulk change. `read_price` returns the
    /// price that the target has for the small tenant's row.
    async fn measure(&self, stream: &Process, mut read_price: impl AsyncFnMut() -> Option<f64>) {
        let Self { bench, label, .. } = self;
        let mut writer = self.database.connect().await.unwrap();
        let samples = bench.scaled(500).max(5);
        let mut price = fastrand::u32(..1 << 20);
        let mut time_changes = async |count: usize| {
            let mut delays = Vec::new();
            for _ in 0..count {
                tokio::time::sleep(CHANGE_PAUSE).await;
                let sent_at = Instant::now();
                price += 1;
                writer.exec_drop(self.small_change, (price,)).await.unwrap();
                let has_arrived = async || read_price().await == Some(price.into());
                delays.push(time_until(sent_at, has_arrived).await);
            }
            delays
        };

        // The first round only warms up the target.
        time_changes(samples).await;
        let mut idle_delays = time_changes(samples).await;

        // Reading the peak resets it, so that the next reading covers only the bulk change.
        stream.peak_memory();
        let all_received =
            route_status(bench).await["received"].as_u64().unwrap() + bench.records as u64;
        self.database.execute(self.bulk_change).await;
        let committed_at = Instant::now();
        // The next change waits until the stream has read the whole bulk transaction, so its delay
        // is reported separately.
        let first_delay = time_changes(1).await[0];

        let mut busy_delays = Vec::new();
        loop {
            busy_delays.extend(time_changes(CHANGES_PER_STATUS).await);
            let status = route_status(bench).await;
            let is_drained =
                status["received"].as_u64() >= Some(all_received) && !has_backlog(&status);
            if is_drained || (!self.waits_for_drain && busy_delays.len() >= 4 * samples) {
                break;
            }
        }
        let drain_time = committed_at.elapsed();

        let idle_p99 = percentile(&mut idle_delays, 99);
        bench.report.add_pair(
            &format!("{label}: a small tenant's p99 when idle, and behind another's backlog"),
            Time(idle_p99),
            Time(percentile(&mut busy_delays, 99)),
        );
        bench.report.add_pair(
            &format!("{label}: the same, and its wait while that transaction is read"),
            Time(idle_p99),
            Time(first_delay),
        );
        bench.report.add_pair(
            &format!("{label}: `memory`, and the peak"),
            Bytes(STREAM_MEMORY_LIMIT),
            Bytes(stream.peak_memory()),
        );
        if self.waits_for_drain {
            let rate = |time: Duration| Count(bench.records as f64 / time.as_secs_f64(), "keys/s");
            bench.report.add_pair(
                &format!("{label}: the hot tenant's rate alone, and beside the small one"),
                rate(self.time_drain_alone().await),
                rate(drain_time),
            );
        }
    }

    /// Returns the time from the commit of the bulk change until all of it is delivered.
    async fn time_drain_alone(&self) -> Duration {
        let Self { bench, database, .. } = self;
        tokio::time::sleep(SMALL_TENANT_TTL).await;
        let received = wait_until_idle(bench).await["received"].as_u64().unwrap();
        database.execute(self.bulk_change).await;
        let committed_at = Instant::now();
        let all_received = received + bench.records as u64;
        wait_for_route(bench, |route| route["received"] == all_received && !has_backlog(route))
            .await;
        committed_at.elapsed()
    }
}

/// Returns true if a route still has a backlog, or has replaced it with a resync that still runs.
fn has_backlog(status: &Value) -> bool {
    status["resyncing"] == true
        || status["backlog"].as_u64().is_some_and(|keys| keys > MAX_DRAINED_BACKLOG)
}
