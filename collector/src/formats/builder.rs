//! Builds one collection from the inputs of a source.

use std::{io::Read, sync::atomic::AtomicU64};

use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;

use super::{Encoding, Format, FormatOptions, csv, json, parser::InputParser};
use crate::{
    CollectError, Collection, RecordRules,
    formats::error::ParseError,
    publish::collection::{RecordBatch, RecordSlot},
};

/// Gathers the records of one or more inputs, such as files or HTTP pages, into a collection.
pub(crate) struct CollectionBuilder {
    rules: RecordRules,
    /// The word that messages use for a position in an input: "line" or "row".
    position_unit: &'static str,
    batches: Vec<RecordBatch>,
    slots: Mutex<Vec<RecordSlot>>,
    /// The size of all keys and values so far.
    raw_bytes: AtomicU64,
}

impl CollectionBuilder {
    pub(crate) fn new(rules: RecordRules) -> Self {
        Self {
            rules,
            position_unit: "line",
            batches: Vec::new(),
            slots: Mutex::default(),
            raw_bytes: AtomicU64::new(0),
        }
    }

    /// Makes messages give row numbers instead of line numbers.
    pub(crate) fn with_row_numbers(self) -> Self {
        Self { position_unit: "row", ..self }
    }

    /// Parses one input to its end, and returns how many records it had.
    ///
    /// Messages refer to the input as `input_name`.
    pub(crate) fn add_input(
        &mut self,
        input_name: &str,
        input: impl Read + Send,
        format: Format,
        options: &FormatOptions,
    ) -> Result<usize, CollectError> {
        let converted_from = options.encoding.and_then(Encoding::unless_utf8);
        let text = DecodeReaderBytesBuilder::new()
            .encoding(converted_from)
            .bom_override(true)
            .strip_bom(true)
            .utf8_passthru(true)
            .build(input);
        let parser = InputParser {
            input_name: input_name.into(),
            rules: &self.rules,
            converted_from,
            raw_bytes: &self.raw_bytes,
            slots: &self.slots,
            earlier_batches: self.batches.len(),
        };
        let parsed = match (format, options.at.as_deref()) {
            (Format::Json, pointer) => json::read_document(&parser, text, pointer),
            (_, Some(_)) => {
                Err(ParseError::WholeInput("`at` applies only to the json format".into()))
            }
            (Format::Jsonl, None) => json::read_lines(&parser, text),
            (Format::Csv, None) => csv::read(&parser, text, options.delimiter),
        };
        let batches =
            parsed.map_err(|error| error.with_input_name(input_name, self.position_unit))?;
        let record_count = batches.iter().map(RecordBatch::records).sum();
        self.batches.extend(batches);
        Ok(record_count)
    }

    /// Returns the records of all inputs as one collection. Fails if a key appears twice.
    pub(crate) fn finish(self) -> Result<Collection, CollectError> {
        Collection::from_batches(self.batches, self.slots.into_inner(), self.position_unit)
    }
}
