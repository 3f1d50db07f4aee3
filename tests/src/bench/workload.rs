//! The `catalog` workload: products of about 192 bytes, of which 1% change price at a time.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use fastrand::Rng;

const ADJECTIVES: [&str; 16] = [
    "red", "blue", "green", "large", "small", "organic", "fresh", "classic", "premium", "light",
    "dark", "smart", "红色", "经典", "有机", "新款",
];
const NOUNS: [&str; 16] = [
    "tea", "coffee", "shirt", "phone", "cable", "lamp", "chair", "rice", "noodles", "soap",
    "bottle", "shoes", "绿茶", "大米", "手机", "台灯",
];

pub(super) struct Workload {
    /// The one field that changes. The others follow from the record's number.
    prices: Vec<u32>,
    changes: Rng,
}

impl Workload {
    pub(super) fn new(records: u32) -> Self {
        let mut changes = Rng::with_seed(1);
        Self { prices: (0..records).map(|_| changes.u32(100..99_999)).collect(), changes }
    }

    pub(super) fn key(number: usize) -> String {
        format!("sku-{number:08}")
    }

    pub(super) fn record(&self, number: usize) -> String {
        let mut rng = Rng::with_seed((number as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let [first, second, noun] = [ADJECTIVES, ADJECTIVES, NOUNS].map(|w| w[rng.usize(..16)]);
        format!(
            "{{\"id\":\"{}\",\"title\":\"{first} {second} {noun} {}\",\"barcode\":\"{}\",\
             \"tenant\":{},\"category\":\"cat-{}\",\"price\":{},\"stock\":{},\"on_sale\":{},\
             \"updated_at\":\"2026-{:02}-{:02}T{:02}:{:02}:{:02}Z\"}}",
            Self::key(number),
            rng.u32(..1000),
            rng.u64(10_u64.pow(12)..10_u64.pow(13)),
            rng.u32(..5000),
            rng.u32(..300),
            self.prices[number],
            rng.u32(..2000),
            rng.f32() < 0.8,
            rng.u8(1..13),
            rng.u8(1..29),
            rng.u8(..24),
            rng.u8(..60),
            rng.u8(..60),
        )
    }

    /// Changes `count` different records, and gives the number of one of them.
    pub(super) fn change(&mut self, count: usize) -> usize {
        let chosen = self.changes.choose_multiple(0..self.prices.len(), count);
        chosen.iter().for_each(|&number| self.prices[number] += 1);
        chosen[0]
    }

    /// Writes the records as JSON Lines, and gives the file's size.
    pub(super) fn write(&self, path: &Path) -> u64 {
        let mut file = BufWriter::new(File::create(path).unwrap());
        (0..self.prices.len()).for_each(|n| writeln!(file, "{}", self.record(n)).unwrap());
        // Or the system would write it out in the middle of a measure.
        file.into_inner().unwrap().sync_all().unwrap();
        path.metadata().unwrap().len()
    }
}
