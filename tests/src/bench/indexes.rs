//! Measures what indexes cost a node, and how fast an ordered one answers.

use std::{hint::black_box, time::Instant};

use snapsync_node::{Node, Query, Snapshot};

use super::{
    Bench,
    collector::DATASET,
    lifecycle::{self, MAIN_ROWS, Recorder},
    report::{Amount::Count, Side},
    workload::{FILE, Shape, Workload, product_key},
};

const TWO_INDEXES: &str = "--index category --unique barcode";
/// The benchmark changes prices, so every change moves a record in this index.
const ORDERED_INDEX: &str = "--ordered price:number";
/// How many queries are timed, before that is scaled by `--records`.
const QUERIES: usize = 200_000;

pub(super) async fn measure(bench: &Bench) {
    for (prefix, side, flags) in [
        ("No index, and two: ", Side::Baseline, ""),
        ("No index, and two: ", Side::Snapsync, TWO_INDEXES),
        ("No index, and an ordered one: ", Side::Baseline, ""),
        ("No index, and an ordered one: ", Side::Snapsync, ORDERED_INDEX),
    ] {
        let recorder = Recorder { report: &bench.report, prefix, side, rows: MAIN_ROWS };
        let workload = Workload::write(&bench.env, &Shape::Catalog(bench.records));
        lifecycle::measure_snapsync(bench, workload, flags, &recorder).await;
    }
    measure_queries(bench).await;
}

/// Compares a read by key with a search for the last record at or before a value.
async fn measure_queries(bench: &Bench) {
    let flags = format!("--key id {ORDERED_INDEX} --ordered category,updated_at");
    bench.env.run(&format!("publish {DATASET} {FILE} {flags}")).await.succeeds();
    let node = Node::connect(&bench.env.url).unwrap();
    node.ready().await;

    let count = bench.scaled(QUERIES);
    let keys: Vec<_> = (0..count).map(|_| product_key(fastrand::usize(..bench.records))).collect();
    let prices: Vec<_> = (0..count).map(|_| fastrand::u32(50..100_000).to_string()).collect();
    let dated_category = |_| {
        let date = format!("2026-{:02}-{:02}", fastrand::u8(1..13), fastrand::u8(1..29));
        (format!("cat-{}", fastrand::u32(..300)), date)
    };
    let dated_categories: Vec<_> = (0..count).map(dated_category).collect();

    let time_per_read = |read: &dyn Fn(&Snapshot, usize) -> Option<Vec<u8>>| {
        let started = Instant::now();
        let is_found =
            |&index: &usize| black_box(read(&node.snapshot(DATASET).unwrap(), index)).is_some();
        assert!((0..count).filter(is_found).count() > count / 2);
        Count(started.elapsed().as_nanos() as f64 / count as f64, "ns")
    };
    let last = |snapshot: &Snapshot, query: Query| {
        Some(snapshot.query(&query.descending()).unwrap().next()?.to_vec())
    };
    for _ in 0..bench.runs {
        let by_key = time_per_read(&|snapshot, index| Some(snapshot.get(&keys[index])?.to_vec()));
        let by_price = time_per_read(&|snapshot, index| {
            last(snapshot, Query::new("price").to(&prices[index]))
        });
        let by_date = time_per_read(&|snapshot, index| {
            let (category, date) = &dated_categories[index];
            last(snapshot, Query::new("category,updated_at").value(category).to(date))
        });
        let label = "A read by key, and the last record at or before";
        bench.report.add_pair(&format!("{label} a number"), by_key, by_price);
        bench.report.add_pair(&format!("{label} a date, within a category"), by_key, by_date);
    }
    node.stop().await;
}
