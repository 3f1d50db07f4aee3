//! Datasets as JSON Lines files, which are changed in place.

use std::{
    fs::File,
    io::{BufWriter, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use fastrand::Rng;

use crate::harness::{Run, TestEnv};

pub(super) const FILE: &str = "data.jsonl";

const ADJECTIVES: [&str; 16] = [
    "red", "blue", "green", "large", "small", "organic", "fresh", "classic", "premium", "light",
    "dark", "smart", "红色", "经典", "有机", "新款",
];
const NOUNS: [&str; 16] = [
    "tea", "coffee", "shirt", "phone", "cable", "lamp", "chair", "rice", "noodles", "soap",
    "bottle", "shoes", "绿茶", "大米", "手机", "台灯",
];

/// What the records are like, and how many there are. The key field is always `id`.
pub(super) enum Shape {
    /// Products of about 192 bytes.
    Catalog(usize),
    Tiny(usize),
    Huge(usize),
    Given(Vec<String>),
}

impl Shape {
    /// The records of any file that snapsync reads, with their key renamed.
    pub(super) async fn read(env: &TestEnv, file: &Path, key: &str) -> Self {
        let mut publish = env.command("publish given --key");
        publish.arg(key).arg(std::path::absolute(file).unwrap());
        Run::of(publish).await.ok();
        let (lines, label) = (env.run("export given").await.ok().stdout, format!("\"{key}\":"));
        Self::Given(lines.lines().map(|line| line.replacen(&label, "\"id\":", 1)).collect())
    }

    fn len(&self) -> usize {
        match self {
            Self::Catalog(records) | Self::Tiny(records) | Self::Huge(records) => *records,
            Self::Given(lines) => lines.len(),
        }
    }

    fn record(&self, number: usize) -> String {
        match self {
            Self::Catalog(_) => product(number),
            Self::Tiny(_) => format!("{{\"id\":\"{number:x}\",\"n\":{}}}", number % 10),
            Self::Huge(_) => {
                let products: Vec<_> =
                    (0..520).map(|index| product(number * 520 + index)).collect();
                format!("{{\"id\":\"{number}\",\"products\":[{}]}}", products.join(","))
            }
            Self::Given(lines) => lines[number].clone(),
        }
    }
}

pub(super) fn key(number: usize) -> String {
    format!("sku-{number:08}")
}

fn product(number: usize) -> String {
    let mut rng = Rng::with_seed((number as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let [first, second, noun] = [ADJECTIVES, ADJECTIVES, NOUNS].map(|words| words[rng.usize(..16)]);
    format!(
        "{{\"id\":\"{}\",\"title\":\"{first} {second} {noun} {}\",\"barcode\":\"{}\",\
         \"tenant\":{},\"category\":\"cat-{}\",\"price\":{},\"stock\":{},\"on_sale\":{},\
         \"updated_at\":\"2026-{:02}-{:02}T{:02}:{:02}:{:02}Z\"}}",
        key(number),
        rng.u32(..1000),
        rng.u64(10_u64.pow(12)..10_u64.pow(13)),
        rng.u32(..5000),
        rng.u32(..300),
        rng.u32(100..99_999),
        rng.u32(..2000),
        rng.f32() < 0.8,
        rng.u8(1..13),
        rng.u8(1..29),
        rng.u8(..24),
        rng.u8(..60),
        rng.u8(..60),
    )
}

/// The file of a env.
pub(super) struct Workload {
    pub(super) path: PathBuf,
    /// Where each line starts, and where the last one ends.
    starts: Vec<u64>,
    file: File,
    rng: Rng,
}

impl Workload {
    pub(super) fn write(env: &TestEnv, shape: &Shape) -> Self {
        let (path, mut starts) = (env.path(FILE), vec![0]);
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(&path).unwrap();
        let mut out = BufWriter::new(&file);
        for line in (0..shape.len()).map(|number| shape.record(number) + "\n") {
            out.write_all(line.as_bytes()).unwrap();
            starts.push(starts[starts.len() - 1] + line.len() as u64);
        }
        // Or the system would write it out in the middle of a measure.
        out.into_inner().unwrap().sync_all().unwrap();
        Self { path, starts, file, rng: Rng::with_seed(1) }
    }

    pub(super) fn records(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn bytes(&self) -> u64 {
        self.starts[self.records()]
    }

    /// Changes 1% of the records, and gives one of them.
    pub(super) fn change_some(&mut self) -> String {
        self.change(self.records().div_ceil(100))
    }

    /// Changes `count` different records in their price, or else their last digit. Gives one of them.
    pub(super) fn change(&mut self, count: usize) -> String {
        let mut line = Vec::new();
        for number in self.rng.choose_multiple(0..self.records(), count) {
            line.resize((self.starts[number + 1] - self.starts[number] - 1) as usize, 0);
            self.file.read_exact_at(&mut line, self.starts[number]).unwrap();
            let end = memchr::memmem::find(&line, b",\"stock\"").unwrap_or(line.len());
            let digit =
                line[..end].iter().rposition(u8::is_ascii_digit).expect("each record has a digit");
            line[digit] = b'0' + (line[digit] - b'0' + 1) % 10;
            self.file.write_all_at(&line, self.starts[number]).unwrap();
        }
        String::from_utf8(line).unwrap()
    }
}
