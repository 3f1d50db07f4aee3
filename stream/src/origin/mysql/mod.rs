//! Queries a MySQL or MariaDB server. This file has the connection pool.
//!
//! - `adapter` implements [`Origin`](super::Origin) with the other files.
//! - `schema` describes tables, and `types` handles the types of their columns.
//! - `charset` and `labels` ask the server for the text that stored values stand for.
//! - `rows` reads the rows of some keys. `scan` reads a whole table, and `affects` the documents of
//!   a lookup table's rows. Both use `paging`.
//! - `expression` writes the SQL that stores a value exactly.
//! - `position` asks where the binlog ends, and which commits are visible.
//! - `replica` waits for a replica to catch up.
//! - `server_checks` finds problems in settings and grants, and `table_checks` in tables.
//! - `statement` tells what an SQL statement does, from the tokens that `tokenizer` finds in it.

mod adapter;
mod affects;
mod charset;
mod expression;
mod labels;
mod paging;
mod position;
mod replica;
mod rows;
mod scan;
mod schema;
mod server_checks;
pub(crate) mod statement;
mod table_checks;
mod tokenizer;
mod types;

use std::{fmt, sync::Arc, time::Duration};

use foldhash::HashMap;
use mysql_async::{
    Conn, IsolationLevel, Opts, OptsBuilder, Pool, PoolConstraints, PoolOpts, Transaction, TxOpts,
    prelude::Queryable,
};
use parking_lot::Mutex;
pub(crate) use snapsync_collector::sql::mysql_query::quote_identifier;
use snapsync_collector::sql::{
    Server,
    mysql::{MAX_PACKET_BYTES, options},
    root_cause,
};
use tokio::time::timeout;

pub(crate) use self::{
    adapter::MysqlOrigin,
    charset::Charset,
    expression::value_expression,
    rows::{convert_rows, key_condition, range_condition},
    schema::is_system_database,
    types::member_labels,
};
use crate::{Error, error::Result, model::BinlogPosition};

/// The time limit for one operation on the server.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(60);
/// How many idle connections the pool keeps open.
const KEPT_CONNECTIONS: usize = 8;
const MAX_CONNECTIONS: usize = 64;
/// How many prepared statements each connection keeps.
const STATEMENT_CACHE_SIZE: usize = 256;
/// The server's error codes for a refused login, a missing privilege and a missing database.
const SETUP_ERROR_CODES: [u16; 6] = [1044, 1045, 1049, 1142, 1143, 1227];

/// A pool of connections to one MySQL or MariaDB server.
pub(crate) struct MysqlDatabase {
    server: Server,
    options: Opts,
    pool: Pool,
    /// Queries are known to see every commit up to this position.
    visible_position: Mutex<Option<BinlogPosition>>,
    /// The character sets that have been read from the server, by name.
    charsets: Mutex<HashMap<String, Arc<Charset>>>,
}

impl MysqlDatabase {
    /// Creates the pool. It connects when it is first used.
    pub(crate) fn new(server: &Server) -> Result<Self> {
        let constraints =
            PoolConstraints::new(KEPT_CONNECTIONS, MAX_CONNECTIONS).unwrap_or_default();
        let pool_options =
            PoolOpts::new().with_constraints(constraints).with_reset_connection(false);
        let builder = options(server).map_err(|error| Error::from(error).context(server))?;
        let builder = builder.pool_opts(pool_options).stmt_cache_size(STATEMENT_CACHE_SIZE);
        let options = Opts::from(builder);
        Ok(Self {
            server: server.clone(),
            pool: Pool::new(options.clone()),
            options,
            visible_position: Mutex::new(None),
            charsets: Mutex::default(),
        })
    }

    /// Opens a connection for reading the binlog. It does not belong to the pool.
    pub(crate) async fn connect(&self) -> Result<Conn> {
        let options = OptsBuilder::from_opts(self.options.clone());
        let options = options.max_allowed_packet(Some(MAX_PACKET_BYTES));
        self.with_timeout(async { Ok(Conn::new(options).await?) }).await
    }

    /// Takes a connection from the pool. Call it inside [`with_timeout`](Self::with_timeout).
    pub(crate) async fn get_connection(&self) -> Result<Conn> {
        Ok(self.pool.get_conn().await?)
    }

    /// Starts a transaction on a connection from the pool. It is rolled back if it is dropped.
    pub(crate) async fn begin(&self, isolation: IsolationLevel) -> Result<Transaction<'static>> {
        let mut options = TxOpts::new();
        options.with_isolation_level(isolation);
        Ok(self.pool.start_transaction(options).await?)
    }

    /// Runs `operation` with a time limit, and adds the server's name to any error.
    pub(crate) async fn with_timeout<T>(
        &self,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let result = match timeout(OPERATION_TIMEOUT, Box::pin(operation)).await {
            Ok(result) => result,
            Err(_) => Err(Error::Unavailable(format!("no answer in {OPERATION_TIMEOUT:?}"))),
        };
        result.map_err(|error| error.context(self))
    }
}

impl fmt::Display for MysqlDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.server.fmt(f)
    }
}

/// Returns the value of a global variable, or `None` if this kind of server does not have it.
async fn global_variable(connection: &mut Conn, name: &str) -> Result<Option<String>> {
    let row: Option<(String, String)> =
        connection.query_first(format!("SHOW GLOBAL VARIABLES LIKE '{name}'")).await?;
    Ok(row.map(|(_, value)| value))
}

/// Returns true if the server has the global variable `name`, and its value is `ON`.
async fn is_variable_on(connection: &mut Conn, name: &str) -> Result<bool> {
    let value = global_variable(connection, name).await?;
    Ok(value.as_deref() == Some("ON"))
}

async fn is_mariadb(connection: &mut Conn) -> Result<bool> {
    let version: Option<String> = connection.query_first("SELECT @@version").await?;
    Ok(version.is_some_and(|version| version.contains("MariaDB")))
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        match error {
            mysql_async::Error::Server(error) if SETUP_ERROR_CODES.contains(&error.code) => {
                Self::Setup(error.message)
            }
            mysql_async::Error::Url(error) => Self::Setup(error.to_string()),
            _ => Self::Unavailable(root_cause(&error)),
        }
    }
}
