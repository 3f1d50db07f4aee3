//! The `[migrations.NAME]` sections, and the streams that are derived from each of them.

use std::collections::BTreeMap;

use serde::Deserialize;
use snapsync_collector::{Schedule, sql::Server};
use snapsync_common::migration::Switch;

use crate::{
    Error,
    config::{
        Name, RouteConfig, ShardHash, Shards, StreamConfig, Streams, TableConfig, TargetConfig,
        Transport, find_route,
    },
    error::Result,
};

/// The migrations of a config file.
pub type Migrations = BTreeMap<Name, MigrationConfig>;

/// The settings of a migration, which moves one table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MigrationConfig {
    /// The name of a route from the old table to the new tables.
    route: String,
    #[serde(default, deserialize_with = "refuse_rollout")]
    rollout: (),
}

fn refuse_rollout<'de, D: serde::Deserializer<'de>>(_: D) -> std::result::Result<(), D::Error> {
    let cause = "a migration cannot have `rollout`: every application must get the same switch";
    Err(serde::de::Error::custom(cause))
}

/// The tables and the streams of a migration, as derived from its route.
pub(super) struct MigrationPlan {
    pub(super) route: Name,
    pub(super) old: Shards,
    pub(super) new: Shards,
    /// The stream from the old table to the new tables.
    pub(super) forward: StreamConfig,
    /// The streams from the new tables to the old table, one for each new server.
    pub(super) backward: Vec<StreamConfig>,
    /// The route's `verify.cron`. The migration follows it, and its streams do not.
    pub(super) verify_schedule: Option<Schedule>,
}

impl MigrationConfig {
    /// Checks that the route is suitable for a migration, and removes it from `streams`, because
    /// only the migration may run it.
    pub fn take_route(&self, name: &Name, streams: &mut Streams) -> Result<()> {
        switch_dataset(name)?;
        let plan =
            self.plan(streams).map_err(|error| error.context(format!("the migration {name}")))?;
        let (stream_name, _) = find_route(streams, &self.route)?;
        let stream_name = stream_name.clone();
        if let Some(stream) = streams.get_mut(&stream_name) {
            stream.routes.remove(&plan.route);
        }
        streams.retain(|_, stream| !stream.routes.is_empty());
        Ok(())
    }

    /// Derives the migration's tables and streams. It fails if the route is not suitable.
    pub(super) fn plan(&self, streams: &Streams) -> Result<MigrationPlan> {
        let (stream_name, route_name) = find_route(streams, &self.route)?;
        let stream = &streams[stream_name];
        let route = &stream.routes[route_name];
        let (Transport::Binlog { .. }, Some(origin), TargetConfig::Sql(new)) =
            (&stream.source.transport, &stream.source.origin, &route.target)
        else {
            let message = "its route needs a `mysql` source and an `sql` target, because a migration \
                           writes to both databases, and only to MySQL and MariaDB";
            return Err(Error::Setup(message.into()));
        };
        let old_table = whole_table_of(route)?;
        let not_sharded = (None, None, ShardHash::Modulo);
        let old = Shards::new(vec![origin.clone()], &old_table.table.to_string(), not_sharded, 0)
            .map_err(Error::Setup)?;

        let mut forward_route = route.clone();
        forward_route.verify = route.verify.without_schedule();

        let mut backward = Vec::new();
        for (server_index, server) in new.servers.iter().enumerate() {
            let backward_route = RouteConfig {
                tables: tables_on_server(new, server_index, old_table)?,
                target: TargetConfig::Sql(old.clone()),
                ..forward_route.clone()
            };
            backward.push(single_route_stream(stream, server, route_name, backward_route));
        }
        let mut forward = single_route_stream(stream, origin, route_name, forward_route);
        forward.source.replica.clone_from(&stream.source.replica);
        Ok(MigrationPlan {
            route: route_name.clone(),
            old,
            new: new.clone(),
            forward,
            backward,
            verify_schedule: route.verify.schedule.clone(),
        })
    }
}

/// Returns the name of the dataset in which the switch of `migration` is published.
pub(super) fn switch_dataset(migration: &Name) -> Result<Name> {
    Switch::dataset(migration).map_err(|error| Error::Setup(error.to_string()))
}

/// Returns the table that `route` reads. It fails unless the route takes all its rows and columns.
fn whole_table_of(route: &RouteConfig) -> Result<&TableConfig> {
    let table = &route.tables[0];
    let is_whole_table = route.fetch.is_none()
        && !table.table.is_glob()
        && table.columns.is_empty()
        && route.omit.is_empty()
        && route.flow.tenant_filter.allows_all();
    if !is_whole_table {
        let message = "its route needs one whole table, with no glob, `columns`, `omit`, `fetch`, \
             `allow` or `deny`";
        return Err(Error::Setup(message.into()));
    }
    Ok(table)
}

/// Returns a copy of `template` for each shard that is on one server, with that shard's table name.
fn tables_on_server(
    shards: &Shards,
    server_index: usize,
    template: &TableConfig,
) -> Result<Vec<TableConfig>> {
    let mut tables = Vec::new();
    for shard in 0..shards.count {
        if shards.server_index(shard) == server_index {
            let (database, name) = shards.table_name(shard);
            let table = format!("{database}.{name}").try_into().map_err(Error::Setup)?;
            tables.push(TableConfig { table, ..template.clone() });
        }
    }
    Ok(tables)
}

/// Returns a copy of `template` that reads the binlog of `origin`, and has only one route.
fn single_route_stream(
    template: &StreamConfig,
    origin: &Server,
    route_name: &Name,
    route: RouteConfig,
) -> StreamConfig {
    let mut stream = template.clone();
    stream.routes = [(route_name.clone(), route)].into();
    // The stream's other routes may run at the same time, and they use the configured server id.
    stream.source.transport = Transport::Binlog { server_id: None };
    stream.source.origin = Some(origin.clone());
    stream.source.replica = None;
    stream
}
