//! The config of a whole stream, and the checks that span its source and its routes.

use std::{collections::BTreeMap, num::NonZeroU16, path::Path};

use bytesize::ByteSize;
use serde::Deserialize;
use snapsync_collector::sql::Server;
use snapsync_common::DatasetName;

use super::{
    FetchConfig, FlowControl, Part, RouteConfig, SourceConfig, TablePattern, TargetConfig,
    Transport,
    connection::{resolve_ca_path, server_address},
    source::SourceSection,
};
use crate::{Error, error::Result};

const DEFAULT_MEMORY: ByteSize = ByteSize::mb(256);
const MIN_MEMORY: ByteSize = ByteSize::mb(1);
const DEFAULT_CONCURRENCY: usize = 8;

/// The name of a stream or a route. It follows the same rules as the name of a dataset.
pub type Name = DatasetName;
/// The streams of a config file, by name.
pub type Streams = BTreeMap<Name, StreamConfig>;

/// One source of changes, and the routes that deliver them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "StreamSection")]
pub struct StreamConfig {
    pub(crate) source: SourceConfig,
    pub(crate) routes: BTreeMap<Name, RouteConfig>,
    /// The memory limit of the whole stream. Half of it is for the queues.
    pub(crate) memory: ByteSize,
    /// The most batches that all routes together may have in flight.
    pub(crate) concurrency: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamSection {
    source: SourceSection,
    origin: Option<String>,
    routes: BTreeMap<Name, RouteConfig>,
    memory: Option<ByteSize>,
    concurrency: Option<NonZeroU16>,
}

impl TryFrom<StreamSection> for StreamConfig {
    type Error = String;

    fn try_from(section: StreamSection) -> Result<Self, String> {
        let StreamSection { source, origin, routes, memory, concurrency } = section;
        let has_sql_target =
            routes.values().any(|route| matches!(route.target, TargetConfig::Sql(_)));
        let source = source.into_config(origin, has_sql_target)?;
        if routes.is_empty() {
            return Err("a stream needs a route: add [streams.NAME.routes.NAME]".into());
        }
        let memory = memory.unwrap_or(DEFAULT_MEMORY);
        if memory < MIN_MEMORY {
            return Err("`memory` must be at least 1MB".into());
        }
        for (name, route) in &routes {
            match &source.origin {
                Some(origin) => check_route_with_origin(name, route, origin)?,
                None => check_route_without_origin(name, route, &source)?,
            }
        }
        let concurrency = concurrency.map_or(DEFAULT_CONCURRENCY, |count| count.get().into());
        Ok(Self { source, routes, memory, concurrency })
    }
}

/// Fails if the route would write to a table that it follows, which would be an endless loop.
fn check_route_with_origin(
    name: &Name,
    route: &RouteConfig,
    origin: &Server,
) -> Result<(), String> {
    let TargetConfig::Sql(shards) = &route.target else { return Ok(()) };
    for (server, table) in shards.tables() {
        if server_address(server) == server_address(origin) && route.follows(&table) {
            return Err(format!("the route {name} would write to its own source"));
        }
    }
    Ok(())
}

/// Fails if the route has a setting that works only with a database to read rows from.
fn check_route_without_origin(
    name: &Name,
    route: &RouteConfig,
    source: &SourceConfig,
) -> Result<(), String> {
    let setting_needs = if !route.flow.tenant_filter.allows_all() && !source.is_replay() {
        "`allow` and `deny` need"
    } else if route.verify.schedule.is_some() {
        "`verify` needs"
    } else if matches!(route.fetch, Some(FetchConfig::Sql { server: None, .. })) {
        "`fetch` needs `sql`, or"
    } else if route.tables.iter().any(|table| table.affects.is_some()) {
        "`affects` needs"
    } else {
        return Ok(());
    };
    Err(format!("in the route {name}, {setting_needs} `origin`: a database to read rows from"))
}

impl StreamConfig {
    /// Resolves the config's relative paths against `folder`.
    pub fn resolve_paths(&mut self, folder: &Path) {
        if let Transport::File(path) = &mut self.source.transport {
            *path = folder.join(&path);
        }
        for server in self.source.origin.iter_mut().chain(&mut self.source.replica) {
            resolve_ca_path(server, folder);
        }
        for route in self.routes.values_mut() {
            route.resolve_paths(folder);
        }
    }

    /// Reads the schemas that the routes' guards name. Their paths start at `folder`.
    pub fn load_schemas(&mut self, folder: &Path) -> Result<(), String> {
        for route in self.routes.values_mut() {
            if let TargetConfig::Dataset(_, _, Some(guard)) = &mut route.target {
                snapsync_collector::load_schema(guard, folder)?;
            }
        }
        Ok(())
    }

    /// Returns the datasets that the stream publishes.
    pub fn datasets(&self) -> impl Iterator<Item = &DatasetName> {
        self.routes.values().filter_map(|route| match &route.target {
            TargetConfig::Dataset(name, ..) => Some(name),
            _ => None,
        })
    }

    /// Returns the columns that `route` omits. Without a route, it returns those of all routes.
    pub(crate) fn omitted_columns(&self, route: Option<&Name>) -> Vec<String> {
        let routes =
            self.routes.iter().filter(|(name, _)| route.is_none_or(|route| route == *name));
        routes.flat_map(|(_, config)| config.omit.clone()).collect()
    }

    /// Returns the patterns of the tables that any of the routes follow.
    pub(crate) fn table_patterns(&self) -> impl Iterator<Item = &TablePattern> {
        self.routes.values().flat_map(|route| &route.tables).map(|followed| &followed.table)
    }

    /// Returns true if `other` has the same source and routes, apart from their flow control.
    /// A running stream can apply such a config without a restart.
    pub(crate) fn differs_only_in_flow_control(&self, other: &Self) -> bool {
        self.source == other.source
            && self.routes_without_flow_control().eq(other.routes_without_flow_control())
    }

    fn routes_without_flow_control(&self) -> impl Iterator<Item = (&Name, RouteConfig)> {
        self.routes.iter().map(|(name, route)| {
            (name, RouteConfig { flow: FlowControl::default(), ..route.clone() })
        })
    }
}

/// Fails if two routes have the same hash, index or table, unless each has a `part` of its own.
pub fn check_shared_targets(streams: &Streams) -> Result<(), String> {
    let mut parts_by_place = BTreeMap::<_, Vec<_>>::new();
    for route in streams.values().flat_map(|stream| stream.routes.values()) {
        let part = route.target.part();
        for place in route.target.owned_places() {
            let others = parts_by_place.entry(place.clone()).or_default();
            if others.iter().any(|&other| Part::may_overlap(part, other)) {
                let cure = match route.target {
                    TargetConfig::Sql(_) => "",
                    _ => ": give each a `part` on the same column, with values of its own",
                };
                return Err(format!(
                    "two routes have {place} as their target, and would erase each other's rows{cure}"
                ));
            }
            others.push(part);
        }
    }
    Ok(())
}

/// Finds the route that `name` refers to, and returns the names of its stream and of the route.
///
/// `name` is either `ROUTE` or `STREAM.ROUTE`. It is an error if several routes match.
pub fn find_route<'a>(streams: &'a Streams, name: &str) -> Result<(&'a Name, &'a Name)> {
    let mut full_names = Vec::new();
    let mut matches = Vec::new();
    for (stream, config) in streams {
        for route in config.routes.keys() {
            let full_name = format!("{stream}.{route}");
            if route.as_str() == name || full_name == name {
                matches.push((stream, route));
            }
            full_names.push(full_name);
        }
    }
    match matches[..] {
        [only] => Ok(only),
        [] => {
            let known = full_names.join(", ");
            Err(Error::Setup(format!("the config file has no route {name:?}; it has [{known}]")))
        }
        [(stream, route), ..] => Err(Error::Setup(format!(
            "several streams have a route {name:?}: write {stream}.{route}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BINLOG: &str = "{ mysql = 'mysql://a' }";
    const BROKER: &str = "{ amqp = 'amqp://a', queue = 'q' }";

    fn route_to(target: &str) -> String {
        format!("table = 'a.b'\nkey = 'id'\ntarget = {target}")
    }

    fn route_with(setting: &str) -> String {
        route_to("{ dataset = 'd' }") + "\n" + setting
    }

    #[track_caller]
    fn assert_rejected(source: &str, route: &str, expected: &str) {
        let text = format!("source = {source}\n[routes.r]\n{route}");
        let error = toml::from_str::<StreamConfig>(&text).unwrap_err();
        let message = error.message();
        assert!(message.contains(expected), "{text}: {message}");
    }

    #[test]
    fn the_error_for_an_invalid_source_names_the_cause() {
        let route = route_with("");
        let with_queue = "{ mysql = 'mysql://a', queue = 'q' }";
        assert_rejected(with_queue, &route, "`queue` does not go with `mysql`");
        assert_rejected("{ amqp = 'amqp://a' }", &route, "needs `queue`");
    }

    #[test]
    fn the_error_for_an_invalid_route_names_the_cause() {
        let with_deny = route_with("tenant = { column = 't', deny = [1] }");
        assert_rejected(BROKER, &with_deny, "need `origin`");
        assert_rejected(BINLOG, &route_with("rate = '5000'"), "like \"5000/s\"");
        assert_rejected(BINLOG, &route_with("patch = ['a']"), "`patch` needs `fetch`");
        assert_rejected(BINLOG, &route_with("").replace("a.b", "b"), "DATABASE.TABLE");
    }

    #[test]
    fn the_error_for_an_invalid_target_names_the_cause() {
        for (target, expected) in [
            ("{ invalidate = 'redis://a', keys = ['{a}:{id}'] }", "a word of its own"),
            ("{ sql = 'mysql://a/a', table = 'b' }", "its own source"),
            ("{ invalidate = 'redis://a', keys = ['a{id'] }", "never closed"),
            ("{ sql = 'mysql://a/b', table = 't', shards = 4, shard_by = 'u' }", "{shard}"),
        ] {
            assert_rejected(BINLOG, &route_to(target), expected);
        }
    }
}
