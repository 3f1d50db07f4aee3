//! Runs a source's query on PostgreSQL.
//!
//! The server converts each row to JSON, because only the server knows all of its types.

use std::{collections::BTreeMap, pin::pin};

use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use tokio_postgres::{Client, SimpleQueryMessage, types::Type};

use super::{OpenConnection, QueryError, ReadContext, RowSink, Session};
use crate::sql::{
    Server,
    postgres::{BEGIN_SQL, connection_settings, without_terminator},
    row_writer::RowWriter,
};

/// Makes all queries of the transaction see the database at the same moment.
const SAME_SNAPSHOT_SQL: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;";

/// A client, and the future that must be polled for its requests to be sent.
pub(super) struct Connection {
    client: Client,
    driver: BoxFuture<'static, Result<(), tokio_postgres::Error>>,
}

/// Runs `query` in a read-only transaction, and writes its rows to `sink`.
pub(super) async fn run_query(
    server: &Server,
    query: &str,
    context: &ReadContext,
    session: &mut Session,
    sink: RowSink,
) -> Result<(), QueryError> {
    let mut setup = format!("SET LOCAL statement_timeout = {}", context.server_timeout_millis());
    let Connection { client, mut driver } = match session.open.take() {
        Some(OpenConnection::Postgres(connection)) => connection,
        _ => {
            let isolation = if session.is_shared { SAME_SNAPSHOT_SQL } else { "" };
            setup = format!("{BEGIN_SQL}; {isolation} {setup}");
            let (config, tls) = connection_settings(server).map_err(QueryError::Driver)?;
            let (client, driver) = config.connect(tls).await?;
            Connection { client, driver: driver.boxed() }
        }
    };
    let is_last = session.queries_left == 0;
    let mut read = pin!(async {
        client.batch_execute(&setup).await?;
        read_rows(&client, query, sink).await?;
        if is_last {
            // All rows have arrived, so a failure to end the transaction does not matter.
            let _ = client.batch_execute("ROLLBACK").await;
        }
        Ok::<_, QueryError>(client)
    });
    let connection_result = tokio::select! {
        biased;
        result = &mut read => {
            let connection = result.map(|client| OpenConnection::Postgres(Connection { client, driver }));
            session.open = Some(connection?).filter(|_| !is_last);
            return Ok(());
        }
        result = &mut driver => result,
    };
    drop(driver);
    // The connection has ended, but all rows may have arrived before that. If they did not, the
    // connection's error explains the failure better than the client's.
    match (read.await, connection_result) {
        (Err(_), Err(connection_error)) => Err(connection_error.into()),
        (Ok(_), _) if !is_last => {
            Err(QueryError::Driver("the connection ended before the last table".into()))
        }
        (read_result, _) => read_result.map(drop),
    }
}

async fn read_rows(client: &Client, query: &str, mut sink: RowSink) -> Result<(), QueryError> {
    // The query may contain a `--` comment, so a line break comes before the closing parenthesis.
    let subquery = format!("({}\n) result", without_terminator(query));
    // The writer is created only because that checks the column names.
    let names = column_names(client, &subquery).await?;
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
