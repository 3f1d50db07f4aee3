//! Applies the SQL statements in the binlog to the current transaction.

use std::{collections::BTreeSet, mem::take};

use encoding_rs::WINDOWS_1252;
use mysql_common::binlog::{
    consts::StatusVarKey,
    events::{StatusVarVal, StatusVars},
};

use super::{DecodeIssue, Decoder, TransactionState};
use crate::{
    model::Event,
    origin::mysql::statement::{Statement, classify},
};

/// The limit for the total size of the prepared XA transactions that are kept until they commit.
const MAX_PREPARED_XA_BYTES: usize = 16 << 20;

impl Decoder {
    /// Handles a statement that ran while `database` was the default database.
    pub(super) fn handle_statement(
        &mut self,
        sql: &[u8],
        database: &str,
        status: &StatusVars<'_>,
    ) -> Option<DecodeIssue> {
        // Almost every statement is a BEGIN, so that one is recognized without parsing.
        let statement =
            if sql == b"BEGIN" { Statement::Begin } else { classify_bytes(sql, database, status) };
        let issue = match statement {
            Statement::CreatesEmptyTable(table) => self
                .tables_to_resync(vec![table.clone()])
                .map(|_| DecodeIssue::TableCreated { table }),
            Statement::ChangesColumns { table, changes } => {
                let tables = self.tables_to_resync(vec![table.clone()]);
                tables.map(|_| DecodeIssue::ColumnsAltered { table, changes })
            }
            Statement::RemovesAllRows(mut names) => {
                names.retain(|name| !self.schema_cache.is_missing(name));
                self.tables_to_resync(names)
                    .map(|tables| DecodeIssue::ChangedByStatement { tables })
            }
            Statement::ChangesSchema(names) => {
                let tables = self.tables_to_resync(names);
                tables.map(|tables| DecodeIssue::ChangedByStatement { tables })
            }
            Statement::WritesRows(_) => {
                self.uncommitted.is_incomplete = true;
                let is_covered = self.schema_cache.was_reloaded_after(&self.event_position());
                (!is_covered).then_some(DecodeIssue::UnknownEffect)
            }
            Statement::Xa { verb, id } => self.handle_xa_statement(&verb, id),
            Statement::Begin => {
                self.state = TransactionState::Open;
                None
            }
            Statement::Commit => {
                self.state = TransactionState::Idle;
                None
            }
            Statement::Rollback { is_to_savepoint } => self.handle_rollback(is_to_savepoint),
            Statement::Harmless => None,
        };
        // A statement that follows a GTID and opens no transaction is complete without a commit.
        if self.state == TransactionState::AfterGtid {
            self.state = TransactionState::Idle;
        }
        issue
    }

    /// Returns those of `names` that need a resync after the last event, or `None` if none does.
    fn tables_to_resync(&self, names: Vec<String>) -> Option<Vec<String>> {
        let tables = self.schema_cache.tables_to_resync(names, &self.event_position());
        if tables.is_empty() { None } else { Some(tables) }
    }

    /// Asks for a resync of the tables that the current transaction has changed.
    ///
    /// The rollback may have undone some of those changes, and the binlog does not say which.
    fn handle_rollback(&mut self, is_to_savepoint: bool) -> Option<DecodeIssue> {
        if !is_to_savepoint {
            self.state = TransactionState::Idle;
        }
        // The changes that were already sent are not in the buffer, so their tables are unknown.
        if self.has_sent_partial_batch {
            return Some(DecodeIssue::changes_lost("a large transaction was partly rolled back"));
        }
        let mut tables = BTreeSet::new();
        for event in &self.uncommitted.events {
            if let Event::Row(change) = event {
                tables.insert(change.table.to_string());
            }
        }
        if tables.is_empty() {
            return None;
        }
        Some(DecodeIssue::ChangedByStatement { tables: tables.into_iter().collect() })
    }

    /// Handles `XA START`, `XA END`, `XA ROLLBACK` and `XA COMMIT`.
    fn handle_xa_statement(&mut self, verb: &str, id: String) -> Option<DecodeIssue> {
        match verb {
            "START" | "END" => {
                self.state = TransactionState::Open;
                self.xa_id = Some(id);
            }
            "ROLLBACK" => {
                self.prepared_xa.remove(&id);
            }
            _ => {
                let Some(changes) = self.prepared_xa.remove(&id) else {
                    let cause = "an XA transaction committed whose rows were not kept";
                    return Some(DecodeIssue::changes_lost(cause));
                };
                self.uncommitted = changes;
            }
        }
        None
    }

    /// Ends the current XA transaction, and keeps its changes until its `XA COMMIT` arrives.
    ///
    /// The server logs the rows when the transaction is prepared, but it may still be rolled back.
    /// Changes that are incomplete or exceed the memory limit are dropped, so their commit causes a
    /// resync. A one-phase commit is logged with the same event, and its changes are sent as
    /// usual.
    pub(super) fn handle_xa_prepare(&mut self, is_one_phase_commit: bool) {
        self.state = TransactionState::Idle;
        let Some(id) = self.xa_id.take() else { return };
        if is_one_phase_commit {
            return;
        }
        let changes = take(&mut self.uncommitted);
        let prepared_bytes: usize = self.prepared_xa.values().map(|changes| changes.bytes).sum();
        if !changes.is_incomplete && prepared_bytes + changes.bytes <= MAX_PREPARED_XA_BYTES {
            self.prepared_xa.insert(id, changes);
        }
    }
}

/// Returns the effect of a statement. The binlog has it in the character set of its client.
fn classify_bytes(sql: &[u8], database: &str, status: &StatusVars<'_>) -> Statement {
    let as_utf8 = classify(&String::from_utf8_lossy(sql), database);
    if sql.is_ascii() {
        return as_utf8;
    }
    match client_collation_id(status) {
        // These are the usual collations of utf8mb3 and utf8mb4. MariaDB's start at 2048.
        Some(33 | 45 | 46 | 76 | 83 | 192..=215 | 223..=247 | 255..=323 | 2048..=2559) => as_utf8,
        // This is latin1, the default of a client that has no locale. A statement that the server
        // writes for such a client may still be in UTF-8.
        Some(8) => as_utf8.or(classify(&WINDOWS_1252.decode_without_bom_handling(sql).0, database)),
        // Names cannot be compared, and a byte inside a character may look like a quote.
        _ => Statement::WritesRows(Vec::new()),
    }
}

/// Returns the id of the collation that stands for the character set of a statement's client.
fn client_collation_id(status: &StatusVars<'_>) -> Option<u16> {
    match status.get_status_var(StatusVarKey::Charset)?.get_value() {
        Ok(StatusVarVal::Charset { charset_client, .. }) => Some(charset_client),
        _ => None,
    }
}
