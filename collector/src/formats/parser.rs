//! What all formats share while they parse one input.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use parking_lot::Mutex;

use super::blocks::line_at;
use crate::{
    RecordRules,
    formats::error::ParseError,
    publish::collection::{OVERHEAD_PER_RECORD, RecordBatch, RecordSlot, dataset_too_large},
};

pub(super) const NOT_UTF8_MESSAGE: &str =
    "the text is not UTF-8: set `encoding`, for example to gbk, windows-1252 or utf-16le";

/// Checks the text of one input, and runs a format's parsing function on all cores.
pub(crate) struct InputParser<'a> {
    pub(super) input_name: Arc<str>,
    pub(super) rules: &'a RecordRules,
    /// The encoding that the text was converted from, if the settings name one.
    pub(super) converted_from: Option<&'static encoding_rs::Encoding>,
    /// Whether the input is the reply of a service, and so may be an error instead of data.
    pub(super) is_reply: bool,
    /// The size of the keys and values of the whole collection so far.
    pub(super) raw_bytes: &'a AtomicU64,
    /// The slots of the whole collection so far.
    pub(super) slots: &'a Mutex<Vec<RecordSlot>>,
    /// How many batches the earlier inputs of the collection produced.
    pub(super) earlier_batches: usize,
}

impl InputParser<'_> {
    /// Returns an empty batch with room for `capacity` bytes.
    pub(super) fn new_batch(&self, capacity: usize) -> RecordBatch {
        RecordBatch::new(&self.input_name, self.rules.limits, capacity)
    }

    /// Returns `bytes` as text, or an error if they were not valid in the input's encoding.
    pub(super) fn check_text<'b>(
        &self,
        bytes: &'b [u8],
        first_line: u32,
    ) -> Result<&'b str, ParseError> {
        let error_at =
            |offset, cause| ParseError::AtLine(line_at(bytes, first_line, offset), cause);
        let text = str::from_utf8(bytes)
            .map_err(|error| error_at(error.valid_up_to(), NOT_UTF8_MESSAGE.into()))?;
        // The decoder puts the replacement character in place of bytes that it cannot read.
        if let Some(encoding) = self.converted_from
            && let Some(offset) = text.find(char::REPLACEMENT_CHARACTER)
        {
            let cause = format!("the text is not {}: check `encoding`", encoding.name());
            return Err(error_at(offset, cause));
        }
        Ok(text)
    }

    /// Parses `blocks` on all cores. Returns their batches in input order, or the first error.
    ///
    /// It starts its own threads, because waiting for a slow source must not block a shared pool.
    pub(super) fn parse_in_parallel<T: Send>(
        &self,
        blocks: impl Iterator<Item = Result<T, ParseError>> + Send,
        parse: impl Fn(T) -> Result<RecordBatch, ParseError> + Sync,
    ) -> Result<Vec<RecordBatch>, ParseError> {
        let blocks = Mutex::new(blocks.enumerate());
        let results = Mutex::new(Vec::new());
        let has_failed = AtomicBool::new(false);
        let work = || {
            while !has_failed.load(Relaxed) {
                let next_block = blocks.lock().next();
                let Some((index, block)) = next_block else { break };
                let result = block.and_then(&parse).and_then(|batch| self.register(index, batch));
                has_failed.fetch_or(result.is_err(), Relaxed);
                results.lock().push((index, result));
            }
        };
        thread::scope(|scope| {
            for _ in 1..rayon::current_num_threads() {
                scope.spawn(work);
            }
            work();
        });
        let mut results = results.into_inner();
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Adds a batch's slots and size to those of the collection, and enforces `limits.dataset`.
    pub(super) fn register(
        &self,
        index: usize,
        mut batch: RecordBatch,
    ) -> Result<RecordBatch, ParseError> {
        let limits = self.rules.limits;
        let mut slots = self.slots.lock();
        batch.move_slots_to(self.earlier_batches + index, &mut slots);
        let batch_bytes = batch.raw_bytes();
        let total_bytes = self.raw_bytes.fetch_add(batch_bytes, Relaxed) + batch_bytes;
        if total_bytes > limits.dataset.0 {
            return Err(ParseError::WholeInput(dataset_too_large(limits)));
        }
        // Without this check, tiny records could take many times more memory than the limit.
        if slots.len() as u64 * OVERHEAD_PER_RECORD > limits.dataset.0 {
            return Err(ParseError::WholeInput(format!(
                "{}, because each record takes at least {OVERHEAD_PER_RECORD} bytes",
                dataset_too_large(limits)
            )));
        }
        Ok(batch)
    }
}
