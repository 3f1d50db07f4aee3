//! Generates a dataset as a JSON Lines file, and changes its records in place.

use std::{
    fs::File,
    io::{BufWriter, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use fastrand::Rng;

use crate::harness::{CommandOutput, TestEnv};

/// The name of the workload's file, in the folder of a [`TestEnv`].
pub(super) const FILE: &str = "data.jsonl";

const PRODUCTS_PER_HUGE_RECORD: usize = 520;
/// 2^64 divided by the golden ratio. It turns consecutive numbers into very different seeds.
const SEED_MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;

const ADJECTIVES: [&str; 16] = [
    "red", "blue", "green", "large", "small", "organic", "fresh", "classic", "premium", "light",
    "dark", "smart", "红色", "经典", "有机", "新款",
];
const NOUNS: [&str; 16] = [
    "tea", "coffee", "shirt", "phone", "cable", "lamp", "chair", "rice", "noodles", "soap",
    "bottle", "shoes", "绿茶", "大米", "手机", "台灯",
];

/// The kind of records in a workload, and their number. The key field is always `id`.
pub(super) enum Shape {
    /// Products of about 192 bytes.
    Catalog(usize),
    /// Records of about 20 bytes.
    Tiny(usize),
    /// Records of about 100 KB.
    Huge(usize),
    /// The records of the user's file, as JSON.
    Custom(Vec<String>),
}

impl Shape {
    /// Reads a file in any format that snapsync supports, and renames its field `key` to `id`.
    pub(super) async fn from_file(env: &TestEnv, file: &Path, key: &str) -> Self {
        // Publishing and then exporting the file converts it to JSON Lines.
        let mut publish = env.command("publish given --key");
        publish.arg(key).arg(std::path::absolute(file).unwrap());
        CommandOutput::capture(publish).await.succeeds();
        let exported = env.run("export given").await.succeeds().stdout;

        let key_label = format!("\"{key}\":");
        let records = exported.lines().map(|line| line.replacen(&key_label, "\"id\":", 1));
        Self::Custom(records.collect())
    }

    fn record_count(&self) -> usize {
        match self {
            Self::Catalog(count) | Self::Tiny(count) | Self::Huge(count) => *count,
            Self::Custom(records) => records.len(),
        }
    }

    fn record(&self, number: usize) -> String {
        match self {
            Self::Catalog(_) => product(number),
            Self::Tiny(_) => format!("{{\"id\":\"{number:x}\",\"n\":{}}}", number % 10),
            Self::Huge(_) => {
                let first = number * PRODUCTS_PER_HUGE_RECORD;
                let products: Vec<_> =
                    (first..first + PRODUCTS_PER_HUGE_RECORD).map(product).collect();
                format!("{{\"id\":\"{number}\",\"products\":[{}]}}", products.join(","))
            }
            Self::Custom(records) => records[number].clone(),
        }
    }
}

/// Returns the key of a catalog record. `reads.lua` builds the same keys.
pub(super) fn product_key(number: usize) -> String {
    format!("sku-{number:08}")
}

/// Generates a catalog record. The same number always gives the same record.
fn product(number: usize) -> String {
    let mut rng = Rng::with_seed((number as u64).wrapping_mul(SEED_MULTIPLIER));
    let id = product_key(number);
    let first_adjective = ADJECTIVES[rng.usize(..ADJECTIVES.len())];
    let second_adjective = ADJECTIVES[rng.usize(..ADJECTIVES.len())];
    let noun = NOUNS[rng.usize(..NOUNS.len())];
    let model = rng.u32(..1000);
    let barcode = rng.u64(10_u64.pow(12)..10_u64.pow(13));
    let tenant = rng.u32(..5000);
    let category = rng.u32(..300);
    let price = rng.u32(100..99_999);
    let stock = rng.u32(..2000);
    let on_sale = rng.f32() < 0.8;
    let month = rng.u8(1..13);
    let day = rng.u8(1..29);
    let hour = rng.u8(..24);
    let minute = rng.u8(..60);
    let second = rng.u8(..60);
    format!(
        "{{\"id\":\"{id}\",\"title\":\"{first_adjective} {second_adjective} {noun} {model}\",\
         \"barcode\":\"{barcode}\",\"tenant\":{tenant},\"category\":\"cat-{category}\",\
         \"price\":{price},\"stock\":{stock},\"on_sale\":{on_sale},\
         \"updated_at\":\"2026-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z\"}}"
    )
}

/// A JSON Lines file of records, which the benchmark publishes and changes.
pub(super) struct Workload {
    pub(super) path: PathBuf,
    /// The offset at which each line starts, followed by the size of the file.
    line_offsets: Vec<u64>,
    file: File,
    /// Chooses the records to change.
    rng: Rng,
}

impl Workload {
    /// Writes the records to [`FILE`], which replaces any earlier workload of `env`.
    pub(super) fn write(env: &TestEnv, shape: &Shape) -> Self {
        let path = env.path(FILE);
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(&path).unwrap();
        let mut writer = BufWriter::new(&file);
        let mut offset = 0;
        let mut line_offsets = vec![offset];
        for number in 0..shape.record_count() {
            let line = shape.record(number) + "\n";
            writer.write_all(line.as_bytes()).unwrap();
            offset += line.len() as u64;
            line_offsets.push(offset);
        }
        // Sync the file here. Otherwise the kernel would write it to disk during a measurement.
        writer.into_inner().unwrap().sync_all().unwrap();
        Self { path, line_offsets, file, rng: Rng::with_seed(1) }
    }

    fn record_count(&self) -> usize {
        self.line_offsets.len() - 1
    }

    /// Returns the size of the file.
    pub(super) fn bytes(&self) -> u64 {
        self.line_offsets[self.record_count()]
    }

    /// Changes 1% of the records, and returns one of the changed records.
    pub(super) fn change_one_percent(&mut self) -> String {
        self.change(self.record_count().div_ceil(100))
    }

    /// Changes `count` different records, and returns one of the changed records.
    pub(super) fn change(&mut self, count: usize) -> String {
        let mut record = Vec::new();
        for number in self.rng.choose_multiple(0..self.record_count(), count) {
            let start = self.line_offsets[number];
            let newline = self.line_offsets[number + 1] - 1;
            record.resize((newline - start) as usize, 0);
            self.file.read_exact_at(&mut record, start).unwrap();
            change_one_digit(&mut record);
            self.file.write_all_at(&record, start).unwrap();
        }
        String::from_utf8(record).unwrap()
    }
}

/// Changes the last digit of a product's price, or the last digit of any other record.
fn change_one_digit(record: &mut [u8]) {
    // In a product, `stock` comes directly after `price`.
    let end = memchr::memmem::find(record, b",\"stock\"").unwrap_or(record.len());
    let index =
        record[..end].iter().rposition(u8::is_ascii_digit).expect("each record has a digit");
    let digit = record[index] - b'0';
    record[index] = b'0' + (digit + 1) % 10;
}
