//! Reads the changes to some tables through logical replication, with the plugin `pgoutput`.
//!
//! - `reader` keeps the connection open, and does everything that needs the server.
//! - `connection` logs in and starts the replication, and `pgoutput` parses its messages.
//! - `decoder` turns the messages into batches, and `layout` their tuples into rows.
//! - `table_changes` finds the changes that the log does not show, by comparing the catalog.

mod connection;
mod decoder;
mod layout;
mod pgoutput;
mod reader;
mod table_changes;

use std::sync::Arc;

use async_trait::async_trait;
use xxhash_rust::xxh3::xxh3_64;

use self::reader::WalReader;
use super::{
    catalog::Catalog,
    database::Database,
    origin::{PostgresOrigin, ReplicationNames},
    publication::Publication,
    server_checks::{check_publication, check_server},
    visibility::RecentCommits,
};
use crate::{
    Error,
    config::{MAX_SLOT_NAME_BYTES, RouteConfig, StreamConfig, WalOptions, is_slot_character},
    error::Result,
    model::Finding,
    sources::{ChangeSource, SourceChannels, StartPoint, StreamInputs},
};

/// Builds a source, and an origin that shares its database.
///
/// `stream_id` names the stream among all that may use the server.
pub(crate) fn build(
    config: &StreamConfig,
    options: WalOptions,
    stream_id: &str,
) -> Result<StreamInputs> {
    let server = config.source.origin.as_ref().expect("the config of a log names its server");
    let slot = options.slot.unwrap_or_else(|| default_slot_name(stream_id));
    let publication = options.publication.unwrap_or_else(|| slot.clone());
    let names = ReplicationNames { slot, publication };

    let reads_log = true;
    let mut origin = PostgresOrigin::new(server, config.source.replica.as_ref(), reads_log)?;
    origin.names = Some(names.clone());
    let changes = Box::new(WalSource {
        database: origin.database.clone(),
        names,
        routes: config.routes.values().cloned().collect(),
        recent_commits: origin.recent_commits.clone(),
    });
    Ok(StreamInputs { changes, origin: Some(Arc::new(origin)) })
}

/// Returns `stream_id` if it is a valid name. Otherwise a hash keeps similar ids apart.
///
/// The server remembers a stream's position under this name, so it must not change.
fn default_slot_name(stream_id: &str) -> String {
    if stream_id.len() <= MAX_SLOT_NAME_BYTES && stream_id.chars().all(is_slot_character) {
        return stream_id.into();
    }
    let suffix = format!("_{:08x}", xxh3_64(stream_id.as_bytes()) as u32);
    let mut name = stream_id.to_lowercase().replace(|character| !is_slot_character(character), "_");
    name.truncate(MAX_SLOT_NAME_BYTES - suffix.len());
    name + &suffix
}

/// Reads the changes to the tables of some routes from a PostgreSQL server.
struct WalSource {
    database: Arc<Database>,
    names: ReplicationNames,
    routes: Vec<RouteConfig>,
    recent_commits: Arc<RecentCommits>,
}

/// The publication and the followed tables, read one after the other.
#[derive(Clone, PartialEq)]
struct ServerState {
    publication: Publication,
    catalog: Arc<Catalog>,
}

impl WalSource {
    async fn read_state(&self) -> Result<ServerState> {
        let name = &self.names.publication;
        let entries = self.routes.iter().flat_map(|route| &route.tables);
        let patterns: Vec<_> = entries.map(|entry| entry.table.clone()).collect();
        let publication = Publication::read(&self.database, name).await?;
        let catalog = Catalog::read(&self.database, &patterns, Some(name)).await?;
        Ok(ServerState { publication, catalog: catalog.into() })
    }

    /// Makes the publication list the followed tables, and returns the state after that.
    async fn update_publication(&self) -> Result<ServerState> {
        let state = self.read_state().await?;
        let wanted = state.publication.wanted_tables(&state.catalog, &self.routes);
        let has_changed =
            state.publication.update(&self.database, &self.names.slot, &wanted).await?;
        if has_changed { self.read_state().await } else { Ok(state) }
    }

    /// Creates what is missing. A slot cannot use a publication that is newer than itself.
    async fn create_publication_and_slot(&self) -> Result<()> {
        if let Some(finding) = self.check_publication(&self.update_publication().await?) {
            return Err(Error::Setup(finding.message));
        }
        self.database.ensure_slot(&self.names.slot).await
    }

    fn check_publication(&self, state: &ServerState) -> Option<Finding> {
        let ServerState { publication, catalog } = state;
        check_publication(publication, &publication.wanted_tables(catalog, &self.routes))
    }
}

#[async_trait]
impl ChangeSource for WalSource {
    async fn check(&self) -> Result<Vec<Finding>> {
        let mut findings = check_server(&self.database, &self.names.slot).await?;
        if findings.iter().all(|finding| !finding.is_fatal) {
            // `pg_hba.conf` and a pooler can refuse this kind of connection alone.
            connection::connect(&self.database).await?;
        }
        findings.extend(self.check_publication(&self.read_state().await?));
        Ok(findings)
    }

    async fn prepare(&mut self, config: &StreamConfig) -> Result<bool> {
        self.routes = config.routes.values().cloned().collect();
        // If another stream has the slot, the publication is its own too, and must stay as it is.
        let had_slot = self.database.require_unused_slot(&self.names.slot).await?;
        self.create_publication_and_slot().await?;
        Ok(had_slot)
    }

    async fn run(
        self: Box<Self>,
        start: Option<StartPoint>,
        channels: SourceChannels,
    ) -> Result<()> {
        let start = start.expect("a source that reads a log gets a start point");
        WalReader::new(*self, channels).run(start).await
    }

    async fn retire(&self) -> Result<Vec<String>> {
        let ReplicationNames { slot, publication: name } = &self.names;
        let mut steps = Vec::new();
        self.database.require_unused_slot(slot).await?;
        if self.database.drop_slot(slot).await? {
            steps.push(format!("dropped the replication slot {slot}"));
        }
        let publication = Publication::read(&self.database, name).await?;
        let statement = format!("DROP PUBLICATION {}", publication.quoted_name());
        // A publication that has the slot's name is the stream's own, whoever has created it.
        let is_own = publication.belongs_to(slot) || name == slot;
        if publication.exists && is_own && publication.may_change {
            self.database.execute(&statement, &[]).await?;
            steps.push(format!("dropped the publication {name}"));
        } else if publication.exists {
            steps.push(format!(
                "kept the publication {name}, which someone else has created: \
                 if nothing else uses it, run {statement};"
            ));
        }
        Ok(steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_slot_name_is_valid_and_keeps_similar_streams_apart() {
        assert_eq!(default_slot_name("snapsync_shop"), "snapsync_shop");
        let long = "a".repeat(70);
        let names = ["a-b", "a.b", "A_b", &long, &format!("{long}b")].map(default_slot_name);
        for (index, name) in names.iter().enumerate() {
            assert!(name.len() <= MAX_SLOT_NAME_BYTES && name.chars().all(is_slot_character));
            assert!(!names[..index].contains(name), "{name}");
        }
    }
}
