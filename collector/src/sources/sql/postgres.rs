//! Runs a source's query on PostgreSQL.
//!
//! The server converts each row to JSON, because only the server knows all of its types.

use std::{collections::BTreeMap, pin::pin};

use futures_util::TryStreamExt;
use tokio_postgres::Client;

use super::{QueryError, ReadContext, RowSink};
use crate::sql::{Server, postgres::connection_settings, row_writer::RowWriter};

/// Makes values independent of the server's configuration, and makes the session read-only.
const SESSION_SETUP: &str = "SET TimeZone = 'UTC'; SET extra_float_digits = 1; \
                             SET bytea_output = 'hex'; SET default_transaction_read_only = on";

/// Runs `query` in a read-only session, and writes its rows to `sink`.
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
    client.batch_execute(&format!("{SESSION_SETUP}; SET statement_timeout = {timeout}")).await?;

    // The writer is created only because that checks the column names.
    let statement = client.prepare(query).await?;
    let names = statement.columns().iter().map(|column| column.name().into()).collect();
    RowWriter::new(names, &BTreeMap::new()).map_err(QueryError::InvalidResult)?;

    // The query may end with a `--` comment, so a line break comes before the closing parenthesis.
    let query = query.trim_end().trim_end_matches(';');
    let json_query = format!("SELECT row_to_json(result.*)::text FROM ({query}\n) result");
    let no_params = std::iter::empty::<&str>();
    let mut rows = pin!(client.query_raw(&json_query, no_params).await?);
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
    Ok(())
}
