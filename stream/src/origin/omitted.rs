//! Notices that an omitted column may have been renamed, so that its values still reach no target.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;

use crate::{
    Error,
    config::RouteConfig,
    error::Result,
    model::{Row, TableSchema},
};

/// The names that a route's columns had when none of the omitted ones was missing.
#[derive(Default)]
pub(super) struct OmittedColumnGuard(Mutex<HashSet<String>>);

impl OmittedColumnGuard {
    /// Fails if an omitted column is gone from the `tables` of `route`, and another has appeared.
    ///
    /// A route with `fetch` is not checked, because its documents have names of their own.
    pub(super) fn check(&self, route: &RouteConfig, tables: &[Arc<TableSchema>]) -> Result<()> {
        if route.omit.is_empty() || route.fetch.is_some() || !route.target.stores_rows() {
            return Ok(());
        }
        let tables = tables.iter().filter(|table| route.follows(&table.name));
        let columns = tables.flat_map(|table| &table.columns);
        let names: HashSet<_> = columns.map(|column| column.name.to_lowercase()).collect();
        let mut known = self.0.lock();
        let Some(missing) = route.omit.iter().find(|name| !names.contains(&name.to_lowercase()))
        else {
            *known = names;
            return Ok(());
        };
        match names.difference(&known).next().filter(|_| !known.is_empty()) {
            None => Ok(()),
            Some(new) => Err(Error::Setup(format!(
                "the omitted column {missing:?} is gone, and {new:?} may have its values: \
                 correct `omit`"
            ))),
        }
    }
}

/// Returns true if `row` has a column that `table` lacks, which may be an omitted one's new name.
pub(super) fn has_unknown_column(row: &Row, table: &TableSchema) -> bool {
    row.fields().any(|(name, _)| table.column(name).is_err())
}
