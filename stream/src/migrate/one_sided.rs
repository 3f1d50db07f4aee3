//! Keeps the rows that were written on one side only, in a table beside the state row.
//!
//! A copy adds such a row in the transaction that locks the state row, and commits that before it
//! changes the old table. So no row is overwritten before it is kept, and a step sees all of them.

use mysql_async::prelude::Queryable;
use snapsync_common::migration::Side;

use super::phases::MigrationState;
use crate::{
    config::{Name, ONE_SIDED_TABLE},
    error::Result,
    model::Key,
    origin::mysql::quote_identifier,
    targets::{ER_NO_SUCH_TABLE, SqlWriter},
};

pub(super) const ONE_SIDED_COLUMNS: &str = "id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY, \
    migration VARCHAR(128) CHARSET ascii COLLATE ascii_bin NOT NULL, \
    epoch BIGINT UNSIGNED NOT NULL, phase VARCHAR(16) NOT NULL, written_side VARCHAR(3) NOT NULL, \
    found_at DATETIME(3) NOT NULL, row_key TEXT CHARSET utf8mb4 NOT NULL, \
    old_row LONGTEXT CHARSET utf8mb4, KEY (migration, epoch, phase, written_side)";

/// A handle on the one-sided rows of one migration.
pub(super) struct OneSidedRows {
    /// The full name of the table, ready for use in SQL.
    pub(super) table: String,
    migration: Name,
}

/// A row that differed although the two sides should have been equal.
pub(super) struct OneSidedRow<'a> {
    pub(super) key: &'a Key,
    pub(super) written_side: Side,
    /// The row in the old table, or `None` if that table lacks the key.
    pub(super) old_row: Option<&'a str>,
}

/// How many rows were written on one side only.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct OneSidedCounts {
    /// The rows of the current phase, on either side.
    pub(super) in_phase: u64,
    /// Those of them that were written on the old side.
    pub(super) old_side_in_phase: u64,
    /// The rows of any phase that were overwritten in the old table.
    pub(super) overwritten: u64,
}

impl OneSidedRows {
    pub(super) fn new(database: &str, migration: Name) -> Self {
        Self { table: format!("{}.{ONE_SIDED_TABLE}", quote_identifier(database)), migration }
    }

    /// Adds `row` in the transaction that `new_tables` has on its first server.
    pub(super) async fn insert(
        &self,
        new_tables: &mut SqlWriter<'_>,
        state: &MigrationState,
        row: &OneSidedRow<'_>,
    ) -> Result<()> {
        let statement = format!(
            "INSERT INTO {} (migration, epoch, phase, written_side, found_at, row_key, old_row) \
             VALUES (?, ?, ?, ?, UTC_TIMESTAMP(3), ?, ?)",
            self.table
        );
        let written_side = if row.written_side == Side::Old { "old" } else { "new" };
        let params = vec![
            self.migration.as_str().into(),
            state.switch.epoch.into(),
            state.switch.phase.to_string().into(),
            written_side.into(),
            (&**row.key).into(),
            row.old_row.into(),
        ];
        new_tables.execute(0, &statement, params).await?;
        Ok(())
    }

    /// Counts the rows. `epoch` is that of the current phase.
    pub(super) async fn count(
        &self,
        connection: &mut impl Queryable,
        epoch: u64,
    ) -> Result<OneSidedCounts> {
        let query = format!(
            "SELECT COUNT(IF(epoch = ?, 1, NULL)), \
             COUNT(IF(epoch = ? AND written_side = 'old', 1, NULL)), \
             COUNT(IF(phase <> 'dual' AND written_side = 'old', 1, NULL)) \
             FROM {} WHERE migration = ?",
            self.table
        );
        match connection.exec_first(query, (epoch, epoch, self.migration.as_str())).await {
            Ok(row) => {
                let (in_phase, old_side_in_phase, overwritten) = row.unwrap_or_default();
                Ok(OneSidedCounts { in_phase, old_side_in_phase, overwritten })
            }
            // An earlier release began the migration, and `run` has not been restarted since.
            Err(mysql_async::Error::Server(error)) if error.code == ER_NO_SUCH_TABLE => {
                Ok(OneSidedCounts::default())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Gives the rows of an earlier migration with the same name an epoch that no phase has, so
    /// that they block nothing.
    pub(super) async fn clear_epochs(&self, connection: &mut impl Queryable) -> Result<()> {
        let update = format!("UPDATE {} SET epoch = 0 WHERE migration = ?", self.table);
        Ok(connection.exec_drop(update, (self.migration.as_str(),)).await?)
    }
}
