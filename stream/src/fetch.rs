//! What the source holds for some keys, now: their rows, or documents by SQL or HTTP.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use mysql_async::{Value, prelude::Queryable};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{json, value::RawValue};
use snapsync_collector::{CellType, sql::row_writer::write_cell};
use snapsync_common::net::http::describe;

use crate::{
    Error,
    config::{Endpoint, FetchConfig, RouteConfig},
    error::Result,
    origin::{Column, Database, Selection, Table, key_params, rows_of},
    row::{Key, Row},
};

/// The most keys in one query for rows.
const LOOKUP: usize = 1024;
/// The largest answer of an HTTP service, in bytes.
const LONGEST: usize = 256 << 20;

/// Each key's document, or `None` if it has none. A key that is left out is unknown, not absent.
pub(crate) type Documents = HashMap<Key, Option<String>>;

pub(crate) struct Fetcher {
    pub(crate) route: Arc<RouteConfig>,
    pub(crate) origin: Option<Arc<Database>>,
    way: Way,
    /// The tables that the route's first pattern matched.
    tables: Mutex<Option<Vec<Arc<Table>>>>,
}

enum Way {
    Rows,
    Sql { database: Arc<Database>, query: String, batch: usize },
    Http { client: reqwest::Client, endpoint: Endpoint, batch: usize },
}

impl Fetcher {
    pub(crate) fn new(route: Arc<RouteConfig>, origin: Option<Arc<Database>>) -> Result<Self> {
        let way = match route.fetch.clone() {
            None => Way::Rows,
            Some(FetchConfig::Http { endpoint, batch }) => {
                Way::Http { client: endpoint.client()?, endpoint, batch }
            }
            Some(FetchConfig::Sql { server, query, batch }) => {
                let own = server.as_ref().map(Database::new).transpose()?.map(Arc::new);
                Way::Sql { database: own.or(origin.clone()).ok_or_else(no_origin)?, query, batch }
            }
        };
        Ok(Self { route, origin, way, tables: None.into() })
    }

    pub(crate) fn origin(&self) -> Result<&Database> {
        self.origin.as_deref().ok_or_else(no_origin)
    }

    pub(crate) fn can_fetch(&self) -> bool {
        self.origin.is_some() || self.route.fetch.is_some()
    }

    /// The tables that have a row for each key. If there are none, that is an error and no absence.
    pub(crate) async fn tables(&self) -> Result<Vec<Arc<Table>>> {
        if let Some(tables) = self.tables.lock().clone() {
            return Ok(tables);
        }
        let pattern = &self.route.tables[0].table;
        let tables = self.origin()?.tables([pattern]).await?;
        if tables.is_empty() {
            return Err(Error::Setup(format!(
                "no table matches {pattern}, or the user may not read it"
            )));
        }
        Ok(self.tables.lock().insert(tables).clone())
    }

    /// Has the tables looked up again, since they may have changed.
    pub(crate) fn forget(&self) {
        *self.tables.lock() = None;
    }

    /// The rows of those tables, a chunk at a time. `select` picks the part of each.
    pub(crate) fn scan<'a>(
        &'a self,
        select: impl Fn(&Table) -> Result<Selection> + Send + 'a,
    ) -> impl Stream<Item = Result<Vec<Row>>> + Send + 'a {
        let each = move |table: Arc<Table>| {
            std::future::ready(
                select(&table)
                    .and_then(|part| Ok(self.origin()?.scan(table, self.route.key(), part))),
            )
        };
        let tables =
            stream::once(self.tables()).map_ok(|tables| stream::iter(tables).map(Ok)).try_flatten();
        tables.and_then(each).try_flatten().boxed()
    }

    /// The rows that have `keys`, with all their columns or with only these.
    pub(crate) async fn rows(&self, keys: &[Key], columns: &[String]) -> Result<Documents> {
        let mut found = absent(keys);
        for table in self.tables().await? {
            for keys in keys.chunks(LOOKUP) {
                let rows = self.origin()?.find(&table, self.route.key(), keys, columns).await;
                self.fill_in(&mut found, rows.inspect_err(|_| self.forget())?)?;
            }
        }
        Ok(found)
    }

    /// What the target should hold for `keys`.
    pub(crate) async fn fetch(&self, keys: &[Key]) -> Result<Documents> {
        let mut found = Documents::default();
        match &self.way {
            Way::Rows => return self.rows(keys, &[]).await,
            Way::Sql { database, query, batch } => {
                for keys in keys.chunks(*batch) {
                    found.extend(self.query(database, query, keys).await?);
                }
            }
            Way::Http { client, endpoint, batch } => {
                for keys in keys.chunks(*batch) {
                    found.extend(
                        post(client, endpoint, keys)
                            .await
                            .map_err(|error| error.about(endpoint))?,
                    );
                }
            }
        }
        Ok(found)
    }

    async fn query(&self, database: &Database, query: &str, keys: &[Key]) -> Result<Documents> {
        let tables = if self.origin.is_some() { self.tables().await? } else { Vec::new() };
        let untyped: Vec<_> = self.route.key().iter().map(|name| Column::text(name)).collect();
        let columns = tables
            .first()
            .map_or(Ok(untyped.iter().collect()), |table| table.key_columns(self.route.key()))?;
        let mut found = absent(keys);
        if let Some((list, params)) = key_params(&columns, keys) {
            let params: Vec<Value> =
                std::iter::repeat_n(params, query.matches("{keys}").count()).flatten().collect();
            let read = async {
                let mut connection = database.borrow().await?;
                let statement = connection.prep(query.replace("{keys}", &list)).await?;
                check_columns(&statement.columns(), self.route.key())?;
                Ok(connection.exec(statement, params).await?)
            };
            let rows: Vec<_> = database.within(read).await?;
            self.fill_in(&mut found, rows_of(&rows, 0)?)?;
        }
        Ok(found)
    }

    /// A collation may have added rows whose keys only resemble those that were asked for.
    fn fill_in(&self, found: &mut Documents, rows: Vec<Row>) -> Result<()> {
        for row in rows {
            let key = row
                .key(self.route.key())
                .map_err(|cause| Error::Setup(cause).about("`fetch` must return the key"))?;
            if let Some(document) = key.and_then(|key| found.get_mut(&key)) {
                *document = Some(row.into_json());
            }
        }
        Ok(())
    }
}

/// A query's result must have the key, and no name twice.
fn check_columns(columns: &[mysql_async::Column], key: &[String]) -> Result<()> {
    let mut names = HashSet::default();
    if let Some(twice) =
        columns.iter().find(|column| !names.insert(column.name_str().to_lowercase()))
    {
        return Err(Error::Setup(format!(
            "`fetch` returns two columns named {:?}: rename one with AS",
            twice.name_str()
        )));
    }
    match key.iter().find(|name| !names.contains(&name.to_lowercase())) {
        Some(name) => Err(Error::Setup(format!("`fetch` must return the key column {name:?}"))),
        None => Ok(()),
    }
}

fn absent(keys: &[Key]) -> Documents {
    keys.iter().map(|key| (key.clone(), None)).collect()
}

fn no_origin() -> Error {
    Error::Setup("this needs `origin`: a database to read rows from".into())
}

/// The question and the answer are those of a node's `lookup`.
async fn post(client: &reqwest::Client, endpoint: &Endpoint, keys: &[Key]) -> Result<Documents> {
    #[derive(Deserialize)]
    struct Answer<'a> {
        #[serde(borrow)]
        records: std::collections::HashMap<String, Option<&'a RawValue>>,
    }
    let failed = |error| Error::Unavailable(describe(error));
    let asked = client
        .post(endpoint.url.0.clone())
        .json(&json!({ "keys": keys }))
        .send()
        .await
        .map_err(failed)?;
    let (mut response, mut body) = (asked.error_for_status().map_err(failed)?, Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        body.extend(chunk);
        if body.len() > LONGEST {
            return Err(Error::Setup(
                "the answer is larger than the limit of 256 MiB: lower `batch`".into(),
            ));
        }
    }
    let unfit = |cause: String| {
        Error::Setup(format!(r#"expected {{"records": {{KEY: object or null}}}}: {cause}"#))
    };
    let Answer { records } =
        serde_json::from_slice(&body).map_err(|error| unfit(error.to_string()))?;
    let compact = |document: &RawValue| {
        let mut out = Vec::new();
        write_cell(document.get(), CellType::Json, &mut out)?;
        String::from_utf8(out)
            .ok()
            .filter(|json| json.starts_with('{'))
            .ok_or("a record is no object".to_owned())
    };
    let answered = keys.iter().filter_map(|key| Some((key, records.get(&**key)?)));
    answered
        .map(|(key, document)| Ok((key.clone(), document.map(compact).transpose().map_err(unfit)?)))
        .collect()
}
