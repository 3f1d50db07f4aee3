use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::{
    Certificate, Client,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect::Policy,
};
use serde::Deserialize;
use snapsync_collector::{KeepSection, sql::Server};
use snapsync_common::{
    DatasetName, Field,
    config::{duration, one_or_many},
    format::{Indexes, Settings},
    net::http::{describe, init_tls, parse_url, redacted},
    store::RedisUrl,
};
use url::Url;

use super::{Secret, one_of, refuse_strays, resolve_ca};
use crate::{
    Error,
    row::Row,
    targets::{Hash, Shards, Template},
    work::Place,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Section")]
pub(crate) enum TargetConfig {
    Dataset(DatasetName, Settings),
    Invalidate { redis: RedisUrl, keys: Vec<Template>, again_after: Option<Duration> },
    Mirror { redis: RedisUrl, hash: String },
    Search { endpoint: Endpoint, index: String },
    Sql(Shards),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    dataset: Option<String>,
    invalidate: Option<String>,
    mirror: Option<String>,
    search: Option<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    sql: Vec<String>,
    keep: Option<KeepSection>,
    indexes: Option<Vec<Field>>,
    unique: Option<Vec<Field>>,
    keys: Option<Vec<Template>>,
    #[serde(default, deserialize_with = "duration::read")]
    again_after: Option<Duration>,
    hash: Option<String>,
    index: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    ca: Option<PathBuf>,
    table: Option<String>,
    shard_by: Option<String>,
    shards: Option<u32>,
    shard_hash: Option<Hash>,
    pad: Option<u8>,
}

impl TryFrom<Section> for TargetConfig {
    type Error = String;

    fn try_from(section: Section) -> Result<Self, String> {
        let (kind, address) = one_of([
            ("dataset", section.dataset),
            ("invalidate", section.invalidate),
            ("mirror", section.mirror),
            ("search", section.search),
            ("sql", section.sql.first().cloned()),
        ])?;
        refuse_strays(
            kind,
            &[
                ("keep", section.keep.is_some(), &["dataset"]),
                ("indexes", section.indexes.is_some(), &["dataset"]),
                ("unique", section.unique.is_some(), &["dataset"]),
                ("keys", section.keys.is_some(), &["invalidate"]),
                ("again_after", section.again_after.is_some(), &["invalidate"]),
                ("hash", section.hash.is_some(), &["mirror"]),
                ("index", section.index.is_some(), &["search"]),
                ("headers", section.headers.is_some(), &["search"]),
                ("ca", section.ca.is_some(), &["search", "sql"]),
                ("table", section.table.is_some(), &["sql"]),
                ("shard_by", section.shard_by.is_some(), &["sql"]),
                ("shards", section.shards.is_some(), &["sql"]),
                ("shard_hash", section.shard_hash.is_some(), &["sql"]),
                ("pad", section.pad.is_some(), &["sql"]),
            ],
        )?;
        let redis = || address.parse::<RedisUrl>().map_err(|error| error.to_string());
        let needs = |key: &str, value: Option<String>| {
            value.filter(|value| !value.is_empty()).ok_or(format!("`{kind}` needs `{key}`"))
        };
        Ok(match kind {
            "dataset" => {
                let (fields, unique) =
                    (section.indexes.unwrap_or_default(), section.unique.unwrap_or_default());
                let (keep, indexes) =
                    (section.keep.unwrap_or_default().try_into()?, Indexes::new(fields, unique)?);
                let name = DatasetName::try_from(address).map_err(|error| error.to_string())?;
                Self::Dataset(name, Settings { keep, indexes, mirror: None })
            }
            "invalidate" => Self::Invalidate {
                redis: redis()?,
                keys: section
                    .keys
                    .filter(|keys| !keys.is_empty())
                    .ok_or("`invalidate` needs `keys`")?,
                again_after: section.again_after,
            },
            "mirror" => Self::Mirror { redis: redis()?, hash: needs("hash", section.hash)? },
            "search" => Self::Search {
                endpoint: Endpoint::new(&address, section.headers, section.ca)?,
                index: needs("index", section.index)?,
            },
            _ => {
                let servers = section.sql.iter().map(|url| Server::mysql(url, section.ca.clone()));
                let rule =
                    (section.shard_by, section.shards, section.shard_hash.unwrap_or_default());
                let (servers, table) =
                    (servers.collect::<Result<_, _>>()?, needs("table", section.table)?);
                Self::Sql(Shards::new(servers, &table, rule, section.pad.unwrap_or(0))?)
            }
        })
    }
}

impl TargetConfig {
    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        match self {
            Self::Dataset(..) => {}
            Self::Invalidate { redis, .. } | Self::Mirror { redis, .. } => {
                *redis = redis.clone().relative_to(folder);
            }
            Self::Search { endpoint, .. } => endpoint.resolve_paths(folder),
            Self::Sql(shards) => {
                shards.servers.iter_mut().for_each(|server| resolve_ca(server, folder))
            }
        }
    }

    /// Whether it holds what the source does, and so can be compared with it.
    pub(crate) fn holds_rows(&self) -> bool {
        !matches!(self, Self::Invalidate { .. })
    }

    /// The columns that decide where in it a row belongs.
    pub(crate) fn columns(&self) -> Vec<&String> {
        match self {
            Self::Invalidate { keys, .. } => keys.iter().flat_map(Template::columns).collect(),
            Self::Sql(shards) => shards.column().into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Where in it `row` belongs. With `is_lenient`, a key that needs another table's column is left out.
    pub(crate) fn places(&self, row: &Row, is_lenient: bool) -> Result<Vec<Place>, String> {
        match self {
            Self::Invalidate { keys, .. } => keys
                .iter()
                .filter_map(|key| key.render(row).transpose())
                .filter(|key| key.is_ok() || !is_lenient)
                .collect(),
            // A row that has no shard was never put in one.
            Self::Sql(shards) => {
                Ok(shards.of(row).into_iter().map(|shard| shard.to_string().into()).collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Every place where a row may be.
    pub(crate) fn all_places(&self) -> Vec<Place> {
        let shards = if let Self::Sql(shards) = self { shards.count } else { 0 };
        (0..shards).map(|shard| shard.to_string().into()).collect()
    }

    /// How many deliveries may be under way, given what the config file asks for.
    pub(super) fn concurrency(&self, asked: Option<usize>) -> usize {
        match self {
            // Versions come one after another.
            Self::Dataset(..) => 1,
            // Rows that trade a unique value must be written in order.
            Self::Sql(_) => asked.unwrap_or(1),
            _ => asked.unwrap_or(4),
        }
    }

    /// Which data it is, without the logins, which may change without a resync.
    pub(super) fn identity(&self) -> String {
        match self {
            Self::Dataset(name, _) => format!("dataset {name}"),
            Self::Invalidate { .. } => "invalidate".into(),
            Self::Mirror { hash, .. } => format!("mirror {hash}"),
            Self::Search { endpoint, index } => format!("search {endpoint} {index}"),
            Self::Sql(shards) => format!("sql {}", shards.identity()),
        }
    }
}

/// An HTTP service, and how to log in to it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    /// reqwest turns its credentials into basic authentication.
    pub(crate) url: Secret<Url>,
    headers: Secret<HeaderMap>,
    ca: Option<PathBuf>,
}

impl Endpoint {
    pub(super) fn new(
        url: &str,
        headers: Option<BTreeMap<String, String>>,
        ca: Option<PathBuf>,
    ) -> Result<Self, String> {
        let header = |(name, value): (String, String)| {
            let pair = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(value).ok());
            pair.ok_or(format!("the header {name:?} has a character that HTTP does not allow"))
        };
        let headers =
            headers.unwrap_or_default().into_iter().map(header).collect::<Result<_, _>>()?;
        Ok(Self { url: Secret(parse_url(url)?), headers: Secret(headers), ca })
    }

    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        self.ca = self.ca.as_ref().map(|ca| folder.join(ca));
    }

    /// It follows no redirect, which could take the headers to another host.
    pub(crate) fn client(&self) -> Result<Client, Error> {
        init_tls();
        let mut builder = Client::builder()
            .default_headers(self.headers.0.clone())
            .redirect(Policy::none())
            .connect_timeout(Duration::from_secs(5))
            .timeout(Duration::from_secs(30));
        if let Some(path) = &self.ca {
            let pem = std::fs::read(path)
                .map_err(|error| Error::Setup(error.to_string()).about(path.display()))?;
            let certificates = Certificate::from_pem_bundle(&pem)
                .map_err(|error| Error::Setup(describe(error)))?;
            builder = builder.tls_certs_only(certificates);
        }
        builder.build().map_err(|error| Error::Setup(describe(error)).about(self))
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&redacted(&self.url.0))
    }
}
