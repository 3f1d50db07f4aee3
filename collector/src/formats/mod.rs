//! Turns CSV, JSON and JSON Lines into records.
//!
//! Each format cuts its input into pieces of whole records, and all cores parse the pieces.

mod blocks;
mod csv;
mod flat;
mod json;
mod object;
mod syntax;
#[cfg(test)]
mod tests;

use std::{
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;

pub(crate) use self::json::follow;
pub use self::{
    csv::cell::write as write_cell,
    syntax::{Delimiter, Encoding, Format, FormatOptions},
};
use crate::{
    CollectError, Collection, RecordRules,
    error::Flaw,
    publish::collection::{Batch, Slot},
};

/// Gathers the records of one or more inputs into a collection.
pub(crate) struct Intake {
    rules: RecordRules,
    /// What a line of input is to the user.
    unit: &'static str,
    batches: Vec<Batch>,
    slots: Mutex<Vec<Slot>>,
    raw_bytes: AtomicU64,
}

impl Intake {
    pub(crate) fn new(rules: RecordRules) -> Self {
        Self {
            rules,
            unit: "line",
            batches: Vec::new(),
            slots: Mutex::default(),
            raw_bytes: AtomicU64::new(0),
        }
    }

    /// Makes messages speak of rows instead of lines.
    pub(crate) fn counting_rows(self) -> Self {
        Self { unit: "row", ..self }
    }

    /// Parses one input to its end, and counts its records. `origin` is its name in messages.
    pub(crate) fn read(
        &mut self,
        origin: &str,
        input: impl Read + Send,
        format: Format,
        syntax: &FormatOptions,
    ) -> Result<usize, CollectError> {
        let transcoded = syntax.encoding.and_then(Encoding::unless_utf8);
        let text = DecodeReaderBytesBuilder::new()
            .encoding(transcoded)
            .bom_override(true)
            .strip_bom(true)
            .utf8_passthru(true)
            .build(input);
        let job = Job {
            origin: origin.into(),
            rules: &self.rules,
            transcoded,
            raw_bytes: &self.raw_bytes,
            slots: &self.slots,
            batches_before: self.batches.len(),
        };
        let parsed = match (format, syntax.at.as_deref()) {
            (Format::Json, at) => json::read_document(&job, text, at),
            (_, Some(_)) => Err(Flaw::Whole("`at` applies only to the json format".into())),
            (Format::Jsonl, None) => json::read_lines(&job, text),
            (Format::Csv, None) => csv::read(&job, text, syntax.delimiter),
        };
        let batches = parsed.map_err(|flaw| flaw.named(origin, self.unit))?;
        let records = batches.iter().map(Batch::records).sum();
        self.batches.extend(batches);
        Ok(records)
    }

    pub(crate) fn finish(self) -> Result<Collection, CollectError> {
        Collection::from_batches(self.batches, self.slots.into_inner(), self.unit)
    }
}

/// The reading of one input.
struct Job<'a> {
    origin: Arc<str>,
    rules: &'a RecordRules,
    /// The encoding that the text was converted from, if the settings name one.
    transcoded: Option<&'static encoding_rs::Encoding>,
    raw_bytes: &'a AtomicU64,
    slots: &'a Mutex<Vec<Slot>>,
    batches_before: usize,
}

impl Job<'_> {
    fn batch(&self, bytes: usize) -> Batch {
        Batch::new(&self.origin, self.rules.limits, bytes)
    }

    /// `bytes`, which start on `line`, as text.
    fn text<'b>(&self, bytes: &'b [u8], line: u32) -> Result<&'b str, Flaw> {
        let at = |offset, cause| Flaw::At(blocks::Lines::new(bytes, line).at(offset), cause);
        let text =
            str::from_utf8(bytes).map_err(|error| at(error.valid_up_to(), NOT_UTF8.into()))?;
        // The decoder puts this character in place of bytes that it cannot read.
        match self.transcoded.and_then(|encoding| Some((encoding.name(), text.find('\u{FFFD}')?))) {
            Some((name, offset)) => {
                Err(at(offset, format!("the text is not {name}: check `encoding`")))
            }
            None => Ok(text),
        }
    }

    /// Parses `pieces` on all cores. Gives their batches in order, or the first flaw.
    ///
    /// The threads are its own, because waiting for a slow source must not hold up a shared pool.
    fn parse_all<T: Send>(
        &self,
        pieces: impl Iterator<Item = Result<T, Flaw>> + Send,
        parse: impl Fn(T) -> Result<Batch, Flaw> + Sync,
    ) -> Result<Vec<Batch>, Flaw> {
        let (pieces, parsed) = (Mutex::new(pieces.enumerate()), Mutex::new(Vec::new()));
        let failed = AtomicBool::new(false);
        let next = || if failed.load(Relaxed) { None } else { pieces.lock().next() };
        let work = || {
            while let Some((index, piece)) = next() {
                let batch = piece.and_then(&parse).and_then(|batch| self.count(index, batch));
                failed.fetch_or(batch.is_err(), Relaxed);
                parsed.lock().push((index, batch));
            }
        };
        thread::scope(|scope| {
            for _ in 1..rayon::current_num_threads() {
                scope.spawn(work);
            }
            work();
        });
        let mut parsed = parsed.into_inner();
        parsed.sort_by_key(|(index, _)| *index);
        parsed.into_iter().map(|(_, batch)| batch).collect()
    }

    fn count(&self, index: usize, mut batch: Batch) -> Result<Batch, Flaw> {
        batch.spill(self.batches_before + index, &mut self.slots.lock());
        let total = self.raw_bytes.fetch_add(batch.raw_bytes(), Relaxed) + batch.raw_bytes();
        if total > self.rules.limits.dataset.0 { Err(self.dataset_too_large()) } else { Ok(batch) }
    }

    fn dataset_too_large(&self) -> Flaw {
        let limit = self.rules.limits.dataset;
        Flaw::Whole(format!("the dataset is larger than the limit of {limit} (`limits.dataset`)"))
    }
}

const NOT_UTF8: &str =
    "the text is not UTF-8: set `encoding`, for example to gbk, windows-1252 or utf-16le";
