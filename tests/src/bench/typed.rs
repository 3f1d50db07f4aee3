//! Measures the typed view of an embedded node, for the part `clients`.

use std::{hint::black_box, time::Instant};

use serde::Deserialize;

use super::{Bench, collector::DATASET, report::Amount::Count, workload::product_key};

/// How many different records are read, over and over.
const HOT_RECORDS: usize = 100;
const CACHE_CAPACITY: u64 = 10_000;

/// A catalog record.
#[derive(Debug, Deserialize, PartialEq)]
struct Product {
    id: String,
    title: String,
    barcode: String,
    tenant: u32,
    category: String,
    price: u32,
    stock: u32,
    on_sale: bool,
    updated_at: String,
}

/// Compares a typed read with `get` and `parse`. The workload must be published already.
pub(super) async fn measure(bench: &Bench) {
    let node = snapsync_node::Node::connect(&bench.env.url).unwrap();
    node.ready().await;
    let products = node.typed::<Product>(DATASET, CACHE_CAPACITY);
    let parse = |key: &str| -> Product {
        node.snapshot(DATASET).unwrap().get(key).unwrap().parse().unwrap()
    };
    let read_typed = |key: &str| products.get(key).unwrap().unwrap();

    let keys: Vec<_> = (0..HOT_RECORDS).map(product_key).collect();
    for key in &keys {
        assert_eq!(*read_typed(key), parse(key));
    }
    let time_per_read = |read_price: &dyn Fn(&str) -> u32| {
        let started = Instant::now();
        for key in keys.iter().cycle().take(bench.records) {
            black_box(read_price(key));
        }
        Count(started.elapsed().as_nanos() as f64 / bench.records as f64, "ns")
    };
    for _ in 0..bench.runs {
        bench.report.add_pair(
            "Read of a hot record in Rust: `get` and `parse`, and the typed view",
            time_per_read(&|key| parse(key).price),
            time_per_read(&|key| read_typed(key).price),
        );
    }
    node.stop().await;
}
