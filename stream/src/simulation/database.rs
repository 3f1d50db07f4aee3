//! A database in memory: a table, a lookup table for it, and the log of every change to them.

use std::collections::{BTreeMap, BTreeSet};

use super::Rows;
use crate::model::{BinlogPosition, Key, Position};

/// Each item has the brand with the id `id % BRANDS`.
pub(super) const BRANDS: u32 = 2;

/// One row of the table. No two writes produce the same JSON, so a stale row is always noticed.
#[derive(Clone)]
pub(super) struct StoredRow {
    key: Key,
    pub(super) json: String,
}

/// An entry of the log. An insert, an update or a delete of an item has `before` or `after`.
pub(super) struct LogEntry {
    pub(super) statement: Statement,
    pub(super) before: Option<StoredRow>,
    pub(super) after: Option<StoredRow>,
    pub(super) ends_transaction: bool,
}

/// A change to the table. One that does not apply, such as a delete of no row, does nothing.
#[derive(Clone, Copy, Debug)]
pub(super) enum Statement {
    Upsert(u32),
    Delete(u32),
    ChangeKey {
        from: u32,
        to: u32,
    },
    RenameBrand(u32),
    /// Changes the type of a column that no route uses.
    AlterUnusedColumn,
}

/// The table and its log. An offset in the log is the number of entries before it.
#[derive(Default)]
pub(super) struct Database {
    pub(super) rows: Rows,
    /// The name of each brand that has been renamed.
    brand_names: BTreeMap<u32, usize>,
    /// Every change. Purged entries stay, because the checks need them.
    pub(super) log: Vec<LogEntry>,
    /// The lowest offset at which a reader can start.
    pub(super) oldest_offset: usize,
    /// How many scans have started at the first row. Each backfill or resync of a route makes one.
    pub(super) scans: usize,
    /// How many rows and documents have been fetched by their keys.
    pub(super) fetched_rows: usize,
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
            Statement::RenameBrand(id) => {
                self.brand_names.insert(id, self.log.len());
                (None, None)
            }
            Statement::AlterUnusedColumn => (None, None),
            _ => return,
        };
        self.log.push(LogEntry { statement, before, after, ends_transaction: false });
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

    /// Returns the item `key` together with the name of its brand.
    pub(super) fn document(&self, key: &Key) -> Option<String> {
        let fields = self.rows.get(key)?.trim_end_matches('}');
        let brand_name = self.brand_names.get(&brand_of(key)).unwrap_or(&0);
        Some(format!(r#"{fields},"brand":{brand_name}}}"#))
    }

    pub(super) fn documents(&self) -> Rows {
        self.rows.keys().filter_map(|key| Some((key.clone(), self.document(key)?))).collect()
    }

    /// Returns how often the unused column has been changed before `offset`.
    pub(super) fn column_changes_before(&self, offset: usize) -> usize {
        let is_alter = |entry: &&LogEntry| matches!(entry.statement, Statement::AlterUnusedColumn);
        self.log[..offset].iter().filter(is_alter).count()
    }

    /// Makes the whole log unavailable to readers that start from now on.
    pub(super) fn purge_log(&mut self) {
        self.oldest_offset = self.log.len();
    }

    /// Returns true if a change after `offset` has deleted the row `key`, or given it another key.
    pub(super) fn is_removed_after(&self, key: &Key, offset: usize) -> bool {
        let has_key = |row: &Option<StoredRow>| row.as_ref().is_some_and(|row| row.key == *key);
        self.log[offset..].iter().any(|entry| has_key(&entry.before) && !has_key(&entry.after))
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

pub(super) fn brand_of(key: &str) -> u32 {
    key.parse::<u32>().unwrap() % BRANDS
}

pub(super) fn key_of(id: u32) -> Key {
    id.to_string().into()
}

pub(super) fn position_at(offset: usize) -> Position {
    Position::Binlog(BinlogPosition { offset: offset as u64, ..BinlogPosition::default() })
}

pub(super) fn offset_of(position: &Position) -> usize {
    let position = position.as_binlog().expect("the simulation has only a binlog");
    position.offset as usize
}
