//! The config of one route, with its `fetch` and `verify` settings.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    num::NonZeroU16,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use snapsync_collector::{KeyFields, Schedule, sql::Server};
use snapsync_common::config::{duration, one_or_many};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Endpoint, FlowControl, MirrorLayout, Priority, Rate, TableConfig, TablePattern, TargetConfig,
    TenantFilter,
    connection::{parse_origin, resolve_ca_path},
    flow::{TenantSection, Window},
    kind::check_key,
    tables::{TableSection, with_keys_placeholder},
    target::DEFAULT_CONCURRENCY,
};
use crate::model::{Row, lists_column, without_json_nulls};

const DEFAULT_HIGH_WATER_MARK: usize = 10_000;
const DEFAULT_BATCH_SIZE: usize = 1000;
const DEFAULT_FETCH_BATCH_SIZE: usize = 100;
const MAX_FETCH_BATCH_SIZE: u16 = 10_000;
const DEFAULT_SETTLE_TIME: Duration = Duration::from_secs(1);

/// Says which tables a route follows, and how their changes reach its target.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "RouteSection")]
pub(crate) struct RouteConfig {
    /// The followed tables. There is at least one, and the first has a row for each target key.
    pub(crate) tables: Vec<TableConfig>,
    pub(crate) tenant_column: Option<String>,
    pub(crate) fetch: Option<FetchConfig>,
    /// A change to only these columns of the first table patches the document without a fetch.
    pub(crate) patch: Vec<String>,
    /// The columns and fields that must not leave the stream.
    pub(crate) omit: Vec<String>,
    pub(crate) target: TargetConfig,
    pub(crate) verify: VerifyConfig,
    pub(crate) flow: FlowControl,
}

/// Says where whole documents are fetched from, and how many keys one request may ask for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FetchConfig {
    Http {
        endpoint: Endpoint,
        batch: usize,
    },
    Sql {
        /// The server that runs the query, or `None` for the stream's origin.
        server: Option<Server>,
        /// A query in which `{keys}` stands for the list of keys.
        query: String,
        batch: usize,
    },
}

/// Says when and how a route's target is compared with the origin.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VerifyConfig {
    pub(crate) schedule: Option<Schedule>,
    pub(crate) repair: bool,
    /// The column that says when a row last changed.
    pub(crate) time_column: Option<String>,
    /// How long a difference must last before it is reported.
    pub(crate) settle_time: Duration,
    pub(crate) rate: Option<Rate>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RouteSection {
    table: Option<TablePattern>,
    #[serde(default, deserialize_with = "one_or_many")]
    exclude: Vec<String>,
    key: Option<KeyFields>,
    columns: Option<Vec<String>>,
    #[serde(default)]
    tables: Vec<TableConfig>,
    fetch: Option<FetchSection>,
    #[serde(default)]
    patch: Vec<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    omit: Vec<String>,
    target: TargetConfig,
    window: Option<Window>,
    #[serde(default)]
    priority: Priority,
    mark: Option<usize>,
    concurrency: Option<NonZeroU16>,
    batch: Option<NonZeroU16>,
    rate: Option<Rate>,
    tenant: Option<TenantSection>,
    #[serde(default)]
    verify: VerifySection,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FetchSection {
    http: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    sql: Option<String>,
    query: Option<String>,
    ca: Option<PathBuf>,
    batch: Option<NonZeroU16>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct VerifySection {
    cron: Option<String>,
    timezone: Option<String>,
    repair: bool,
    time_column: Option<String>,
    #[serde(deserialize_with = "duration::read")]
    settle: Option<Duration>,
    rate: Option<Rate>,
}

impl TryFrom<RouteSection> for RouteConfig {
    type Error = String;

    fn try_from(section: RouteSection) -> Result<Self, String> {
        let tables = match (section.table, section.key, section.columns) {
            (Some(table), Some(key), columns) if section.tables.is_empty() => {
                let columns = columns.unwrap_or_default();
                let exclude = section.exclude;
                vec![TableSection { table, exclude, key, columns, affects: None }.try_into()?]
            }
            (None, ..) if !section.exclude.is_empty() => {
                return Err("`exclude` must stand beside the `table` that it applies to".into());
            }
            (None, None, None) if !section.tables.is_empty() => section.tables,
            _ => return Err("a route needs `table` and `key`, or else `tables`".into()),
        };
        let fetch = section.fetch.map(FetchSection::into_config).transpose()?;
        let verify = section.verify.into_config()?;
        let target = section.target;

        let configured_concurrency = section.concurrency.map(|count| count.get().into());
        let mut flow = FlowControl {
            window: section.window,
            priority: section.priority,
            high_water_mark: section.mark.unwrap_or(DEFAULT_HIGH_WATER_MARK),
            concurrency: target.concurrency(configured_concurrency),
            fill_concurrency: configured_concurrency.unwrap_or(DEFAULT_CONCURRENCY),
            batch_size: section.batch.map_or(DEFAULT_BATCH_SIZE, |keys| keys.get().into()),
            rate: section.rate,
            ..FlowControl::default()
        };
        let mut tenant_column = None;
        if let Some(tenant) = section.tenant {
            tenant_column = Some(tenant.column);
            flow.tenant_rate = tenant.rate;
            flow.slow_tenants = tenant.slow;
            flow.tenant_filter = TenantFilter { allow: tenant.allow, deny: tenant.deny };
        }

        let route = Self {
            tables,
            tenant_column,
            fetch,
            patch: section.patch,
            omit: section.omit,
            target,
            verify,
            flow,
        };
        route.validate()?;
        Ok(route)
    }
}

impl FetchSection {
    fn into_config(self) -> Result<FetchConfig, String> {
        let batch = match self.batch {
            Some(keys) => keys.get().min(MAX_FETCH_BATCH_SIZE).into(),
            None => DEFAULT_FETCH_BATCH_SIZE,
        };
        if let Some(url) = self.http {
            check_key("http", "sql", &self.sql, &["query"])?;
            check_key("http", "query", &self.query, &["query"])?;
            let endpoint = Endpoint::new(&url, self.headers, self.ca)?;
            return Ok(FetchConfig::Http { endpoint, batch });
        }

        check_key("query", "headers", &self.headers, &["http"])?;
        let query = self.query.ok_or("`fetch` needs `http`, or a `query`")?;
        let query = with_keys_placeholder(query, "the `query` of `fetch`")?;
        let server = self.sql.map(|url| parse_origin(&url, self.ca)).transpose()?;
        Ok(FetchConfig::Sql { server, query, batch })
    }
}

impl VerifySection {
    fn into_config(self) -> Result<VerifyConfig, String> {
        let Self { cron, timezone, repair, time_column, settle, rate } = self;
        let timezone = timezone.as_deref().unwrap_or("UTC");
        let schedule = cron.map(|cron| Schedule::cron(&cron, timezone)).transpose()?;
        let settle_time = settle.unwrap_or(DEFAULT_SETTLE_TIME);
        Ok(VerifyConfig { schedule, repair, time_column, settle_time, rate })
    }
}

impl VerifyConfig {
    pub(crate) fn without_schedule(&self) -> Self {
        Self { schedule: None, ..self.clone() }
    }
}

impl RouteConfig {
    /// Returns the JSON of a row as the route's target gets it, without the omitted columns.
    pub(crate) fn document(&self, row: Cow<'_, Row>) -> String {
        let json = match row {
            _ if !self.omit.is_empty() => row.without_columns(&self.omit).into_json(),
            Cow::Borrowed(row) => row.json().into(),
            Cow::Owned(row) => row.into_json(),
        };
        match self.target {
            // Only a table can keep the JSON value null apart from NULL.
            TargetConfig::Sql(_) => json,
            _ => without_json_nulls(json),
        }
    }

    /// Fails if the route has settings that cannot be combined.
    fn validate(&self) -> Result<(), String> {
        let stores_rows = self.target.stores_rows();
        let has_fetch = self.fetch.is_some();
        if !stores_rows && (has_fetch || self.verify.schedule.is_some()) {
            return Err(
                "`invalidate` holds no data, so neither `fetch` nor `verify` goes with it".into()
            );
        }
        if !self.target.can_be_read() && self.verify.schedule.is_some() {
            return Err("a `webhook` cannot be read back, so `verify` does not go with it".into());
        }
        if let TargetConfig::Mirror { layout: MirrorLayout::Keys { template, .. }, .. } =
            &self.target
        {
            template.check_reversible(self.key_columns())?;
        }
        if !has_fetch && !self.patch.is_empty() {
            return Err("`patch` needs `fetch`".into());
        }
        if stores_rows && !has_fetch && self.tables.len() > 1 {
            return Err("several `tables` need `fetch`, which gives the whole document".into());
        }
        let key_length = self.key_columns().len();
        let mut keyed_tables = self.tables.iter().filter(|table| table.affects.is_none());
        if stores_rows && keyed_tables.any(|table| table.key.names().len() != key_length) {
            return Err("the keys of all `tables` must have the same number of columns".into());
        }
        if self.tables[0].affects.is_some() {
            return Err(
                "the first of `tables` has the documents' keys, so it takes no `affects`".into()
            );
        }
        let table_keys = self.tables.iter().flat_map(|table| table.key.names());
        let mut needed_columns = table_keys.chain(self.control_columns());
        if let Some(name) = needed_columns.find(|name| lists_column(&self.omit, name)) {
            return Err(format!("`omit` names {name:?}, which the route needs to place its rows"));
        }
        Ok(())
    }

    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        self.target.resolve_paths(folder);
        match &mut self.fetch {
            Some(FetchConfig::Http { endpoint, .. }) => endpoint.resolve_paths(folder),
            Some(FetchConfig::Sql { server: Some(server), .. }) => resolve_ca_path(server, folder),
            _ => {}
        }
    }

    /// Returns a copy of a route to `alias` that writes `index` instead. It has the same identity.
    pub(crate) fn pinned_to(&self, alias: &str, index: &str) -> Option<Self> {
        let mut pinned = self.clone();
        match &mut pinned.target {
            TargetConfig::Search(search) if search.index == alias => {
                search.pinned_index = Some(index.into());
            }
            _ => return None,
        }
        Some(pinned)
    }

    /// Returns the key columns of the first table. Their values form the keys in the target.
    pub(crate) fn key_columns(&self) -> &[String] {
        self.tables[0].key.names()
    }

    /// Returns true if the route receives the changes of `table`, given as `DATABASE.TABLE`.
    pub(crate) fn follows(&self, table: &str) -> bool {
        self.tables.iter().any(|followed| followed.table.matches(table))
    }

    /// Returns a hash of all the settings that decide what the target contains.
    ///
    /// Checkpoints store this hash, so the text that is hashed must never change. Otherwise, an
    /// upgrade would resync every route.
    pub(crate) fn identity(&self) -> String {
        let mut lines: Vec<_> = self.tables.iter().map(TableConfig::identity).collect();
        if !self.omit.is_empty() {
            lines.push(format!("omit {}", self.omit.join(",")));
        }
        if let Some(FetchConfig::Sql { query, .. }) = &self.fetch {
            lines.push(query.clone());
        }
        lines.push(self.target.identity());
        format!("{:016x}", xxh3_64(lines.join("\n").as_bytes()))
    }
}
