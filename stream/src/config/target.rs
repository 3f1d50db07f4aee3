//! The `target` key of a route: where the route delivers.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use snapsync_collector::{GuardSection, KeepSection, sql::Server};
use snapsync_common::{
    DatasetName, FieldList,
    config::{duration, one_or_many},
    format::{Guard, Indexes, Settings},
    store::RedisUrl,
};

use super::{
    Endpoint, KeyTemplate, ShardHash, Shards,
    connection::resolve_ca_path,
    kind::{check_key, select_kind},
};

/// How many batches a route may have in flight, unless its config or its target says otherwise.
const DEFAULT_CONCURRENCY: usize = 4;

/// The kind of a route's target, and its settings.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "TargetSection")]
pub(crate) enum TargetConfig {
    /// A dataset that nodes serve.
    Dataset(DatasetName, Box<Settings>, Option<Guard>),
    /// A Redis cache whose keys are deleted, and deleted once more after `again_after`.
    Invalidate { redis: RedisUrl, keys: Vec<KeyTemplate>, again_after: Option<Duration> },
    /// A Redis hash with a field for each row.
    Mirror { redis: RedisUrl, hash: String },
    /// An index in Elasticsearch or OpenSearch.
    Search { endpoint: Endpoint, index: String },
    /// One or more MySQL or MariaDB tables.
    Sql(Shards),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TargetSection {
    dataset: Option<String>,
    invalidate: Option<String>,
    mirror: Option<String>,
    search: Option<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    sql: Vec<String>,
    keep: Option<KeepSection>,
    indexes: Option<Vec<FieldList>>,
    unique: Option<Vec<FieldList>>,
    ordered: Option<Vec<FieldList>>,
    guard: Option<GuardSection>,
    /// This is only read so that the error can say why it is refused.
    rollout: Option<serde::de::IgnoredAny>,
    keys: Option<Vec<KeyTemplate>>,
    #[serde(default, deserialize_with = "duration::read")]
    again_after: Option<Duration>,
    hash: Option<String>,
    index: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    ca: Option<PathBuf>,
    table: Option<String>,
    shard_by: Option<String>,
    shards: Option<u32>,
    shard_hash: Option<ShardHash>,
    pad: Option<u8>,
}

impl TryFrom<TargetSection> for TargetConfig {
    type Error = String;

    fn try_from(section: TargetSection) -> Result<Self, String> {
        let (kind, address) = select_kind([
            ("dataset", section.dataset.clone()),
            ("invalidate", section.invalidate.clone()),
            ("mirror", section.mirror.clone()),
            ("search", section.search.clone()),
            ("sql", section.sql.first().cloned()),
        ])?;
        if section.rollout.is_some() {
            return Err("a route cannot have `rollout`: its changes come too fast to bake. Give it a `guard`".into());
        }
        section.check_keys(kind)?;
        match kind {
            "dataset" => section.into_dataset(address),
            "invalidate" => section.into_invalidate(&address),
            "mirror" => section.into_mirror(&address),
            "search" => section.into_search(&address),
            _ => section.into_sql(),
        }
    }
}

impl TargetSection {
    /// Fails if a key is set that belongs to another kind of target.
    fn check_keys(&self, kind: &str) -> Result<(), String> {
        check_key(kind, "keep", &self.keep, &["dataset"])?;
        check_key(kind, "indexes", &self.indexes, &["dataset"])?;
        check_key(kind, "unique", &self.unique, &["dataset"])?;
        check_key(kind, "ordered", &self.ordered, &["dataset"])?;
        check_key(kind, "guard", &self.guard, &["dataset"])?;
        check_key(kind, "keys", &self.keys, &["invalidate"])?;
        check_key(kind, "again_after", &self.again_after, &["invalidate"])?;
        check_key(kind, "hash", &self.hash, &["mirror"])?;
        check_key(kind, "index", &self.index, &["search"])?;
        check_key(kind, "headers", &self.headers, &["search"])?;
        check_key(kind, "ca", &self.ca, &["search", "sql"])?;
        check_key(kind, "table", &self.table, &["sql"])?;
        check_key(kind, "shard_by", &self.shard_by, &["sql"])?;
        check_key(kind, "shards", &self.shards, &["sql"])?;
        check_key(kind, "shard_hash", &self.shard_hash, &["sql"])?;
        check_key(kind, "pad", &self.pad, &["sql"])
    }

    fn into_dataset(self, name: String) -> Result<TargetConfig, String> {
        let keep = self.keep.unwrap_or_default().try_into()?;
        let indexes = Indexes::new(
            &self.indexes.unwrap_or_default(),
            &self.unique.unwrap_or_default(),
            &self.ordered.unwrap_or_default(),
        )?;
        let guard = self.guard.map(Guard::try_from).transpose()?;
        let name = DatasetName::try_from(name).map_err(|error| error.to_string())?;
        Ok(TargetConfig::Dataset(
            name,
            Box::new(Settings { keep, indexes, ..Settings::default() }),
            guard,
        ))
    }

    fn into_invalidate(self, url: &str) -> Result<TargetConfig, String> {
        let redis = parse_redis_url(url)?;
        let keys = self.keys.unwrap_or_default();
        if keys.is_empty() {
            return Err("`invalidate` needs `keys`".into());
        }
        Ok(TargetConfig::Invalidate { redis, keys, again_after: self.again_after })
    }

    fn into_mirror(self, url: &str) -> Result<TargetConfig, String> {
        let redis = parse_redis_url(url)?;
        let hash = require_key("mirror", "hash", self.hash)?;
        Ok(TargetConfig::Mirror { redis, hash })
    }

    fn into_search(self, url: &str) -> Result<TargetConfig, String> {
        let endpoint = Endpoint::new(url, self.headers, self.ca)?;
        let index = require_key("search", "index", self.index)?;
        Ok(TargetConfig::Search { endpoint, index })
    }

    fn into_sql(self) -> Result<TargetConfig, String> {
        let mut servers = Vec::new();
        for url in &self.sql {
            servers.push(Server::mysql(url, self.ca.clone())?);
        }
        let table = require_key("sql", "table", self.table)?;
        let rule = (self.shard_by, self.shards, self.shard_hash.unwrap_or_default());
        let shards = Shards::new(servers, &table, rule, self.pad.unwrap_or(0))?;
        Ok(TargetConfig::Sql(shards))
    }
}

fn parse_redis_url(url: &str) -> Result<RedisUrl, String> {
    url.parse::<RedisUrl>().map_err(|error| error.to_string())
}

/// Returns the value of a key that `kind` needs. Fails if the value is missing or empty.
fn require_key(kind: &str, key: &str, value: Option<String>) -> Result<String, String> {
    match value {
        Some(value) if !value.is_empty() => Ok(value),
        _ => Err(format!("`{kind}` needs `{key}`")),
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
                for server in &mut shards.servers {
                    resolve_ca_path(server, folder);
                }
            }
        }
    }

    /// Returns true if the target keeps a copy of each row, and so can be compared with the origin.
    pub(crate) fn stores_rows(&self) -> bool {
        !matches!(self, Self::Invalidate { .. })
    }

    /// Returns the columns that decide a row's shard or cache keys.
    pub(crate) fn location_columns(&self) -> Vec<&String> {
        match self {
            Self::Invalidate { keys, .. } => keys.iter().flat_map(KeyTemplate::columns).collect(),
            Self::Sql(shards) => shards.column().into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Returns how many batches may be in flight, given the route's `concurrency` setting.
    pub(super) fn concurrency(&self, configured: Option<usize>) -> usize {
        match self {
            // Each batch is a version, and versions are published one after another.
            Self::Dataset(..) => 1,
            // If a unique value passes from one row to another, the rows must be written in order.
            Self::Sql(_) => configured.unwrap_or(1),
            _ => configured.unwrap_or(DEFAULT_CONCURRENCY),
        }
    }

    /// Returns a text that identifies the target. It is part of a route's identity, so it must not
    /// change.
    ///
    /// Credentials are left out, so that they can change without causing a resync.
    pub(super) fn identity(&self) -> String {
        match self {
            Self::Dataset(name, ..) => format!("dataset {name}"),
            Self::Invalidate { .. } => "invalidate".into(),
            Self::Mirror { hash, .. } => format!("mirror {hash}"),
            Self::Search { endpoint, index } => format!("search {endpoint} {index}"),
            Self::Sql(shards) => format!("sql {}", shards.identity()),
        }
    }
}
