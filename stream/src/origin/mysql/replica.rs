//! Waits until a replica has everything that its primary has committed.
//!
//! It compares GTIDs, which mean the same on every server. A server that does not replicate the
//! primary therefore never seems to have caught up.

use mysql_async::prelude::Queryable;

use super::{MysqlDatabase, is_mariadb, is_variable_on};
use crate::{Error, error::Result};

/// How long one wait lasts. After that the route shows an error, and waits again.
const MAX_WAIT_SECONDS: u32 = 10;

/// The transactions that a primary has committed, and the statement that waits for them.
struct CommittedTransactions {
    gtids: String,
    /// It takes the GTIDs and a time limit, and returns 0 unless the time is over.
    wait_sql: &'static str,
}

impl MysqlDatabase {
    /// Waits until this server has applied what `primary` has committed so far.
    pub(super) async fn wait_for_primary(&self, primary: &Self) -> Result<()> {
        let CommittedTransactions { gtids, wait_sql } = primary.committed_transactions().await?;
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            match connection.exec_first(wait_sql, (gtids, MAX_WAIT_SECONDS)).await? {
                Some(Some(0_i64)) => Ok(()),
                _ => Err(Error::Unavailable(format!(
                    "the replica in `origin` is more than {MAX_WAIT_SECONDS} s behind, or does \
                     not replicate {primary}"
                ))),
            }
        })
        .await
    }

    async fn committed_transactions(&self) -> Result<CommittedTransactions> {
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let (gtids_sql, wait_sql) = if is_mariadb(&mut connection).await? {
                ("SELECT @@gtid_binlog_pos", "SELECT MASTER_GTID_WAIT(?, ?)")
            } else if is_variable_on(&mut connection, "gtid_mode").await? {
                ("SELECT @@gtid_executed", "SELECT WAIT_FOR_EXECUTED_GTID_SET(?, ?)")
            } else {
                let cause = "a replica in `origin` needs `gtid_mode = ON` on both servers";
                return Err(Error::Setup(cause.into()));
            };
            let gtids = connection.query_first(gtids_sql).await?.unwrap_or_default();
            Ok(CommittedTransactions { gtids, wait_sql })
        })
        .await
    }
}
