//! Reads the current data for some keys of a route: their rows, or documents from SQL or HTTP.

use std::{borrow::Cow, sync::Arc};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::{
    Origin,
    http::fetch_by_http,
    omitted::{OmittedColumnGuard, has_unknown_column},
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

/// Says which server a query goes to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReadFrom {
    Primary,
    /// The replica if there is one, and otherwise the primary. The caller must know that it has
    /// caught up.
    Replica,
}

/// Reads the data that one route's target should contain.
pub(crate) struct Fetcher {
    pub(crate) route: Arc<RouteConfig>,
    pub(crate) origin: Option<Arc<dyn Origin>>,
    pub(crate) selection: TableSelection,
    method: FetchMethod,
    /// The cached results of [`tables_of`](Self::tables_of).
    cached_tables: Mutex<HashMap<usize, Vec<Arc<TableSchema>>>>,
    shared_keys: SharedKeyLog,
    omitted_columns: OmittedColumnGuard,
}

/// Where the document of a key comes from.
enum FetchMethod {
    /// The document is the key's row in the origin.
    Rows,
    /// The route's own query returns the documents of up to `batch_size` keys. It runs in the
    /// origin, unless it has a `database` of its own.
    Sql { database: Option<Arc<dyn Origin>>, query: String, batch_size: usize },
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
                let reads_log = false;
                let connect = |server| super::for_server(&server, None, reads_log);
                let database = server.map(connect).transpose()?;
                FetchMethod::Sql { database, query, batch_size: batch }
            }
        };
        Ok(Self {
            selection: TableSelection::new(&route),
            route,
            origin,
            method,
            cached_tables: Mutex::default(),
            shared_keys: SharedKeyLog::default(),
            omitted_columns: OmittedColumnGuard::default(),
        })
    }

    /// Returns the origin, or an error if the stream's config names none.
    pub(crate) fn origin(&self) -> Result<&dyn Origin> {
        self.origin.as_deref().ok_or_else(missing_origin_error)
    }

    pub(super) fn database(&self, read_from: ReadFrom) -> Result<&dyn Origin> {
        let origin = self.origin()?;
        Ok(origin.replica().filter(|_| read_from == ReadFrom::Replica).unwrap_or(origin))
    }

    /// Returns the database that runs the route's own queries.
    pub(super) fn query_database(&self, read_from: ReadFrom) -> Result<&dyn Origin> {
        match &self.method {
            FetchMethod::Sql { database: Some(database), .. } => Ok(&**database),
            _ => self.database(read_from),
        }
    }

    /// Returns true if [`fetch`](Self::fetch) has somewhere to read from.
    pub(crate) fn can_fetch(&self) -> bool {
        self.origin.is_some() || self.route.fetch.is_some()
    }

    /// Returns the tables that the route's first pattern matches. They have one row for each key.
    ///
    /// Fails if no table matches, because otherwise every key would seem to be deleted.
    pub(crate) async fn tables(&self) -> Result<Vec<Arc<TableSchema>>> {
        self.tables_of(0).await
    }

    /// Does the same as [`tables`](Self::tables) for any entry in the route's list of tables.
    pub(super) async fn tables_of(&self, entry: usize) -> Result<Vec<Arc<TableSchema>>> {
        if let Some(tables) = self.cached_tables.lock().get(&entry) {
            return Ok(tables.clone());
        }
        let config = &self.route.tables[entry];
        let pattern = &config.table;
        let mut tables = self.origin()?.tables(std::slice::from_ref(pattern)).await?;
        let skipped = skipped_tables(config, &tables);
        tables.retain(|table| {
            skipped.iter().all(|skipped| skipped.name != table.name)
                && !self.selection.skips(entry, &table.name)
        });
        if tables.is_empty() {
            let cause = match skipped.first() {
                Some(table) => table.to_string(),
                None => format!("no table matches {pattern}, or the user may not read it"),
            };
            return Err(Error::Setup(cause));
        }
        self.omitted_columns.check(&self.route, &tables)?;
        self.cached_tables.lock().insert(entry, tables.clone());
        Ok(tables)
    }

    /// Takes note of `tables`, which are all that the source knows.
    pub(crate) fn update_tables(&self, tables: &[Arc<TableSchema>]) {
        self.selection.update(&self.route, tables);
        // The next read fails for the same reason, and shows it in the route's status.
        let _ = self.omitted_columns.check(&self.route, tables);
    }

    /// Fails if `rows` show that `table` has changed in a way that may reveal an omitted column.
    pub(super) fn require_known_columns(&self, table: &TableSchema, rows: &[Row]) -> Result<()> {
        if !self.route.omit.is_empty()
            && rows.first().is_some_and(|row| has_unknown_column(row, table))
        {
            self.invalidate_cache();
            return Err(Error::Unavailable(format!("{} has just changed", table.name)));
        }
        Ok(())
    }

    /// Makes the next call look up the tables again. Call it when they may have changed.
    pub(crate) fn invalidate_cache(&self) {
        self.cached_tables.lock().clear();
    }

    /// Returns the origin's rows for `keys`. Empty `columns` select all columns.
    pub(crate) async fn get_rows(
        &self,
        keys: &[Key],
        columns: &[String],
        read_from: ReadFrom,
    ) -> Result<Documents> {
        let key_columns = self.route.key_columns();
        let mut documents = all_absent(keys);
        let mut key_owners = self.shared_keys.start_lookup(&self.route);
        for table in self.tables().await? {
            for chunk in keys.chunks(MAX_KEYS_PER_QUERY) {
                let rows = self.database(read_from)?.get(&table, key_columns, chunk, columns).await;
                if rows.is_err() {
                    // The query may have failed because the table has changed.
                    self.invalidate_cache();
                }
                let rows = rows?;
                self.require_known_columns(&table, &rows)?;
                key_owners.add(&table.name, &rows);
                self.add_rows(&mut documents, rows)?;
            }
        }
        Ok(documents)
    }

    /// Returns the documents that the target should contain for `keys`.
    pub(crate) async fn fetch(&self, keys: &[Key]) -> Result<Documents> {
        Ok(self.fetch_with_details(keys, ReadFrom::Primary).await?.documents)
    }

    /// Does the same as [`fetch`](Self::fetch), and also returns what a delivery must act on.
    pub(crate) async fn fetch_with_details(
        &self,
        keys: &[Key],
        read_from: ReadFrom,
    ) -> Result<Fetched> {
        let mut fetched = Fetched::default();
        match &self.method {
            FetchMethod::Rows => fetched.documents = self.get_rows(keys, &[], read_from).await?,
            FetchMethod::Sql { query, batch_size, .. } => {
                let database = self.query_database(read_from)?;
                for chunk in keys.chunks(*batch_size) {
                    fetched.extend(self.fetch_by_sql(database, query, chunk).await?);
                }
            }
            FetchMethod::Http { client, endpoint, batch_size } => {
                for chunk in keys.chunks(*batch_size) {
                    let documents = fetch_by_http(client, endpoint, chunk).await;
                    for (key, row) in documents.map_err(|error| error.context(endpoint))? {
                        let document = row.map(|row| self.route.document(Cow::Owned(row)));
                        fetched.documents.insert(key, document);
                    }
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
                fetched.add_row(key, self.route.document(Cow::Owned(row)));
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
                *document = Some(self.route.document(Cow::Owned(row)));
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
