//! The result of one query. A single statement is a consistent read on every one of these servers.
//!
//! Each driver turns rows into JSON Lines, which are parsed on other threads as they come.

pub mod mysql;
mod postgres;
pub mod row_writer;
mod sqlite;

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures_util::stream;
use snapsync_common::net::http::redacted;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};
use url::{Position, Url};

use super::{Collected, reading::Reading};
use crate::{CollectError, Format, FormatOptions};

/// How many bytes of rows are handed over at a time.
const CHUNK: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct SqlSource {
    pub(super) database: Database,
    pub(super) query: String,
}

/// Where a database is, and how to log in. It prints without credentials.
#[derive(Clone, PartialEq)]
pub(super) enum Database {
    Mysql(Server),
    Postgres(Server),
    Sqlite(PathBuf),
}

/// A database server.
#[derive(Clone, PartialEq)]
pub struct Server {
    /// Its address, with the credentials.
    pub url: Url,
    /// Certificates to trust. Naming them selects TLS.
    pub ca: Option<PathBuf>,
}

impl Server {
    /// The MySQL or MariaDB server at `url`. An error never repeats the URL.
    pub fn mysql(url: &str, ca: Option<PathBuf>) -> Result<Self, &'static str> {
        match Database::new(url, ca) {
            Ok(Database::Mysql(server)) => Ok(server),
            _ => Err(
                "this must be a URL like mysql://USER:PASSWORD@HOST; percent-encode any / ? # @ in the password",
            ),
        }
    }
}

impl Database {
    pub(super) fn new(url: &str, ca: Option<PathBuf>) -> Result<Self, &'static str> {
        let server = || match Url::parse(url) {
            // A bare / or # in a password ends the host early, and the rest would be shown as a path.
            Ok(url) if !url[Position::BeforePath..].contains('@') => {
                Ok(Server { url, ca: ca.clone() })
            }
            _ => Err("`sql` is no valid URL; percent-encode any / ? # @ in its password"),
        };
        match url.split_once("://") {
            Some(("mysql" | "mariadb", _)) => server().map(Self::Mysql),
            Some(("postgres" | "postgresql", _)) => server().map(Self::Postgres),
            Some(("sqlite", path)) if ca.is_none() => Ok(Self::Sqlite(path.into())),
            Some(("sqlite", _)) => Err("`ca` does not go with SQLite"),
            _ => Err("`sql` must start with mysql://, postgres:// or sqlite://"),
        }
    }

    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        match self {
            Self::Mysql(server) | Self::Postgres(server) => {
                server.ca = server.ca.as_ref().map(|ca| folder.join(ca));
            }
            Self::Sqlite(path) => *path = folder.join(&path),
        }
    }

    pub(super) fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }
}

impl SqlSource {
    pub(super) async fn collect(&self, reading: &Reading) -> Collected {
        let (sender, mut receiver) = mpsc::channel(4);
        let rows = stream::poll_fn(move |task| receiver.poll_recv(task));
        let rows = reading.watcher().watch(SyncIoBridge::new(StreamReader::new(rows)));
        let (mut intake, origin) = (reading.intake().counting_rows(), self.database.to_string());
        let parse = reading.blocking(move || {
            intake.read(&origin, rows, Format::Jsonl, &FormatOptions::default())?;
            intake.finish()
        });
        let query = async {
            let (sink, query) = (Sink { sender, lines: Vec::new() }, &self.query);
            let done = match &self.database {
                Database::Mysql(server) => mysql::read(server, query, reading, sink).await,
                Database::Postgres(server) => postgres::read(server, query, reading, sink).await,
                Database::Sqlite(path) => sqlite::read(path, query, reading, sink).await,
            };
            done.map_err(|error| error.about(&self.database))
        };
        // The rows end when the query does, well or badly, so only its success makes them whole.
        tokio::try_join!(biased; query, parse).map(|((), collection)| collection)
    }
}

/// Where a driver puts its rows.
struct Sink {
    sender: mpsc::Sender<io::Result<Bytes>>,
    lines: Vec<u8>,
}

impl Sink {
    fn is_full(&self) -> bool {
        self.lines.len() >= CHUNK
    }

    /// Hands the rows over. If the parser has stopped, its error ends the read.
    async fn flush(&mut self) {
        let lines = std::mem::replace(&mut self.lines, Vec::with_capacity(CHUNK + CHUNK / 8));
        if self.sender.send(Ok(lines.into())).await.is_err() {
            std::future::pending().await
        }
    }
}

/// A driver's error, or one in the rows that it gave.
enum QueryError {
    Failed(String),
    Unusable(String),
}

impl<E: std::error::Error> From<E> for QueryError {
    fn from(error: E) -> Self {
        Self::Failed(root_cause(&error))
    }
}

impl QueryError {
    fn about(self, database: &Database) -> CollectError {
        match self {
            Self::Failed(cause) => CollectError::Source(format!("{database}: {cause}")),
            Self::Unusable(cause) => CollectError::Input(format!("{database}: {cause}")),
        }
    }
}

/// Drivers wrap the message that matters in several that do not.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    let root = std::iter::successors(Some(error), |error| error.source()).last();
    root.unwrap_or(error).to_string()
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redacted(&self.url))
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mysql(server) | Self::Postgres(server) => server.fmt(f),
            Self::Sqlite(path) => path.display().fmt(f),
        }
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
