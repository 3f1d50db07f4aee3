//! The columns of the tables that are followed.
//!
//! By default a binlog has no column names, and the server tells only what they are now. So after a
//! change to a table its rows are passed over, up to where the binlog ended when the columns were
//! read, and a resync makes up for them.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use mysql_common::binlog::events::TableMapEvent;

use super::cells::Layout;
use crate::{
    config::TablePattern,
    error::Result,
    origin::{Database, Table},
    position::Position,
};

pub(super) struct Catalog {
    patterns: Vec<TablePattern>,
    /// Each table, and the position up to which its rows may have had other columns.
    tables: BTreeMap<String, (Arc<Table>, Position)>,
    /// What the binlog's numbers for tables stand for, and the event that said so.
    numbered: HashMap<u64, (Vec<u8>, Mapped)>,
}

pub(super) enum Mapped {
    Ignored,
    /// It is followed, but not known: it was created without a trace in the binlog, or is gone again.
    Unknown(String),
    Known(Arc<Table>, std::result::Result<Layout, String>, Position),
}

impl Catalog {
    /// `doubted` gives the position up to which a table's rows cannot be read with its columns.
    pub(super) fn new(
        patterns: Vec<TablePattern>,
        tables: Vec<Arc<Table>>,
        doubted: impl Fn(&Table) -> Position,
    ) -> Self {
        let entry = |table: Arc<Table>| (table.name.to_string(), (table.clone(), doubted(&table)));
        Self {
            patterns,
            tables: tables.into_iter().map(entry).collect(),
            numbered: HashMap::default(),
        }
    }

    /// Those of `names` that are followed at `here`. `DATABASE.*` stands for all of a database.
    pub(super) fn followed(&self, names: Vec<String>, here: &Position) -> Vec<String> {
        let expand = |name: String| match name.strip_suffix('*') {
            Some(prefix) => {
                self.tables.keys().filter(|table| table.starts_with(prefix)).cloned().collect()
            }
            None => Vec::from_iter(self.is_followed(&name).then_some(name)),
        };
        let is_past_doubt =
            |name: &String| self.tables.get(name).is_none_or(|(_, doubted)| !doubted.covers(here));
        names.into_iter().flat_map(expand).filter(is_past_doubt).collect()
    }

    fn is_followed(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(name))
    }

    /// Reads the columns of `names` again, or of all tables. Tells whether any differ.
    pub(super) async fn reload(
        &mut self,
        database: &Database,
        names: Option<&[String]>,
    ) -> Result<bool> {
        let is_named = |table: &str| {
            names.is_none_or(|names| names.iter().any(|name| name.eq_ignore_ascii_case(table)))
        };
        let exact: Vec<_> =
            names.into_iter().flatten().filter_map(|name| name.clone().try_into().ok()).collect();
        let mut found =
            database.tables(if names.is_some() { &exact } else { &self.patterns }).await?;
        found.retain(|table| is_named(&table.name));
        let end = database.end().await?;
        let before: Vec<_> = self
            .tables
            .extract_if(.., |name, _| is_named(name))
            .map(|(_, (table, _))| table)
            .collect();
        let differs = before != found;
        self.tables
            .extend(found.into_iter().map(|table| (table.name.to_string(), (table, end.clone()))));
        self.numbered.clear();
        Ok(differs)
    }

    pub(super) fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.values().map(|(table, _)| table.clone()).collect()
    }

    /// Takes note of a table map. `raw` is its bytes, which are the same for each use of a table.
    pub(super) fn map(&mut self, map: &TableMapEvent<'_>, raw: &[u8]) {
        if self.numbered.get(&map.table_id()).is_some_and(|(known, _)| known == raw) {
            return;
        }
        let name = format!("{}.{}", map.database_name(), map.table_name());
        let mapped = match self.tables.get(&name) {
            Some((table, doubted)) => {
                Mapped::Known(table.clone(), Layout::new(map, table), doubted.clone())
            }
            None if self.is_followed(&name) && !name.starts_with("mysql.") => Mapped::Unknown(name),
            None => Mapped::Ignored,
        };
        self.numbered.insert(map.table_id(), (raw.to_vec(), mapped));
    }

    pub(super) fn mapped(&self, number: u64) -> Option<&Mapped> {
        self.numbered.get(&number).map(|(_, mapped)| mapped)
    }

    /// Numbers start afresh with each file, and would otherwise pile up.
    pub(super) fn forget_numbers(&mut self) {
        self.numbered.clear();
    }
}
