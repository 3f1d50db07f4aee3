//! Runs a source's query on a SQLite file.

use std::path::Path;

use rusqlite::{Connection, InterruptHandle, OpenFlags, types::ValueRef};
use tokio::task::spawn_blocking;

use super::{OpenConnection, QueryError, ReadContext, RowSink, Session};
use crate::{
    RecordRules,
    sql::row_writer::{RowWriter, write_binary, write_json, write_text},
};

/// Opens the file read-only, runs `query`, and writes its rows to `sink`.
pub(super) async fn run_query(
    path: &Path,
    query: &str,
    context: &ReadContext,
    session: &mut Session,
    sink: RowSink,
) -> Result<(), QueryError> {
    let connection = match session.open.take() {
        Some(OpenConnection::Sqlite(connection)) => connection,
        _ => {
            let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            // The transaction takes no lock until its first query.
            connection.execute_batch("BEGIN")?;
            connection
        }
    };
    // A timeout drops this future, and the guard then stops the query on the other thread.
    let _guard = InterruptOnDrop(connection.get_interrupt_handle());
    let query = query.to_owned();
    let rules = context.rules.clone();
    let read = move || read_rows(&connection, &query, &rules, sink).map(|()| connection);
    let connection = spawn_blocking(read).await??;
    session.open = (session.queries_left > 0).then_some(OpenConnection::Sqlite(connection));
    Ok(())
}

fn read_rows(
    connection: &Connection,
    query: &str,
    rules: &RecordRules,
    mut sink: RowSink,
) -> Result<(), QueryError> {
    // rusqlite's own message says more than its root cause, which is only an error code.
    let driver_error = |error: rusqlite::Error| QueryError::Driver(error.to_string());
    let mut statement = connection.prepare(query).map_err(driver_error)?;
    let names = statement.column_names().map(String::from).collect();
    let writer = RowWriter::new(names, &rules.types).map_err(QueryError::InvalidResult)?;
    let mut rows = statement.query([]).map_err(driver_error)?;
    while let Some(row) = rows.next().map_err(driver_error)? {
        let write_column = |index, out: &mut _| write_value(row.get_ref_unwrap(index), out);
        writer.write(&mut sink.lines, write_column).map_err(QueryError::InvalidResult)?;
        if sink.is_full() {
            let parser_is_running = sink.flush_blocking();
            if !parser_is_running {
                break;
            }
        }
    }
    sink.flush_blocking();
    Ok(())
}

/// Appends `value` to `out` as JSON.
fn write_value(value: ValueRef<'_>, out: &mut Vec<u8>) -> Result<(), String> {
    match value {
        ValueRef::Null => out.extend_from_slice(b"null"),
        ValueRef::Integer(number) => write_json(&number, out),
        ValueRef::Real(number) => write_json(&number, out),
        ValueRef::Text(text) => write_text(text, out)?,
        ValueRef::Blob(bytes) => write_binary(bytes, out),
    }
    Ok(())
}

/// Stops the connection's running query when it is dropped.
struct InterruptOnDrop(InterruptHandle);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        self.0.interrupt();
    }
}
