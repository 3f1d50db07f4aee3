//! PostgreSQL. The server writes each row's JSON, since only it knows every type that it has.

use std::{collections::BTreeMap, pin::pin};

use futures_util::TryStreamExt;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use snapsync_common::net::http::init_tls;
use tokio_postgres::{Client, Config, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{QueryError, Reading, Server, Sink, row_writer::RowWriter};

const SESSION: &str = "SET TimeZone = 'UTC'; SET extra_float_digits = 1; SET bytea_output = 'hex'; \
                       SET default_transaction_read_only = on";

pub(super) async fn read(
    server: &Server,
    query: &str,
    reading: &Reading,
    sink: Sink,
) -> Result<(), QueryError> {
    let (config, tls) = configure(server)?;
    let (client, connection) = config.connect(tls).await?;
    let mut rows = pin!(read_rows(client, query, reading, sink));
    tokio::select! {
        biased;
        result = &mut rows => result,
        // Rows that had arrived may be whole. If not, the connection knows better why.
        ended = connection => rows.await.map_err(|error| ended.err().map_or(error, Into::into)),
    }
}

async fn read_rows(
    client: Client,
    query: &str,
    reading: &Reading,
    mut sink: Sink,
) -> Result<(), QueryError> {
    client
        .batch_execute(&format!("{SESSION}; SET statement_timeout = {}", reading.server_timeout()))
        .await?;
    let statement = client.prepare(query).await?;
    let names = statement.columns().iter().map(|column| column.name().into()).collect();
    RowWriter::new(names, &BTreeMap::new()).map_err(QueryError::Unusable)?;

    // The line break ends a comment, if the query ends in one.
    let query = query.trim_end().trim_end_matches(';');
    let as_json = format!("SELECT row_to_json(result.*)::text FROM ({query}\n) result");
    let mut rows = pin!(client.query_raw(&as_json, std::iter::empty::<&str>()).await?);
    while let Some(row) = rows.try_next().await? {
        // A `json` column keeps its line breaks, which can only be between tokens.
        let line = row.try_get::<_, &str>(0)?.bytes();
        sink.lines
            .extend(line.map(|byte| if byte == b'\n' || byte == b'\r' { b' ' } else { byte }));
        sink.lines.push(b'\n');
        if sink.is_full() {
            sink.flush().await;
        }
    }
    sink.flush().await;
    Ok(())
}

/// TLS is used when it is asked for, and the certificate is then always checked.
fn configure(server: &Server) -> Result<(Config, MakeRustlsConnect), QueryError> {
    let url = ["sslmode=verify-full", "sslmode=verify-ca"]
        .iter()
        .fold(server.url.to_string(), |url, mode| url.replace(mode, "sslmode=require"));
    let mut config: Config = url.parse()?;
    let mut roots = RootCertStore::empty();
    if let Some(ca) = &server.ca {
        let unreadable = |error| QueryError::Failed(format!("{}: {error}", ca.display()));
        roots.add_parsable_certificates(
            CertificateDer::pem_file_iter(ca).map_err(unreadable)?.flatten(),
        );
        config.ssl_mode(SslMode::Require);
    } else if config.get_ssl_mode() == SslMode::Require {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    } else {
        config.ssl_mode(SslMode::Disable);
    }
    let tls =
        ClientConfig::builder_with_provider(init_tls()).with_safe_default_protocol_versions()?;
    let tls = tls.with_root_certificates(roots).with_no_client_auth();
    Ok((config, MakeRustlsConnect::new(tls)))
}
