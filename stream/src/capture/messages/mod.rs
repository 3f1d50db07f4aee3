//! The JSON that Canal, Debezium and Maxwell send.

mod canal;
mod debezium;
mod maxwell;
#[cfg(test)]
mod tests;

use indexmap::IndexMap;
use serde_json::value::RawValue;
use snapsync_collector::{CellType, sql::row_writer::write_cell};
use snapsync_common::Timestamp;

use super::{
    Batch, Event, Upheaval,
    binlog::statement::{Statement, classify},
};
use crate::{
    config::{Dialect, Format},
    row::{Header, Row},
};

/// The largest message, in bytes.
pub(super) const LONGEST: usize = 64 << 20;

/// A row as a message has it.
type Fields<'a> = IndexMap<String, &'a RawValue>;
/// What one message says, and when that happened.
type Told = (Vec<Event>, Option<Timestamp>);

/// Adds what `message` says to `batch`: all of it, or that it is malformed.
pub(crate) fn read(message: &[u8], dialect: &Dialect, batch: &mut Batch) {
    let told = match (message.trim_ascii(), dialect.format) {
        // Debezium follows a delete with an empty message, for Kafka's compaction.
        (b"" | b"null", _) => return,
        _ if message.len() > LONGEST => {
            Err("the message is larger than the limit of 64 MiB".into())
        }
        (_, Format::Canal) => canal::read(message, dialect),
        (_, Format::Debezium) => debezium::read(message),
        (_, Format::Maxwell) => maxwell::read(message),
    };
    match told {
        Ok((events, time)) => {
            batch.events.extend(events);
            batch.time = batch.time.or(time);
        }
        Err(cause) => {
            let cause = format!("no {:?} message (is `format` right?): {cause}", dialect.format);
            batch
                .events
                .push(Event::Malformed { message: String::from_utf8_lossy(message).into(), cause });
        }
    }
}

fn parse<'a, T: serde::Deserialize<'a>>(message: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(message).map_err(|error| error.to_string())
}

/// `write` appends the JSON for a column's name and its value in the message.
fn row(
    fields: &Fields<'_>,
    write: impl Fn(&str, &str, &mut Vec<u8>) -> Result<(), String>,
) -> Result<Row, String> {
    Row::build(&Header::new(fields.keys()), |index, out| match fields.get_index(index) {
        Some((name, value)) if value.get() != "null" => write(name, value.get(), out),
        _ => verbatim("null", out),
    })
}

/// Appends JSON without its spaces, unless it nests deeper than a record may.
fn verbatim(json: &str, out: &mut Vec<u8>) -> Result<(), String> {
    if json.starts_with(['{', '[']) {
        return write_cell(json, CellType::Json, out);
    }
    out.extend_from_slice(json.as_bytes());
    Ok(())
}

/// What a statement that a message quotes means for the tables that it names.
fn upheaval(sql: &str, database: &str) -> Vec<Event> {
    let (tables, is_emptied) = match classify(sql, database) {
        Statement::Empties(tables) => (tables, true),
        Statement::Reshapes(tables) | Statement::Writes(tables) => (tables, false),
        _ => return Vec::new(),
    };
    let cause =
        if is_emptied { "a table was emptied" } else { "a table was changed by a statement" };
    vec![Event::Upheaval(Upheaval {
        tables: Some(tables),
        cause: cause.into(),
        is_emptied,
        schema: None,
    })]
}

/// The fraction of a second, with the point, in `digits` digits.
fn fraction(written: &str, digits: usize) -> String {
    if digits == 0 { String::new() } else { format!(".{written:0<digits$.digits$}") }
}
