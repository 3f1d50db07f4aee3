//! A database in memory: one table, and the log of every change to it.

use std::collections::BTreeSet;

use super::Rows;
use crate::model::{BinlogPosition, Key, Position};

/// One row of the table. No two writes produce the same JSON, so a stale row is always noticed.
#[derive(Clone)]
pub(super) struct StoredRow {
    key: Key,
    pub(super) json: String,
}

/// An insert, an update or a delete in the log.
pub(super) struct LogEntry {
    pub(super) before: Option<StoredRow>,
    pub(super) after: Option<StoredRow>,
    pub(super) ends_transaction: bool,
}

/// A change to the table. One that does not apply, such as a delete of no row, does nothing.
#[derive(Clone, Copy, Debug)]
pub(super) enum Statement {
    Upsert(u32),
    Delete(u32),
    ChangeKey { from: u32, to: u32 },
}

/// The table and its log. An offset in the log is the number of entries before it.
#[derive(Default)]
pub(super) struct Database {
    pub(super) rows: Rows,
    /// Every change. Purged entries stay, because the checks need them.
    pub(super) log: Vec<LogEntry>,
    /// The lowest offset at which a reader can start.
    pub(super) oldest_offset: usize,
    /// How many scans of the table have started. Each backfill or resync of a route makes one.
    pub(super) scans: usize,
}

impl Database {
    /// Runs `statements` as one transaction.
    pub(super) fn commit(&mut self, statements: &[Statement]) {
        for &statement in statements {
            self.execute(statement);
        }
        if let Some(last) = self.log.last_mut() {
            last.ends_transaction = true;
        }
    }

    fn execute(&mut self, statement: Statement) {
        let (before, after) = match statement {
            Statement::Upsert(id) => (self.remove(id), Some(self.insert(id))),
            Statement::Delete(id) if self.contains(id) => (self.remove(id), None),
            Statement::ChangeKey { from, to } if self.contains(from) && !self.contains(to) => {
                (self.remove(from), Some(self.insert(to)))
            }
            _ => return,
        };
        self.log.push(LogEntry { before, after, ends_transaction: false });
    }

    fn contains(&self, id: u32) -> bool {
        self.rows.contains_key(&key_of(id))
    }

    fn remove(&mut self, id: u32) -> Option<StoredRow> {
        let (key, json) = self.rows.remove_entry(&key_of(id))?;
        Some(StoredRow { key, json })
    }

    fn insert(&mut self, id: u32) -> StoredRow {
        let key = key_of(id);
        let json = format!(r#"{{"id":{id},"offset":{}}}"#, self.log.len());
        self.rows.insert(key.clone(), json.clone());
        StoredRow { key, json }
    }

    /// Makes the whole log unavailable to readers that start from now on.
    pub(super) fn purge_log(&mut self) {
        self.oldest_offset = self.log.len();
    }

    /// Returns the keys for which `target` lacks a change that lies before `offset`.
    ///
    /// A target may be ahead of `offset`, so each key may be as it was then or at any later time.
    pub(super) fn undelivered_keys(&self, target: &Rows, offset: usize) -> BTreeSet<Key> {
        let mut rows = self.rows.clone();
        let mut delivered = BTreeSet::new();
        // Undoing the later entries, newest first, visits every state since `offset`.
        for LogEntry { before, after, .. } in self.log[offset..].iter().rev() {
            for StoredRow { key, .. } in before.iter().chain(after) {
                if target.get(key) == rows.get(key) {
                    delivered.insert(key);
                }
            }
            if let Some(row) = after {
                rows.remove(&row.key);
            }
            if let Some(row) = before {
                rows.insert(row.key.clone(), row.json.clone());
            }
        }
        let is_undelivered =
            |key: &&Key| target.get(*key) != rows.get(*key) && !delivered.contains(key);
        rows.keys().chain(target.keys()).filter(is_undelivered).cloned().collect()
    }
}

pub(super) fn key_of(id: u32) -> Key {
    id.to_string().into()
}

pub(super) fn position_at(offset: usize) -> Position {
    Position::Binlog(BinlogPosition { offset: offset as u64, ..BinlogPosition::default() })
}

pub(super) fn offset_of(position: &Position) -> usize {
    let Position::Binlog(position) = position;
    position.offset as usize
}
