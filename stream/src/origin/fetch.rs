//! Reads the current data for some keys of a route: their rows, or documents from SQL or HTTP.

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{json, value::RawValue};
use snapsync_collector::{CellType, sql::row_writer::write_cell};
use snapsync_common::net::http::describe_error;

use super::{Origin, RowFilter, shared_keys::SharedKeyLog};
use crate::{
    Error,
    config::{Endpoint, FetchConfig, RouteConfig},
    error::Result,
    model::{Key, Row, TableSchema},
};

/// The limit for the keys in one query for rows.
const MAX_KEYS_PER_QUERY: usize = 1024;
/// The limit for the body of an HTTP service's response.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// The document of each key, or `None` if the key is known to have no document.
///
/// If a key is not in the map, it is unknown whether that key has a document.
pub(crate) type Documents = HashMap<Key, Option<String>>;

/// Reads the data that one route's target should contain.
pub(crate) struct Fetcher {
    pub(crate) route: Arc<RouteConfig>,
    pub(crate) origin: Option<Arc<dyn Origin>>,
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
        let pattern = &self.route.tables[0].table;
        let tables = self.origin()?.tables(std::slice::from_ref(pattern)).await?;
        if tables.is_empty() {
            let cause = format!("no table matches {pattern}, or the user may not read it");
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
        let mut documents = Documents::default();
        match &self.method {
            FetchMethod::Rows => return self.get_rows(keys, &[]).await,
            FetchMethod::Sql { database, query, batch_size } => {
                for chunk in keys.chunks(*batch_size) {
                    documents.extend(self.fetch_by_sql(database.as_ref(), query, chunk).await?);
                }
            }
            FetchMethod::Http { client, endpoint, batch_size } => {
                for chunk in keys.chunks(*batch_size) {
                    let fetched = fetch_by_http(client, endpoint, chunk).await;
                    documents.extend(fetched.map_err(|error| error.context(endpoint))?);
                }
            }
        }
        Ok(documents)
    }

    async fn fetch_by_sql(
        &self,
        database: &dyn Origin,
        query: &str,
        keys: &[Key],
    ) -> Result<Documents> {
        let tables = if self.origin.is_some() { self.tables().await? } else { Vec::new() };
        let key_table = tables.first().map(Arc::as_ref);
        let rows = database.query(query, key_table, self.route.key_columns(), keys).await?;
        self.shared_keys.start_lookup(&self.route).add("`fetch`", &rows);
        let mut documents = all_absent(keys);
        self.add_rows(&mut documents, rows)?;
        Ok(documents)
    }

    /// Stores each row as the document of its key, if that key is already in `documents`.
    ///
    /// Other rows are ignored. A query returns them if a collation treats different keys as equal.
    fn add_rows(&self, documents: &mut Documents, rows: Vec<Row>) -> Result<()> {
        for row in rows {
            let key = row
                .key(self.route.key_columns())
                .map_err(|cause| Error::Setup(cause).context("`fetch` must return the key"))?;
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

/// Asks an HTTP service for the documents of `keys`.
///
/// The request and the response have the same format as those of a node's `lookup` route.
async fn fetch_by_http(
    client: &reqwest::Client,
    endpoint: &Endpoint,
    keys: &[Key],
) -> Result<Documents> {
    let unavailable = |error| Error::Unavailable(describe_error(error));
    let request = client.post(endpoint.url.0.clone()).json(&json!({ "keys": keys }));
    let response = request.send().await.map_err(unavailable)?;
    let mut response = response.error_for_status().map_err(unavailable)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unavailable)? {
        body.extend(chunk);
        if body.len() > MAX_RESPONSE_BYTES {
            let cause = "the answer is larger than the limit of 256 MiB: lower `batch`";
            return Err(Error::Setup(cause.into()));
        }
    }
    parse_response(&body, keys).map_err(|cause| {
        Error::Setup(format!(r#"expected {{"records": {{KEY: object or null}}}}: {cause}"#))
    })
}

/// Returns the documents of those `keys` that the response mentions.
fn parse_response(body: &[u8], keys: &[Key]) -> Result<Documents, String> {
    #[derive(Deserialize)]
    struct LookupResponse<'a> {
        #[serde(borrow)]
        records: std::collections::HashMap<String, Option<&'a RawValue>>,
    }
    let LookupResponse { records } =
        serde_json::from_slice(body).map_err(|error| error.to_string())?;
    let mut documents = Documents::default();
    for key in keys {
        if let Some(record) = records.get(&**key) {
            let document = record.map(compact_object).transpose()?;
            documents.insert(key.clone(), document);
        }
    }
    Ok(documents)
}

/// Returns `record` without whitespace. Fails unless it is a JSON object.
fn compact_object(record: &RawValue) -> Result<String, String> {
    let mut compacted = Vec::new();
    write_cell(record.get(), CellType::Json, &mut compacted)?;
    match String::from_utf8(compacted) {
        Ok(json) if json.starts_with('{') => Ok(json),
        _ => Err("a record is no object".into()),
    }
}
