//! Runs a source's query on PostgreSQL.
//!
//! The server converts each row to JSON, because only the server knows all of its types.

use std::{collections::BTreeMap, pin::pin};

use futures_util::TryStreamExt;
use tokio_postgres::{Client, SimpleQueryMessage, types::Type};

use super::{QueryError, ReadContext, RowSink, postgres_syntax::without_terminator};
use crate::sql::{Server, postgres::connection_settings, row_writer::RowWriter};

/// Starts a read-only transaction, in which values do not depend on the server's configuration.
///
/// A pooler such as PgBouncer gives the connection to another client afterwards. Therefore, no
/// setting outlasts the transaction, and no statement is prepared under a name.
const BEGIN_SQL: &str = "BEGIN READ ONLY; SET LOCAL TimeZone = 'UTC'; \
                         SET LOCAL extra_float_digits = 1; SET LOCAL bytea_output = 'hex'";

/// Runs `query` in a read-only transaction, and writes its rows to `sink`.
pub(super) async fn run_query(
    server: &Server,
    query: &str,
    context: &ReadContext,
    sink: RowSink,
) -> Result<(), QueryError> {
    let (config, tls) = connection_settings(server).map_err(QueryError::Driver)?;
    let (client, connection) = config.connect(tls).await?;
    let mut read = pin!(read_rows(client, query, context, sink));
    let connection_result = tokio::select! {
        biased;
        result = &mut read => return result,
        result = connection => result,
    };
    // The connection has ended, but all rows may have arrived before that. If they did not, the
    // connection's error explains the failure better than the client's.
    match (read.await, connection_result) {
        (Err(_), Err(connection_error)) => Err(connection_error.into()),
        (read_result, _) => read_result,
    }
}

async fn read_rows(
    client: Client,
    query: &str,
    context: &ReadContext,
    mut sink: RowSink,
) -> Result<(), QueryError> {
    let timeout = context.server_timeout_millis();
    client.batch_execute(&format!("{BEGIN_SQL}; SET LOCAL statement_timeout = {timeout}")).await?;

    // The query may contain a `--` comment, so a line break comes before the closing parenthesis.
    let subquery = format!("({}\n) result", without_terminator(query));
    // The writer is created only because that checks the column names.
    let names = column_names(&client, &subquery).await?;
    RowWriter::new(names, &BTreeMap::new()).map_err(QueryError::InvalidResult)?;

    let json_query = format!("SELECT row_to_json(result.*)::text FROM {subquery}");
    let no_params = std::iter::empty::<(&str, Type)>();
    let mut rows = pin!(client.query_typed_raw(&json_query, no_params).await?);
    while let Some(row) = rows.try_next().await? {
        // A `json` column keeps its line breaks. They can only be between tokens, so spaces can
        // replace them.
        let json: &str = row.try_get(0)?;
        let one_line =
            json.bytes().map(|byte| if byte == b'\n' || byte == b'\r' { b' ' } else { byte });
        sink.lines.extend(one_line);
        sink.lines.push(b'\n');
        if sink.is_full() {
            sink.flush().await;
        }
    }
    sink.flush().await;
    // All rows have arrived, so a failure to end the transaction does not matter.
    let _ = client.batch_execute("ROLLBACK").await;
    Ok(())
}

/// Returns the names of the columns of `subquery`, without running it.
async fn column_names(client: &Client, subquery: &str) -> Result<Vec<String>, QueryError> {
    // This call fails if the text has several statements. The next one would run them all.
    client.query_typed(&format!("SELECT FROM {subquery} LIMIT 0"), &[]).await?;
    // With any other call, the driver would prepare named statements to look up the column types.
    let messages = client.simple_query(&format!("SELECT * FROM {subquery} LIMIT 0")).await?;
    let mut names = Vec::new();
    for message in messages {
        if let SimpleQueryMessage::RowDescription(columns) = message {
            names.extend(columns.iter().map(|column| column.name().to_owned()));
        }
    }
    Ok(names)
}
