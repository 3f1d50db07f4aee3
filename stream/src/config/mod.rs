//! The `[streams.NAME]` sections of the config file.

mod flow;
mod route;
mod source;
mod tables;
mod target;

use std::{collections::BTreeMap, num::NonZeroU16, path::Path};

use bytesize::ByteSize;
use serde::Deserialize;
use snapsync_collector::sql::Server;
use snapsync_common::DatasetName;

pub(crate) use self::{
    flow::{Flow, Gate, Priority, Rate},
    route::{FetchConfig, RouteConfig},
    source::{Dialect, Format, Secret, SourceConfig, Transport},
    tables::{TableConfig, TablePattern},
    target::{Endpoint, TargetConfig},
};
use crate::{Error, error::Result};

/// The name of a stream or a route. It has the same rules as that of a dataset.
pub type Name = DatasetName;
/// The streams of a config file.
pub type Streams = BTreeMap<Name, StreamConfig>;

/// One source of changes, and the routes that they take.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Section")]
pub struct StreamConfig {
    pub(crate) source: SourceConfig,
    pub(crate) routes: BTreeMap<Name, RouteConfig>,
    /// What the stream may take in all. Half of it is for the queues.
    pub(crate) memory: ByteSize,
    /// How many deliveries all its routes may have under way.
    pub(crate) concurrency: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    source: source::Section,
    origin: Option<String>,
    routes: BTreeMap<Name, RouteConfig>,
    memory: Option<ByteSize>,
    concurrency: Option<NonZeroU16>,
}

impl TryFrom<Section> for StreamConfig {
    type Error = String;

    fn try_from(
        Section { source, origin, routes, memory, concurrency }: Section,
    ) -> Result<Self, String> {
        let has_sql = routes.values().any(|route| matches!(route.target, TargetConfig::Sql(_)));
        let (source, memory) = (source.read(origin, has_sql)?, memory.unwrap_or(ByteSize::mb(256)));
        if routes.is_empty() {
            return Err("a stream needs a route: add [streams.NAME.routes.NAME]".into());
        }
        if memory < ByteSize::mb(1) {
            return Err("`memory` must be at least 1MB".into());
        }
        if let Some((name, _)) =
            routes.iter().find(|(_, route)| is_loop(route, source.origin.as_ref()))
        {
            return Err(format!("the route {name} would write to its own source"));
        }
        let is_replay = matches!(source.transport, Transport::File(_));
        for (name, route) in routes.iter().filter(|_| source.origin.is_none()) {
            let need = match route {
                _ if !route.flow.gate.is_open() && !is_replay => "`allow` and `deny` need",
                _ if route.verify.timetable.is_some() => "`verify` needs",
                RouteConfig { fetch: Some(FetchConfig::Sql { server: None, .. }), .. } => {
                    "`fetch` needs `sql`, or"
                }
                _ => continue,
            };
            return Err(format!(
                "in the route {name}, {need} `origin`: a database to read rows from"
            ));
        }
        let concurrency = concurrency.map_or(8, |count| count.get().into());
        Ok(Self { source, routes, memory, concurrency })
    }
}

impl StreamConfig {
    /// Takes its relative paths to start at `folder`.
    pub fn resolve_paths(&mut self, folder: &Path) {
        if let Transport::File(path) = &mut self.source.transport {
            *path = folder.join(&path);
        }
        if let Some(server) = &mut self.source.origin {
            resolve_ca(server, folder);
        }
        self.routes.values_mut().for_each(|route| route.resolve_paths(folder));
    }

    /// The datasets that it feeds.
    pub fn datasets(&self) -> impl Iterator<Item = &DatasetName> {
        self.routes.values().filter_map(|route| match &route.target {
            TargetConfig::Dataset(name, _) => Some(name),
            _ => None,
        })
    }

    /// The hashes, indexes and tables that it fills. A resync removes all else from them, so none may be shared.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.routes.values().flat_map(|route| match &route.target {
            TargetConfig::Mirror { redis, hash } => vec![format!("the hash {hash} in {redis}")],
            TargetConfig::Search { endpoint, index } => {
                vec![format!("the index {index} in {endpoint}")]
            }
            TargetConfig::Sql(shards) => shards
                .tables()
                .map(|(server, table)| format!("the table {table} on {}", address(server)))
                .collect(),
            TargetConfig::Dataset(..) | TargetConfig::Invalidate { .. } => Vec::new(),
        })
    }

    /// The tables that any of its routes follow.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = &TablePattern> {
        self.routes.values().flat_map(|route| &route.tables).map(|followed| &followed.table)
    }

    /// Whether it can become `other` without starting afresh, since only the flow differs.
    pub(crate) fn is_built_like(&self, other: &Self) -> bool {
        let built = |config: &Self| {
            let bare = |(name, route): (&Name, &RouteConfig)| {
                (name.clone(), RouteConfig { flow: Flow::default(), ..route.clone() })
            };
            (config.source.clone(), config.routes.iter().map(bare).collect::<Vec<_>>())
        };
        built(self) == built(other)
    }
}

/// The stream that has the route `name`, which may be given as `STREAM.ROUTE`, and the route's own name.
pub fn find_route<'a>(streams: &'a Streams, name: &str) -> Result<(&'a Name, &'a Name)> {
    let all = || {
        streams
            .iter()
            .flat_map(|(stream, config)| config.routes.keys().map(move |route| (stream, route)))
    };
    let full = |(stream, route): (&Name, &Name)| format!("{stream}.{route}");
    match all().filter(|&found| found.1.as_str() == name || full(found) == name).collect::<Vec<_>>()
        [..]
    {
        [found] => Ok(found),
        [] => {
            let known = all().map(full).collect::<Vec<_>>().join(", ");
            Err(Error::Setup(format!("the config file has no route {name:?}; it has [{known}]")))
        }
        [first, ..] => Err(Error::Setup(format!(
            "several streams have a route {name:?}: write {}",
            full(first)
        ))),
    }
}

fn is_loop(route: &RouteConfig, origin: Option<&Server>) -> bool {
    let TargetConfig::Sql(shards) = &route.target else { return false };
    shards.tables().any(|(server, table)| {
        origin.map(address) == Some(address(server)) && route.follows(&table)
    })
}

fn address(Server { url, .. }: &Server) -> String {
    format!("{}:{}", url.host_str().unwrap_or(""), url.port().unwrap_or(3306))
}

fn resolve_ca(server: &mut Server, folder: &Path) {
    server.ca = server.ca.as_ref().map(|ca| folder.join(ca));
}

/// Refuses the first of `keys` that is set, since it belongs to another kind than `kind`.
fn refuse_strays(kind: &str, keys: &[(&str, bool, &[&str])]) -> Result<(), String> {
    match keys.iter().find(|(_, is_set, kinds)| *is_set && !kinds.contains(&kind)) {
        Some((key, ..)) => Err(format!("`{key}` does not go with `{kind}`")),
        None => Ok(()),
    }
}

/// The one of `kinds` that is set, and its value.
fn one_of<const N: usize>(
    kinds: [(&'static str, Option<String>); N],
) -> Result<(&'static str, String), String> {
    let names = kinds.iter().map(|(name, _)| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    let mut set = kinds.into_iter().filter_map(|(name, value)| Some((name, value?)));
    set.next().filter(|_| set.next().is_none()).ok_or(format!("set exactly one of {names}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_names_its_cause() {
        let (binlog, broker) = ("{ mysql = 'mysql://a' }", "{ amqp = 'amqp://a', queue = 'q' }");
        let to = |target: &str| format!("table = 'a.b'\nkey = 'id'\ntarget = {target}");
        let plain = |more: &str| to("{ dataset = 'd' }") + "\n" + more;
        for (source, route, expected) in [
            ("{ mysql = 'mysql://a', queue = 'q' }", plain(""), "`queue` does not go with `mysql`"),
            ("{ amqp = 'amqp://a' }", plain(""), "needs `queue`"),
            (broker, plain("tenant = { column = 't', deny = [1] }"), "need `origin`"),
            (binlog, plain("rate = '5000'"), "like \"5000/s\""),
            (binlog, plain("patch = ['a']"), "`patch` needs `fetch`"),
            (binlog, plain("").replace("a.b", "b"), "DATABASE.TABLE"),
            (binlog, to("{ invalidate = 'redis://a', keys = ['{a}:{id}'] }"), "a word of its own"),
            (binlog, to("{ sql = 'mysql://a/a', table = 'b' }"), "its own source"),
            (binlog, to("{ invalidate = 'redis://a', keys = ['a{id'] }"), "never closed"),
            (
                binlog,
                to("{ sql = 'mysql://a/b', table = 't', shards = 4, shard_by = 'u' }"),
                "{shard}",
            ),
        ] {
            let text = format!("source = {source}\n[routes.r]\n{route}");
            let message = toml::from_str::<StreamConfig>(&text).unwrap_err().message().to_owned();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
