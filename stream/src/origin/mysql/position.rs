//! Asks the server where its binlog ends, what it still contains, and which commits are visible.

use std::time::Duration;

use mysql_async::{Conn, prelude::Queryable};
use tokio::time::{Instant, sleep, sleep_until};

use super::{MysqlDatabase, is_mariadb, is_variable_on};
use crate::{
    Error,
    error::Result,
    model::{BinlogPosition, GtidSet},
};

/// How long to wait for a commit to become visible, if the server cannot confirm that it is.
const VISIBILITY_DELAY: Duration = Duration::from_millis(200);
/// How often MariaDB is asked whether a commit has become visible.
const VISIBILITY_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The statement that shows the end of the binlog, from MySQL 8.2 onwards.
pub(super) const SHOW_BINARY_LOG_STATUS: &str = "SHOW BINARY LOG STATUS";
/// The same statement on MariaDB and on older versions of MySQL.
pub(super) const SHOW_MASTER_STATUS: &str = "SHOW MASTER STATUS";

// These are the indexes of the columns that both statements return.
const FILE_COLUMN: usize = 0;
const POSITION_COLUMN: usize = 1;
pub(super) const BINLOG_DO_DB_COLUMN: usize = 2;
pub(super) const BINLOG_IGNORE_DB_COLUMN: usize = 3;
const EXECUTED_GTID_SET_COLUMN: usize = 4;

impl MysqlDatabase {
    /// Returns the end of the binlog, which includes every commit that a query can see.
    pub(crate) async fn current_position(&self) -> Result<BinlogPosition> {
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let has_new_syntax =
                !is_mariadb(&mut connection).await? && connection.server_version() >= (8, 2, 0);
            let sql = if has_new_syntax { SHOW_BINARY_LOG_STATUS } else { SHOW_MASTER_STATUS };
            let status: Option<mysql_async::Row> = connection.query_first(sql).await?;
            let Some(status) = status else {
                let cause = "the binlog is off: start the server with `log_bin`";
                return Err(Error::Setup(cause.into()));
            };
            let gtids = if is_variable_on(&mut connection, "gtid_mode").await? {
                let executed: Option<String> = status.get(EXECUTED_GTID_SET_COLUMN);
                Some(GtidSet::from(executed.unwrap_or_default()))
            } else {
                None
            };
            let file = status.get(FILE_COLUMN).unwrap_or_default();
            let offset = status.get(POSITION_COLUMN).unwrap_or_default();
            Ok(BinlogPosition { file, offset, file_id: None, gtids })
        })
        .await
    }

    /// Returns true if the binlog still has every change after `position`.
    ///
    /// Without GTIDs, a query shows only the names and sizes of files. Reading the binlog may then
    /// still reveal that the file is a different one.
    pub(crate) async fn can_resume(&self, position: &BinlogPosition) -> Result<bool> {
        let end = self.current_position().await?;
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let Some(gtids) = &position.gtids else {
                return has_binlog_file(&mut connection, position).await;
            };
            let has_executed_all = end.gtids.is_some_and(|executed| executed.contains(gtids));
            if !has_executed_all {
                return Ok(false);
            }
            let purged: Option<String> = connection.query_first("SELECT @@gtid_purged").await?;
            let purged = GtidSet::from(purged.unwrap_or_default());
            Ok(gtids.contains(&purged))
        })
        .await
    }

    /// Waits until queries see the commits up to `position`, which the stream read at `read_at`.
    ///
    /// The wait is needed because a server sends a transaction to its replicas before it commits
    /// the transaction in its storage engine. If there is no position, or the server cannot confirm
    /// it, this waits until a fixed delay after `read_at`.
    pub(crate) async fn wait_until_visible(
        &self,
        position: Option<&BinlogPosition>,
        read_at: Instant,
    ) -> Result<()> {
        if let Some(position) = position {
            if self.is_known_visible(position) {
                return Ok(());
            }
            let is_confirmed = self.with_timeout(self.wait_for_confirmation(position)).await?;
            if is_confirmed {
                *self.visible_position.lock() = Some(position.clone());
                return Ok(());
            }
        }
        sleep_until(read_at + VISIBILITY_DELAY).await;
        Ok(())
    }

    fn is_known_visible(&self, position: &BinlogPosition) -> bool {
        self.visible_position.lock().as_ref().is_some_and(|visible| visible.includes(position))
    }

    /// Waits until the server confirms that `position` is visible, and then returns true.
    ///
    /// Returns false at once if the server has no way to confirm that.
    async fn wait_for_confirmation(&self, position: &BinlogPosition) -> Result<bool> {
        let mut connection = self.get_connection().await?;
        if let Some(gtids) = position.gtids.clone() {
            let params = (String::from(gtids),);
            connection.exec_drop("DO WAIT_FOR_EXECUTED_GTID_SET(?)", params).await?;
            return Ok(true);
        }
        while let Some(visible) = snapshot_position(&mut connection).await? {
            if visible.includes(position) {
                return Ok(true);
            }
            sleep(VISIBILITY_POLL_INTERVAL).await;
        }
        Ok(false)
    }

    /// Forgets which position is visible. Call it when the server may have been replaced.
    pub(crate) fn invalidate_cache(&self) {
        *self.visible_position.lock() = None;
    }
}

/// Returns true if the server has the file of `position`, and that file reaches the offset.
async fn has_binlog_file(connection: &mut Conn, position: &BinlogPosition) -> Result<bool> {
    let files: Vec<mysql_async::Row> = connection.query("SHOW BINARY LOGS").await?;
    let has_name = |file: &mysql_async::Row| file.get(0).as_ref() == Some(&position.file);
    let is_long_enough = |file: &mysql_async::Row| file.get(1) >= Some(position.offset);
    Ok(files.iter().any(|file| has_name(file) && is_long_enough(file)))
}

/// Returns the position up to which a new query sees commits.
///
/// MariaDB reports this in two status variables. Returns `None` on a server that lacks them.
async fn snapshot_position(connection: &mut Conn) -> Result<Option<BinlogPosition>> {
    let variables: Vec<(String, String)> =
        connection.query("SHOW STATUS LIKE 'binlog\\_snapshot\\_%'").await?;
    let [(_, file), (_, offset)] = &variables[..] else { return Ok(None) };
    let offset = offset.parse().unwrap_or(0);
    Ok(Some(BinlogPosition { file: file.clone(), offset, ..BinlogPosition::default() }))
}
