//! Runs a source's query on MySQL or MariaDB.

use mysql_async::{Conn, prelude::Queryable};

use super::{OpenConnection, QueryError, ReadContext, RowSink, Session};
use crate::sql::{
    Server,
    mysql::{JsonEncoding, MAX_PACKET_BYTES, options},
    mysql_query::{check_columns, incomplete_result_cause, prepare},
    row_writer::RowWriter,
};

/// Runs `query` in a read-only session, and writes its rows to `sink`.
pub(super) async fn run_query(
    server: &Server,
    query: &str,
    context: &ReadContext,
    session: &mut Session,
    mut sink: RowSink,
) -> Result<(), QueryError> {
    let mut connection = match session.open.take() {
        Some(OpenConnection::Mysql(connection)) => connection,
        _ => connect(server, session.is_shared).await?,
    };
    connection.query_drop(set_timeout_statement(context.server_timeout_millis())).await?;

    let statement = prepare(&mut connection, query).await?;
    // `exec_iter` uses the binary protocol. The text protocol would round a FLOAT to six digits.
    let mut result = connection.exec_iter(statement, ()).await?;
    let columns = result.columns_ref();
    check_columns(columns).map_err(QueryError::InvalidResult)?;
    let names = columns.iter().map(|column| column.name_str().into()).collect();
    let encodings: Vec<_> = columns.iter().map(JsonEncoding::for_column).collect();
    let writer = RowWriter::new(names, &context.rules.types).map_err(QueryError::InvalidResult)?;
    while let Some(row) = result.next().await? {
        let write_value = |index: usize, out: &mut _| encodings[index].write(&row[index], out);
        writer.write(&mut sink.lines, write_value).map_err(QueryError::InvalidResult)?;
        if sink.is_full() {
            sink.flush().await;
        }
    }
    sink.flush().await;
    result.drop_result().await?;
    if let Some(cause) = incomplete_result_cause(&mut connection).await? {
        return Err(QueryError::InvalidResult(cause));
    }
    if session.queries_left > 0 {
        session.open = Some(OpenConnection::Mysql(connection));
    } else {
        // All rows have arrived, so a failure to disconnect does not matter.
        let _ = connection.disconnect().await;
    }
    Ok(())
}

async fn connect(server: &Server, needs_transaction: bool) -> Result<Conn, QueryError> {
    let mut connection =
        Conn::new(options(server)?.max_allowed_packet(Some(MAX_PACKET_BYTES))).await?;
    connection.query_drop("SET SESSION TRANSACTION READ ONLY").await?;
    if needs_transaction {
        // At any other level, the server would ignore the request for a snapshot.
        connection.query_drop("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
        connection.query_drop("START TRANSACTION WITH CONSISTENT SNAPSHOT").await?;
    }
    Ok(connection)
}

/// Returns a statement that sets the query timeout on both MariaDB and MySQL.
///
/// MariaDB executes only the first comment in it, and MySQL only the second.
fn set_timeout_statement(millis: u128) -> String {
    format!(
        "SET @_ = 0 /*M!, max_statement_time = {millis} / 1000 */ \
         /*!50708, max_execution_time = {millis} */"
    )
}
