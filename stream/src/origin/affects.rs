//! Finds the documents that rows of a lookup table affect, with the route's `affects` query.

use super::{AffectsQuery, Fetcher, ReadFrom};
use crate::{Error, error::Result, model::Key};

/// Some of the keys that an `affects` query returns.
pub(crate) struct KeyPage {
    pub(crate) keys: Vec<Key>,
    /// Where the next page starts, or `None` if this page is the last.
    pub(crate) next: Option<String>,
}

impl Fetcher {
    /// Returns the first `limit` documents after the cursor `after` that `lookup_keys` affect.
    ///
    /// `entry` is the index of the lookup table in the route's `tables`.
    pub(crate) async fn affected_keys(
        &self,
        entry: usize,
        lookup_keys: &[Key],
        after: Option<&str>,
        limit: usize,
    ) -> Result<KeyPage> {
        let lookup = &self.route.tables[entry];
        let lookup_tables = self.tables_of(entry).await?;
        let document_tables = self.tables().await?;
        let query = AffectsQuery {
            sql: lookup.affects.as_deref().unwrap_or_default(),
            lookup_columns: lookup_tables[0].key_columns(lookup.key.names())?,
            lookup_keys,
            key_columns: document_tables[0].key_columns(self.route.key_columns())?,
            after,
            limit,
        };
        let result = self.query_database(ReadFrom::Primary)?.affected_keys(query).await;
        let page =
            result.map_err(|error| error.context(format!("`affects` of {}", lookup.table)))?;
        let mut keys = Vec::with_capacity(page.rows.len());
        for row in &page.rows {
            keys.extend(row.key(self.route.key_columns()).map_err(Error::Setup)?);
        }
        Ok(KeyPage { keys, next: page.cursor })
    }
}
