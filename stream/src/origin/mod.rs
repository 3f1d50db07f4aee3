//! A MySQL or MariaDB server, as something to query: for its tables, its rows and its binlog's end.

mod advice;
mod rows;
mod schema;

use std::{fmt, time::Duration};

use mysql_async::{
    Conn, IsolationLevel, Opts, Pool, PoolConstraints, PoolOpts, Transaction, TxOpts,
    prelude::Queryable,
};
use parking_lot::Mutex;
use snapsync_collector::sql::{Server, mysql::options};
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use self::advice::Finding;
pub(crate) use self::{
    rows::{Selection, key_filter, key_params, rows_of},
    schema::{Column, Kind, Table, fingerprint, labels, quote},
};
use crate::{
    Error,
    error::Result,
    position::{Gtids, Position},
};

/// How long any one piece of work on a server may take.
const DEADLINE: Duration = Duration::from_secs(60);
/// How long a commit is given to become visible, on a server that cannot say when it has.
const GRACE: Duration = Duration::from_millis(200);

pub(crate) struct Database {
    server: Server,
    options: Opts,
    pool: Pool,
    /// Every commit up to here is known to be visible.
    visible: Mutex<Option<Position>>,
}

impl Database {
    pub(crate) fn new(server: &Server) -> Result<Self> {
        let kept = PoolConstraints::new(8, 64).unwrap_or_default();
        let pool = PoolOpts::new().with_constraints(kept).with_reset_connection(false);
        let options = options(server).map_err(|error| Error::from(error).about(server))?;
        let options = Opts::from(options.pool_opts(pool).stmt_cache_size(256));
        Ok(Self {
            server: server.clone(),
            pool: Pool::new(options.clone()),
            options,
            visible: None.into(),
        })
    }

    /// A connection of its own.
    pub(crate) async fn connect(&self) -> Result<Conn> {
        self.within(async { Ok(Conn::new(self.options.clone()).await?) }).await
    }

    /// A connection from the pool. Use it [`within`](Self::within) the deadline.
    pub(crate) async fn borrow(&self) -> Result<Conn> {
        Ok(self.pool.get_conn().await?)
    }

    /// A transaction on one of those. It is rolled back if it is dropped.
    pub(crate) async fn begin(&self, isolation: IsolationLevel) -> Result<Transaction<'static>> {
        Ok(self
            .pool
            .start_transaction(TxOpts::new().with_isolation_level(isolation).clone())
            .await?)
    }

    /// Runs `work` under the deadline, and names the server if it fails.
    pub(crate) async fn within<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let silence = |_| Err(Error::Unavailable(format!("no answer in {DEADLINE:?}")));
        timeout(DEADLINE, Box::pin(work))
            .await
            .unwrap_or_else(silence)
            .map_err(|error| error.about(self))
    }

    /// The end of the binlog. Every commit that a query can see lies before it.
    pub(crate) async fn end(&self) -> Result<Position> {
        self.within(async {
            let mut connection = self.borrow().await?;
            let is_new =
                !is_mariadb(&mut connection).await? && connection.server_version() >= (8, 2, 0);
            let status = if is_new { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
            let status: Option<mysql_async::Row> = connection.query_first(status).await?;
            let status = status
                .ok_or(Error::Setup("the binlog is off: start the server with `log_bin`".into()))?;
            let has_gtids = variable(&mut connection, "gtid_mode").await?.as_deref() == Some("ON");
            let gtids = has_gtids.then(|| status.get::<String, _>(4).unwrap_or_default().into());
            let (file, offset) =
                (status.get(0).unwrap_or_default(), status.get(1).unwrap_or_default());
            Ok(Position { file, offset, birth: None, gtids })
        })
        .await
    }

    /// Whether the binlog still has all that came after `position`, as far as a query can tell.
    pub(crate) async fn can_resume(&self, position: &Position) -> Result<bool> {
        let end = self.end().await?;
        self.within(async {
            let mut connection = self.borrow().await?;
            if let Some(gtids) = &position.gtids {
                if !end.gtids.is_some_and(|executed| executed.contains(gtids)) {
                    return Ok(false);
                }
                let purged: Option<String> = connection.query_first("SELECT @@gtid_purged").await?;
                return Ok(gtids.contains(&Gtids::from(purged.unwrap_or_default())));
            }
            let files: Vec<mysql_async::Row> = connection.query("SHOW BINARY LOGS").await?;
            let holds = |file: &mysql_async::Row| {
                file.get(0).as_ref() == Some(&position.file) && file.get(1) >= Some(position.offset)
            };
            Ok(files.iter().any(holds))
        })
        .await
    }

    /// Waits until queries see the commits up to `position`, which was read from the binlog at `read`.
    ///
    /// A server sends a transaction to its replicas before it has committed it in the engine.
    pub(crate) async fn await_visible(
        &self,
        position: Option<&Position>,
        read: Instant,
    ) -> Result<()> {
        let Some(position) = position else {
            sleep_until(read + GRACE).await;
            return Ok(());
        };
        if self.visible.lock().as_ref().is_some_and(|visible| visible.covers(position)) {
            return Ok(());
        }
        let is_certain = self.within(async {
            let mut connection = self.borrow().await?;
            if let Some(gtids) = position.gtids.clone() {
                let wait = "DO WAIT_FOR_EXECUTED_GTID_SET(?)";
                connection.exec_drop(wait, (String::from(gtids),)).await?;
                return Ok(true);
            }
            loop {
                let status = "SHOW STATUS LIKE 'binlog\\_snapshot\\_%'";
                let status: Vec<(String, String)> = connection.query(status).await?;
                let [(_, file), (_, offset)] = &status[..] else { return Ok(false) };
                let (file, offset) = (file.clone(), offset.parse().unwrap_or(0));
                if (Position { file, offset, ..Position::default() }).covers(position) {
                    return Ok(true);
                }
                sleep(Duration::from_millis(1)).await;
            }
        });
        if is_certain.await? {
            *self.visible.lock() = Some(position.clone());
        } else {
            sleep_until(read + GRACE).await;
        }
        Ok(())
    }

    /// Forgets what it knew of the binlog, which is now another.
    pub(crate) fn forget(&self) {
        *self.visible.lock() = None;
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.server.fmt(f)
    }
}

/// A global setting, if this kind of server has it.
async fn variable(connection: &mut Conn, name: &str) -> Result<Option<String>> {
    let found: Option<(String, String)> =
        connection.query_first(format!("SHOW GLOBAL VARIABLES LIKE '{name}'")).await?;
    Ok(found.map(|(_, value)| value))
}

async fn is_mariadb(connection: &mut Conn) -> Result<bool> {
    let version: Option<String> = connection.query_first("SELECT @@version").await?;
    Ok(version.is_some_and(|version| version.contains("MariaDB")))
}
