use std::{
    collections::BTreeMap,
    num::NonZeroU16,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use snapsync_collector::{KeyFields, Schedule, sql::Server};
use snapsync_common::config::duration;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Endpoint, Flow, Gate, Priority, Rate, TableConfig, TablePattern, TargetConfig,
    flow::{TenantSection, Window},
    refuse_strays, resolve_ca,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Section")]
pub(crate) struct RouteConfig {
    /// The first has a row for each key of the target.
    pub(crate) tables: Vec<TableConfig>,
    pub(crate) tenant_column: Option<String>,
    pub(crate) fetch: Option<FetchConfig>,
    pub(crate) patch: Vec<String>,
    pub(crate) target: TargetConfig,
    pub(crate) verify: VerifyConfig,
    pub(crate) flow: Flow,
}

/// Where whole documents come from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FetchConfig {
    Http {
        endpoint: Endpoint,
        batch: usize,
    },
    /// Without a server, the query goes to the stream's own.
    Sql {
        server: Option<Server>,
        query: String,
        batch: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VerifyConfig {
    pub(crate) timetable: Option<Schedule>,
    pub(crate) repair: bool,
    pub(crate) time_column: Option<String>,
    /// How long a difference must last.
    pub(crate) settle: Duration,
    pub(crate) rate: Option<Rate>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    table: Option<TablePattern>,
    key: Option<KeyFields>,
    columns: Option<Vec<String>>,
    #[serde(default)]
    tables: Vec<TableConfig>,
    fetch: Option<FetchSection>,
    #[serde(default)]
    patch: Vec<String>,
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

impl TryFrom<Section> for RouteConfig {
    type Error = String;

    fn try_from(section: Section) -> Result<Self, String> {
        let Section { table, key, columns, tables, fetch, patch, target, tenant, .. } = section;
        let tables = match (table, key, columns) {
            (Some(table), Some(key), columns) if tables.is_empty() => {
                vec![TableConfig { table, key, columns: columns.unwrap_or_default() }]
            }
            (None, None, None) if !tables.is_empty() => tables,
            _ => return Err("a route needs `table` and `key`, or else `tables`".into()),
        };
        let (fetch, verify) = (fetch.map(FetchSection::read).transpose()?, section.verify.read()?);
        let is_cache = matches!(target, TargetConfig::Invalidate { .. });
        if is_cache && (fetch.is_some() || verify.timetable.is_some()) {
            return Err(
                "`invalidate` holds no data, so neither `fetch` nor `verify` goes with it".into()
            );
        }
        if fetch.is_none() && !patch.is_empty() {
            return Err("`patch` needs `fetch`".into());
        }
        if fetch.is_none() && tables.len() > 1 && !is_cache {
            return Err("several `tables` need `fetch`, which gives the whole document".into());
        }
        if !is_cache
            && tables.iter().any(|table| table.key.names().len() != tables[0].key.names().len())
        {
            return Err("the keys of all `tables` must have the same number of columns".into());
        }
        let mut flow = Flow {
            window: section.window,
            priority: section.priority,
            mark: section.mark.unwrap_or(10_000),
            concurrency: target.concurrency(section.concurrency.map(|count| count.get().into())),
            batch: section.batch.map_or(1000, |keys| keys.get().into()),
            rate: section.rate,
            ..Flow::default()
        };
        let tenant_column = tenant.map(|TenantSection { column, rate, allow, deny, slow }| {
            (flow.tenant_rate, flow.slow, flow.gate) = (rate, slow, Gate { allow, deny });
            column
        });
        Ok(Self { tables, tenant_column, fetch, patch, target, verify, flow })
    }
}

impl FetchSection {
    fn read(self) -> Result<FetchConfig, String> {
        let batch = self.batch.map_or(100, |keys| keys.get().min(10_000).into());
        if let Some(url) = self.http {
            let strays =
                [("sql", self.sql.is_some(), &[][..]), ("query", self.query.is_some(), &[])];
            refuse_strays("http", &strays)?;
            return Ok(FetchConfig::Http {
                endpoint: Endpoint::new(&url, self.headers, self.ca)?,
                batch,
            });
        }
        refuse_strays("query", &[("headers", self.headers.is_some(), &[])])?;
        let query = self.query.ok_or("`fetch` needs `http`, or a `query`")?;
        let query = if query.contains("{keys}") { query } else { query.replace("(?)", "({keys})") };
        if !query.contains("{keys}") {
            return Err(
                "the `query` of `fetch` must say where the keys go: WHERE id IN ({keys})".into()
            );
        }
        let server = self.sql.map(|url| Server::mysql(&url, self.ca)).transpose()?;
        Ok(FetchConfig::Sql { server, query, batch })
    }
}

impl VerifySection {
    fn read(self) -> Result<VerifyConfig, String> {
        let Self { cron, timezone, repair, time_column, settle, rate } = self;
        let timetable =
            cron.map(|cron| Schedule::cron(&cron, timezone.as_deref().unwrap_or("UTC")));
        let settle = settle.unwrap_or(Duration::from_secs(1));
        Ok(VerifyConfig { timetable: timetable.transpose()?, repair, time_column, settle, rate })
    }
}

impl VerifyConfig {
    pub(crate) fn unscheduled(&self) -> Self {
        Self { timetable: None, ..self.clone() }
    }
}

impl RouteConfig {
    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        self.target.resolve_paths(folder);
        match &mut self.fetch {
            Some(FetchConfig::Http { endpoint, .. }) => endpoint.resolve_paths(folder),
            Some(FetchConfig::Sql { server: Some(server), .. }) => resolve_ca(server, folder),
            _ => {}
        }
    }

    /// The key columns of the first table, which name the target's keys.
    pub(crate) fn key(&self) -> &[String] {
        self.tables[0].key.names()
    }

    pub(crate) fn follows(&self, table: &str) -> bool {
        self.tables.iter().any(|followed| followed.table.matches(table))
    }

    /// A hash of all that decides what the target holds. Checkpoints store it, so it must not drift.
    pub(crate) fn identity(&self) -> String {
        let table = |TableConfig { table, key, columns }: &TableConfig| {
            format!("{table} {} {}", key.names().join(","), columns.join(","))
        };
        let fetch = self.fetch.iter().filter_map(|fetch| match fetch {
            FetchConfig::Sql { query, .. } => Some(query.clone()),
            FetchConfig::Http { .. } => None,
        });
        let parts: Vec<_> =
            self.tables.iter().map(table).chain(fetch).chain([self.target.identity()]).collect();
        format!("{:016x}", xxh3_64(parts.join("\n").as_bytes()))
    }
}
