//! What the binlog's statements do to the transaction under way.

use std::{collections::BTreeSet, mem::take};

use super::{Decoder, Incident, Stage};
use crate::capture::{
    Event,
    binlog::statement::{Statement, classify},
};

/// The most bytes of prepared XA transactions that are held until they commit.
const XA_BYTES: usize = 16 << 20;

impl Decoder {
    pub(super) fn statement(&mut self, sql: &str, database: &str) -> Option<Incident> {
        let statement = if sql == "BEGIN" { Statement::Begin } else { classify(sql, database) };
        let followed = |names| {
            Some(self.catalog.followed(names, &self.here())).filter(|names| !names.is_empty())
        };
        let incident = match statement {
            Statement::Empties(names) | Statement::Reshapes(names) => {
                followed(names).map(Incident::Statement)
            }
            Statement::Writes(names) => {
                followed(names).map(|names| Incident::Unreadable(Some(names), "binlog_format"))
            }
            Statement::Xa(verb, id) => self.xa(&verb, id),
            Statement::Begin => {
                self.stage = Stage::Open;
                None
            }
            Statement::Commit => {
                self.stage = Stage::Between;
                None
            }
            Statement::Rollback { is_whole } => self.roll_back(is_whole),
            Statement::Harmless => None,
        };
        if self.stage == Stage::Announced {
            self.stage = Stage::Between;
        }
        incident
    }

    /// Some of the rows so far may be undone, so their tables are read afresh.
    fn roll_back(&mut self, is_whole: bool) -> Option<Incident> {
        if is_whole {
            self.stage = Stage::Between;
        }
        if self.has_sent_part {
            return Some(Incident::Lost("a large transaction was partly rolled back".into()));
        }
        let table = |event: &Event| match event {
            Event::Row(change) => Some(change.table.to_string()),
            _ => None,
        };
        let tables: BTreeSet<_> = self.open.0.iter().filter_map(table).collect();
        (!tables.is_empty()).then(|| Incident::Statement(tables.into_iter().collect()))
    }

    /// The rows of an XA transaction are logged when it is prepared, and it may yet be rolled back.
    fn xa(&mut self, verb: &str, id: String) -> Option<Incident> {
        match verb {
            "START" | "END" => (self.stage, self.xa) = (Stage::Open, Some(id)),
            "ROLLBACK" => _ = self.prepared.remove(&id),
            _ => match self.prepared.remove(&id) {
                Some(changes) => self.open = changes,
                None => {
                    return Some(Incident::Lost(
                        "an XA transaction committed whose rows were not kept".into(),
                    ));
                }
            },
        }
        None
    }

    pub(super) fn prepare(&mut self, is_committed: bool) {
        if let Some(id) = self.xa.take().filter(|_| !is_committed) {
            let (open, held) = (
                take(&mut self.open),
                self.prepared.values().map(|(_, bytes)| bytes).sum::<usize>(),
            );
            if held + open.1 <= XA_BYTES {
                self.prepared.insert(id, open);
            }
        }
        self.stage = Stage::Between;
    }
}
