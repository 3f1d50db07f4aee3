//! Reads the current data for some keys of a route: their rows, or documents from SQL or HTTP.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;

use super::{
    Origin, RowFilter,
    http::fetch_by_http,
    selection::{TableSelection, skipped_tables},
    shared_keys::SharedKeyLog,
};
use crate::{
    Error,
    config::{Endpoint, FetchConfig, RouteConfig},
    error::Result,
    model::{Key, Row, TableSchema},
};

/// The limit for the keys in one query for rows.
const MAX_KEYS_PER_QUERY: usize = 1024;

/// The document of each key, or `None` if the key is known to have no document.
///
/// If a key is not in the map, it is unknown whether that key has a document.
pub(crate) type Documents = HashMap<Key, Option<String>>;

/// The documents of some keys, and what else the route's query has shown.
#[derive(Default)]
pub(crate) struct Fetched {
    pub(crate) documents: Documents,
    /// The keys for which the query returned several different rows. `documents` has the last.
    pub(crate) ambiguous_keys: HashSet<Key>,
    /// The keys that were not asked for, but whose rows the query returned. The database treats
    /// each as equal to a key that was, as most collations do with `TEA` and `tea`.
    pub(crate) equivalent_keys: HashSet<Key>,
}

impl Fetched {
    /// Adds a row that the route's query returned for the keys in `documents`.
    fn add_row(&mut self, key: Key, json: String) {
        let Some(document) = self.documents.get_mut(&key) else {
            self.equivalent_keys.insert(key);
            return;
        };
        if document.as_ref().is_some_and(|earlier| *earlier != json) {
            self.ambiguous_keys.insert(key);
        }
        *document = Some(json);
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.documents.extend(other.documents);
        self.ambiguous_keys.extend(other.ambiguous_keys);
        self.equivalent_keys.extend(other.equivalent_keys);
    }
}

/// Reads the data that one route's target should contain.
pub(crate) struct Fetcher {
    pub(crate) route: Arc<RouteConfig>,
    pub(crate) origin: Option<Arc<dyn Origin>>,
    pub(crate) selection: TableSelection,
    method: FetchMethod,
    /// The cached result of [`tables`](Self::tables).
    cached_tables: Mutex<Option<Vec<Arc<TableSchema>>>>,
    shared_keys: SharedKeyLog,
}

/// Where the document of a key comes from.
enum FetchMethod {
    /// The document is the key's row in the origin.
    Rows,
    /// The route's own query returns the documents of up to `batch_size` keys.
    Sql { database: Arc<dyn Origin>, query: String, batch_size: usize },
    /// An HTTP service returns the documents of up to `batch_size` keys.
    Http { client: reqwest::Client, endpoint: Endpoint, batch_size: usize },
}

impl Fetcher {
    pub(crate) fn new(route: Arc<RouteConfig>, origin: Option<Arc<dyn Origin>>) -> Result<Self> {
        let method = match route.fetch.clone() {
            None => FetchMethod::Rows,
            Some(FetchConfig::Http { endpoint, batch }) => {
                FetchMethod::Http { client: endpoint.client()?, endpoint, batch_size: batch }
            }
            Some(FetchConfig::Sql { server, query, batch }) => {
                let database: Arc<dyn Origin> = match server {
                    Some(server) => {
                        let reads_log = false;
                        super::for_server(&server, reads_log)?
                    }
                    None => origin.clone().ok_or_else(missing_origin_error)?,
                };
                FetchMethod::Sql { database, query, batch_size: batch }
            }
        };
        Ok(Self {
            selection: TableSelection::new(&route),
            route,
            origin,
            method,
            cached_tables: Mutex::new(None),
            shared_keys: SharedKeyLog::default(),
        })
    }

    /// Returns the origin, or an error if the stream's config names none.
    pub(crate) fn origin(&self) -> Result<&dyn Origin> {
        self.origin.as_deref().ok_or_else(missing_origin_error)
    }

    /// Returns true if [`fetch`](Self::fetch) has somewhere to read from.
    pub(crate) fn can_fetch(&self) -> bool {
        self.origin.is_some() || self.route.fetch.is_some()
    }

    /// Returns the tables that the route's first pattern matches. They have one row for each key.
    ///
    /// Fails if no table matches, because otherwise every key would seem to be deleted.
    pub(crate) async fn tables(&self) -> Result<Vec<Arc<TableSchema>>> {
        if let Some(tables) = self.cached_tables.lock().clone() {
            return Ok(tables);
        }
        let config = &self.route.tables[0];
        let pattern = &config.table;
        let mut tables = self.origin()?.tables(std::slice::from_ref(pattern)).await?;
        let skipped = skipped_tables(config, &tables);
        tables.retain(|table| {
            skipped.iter().all(|skipped| skipped.name != table.name)
                && !self.selection.skips(0, &table.name)
        });
        if tables.is_empty() {
            let cause = match skipped.first() {
                Some(table) => table.to_string(),
                None => format!("no table matches {pattern}, or the user may not read it"),
            };
            return Err(Error::Setup(cause));
        }
        *self.cached_tables.lock() = Some(tables.clone());
        Ok(tables)
    }

    /// Makes the next call look up the tables again. Call it when they may have changed.
    pub(crate) fn invalidate_cache(&self) {
        *self.cached_tables.lock() = None;
    }

    /// Reads the rows of [`tables`](Self::tables) in chunks. Empty `columns` select all columns.
    pub(crate) fn scan(
        &self,
        columns: Vec<String>,
        filter: RowFilter,
    ) -> BoxStream<'_, Result<Vec<Row>>> {
        let scan_table = move |table| {
            let key_columns = self.route.key_columns();
            self.origin().map(|origin| origin.scan(table, key_columns, &columns, &filter))
        };
        let table_list = stream::once(self.tables());
        let tables = table_list.map_ok(|tables| stream::iter(tables).map(Ok)).try_flatten();
        let scans = tables.map(move |table| table.and_then(&scan_table));
        scans.try_flatten().boxed()
    }

    /// Returns the origin's rows for `keys`. Empty `columns` select all columns.
    pub(crate) async fn get_rows(&self, keys: &[Key], columns: &[String]) -> Result<Documents> {
        let key_columns = self.route.key_columns();
        let mut documents = all_absent(keys);
        let mut key_owners = self.shared_keys.start_lookup(&self.route);
        for table in self.tables().await? {
            for chunk in keys.chunks(MAX_KEYS_PER_QUERY) {
                let rows = self.origin()?.get(&table, key_columns, chunk, columns).await;
                if rows.is_err() {
                    // The query may have failed because the table has changed.
                    self.invalidate_cache();
                }
                let rows = rows?;
                key_owners.add(&table.name, &rows);
                self.add_rows(&mut documents, rows)?;
            }
        }
        Ok(documents)
    }

    /// Returns the documents that the target should contain for `keys`.
    pub(crate) async fn fetch(&self, keys: &[Key]) -> Result<Documents> {
        Ok(self.fetch_with_details(keys).await?.documents)
    }

    /// Does the same as [`fetch`](Self::fetch), and also returns what a delivery must act on.
    pub(crate) async fn fetch_with_details(&self, keys: &[Key]) -> Result<Fetched> {
        let mut fetched = Fetched::default();
        match &self.method {
            FetchMethod::Rows => fetched.documents = self.get_rows(keys, &[]).await?,
            FetchMethod::Sql { database, query, batch_size } => {
                for chunk in keys.chunks(*batch_size) {
                    fetched.extend(self.fetch_by_sql(database.as_ref(), query, chunk).await?);
                }
            }
            FetchMethod::Http { client, endpoint, batch_size } => {
                for chunk in keys.chunks(*batch_size) {
                    let documents = fetch_by_http(client, endpoint, chunk).await;
                    fetched.documents.extend(documents.map_err(|error| error.context(endpoint))?);
                }
            }
        }
        Ok(fetched)
    }

    async fn fetch_by_sql(
        &self,
        database: &dyn Origin,
        query: &str,
        keys: &[Key],
    ) -> Result<Fetched> {
        let tables = if self.origin.is_some() { self.tables().await? } else { Vec::new() };
        let key_table = tables.first().map(Arc::as_ref);
        let rows = database.query(query, key_table, self.route.key_columns(), keys).await?;
        self.shared_keys.start_lookup(&self.route).add("`fetch`", &rows);
        let mut fetched = Fetched { documents: all_absent(keys), ..Fetched::default() };
        for row in rows {
            if let Some(key) = self.key_of(&row)? {
                fetched.add_row(key, self.route.document(row.into_json()));
            }
        }
        Ok(fetched)
    }

    fn key_of(&self, row: &Row) -> Result<Option<Key>> {
        let key = row.key(self.route.key_columns());
        key.map_err(|cause| Error::Setup(cause).context("`fetch` must return the key"))
    }

    /// Stores each row as the document of its key, if that key is already in `documents`.
    ///
    /// Other rows are ignored. A query returns them if a collation treats different keys as equal.
    fn add_rows(&self, documents: &mut Documents, rows: Vec<Row>) -> Result<()> {
        for row in rows {
            let key = self.key_of(&row)?;
            if let Some(document) = key.and_then(|key| documents.get_mut(&key)) {
                *document = Some(self.route.document(row.into_json()));
            }
        }
        Ok(())
    }
}

/// Returns a map in which none of `keys` has a document.
fn all_absent(keys: &[Key]) -> Documents {
    keys.iter().map(|key| (key.clone(), None)).collect()
}

fn missing_origin_error() -> Error {
    Error::Setup("this needs `origin`: a database to read rows from".into())
}
