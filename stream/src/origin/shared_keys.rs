//! Logs the keys that several rows have, since a target can keep only one of those rows.
//!
//! Unique indexes do not prevent that. Each table of a glob has its own index, and the values
//! `("a:b", "c")` and `("a", "b:c")` are joined into the same key.

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use crate::{
    config::RouteConfig,
    model::{Key, Row},
};

/// A route logs at most this many shared keys.
const MAX_LOGGED_KEYS: usize = 100;

/// Remembers which shared keys a route has logged, so that each is logged once.
#[derive(Default)]
pub(super) struct SharedKeyLog {
    logged: Mutex<HashSet<Key>>,
}

/// The row that each key has belonged to, among the rows that one lookup has returned.
pub(super) struct KeyOwners<'a> {
    log: &'a SharedKeyLog,
    route: &'a RouteConfig,
    /// Describes each key's row by its table and the values of its key columns.
    owners: HashMap<Key, String>,
}

impl SharedKeyLog {
    pub(super) fn start_lookup<'a>(&'a self, route: &'a RouteConfig) -> KeyOwners<'a> {
        KeyOwners { log: self, route, owners: HashMap::default() }
    }

    fn warn(&self, key: Key, first_row: &str, second_row: &str) {
        let mut logged = self.logged.lock();
        if logged.len() < MAX_LOGGED_KEYS && logged.insert(key.clone()) {
            tracing::warn!(
                "{first_row} and {second_row} share the key {key:?}, so the target has only one \
                 of them: choose a `key` that tells them apart"
            );
        }
    }
}

impl KeyOwners<'_> {
    /// Adds `rows` of `table`, and logs each key that a different row already has.
    pub(super) fn add(&mut self, table: &str, rows: &[Row]) {
        let columns = self.route.key_columns();
        if columns.len() == 1 && !self.route.tables[0].table.is_glob() {
            return;
        }
        for row in rows {
            let Ok(Some(key)) = row.key(columns) else { continue };
            let values: Vec<_> = columns.iter().filter_map(|column| row.get(column)).collect();
            let owner = format!("{table} ({})", values.join(", "));
            match self.owners.get(&key) {
                Some(first) if *first != owner => self.log.warn(key, first, &owner),
                Some(_) => {}
                None => {
                    self.owners.insert(key, owner);
                }
            }
        }
    }
}
