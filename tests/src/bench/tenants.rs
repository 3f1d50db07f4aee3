//! A small tenant's delay on an idle stream, and behind another's backlog.

use std::time::{Duration, Instant};

use mysql_async::prelude::Queryable;
use serde_json::Value;

use super::{
    Bench,
    changes::{
        delay, percentile, status, stream, {self},
    },
    report::Amount::{Bytes, Count, Time},
};
use crate::harness::{Database, Process, Redis, Search, Signal};

/// A stream with tenants, and a row of a small one.
struct Scene<'a> {
    bench: &'a Bench,
    database: &'a Database,
    label: &'a str,
    /// Sets that row's price to the parameter.
    change: &'a str,
    /// Changes as many rows of another tenant as the workload has, in one transaction.
    flood: &'a str,
}

pub(super) async fn measure(bench: &Bench) {
    let (database, mirror) =
        (&changes::database(bench.records + 100).await, Redis::start("").await);
    let route = format!(
        "target = {{ mirror = '{}', hash = 'product' }}\ntenant = {{ column = 'tenant', rate = '500/s' }}\n",
        mirror.url()
    );
    let (change, flood) = (
        "UPDATE product SET price = ? WHERE id = 1",
        "UPDATE product SET price = price + 1 WHERE id > 100",
    );
    let mut connection = mirror.connect().await.unwrap();
    bench.empty_redis().await;
    for (label, rate) in [("A mirror", ""), ("A mirror at 5,000 keys a second", "rate = '5000/s'")]
    {
        let mut stream = stream(bench, database, &format!("{route}{rate}")).await;
        let price = async || {
            let json: String =
                redis::cmd("HGET").arg(("product", 1)).query_async(&mut connection).await.unwrap();
            serde_json::from_str::<Value>(&json).unwrap()["price"].as_f64()
        };
        Scene { bench, database, label, change, flood }.play(&stream, price).await;
        if rate.is_empty() {
            status(bench, |route| route["backlog"] == 0 && route["resyncing"] == false).await;
        }
        stream.stop_with(Signal::TERM);
    }

    bench.empty_redis().await;
    let (search, example) =
        (Search::start().await, concat!(env!("CARGO_MANIFEST_DIR"), "/../example/search"));
    database.run(&std::fs::read_to_string(format!("{example}/shop.sql")).unwrap()).await;
    let mut command = bench.env.command(&format!("stream -c {example}/snapsync.toml"));
    command.env("DATABASE", database.url()).env("SEARCH", search.url());
    let stream = Process::spawn(command);
    stream.says("in sync").await;
    let flood = &format!(
        "INSERT INTO mall.goods (id, merchant_id, title) SELECT seq + 100, 9, MD5(seq) FROM seq_1_to_{}",
        bench.records
    );
    let scene = Scene {
        bench,
        database,
        label: "The search example",
        change: "UPDATE mall.price SET price = ? WHERE goods_id = 1",
        flood,
    };
    scene
        .play(&stream, async || {
            search.ask("GET /goods/_doc/1", Value::Null).await["_source"]["price"].as_f64()
        })
        .await;
}

impl Scene<'_> {
    async fn play(&self, stream: &Process, mut read_price: impl AsyncFnMut() -> Option<f64>) {
        let (Self { bench, label, .. }, mut writer) =
            (self, self.database.connect().await.unwrap());
        let (count, mut price) = (bench.scaled(500).max(5), fastrand::u32(..1 << 20));
        let mut sample = async |count: usize| {
            let mut delays = Vec::new();
            for _ in 0..count {
                tokio::time::sleep(Duration::from_millis(5)).await;
                let sent = Instant::now();
                price += 1;
                writer.exec_drop(self.change, (price,)).await.unwrap();
                delays.push(delay(sent, async || read_price().await == Some(price.into())).await);
            }
            delays
        };
        // The first round warms the target up.
        sample(count).await;
        let mut idle = sample(count).await;
        stream.peak_memory();
        self.database.run(self.flood).await;
        let first = sample(1).await[0];
        let (before, began, mut behind) =
            (status(bench, |_| true).await, Instant::now(), Vec::new());
        let mut last = before.clone();
        while behind.is_empty()
            || behind.len() < 4 * count
                && (last["resyncing"] == true || last["backlog"].as_u64() > Some(100))
        {
            behind.extend(sample(count / 5).await);
            last = status(bench, |_| true).await;
        }
        let pace = (last["delivered"].as_f64().unwrap() - before["delivered"].as_f64().unwrap())
            / began.elapsed().as_secs_f64();
        let p99 = percentile(&mut idle, 99);
        let measure =
            format!("{label}: a small tenant's p99 when idle, and behind another's backlog");
        bench.report.pair(&measure, Time(p99), Time(percentile(&mut behind, 99)));
        bench.report.pair(
            &format!("{label}: the same, and its wait while that transaction is read"),
            Time(p99),
            Time(first),
        );
        bench.report.pair(
            &format!("{label}: the hot tenant's `rate`, and what it gets"),
            Count(500.0, "keys/s"),
            Count(pace, "keys/s"),
        );
        bench.report.pair(
            &format!("{label}: `memory`, and the peak"),
            Bytes(256_000_000),
            Bytes(stream.peak_memory()),
        );
    }
}
