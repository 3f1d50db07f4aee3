//! Builds one collection from the inputs of a source.

use std::{io::Read, sync::atomic::AtomicU64};

use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;
use snapsync_common::Digest;

use super::{Encoding, Format, FormatOptions, Sample, csv, json, parser::InputParser};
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
    /// Whether the inputs are the replies of a service.
    has_replies: bool,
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
            has_replies: false,
            batches: Vec::new(),
            slots: Mutex::default(),
            raw_bytes: AtomicU64::new(0),
        }
    }

    /// Makes messages give row numbers instead of line numbers.
    pub(crate) fn with_row_numbers(self) -> Self {
        Self { position_unit: "row", ..self }
    }

    /// Says that the inputs are the replies of a service. A JSON reply must not be one object.
    pub(crate) fn for_replies(self) -> Self {
        Self { has_replies: true, ..self }
    }

    /// Parses one input to its end, and returns how many records it had. An input that fails adds
    /// no records, so it can be tried again.
    ///
    /// Messages refer to the input as `input_name`.
    pub(crate) fn add_input(
        &mut self,
        input_name: &str,
        input: impl Read + Send,
        format: Format,
        options: &FormatOptions,
    ) -> Result<usize, CollectError> {
        let earlier_records = self.slots.get_mut().len();
        let earlier_bytes = *self.raw_bytes.get_mut();
        match read_as_text(input, |text| self.parse(input_name, text, format, options)) {
            Ok(batches) => {
                let record_count = batches.iter().map(RecordBatch::records).sum();
                self.batches.extend(batches);
                Ok(record_count)
            }
            Err(error) => {
                self.slots.get_mut().truncate(earlier_records);
                *self.raw_bytes.get_mut() = earlier_bytes;
                Err(error.with_input_name(input_name, self.position_unit))
            }
        }
    }

    /// Reads a whole JSON input within the limits, so that a source can examine it before adding it.
    pub(crate) fn read_document(
        &self,
        input_name: &str,
        input: impl Read + Send,
    ) -> Result<Vec<u8>, CollectError> {
        read_as_text(input, |text| json::read_whole_document(text, self.rules.limits))
            .map_err(|error| error.with_input_name(input_name, self.position_unit))
    }

    /// Returns the digest of the last `record_count` records, which must be those of whole inputs.
    pub(crate) fn digest_of_last(&self, record_count: usize) -> Digest {
        self.slots.lock().iter().rev().take(record_count).map(|slot| slot.digest).sum()
    }

    fn parse(
        &self,
        input_name: &str,
        input: impl Read + Send,
        format: Format,
        options: &FormatOptions,
    ) -> Result<Vec<RecordBatch>, ParseError> {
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
            is_reply: self.has_replies,
            raw_bytes: &self.raw_bytes,
            slots: &self.slots,
            earlier_batches: self.batches.len(),
        };
        let wrong_setting = |cause: &str| Err(ParseError::WholeInput(cause.into()));
        match format {
            Format::Csv | Format::Jsonl if options.at.is_some() => {
                wrong_setting("`at` applies only to the json format")
            }
            Format::Json | Format::Jsonl if options.skip.is_some() => {
                wrong_setting("`skip` applies only to the csv format")
            }
            Format::Json => json::read_document(&parser, text, options.at.as_deref()),
            Format::Jsonl => json::read_lines(&parser, text),
            Format::Csv => csv::read(&parser, text, options),
        }
    }

    /// Returns the records of all inputs as one collection. Fails if a key appears twice.
    pub(crate) fn finish(self) -> Result<Collection, CollectError> {
        Collection::from_batches(self.batches, self.slots.into_inner(), self.position_unit)
    }
}

/// Passes `input` to `read`, which expects text. If it is binary, the error says what it is.
fn read_as_text<T>(
    mut input: impl Read + Send,
    read: impl FnOnce(&mut (dyn Read + Send)) -> Result<T, ParseError>,
) -> Result<T, ParseError> {
    let sample = Sample::read(&mut input).map_err(ParseError::Unreadable)?;
    if let Some(description) = sample.describe_known_kind() {
        return Err(ParseError::WholeInput(description.into()));
    }
    let error = match read(&mut sample.0.as_slice().chain(input)) {
        Err(error @ (ParseError::AtLine(..) | ParseError::WholeInput(_))) => error,
        result => return result,
    };
    match sample.describe_if_binary() {
        Some(description) => Err(ParseError::WholeInput(description.into())),
        None => Err(error),
    }
}
