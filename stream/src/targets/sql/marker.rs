//! The marker of an SQL target. Each server has one, as a row of the table `snapsync_targets`.

use std::fmt;

use async_trait::async_trait;
use mysql_async::{Params, ServerError, prelude::Queryable};

use super::{ER_NO_SUCH_TABLE, SqlTarget, SqlWriter, is_missing_or_denied};
use crate::{
    config::MARKERS_TABLE,
    error::Result,
    origin::mysql::quote_identifier,
    targets::ownership::{ClaimResult, Marker, MarkerState, Ownership},
};

const MARKER_COLUMNS: &str = "first_table VARCHAR(64) NOT NULL PRIMARY KEY, \
     claim TEXT NOT NULL, writes BIGINT UNSIGNED NOT NULL";
const TABLE_OPTIONS: &str = "ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin";

/// The marker for the shards on one server.
pub(super) struct SqlMarker<'a> {
    target: &'a SqlTarget,
    pub(super) ownership: &'a Ownership,
    /// The server's first shard, whose number is also the index of the server.
    pub(super) shard: u32,
    database_name: String,
    first_table: String,
}

/// The count of a write that is not committed yet.
pub(super) struct CountedWrite {
    pub(super) expected: u64,
    pub(super) count: u64,
}

impl SqlTarget {
    /// Returns the marker of each server. The tables of a migration have none.
    pub(super) fn markers(&self) -> Vec<SqlMarker<'_>> {
        let mut markers = Vec::new();
        for (shard, ownership) in (0..).zip(&self.ownerships) {
            let (database_name, first_table) = self.shards.table_name(shard);
            markers.push(SqlMarker { target: self, ownership, shard, database_name, first_table });
        }
        markers
    }
}

impl SqlMarker<'_> {
    /// Counts a write in the transaction of `writer`. Returns `None` if the marker lacks `claim` or
    /// some earlier writes, so that the transaction must not be committed.
    ///
    /// The marker stays locked until the commit, so a new leader's claim comes wholly before or
    /// wholly after this write.
    pub(super) async fn count_write(
        &self,
        writer: &mut SqlWriter<'_>,
        claim: &str,
    ) -> Result<Option<CountedWrite>> {
        let expected = self.ownership.writes.expected();
        let key = vec![self.first_table.as_str().into()];
        let select = format!("{} FOR UPDATE", self.select());
        let state = to_state(writer.execute(self.shard, &select, key.clone()).await?);
        if state.claim.as_deref() != Some(claim) || state.writes < expected {
            return Ok(None);
        }
        let update =
            format!("UPDATE {} SET writes = writes + 1 WHERE first_table = ?", self.table());
        writer.execute(self.shard, &update, key).await?;
        Ok(Some(CountedWrite { expected, count: state.writes + 1 }))
    }

    fn table(&self) -> String {
        format!("{}.{MARKERS_TABLE}", quote_identifier(&self.database_name))
    }

    fn select(&self) -> String {
        format!("SELECT claim, writes FROM {} WHERE first_table = ?", self.table())
    }

    /// Runs one statement outside a transaction. Returns its rows and how many it has changed.
    ///
    /// The inner error means that the table of markers is missing, or that the user may not use it.
    async fn execute(
        &self,
        statement: &str,
        params: impl Into<Params> + Send,
    ) -> Result<Result<(Vec<mysql_async::Row>, u64), ServerError>> {
        let database = self.target.database(self.shard);
        let execute = async {
            let mut connection = database.get_connection().await?;
            match connection.exec(statement, params).await {
                Ok(rows) => Ok(Ok((rows, connection.affected_rows()))),
                Err(mysql_async::Error::Server(error)) if is_missing_or_denied(&error) => {
                    Ok(Err(error))
                }
                Err(error) => Err(error.into()),
            }
        };
        database.with_timeout(execute).await
    }

    /// Creates the table of markers if it is missing. The inner error means that the user lacks a
    /// privilege that the marker needs.
    async fn prepare_table(&self) -> Result<Result<(), ServerError>> {
        // This changes no row, and needs the same privileges as a write.
        let probe = format!("UPDATE {} SET writes = writes + 1 WHERE FALSE", self.table());
        let mut result = self.execute(&probe, ()).await?;
        if result.as_ref().is_err_and(|error| error.code == ER_NO_SUCH_TABLE) {
            let table = self.table();
            let create =
                format!("CREATE TABLE IF NOT EXISTS {table} ({MARKER_COLUMNS}) {TABLE_OPTIONS}");
            result = self.execute(&create, ()).await?;
        }
        Ok(result.map(|_| ()))
    }
}

fn to_state(rows: Vec<mysql_async::Row>) -> MarkerState {
    let row = rows.into_iter().next().and_then(|row| mysql_async::from_row_opt(row).ok());
    row.map(|(claim, writes)| MarkerState { claim: Some(claim), writes, ..MarkerState::default() })
        .unwrap_or_default()
}

#[async_trait]
impl Marker for SqlMarker<'_> {
    async fn read(&self) -> Result<MarkerState> {
        let result = self.execute(&self.select(), (&self.first_table,)).await?;
        Ok(result.map(|(rows, _)| to_state(rows)).unwrap_or_default())
    }

    async fn replace_claim(
        &self,
        old: Option<&str>,
        new: &str,
        _: &[String],
    ) -> Result<ClaimResult> {
        if let Err(error) = self.prepare_table().await? {
            return Ok(ClaimResult::Forbidden(error.message));
        }
        let table = self.table();
        let result = match old {
            Some(old) => {
                let update =
                    format!("UPDATE {table} SET claim = ? WHERE first_table = ? AND claim = ?");
                self.execute(&update, (new, &self.first_table, old)).await?
            }
            None => {
                let insert = format!(
                    "INSERT IGNORE INTO {table} (first_table, claim, writes) VALUES (?, ?, 0)"
                );
                self.execute(&insert, (&self.first_table, new)).await?
            }
        };
        Ok(match result {
            Ok((_, 0)) => ClaimResult::Outdated,
            Ok(_) => ClaimResult::Stored,
            Err(error) => ClaimResult::Forbidden(error.message),
        })
    }

    fn how_to_release(&self, _: &str) -> String {
        let name = mysql_async::Value::from(&self.first_table).as_sql(false);
        format!("run DELETE FROM {} WHERE first_table = {name};", self.table())
    }
}

impl fmt::Display for SqlMarker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the table {}.{}", self.database_name, self.first_table)
    }
}
