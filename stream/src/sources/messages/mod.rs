//! Decodes the JSON messages that Canal, Debezium and Maxwell send.
//!
//! - `canal`, `debezium` and `maxwell` each parse one format. This file has what they share.
//! - `decoder` decodes a source's messages in order.
//! - `origin_types` spells the values of Debezium and Maxwell as the origin does.
//! - `similar_tables` finds the tables whose names differ only in letter case.

mod canal;
mod debezium;
mod decoder;
mod maxwell;
mod origin_types;
mod similar_tables;
#[cfg(test)]
mod tests;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use snapsync_collector::{CellType, sql::row_writer::write_cell};
use snapsync_common::Timestamp;

pub(crate) use self::decoder::MessageDecoder;
use crate::{
    config::{DecodingOptions, MessageFormat},
    model::{ColumnsChanged, Event, EventBatch, JSON_NULL, ResyncRequired, Row, RowHeader},
    origin::mysql::statement::{ColumnChange, Statement, classify},
};

pub(super) const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// A row as it appears in a message: the name and the raw JSON value of each column.
type RawRow<'a> = IndexMap<String, &'a RawValue>;

/// The content of one message.
#[derive(Default)]
struct ParsedMessage {
    events: Vec<Event>,
    /// When the change was made, if the message says so.
    time: Option<Timestamp>,
    /// True for a statement that writes rows, if those rows may follow in messages of their own.
    may_precede_rows: bool,
    /// True for a Debezium message that does not say how its values are encoded.
    lacks_schema: bool,
}

impl ParsedMessage {
    /// Parses `message`. If any part of it cannot be read, its only event is [`Event::Malformed`].
    fn new(message: &[u8], decoding: &DecodingOptions) -> Self {
        parse(message, decoding).unwrap_or_else(|cause| {
            let cause = format!("no {:?} message (is `format` right?): {cause}", decoding.format);
            let message = String::from_utf8_lossy(message).into();
            Self::with_events(vec![Event::Malformed { message, cause }], None)
        })
    }

    fn with_events(events: Vec<Event>, time: Option<Timestamp>) -> Self {
        Self { events, time, ..Self::default() }
    }

    fn add_to(self, batch: &mut EventBatch) {
        batch.events.extend(self.events);
        batch.time = batch.time.or(self.time);
    }
}

/// Adds all events of one `message` to `batch`, without regard to other messages or to an origin.
pub(crate) fn decode(message: &[u8], decoding: &DecodingOptions, batch: &mut EventBatch) {
    ParsedMessage::new(message, decoding).add_to(batch);
}

fn parse(message: &[u8], decoding: &DecodingOptions) -> Result<ParsedMessage, String> {
    // After a delete, Debezium sends an empty message for Kafka's log compaction.
    if matches!(message.trim_ascii(), b"" | b"null") {
        return Ok(ParsedMessage::default());
    }
    if message.len() > MAX_MESSAGE_BYTES {
        return Err("the message is larger than the limit of 64 MiB".into());
    }
    match decoding.format {
        MessageFormat::Canal => canal::parse(message, decoding),
        MessageFormat::Debezium => debezium::parse(message, decoding),
        MessageFormat::Maxwell => maxwell::parse(message),
    }
}

fn parse_json<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| error.to_string())
}

/// Converts `raw` into a [`Row`].
///
/// For each value that is not null, `write_value` gets the column's name and the raw JSON, and
/// appends the converted JSON.
fn build_row(
    raw: &RawRow<'_>,
    write_value: impl Fn(&str, &str, &mut Vec<u8>) -> Result<(), String>,
) -> Result<Row, String> {
    let header = RowHeader::new(raw.keys());
    Row::build(&header, |index, out| match raw.get_index(index) {
        Some((name, value)) if value.get() != "null" => write_value(name, value.get(), out),
        _ => write_unconverted("null", out),
    })
}

/// Appends `json` without its whitespace. Fails if it is nested more deeply than a record may be.
fn write_unconverted(json: &str, out: &mut Vec<u8>) -> Result<(), String> {
    if json.starts_with(['{', '[']) {
        return write_cell(json, CellType::Json, out);
    }
    out.extend_from_slice(json.as_bytes());
    Ok(())
}

/// Appends the value of a JSON column that a message has as `text`.
fn write_json_column(text: &str, out: &mut Vec<u8>) -> Result<(), String> {
    if text == "null" {
        out.extend_from_slice(JSON_NULL.as_bytes());
        return Ok(());
    }
    write_cell(text, CellType::Json, out)
}

/// Returns the events for a message that contains an SQL statement instead of rows.
///
/// The result is empty if the statement changes no rows.
fn statement_events(sql: &str, database: &str) -> Vec<Event> {
    match classify(sql, database) {
        Statement::RemovesAllRows(tables) => vec![truncation_event(tables)],
        Statement::CreatesEmptyTable(table) => {
            vec![Event::ColumnsChanged(ColumnsChanged { table, columns: Vec::new(), schema: None })]
        }
        Statement::ChangesColumns { table, changes } => {
            let columns = changes.iter().flat_map(ColumnChange::names).cloned().collect();
            vec![Event::ColumnsChanged(ColumnsChanged { table, columns, schema: None })]
        }
        Statement::ChangesSchema(tables) | Statement::WritesRows(tables) => {
            vec![Event::ResyncRequired(ResyncRequired {
                tables: Some(tables),
                cause: "a table was changed by a statement".into(),
                is_truncated: false,
                schema: None,
            })]
        }
        _ => Vec::new(),
    }
}

/// Returns the event which says that `tables` have lost all their rows.
fn truncation_event(tables: Vec<String>) -> Event {
    Event::ResyncRequired(ResyncRequired {
        tables: Some(tables),
        cause: "a table was emptied".into(),
        is_truncated: true,
        schema: None,
    })
}

/// Returns a decimal point and `digits`, cut or padded with zeros to the length `precision`.
///
/// Returns an empty string if `precision` is zero.
fn format_fraction(digits: &str, precision: usize) -> String {
    if precision == 0 { String::new() } else { format!(".{digits:0<precision$.precision$}") }
}
