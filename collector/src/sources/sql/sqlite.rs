//! SQLite, opened read-only.

use std::path::Path;

use rusqlite::{Connection, InterruptHandle, OpenFlags, types::ValueRef};
use tokio::task::spawn_blocking;

use super::{
    QueryError, Reading, Sink,
    row_writer::{RowWriter, write_binary, write_json, write_text},
};
use crate::RecordRules;

pub(super) async fn read(
    path: &Path,
    query: &str,
    reading: &Reading,
    sink: Sink,
) -> Result<(), QueryError> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let _at_a_timeout = Interrupt(connection.get_interrupt_handle());
    let (query, rules) = (query.to_owned(), reading.rules.clone());
    spawn_blocking(move || read_rows(&connection, &query, &rules, sink)).await?
}

fn read_rows(
    connection: &Connection,
    query: &str,
    rules: &RecordRules,
    mut sink: Sink,
) -> Result<(), QueryError> {
    // rusqlite's own message says more than the code that it wraps.
    let failed = |error: rusqlite::Error| QueryError::Failed(error.to_string());
    let mut statement = connection.prepare(query).map_err(failed)?;
    let names = statement.column_names().map(String::from).collect();
    let writer = RowWriter::new(names, &rules.types).map_err(QueryError::Unusable)?;
    let mut rows = statement.query([]).map_err(failed)?;
    while let Some(row) = rows.next().map_err(failed)? {
        let value = |index, out: &mut _| write(row.get_ref_unwrap(index), out);
        writer.write(&mut sink.lines, value).map_err(QueryError::Unusable)?;
        if sink.is_full() && !hand_over(&mut sink) {
            break;
        }
    }
    hand_over(&mut sink);
    Ok(())
}

/// Returns false if the parser has stopped, which it does only with an error.
fn hand_over(sink: &mut Sink) -> bool {
    sink.sender.blocking_send(Ok(std::mem::take(&mut sink.lines).into())).is_ok()
}

fn write(value: ValueRef<'_>, out: &mut Vec<u8>) -> Result<(), String> {
    match value {
        ValueRef::Null => out.extend_from_slice(b"null"),
        ValueRef::Integer(number) => write_json(&number, out),
        ValueRef::Real(number) => write_json(&number, out),
        ValueRef::Text(text) => write_text(text, out)?,
        ValueRef::Blob(bytes) => write_binary(bytes, out),
    }
    Ok(())
}

/// Stops a running query when it is dropped.
struct Interrupt(InterruptHandle);

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.0.interrupt();
    }
}
