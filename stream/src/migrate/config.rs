//! The `[migrations.NAME]` sections, and the streams that follow from one.

use std::collections::BTreeMap;

use serde::Deserialize;
use snapsync_common::migration::Switch;

use super::copier::LOCKED;
use crate::{
    Error,
    config::{
        Flow, Name, RouteConfig, StreamConfig, Streams, TableConfig, TargetConfig, Transport,
        find_route,
    },
    error::Result,
    targets::{Hash, Shards},
};

/// The migrations of a config file.
pub type Migrations = BTreeMap<Name, MigrationConfig>;

/// The move of one table.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MigrationConfig {
    /// A route from the old table to the new ones.
    route: String,
}

/// What a migration is made of.
pub(super) struct Parts {
    pub(super) route: Name,
    pub(super) old: Shards,
    pub(super) new: Shards,
    pub(super) forward: StreamConfig,
    /// One for each new server.
    pub(super) backward: Vec<StreamConfig>,
}

impl MigrationConfig {
    /// Checks that its route suits a migration, and takes that out of `streams`: only the migration may run it.
    pub fn claim(&self, name: &Name, streams: &mut Streams) -> Result<()> {
        Switch::dataset(name).map_err(|error| Error::Setup(error.to_string()))?;
        let route = self
            .parts(streams)
            .map_err(|error| error.about(format!("the migration {name}")))?
            .route;
        let stream = find_route(streams, &self.route)?.0.clone();
        streams.entry(stream).and_modify(|stream| _ = stream.routes.remove(&route));
        streams.retain(|_, stream| !stream.routes.is_empty());
        Ok(())
    }

    pub(super) fn parts(&self, streams: &Streams) -> Result<Parts> {
        let ((stream, name), unfit) = (find_route(streams, &self.route)?, |need: &str| {
            Error::Setup(format!("its route needs {need}"))
        });
        let (stream, route) = (&streams[stream], &streams[stream].routes[name]);
        let (Transport::Binlog { .. }, Some(origin), TargetConfig::Sql(new)) =
            (&stream.source.transport, &stream.source.origin, &route.target)
        else {
            return Err(unfit("a `mysql` source and an `sql` target"));
        };
        let table = &route.tables[0];
        if route.fetch.is_some()
            || table.table.is_glob()
            || !table.columns.is_empty()
            || !route.flow.gate.is_open()
        {
            return Err(unfit(
                "one whole table, with no glob, `columns`, `fetch`, `allow` or `deny`",
            ));
        }
        let old = Shards::new(
            vec![origin.clone()],
            &table.table.to_string(),
            (None, None, Hash::Modulo),
            0,
        )
        .map_err(Error::Setup)?;
        let route = RouteConfig {
            flow: Flow { batch: route.flow.batch.min(LOCKED), ..route.flow.clone() },
            verify: route.verify.unscheduled(),
            ..route.clone()
        };
        let alone = |origin, route| {
            let mut stream =
                StreamConfig { routes: [(name.clone(), route)].into(), ..stream.clone() };
            // The rest of the stream may run beside it, under the configured id.
            (stream.source.transport, stream.source.origin) =
                (Transport::Binlog { server_id: None }, Some(origin));
            stream
        };
        let backward = new.servers.iter().enumerate().map(|(index, server)| {
            let names = (0..new.count)
                .filter(|shard| new.server(*shard) == index)
                .map(|shard| new.name(shard));
            let tables = names.map(|(database, name)| {
                Ok(TableConfig { table: format!("{database}.{name}").try_into()?, ..table.clone() })
            });
            let tables = tables.collect::<Result<_, String>>().map_err(Error::Setup)?;
            Ok(alone(
                server.clone(),
                RouteConfig { tables, target: TargetConfig::Sql(old.clone()), ..route.clone() },
            ))
        });
        let backward = backward.collect::<Result<_>>()?;
        Ok(Parts {
            route: name.clone(),
            forward: alone(origin.clone(), route),
            backward,
            old,
            new: new.clone(),
        })
    }
}
