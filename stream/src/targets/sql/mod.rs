//! A target that writes to MySQL or MariaDB tables, which the user has created.
//!
//! - `writer`: writes a batch to its shards, in one transaction on each server.
//! - `upsert`: inserts and updates the rows of one shard.
//! - `parents`: defers the rows whose parent row is missing.
//! - `marker`: records the owner of the tables, and counts the writes.

mod marker;
mod parents;
mod upsert;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use mysql_async::{IsolationLevel, ServerError, prelude::Queryable};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use self::parents::ForeignKey;
pub(crate) use self::writer::SqlWriter;
use super::{
    KeyError, LeaseDeadline, MissingColumn, Mutation, ScanContent, Target, TargetCapabilities,
    TargetRow, WriteBatch,
    ownership::{Ownership, format_counts, restore_counts},
};
use crate::{
    Error,
    config::{MIGRATIONS_TABLE, Shards},
    error::Result,
    model::{Key, Location, Row, TableSchema},
    origin::{
        Scan,
        mysql::{MysqlDatabase, quote_identifier},
    },
    verify::Storage,
};

/// An empty list of columns selects all of them.
const ALL_COLUMNS: &[String] = &[];

/// The server's error codes for a missing privilege on a database, a table and a column.
pub(crate) const ACCESS_DENIED_ERRORS: [u16; 3] = [1044, 1142, 1143];
pub(crate) const ER_NO_SUCH_TABLE: u16 = 1146;

pub(crate) struct SqlTarget {
    pub(crate) shards: Shards,
    /// A connection pool for each server, in the order of `shards.servers`.
    pub(crate) databases: Vec<MysqlDatabase>,
    capabilities: TargetCapabilities,
    key_columns: Vec<String>,
    /// The schemas that have been read and validated, by shard.
    schema_cache: Mutex<HashMap<u32, Arc<TableSchema>>>,
    /// The foreign keys that have been read, by shard.
    foreign_key_cache: Mutex<HashMap<u32, Arc<[ForeignKey]>>>,
    /// The route's ownership of the tables on each server. It is empty for a migration.
    ownerships: Vec<Ownership>,
    /// Set once a check has found that no migration owns the tables.
    migration_checked: OnceCell<()>,
}

impl SqlTarget {
    pub(crate) fn new(shards: Shards, key_columns: &[String]) -> Result<Self> {
        let databases = shards.servers.iter().map(MysqlDatabase::new).collect::<Result<_>>()?;
        let capabilities = TargetCapabilities {
            storage: Storage::Table { exact_columns: &[] },
            location_columns: shards.column().into_iter().cloned().collect(),
            all_locations: (0..shards.count).map(shard_location).collect(),
            ..TargetCapabilities::KEY_VALUE
        };
        Ok(Self {
            shards,
            databases,
            capabilities,
            key_columns: key_columns.into(),
            schema_cache: Mutex::default(),
            foreign_key_cache: Mutex::default(),
            ownerships: Vec::new(),
            migration_checked: OnceCell::new(),
        })
    }

    /// Makes this the target of a route, which keeps a marker on each server.
    pub(super) fn owned_by(self, new_ownership: impl Fn() -> Ownership) -> Self {
        let ownerships = self.databases.iter().map(|_| new_ownership()).collect();
        Self { ownerships, ..self }
    }

    /// Writes the rows, and commits them only if this process is still their one writer.
    async fn write_as_owner(&self, mut mutations: Vec<Mutation<'_>>) -> Result<Vec<KeyError>> {
        let markers = self.markers();
        let mut claims = Vec::new();
        for marker in &markers {
            claims.push(marker.ownership.claim(marker).await?);
        }
        let mut key_errors = self.remove_orphans(&mut mutations).await?;
        let mut writer = SqlWriter::new(self, IsolationLevel::RepeatableRead);
        key_errors.extend(writer.write(&mutations).await?);

        let mut counted_writes = Vec::new();
        for (marker, claim) in markers.iter().zip(claims) {
            // The rows are locked by now, so a later leader's writes to them come after the commit.
            // This is the only protection for a target that has no marker.
            marker.ownership.check_lease()?;
            let Some(claim) = claim.filter(|_| writer.has_transaction(marker.shard)) else {
                continue;
            };
            let Some(write) = marker.count_write(&mut writer, &claim).await? else {
                drop(writer);
                return Err(marker.ownership.explain_refusal(marker).await);
            };
            counted_writes.push((marker, write));
        }
        writer.commit().await?;
        for (marker, write) in counted_writes {
            marker.ownership.record_write(write.expected, write.count, marker)?;
        }
        Ok(key_errors)
    }

    fn database(&self, shard: u32) -> &MysqlDatabase {
        &self.databases[self.shards.server_index(shard)]
    }

    /// Returns the schema of a shard's table. Fails if the table is missing, or if no index makes
    /// the key unique.
    pub(crate) async fn table_schema(&self, shard: u32) -> Result<Arc<TableSchema>> {
        if let Some(table) = self.schema_cache.lock().get(&shard) {
            return Ok(table.clone());
        }
        let (database_name, table_name) = self.shards.table_name(shard);
        let database = self.database(shard);
        let Some(table) = database.table(&database_name, &table_name).await? else {
            let cause = format!("the table {database_name}.{table_name} does not exist: create it");
            return Err(Error::Setup(cause).context(database));
        };
        // This fails if a key column is missing.
        table.key_columns(&self.key_columns)?;
        if !table.is_unique(&self.key_columns) {
            let columns = table.select_list(&self.key_columns);
            let advice = format!("run ALTER TABLE {} ADD UNIQUE ({columns});", table.quoted_name);
            return Err(Error::Setup(advice).context(database));
        }
        self.schema_cache.lock().insert(shard, table.clone());
        Ok(table)
    }

    /// Clears the cached schemas, because someone may have altered the tables to fix an error.
    pub(crate) fn invalidate_cache(&self) {
        self.schema_cache.lock().clear();
        self.foreign_key_cache.lock().clear();
    }

    /// Fails if a migration owns the tables.
    ///
    /// A route that still runs after its migration would overwrite the new tables with outdated
    /// rows from the old table.
    async fn check_not_owned_by_migration(&self) -> Result<()> {
        let (database_name, table_name) = self.shards.table_name(0);
        let database = self.database(0);
        let query = format!(
            "SELECT name FROM {}.{MIGRATIONS_TABLE} WHERE first_table = ?",
            quote_identifier(&database_name)
        );
        let check = async {
            let mut connection = database.get_connection().await?;
            match connection.exec_first::<String, _, _>(query, (table_name,)).await {
                Ok(None) => Ok(()),
                Ok(Some(name)) => Err(Error::Setup(format!(
                    "these tables belong to the migration {name}, so no route may write them"
                ))),
                Err(mysql_async::Error::Server(error)) if is_missing_or_denied(&error) => Ok(()),
                Err(error) => Err(error.into()),
            }
        };
        database.with_timeout(check).await
    }

    /// Converts rows that were read from `shard`. A row without a complete key is skipped.
    fn to_target_rows(&self, shard: u32, rows: Vec<Row>) -> Vec<TargetRow> {
        let to_target_row = |row: Row| {
            let Ok(Some(key)) = row.key(&self.key_columns) else { return None };
            let is_misplaced = self.shards.shard_of(&row).is_ok_and(|correct| correct != shard);
            Some(TargetRow { key, json: row.into_json(), is_misplaced })
        };
        rows.into_iter().filter_map(to_target_row).collect()
    }
}

#[async_trait]
impl Target for SqlTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        &self.capabilities
    }

    /// Returns no location for a row whose shard cannot be computed, as it was never written.
    fn locations(&self, row: &Row, _: MissingColumn) -> Result<Vec<Location>, String> {
        match self.shards.shard_of(row) {
            Ok(shard) => Ok(vec![shard_location(shard)]),
            Err(_) => Ok(Vec::new()),
        }
    }

    fn start_term(&self, lease: &LeaseDeadline) {
        for ownership in &self.ownerships {
            ownership.start_term(lease);
        }
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        self.migration_checked.get_or_try_init(|| self.check_not_owned_by_migration()).await?;
        let result = self.write_as_owner(batch.mutations).await;
        // A row that waits for its parent may be waiting for a foreign key that was dropped.
        match &result {
            Ok(key_errors) if key_errors.is_empty() => {}
            Ok(_) => self.foreign_key_cache.lock().clear(),
            Err(_) => self.invalidate_cache(),
        }
        result
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let wanted_keys: HashSet<_> = keys.iter().collect();
        let mut existing = Vec::new();
        for shard in 0..self.shards.count {
            let table = self.table_schema(shard).await?;
            let database = self.database(shard);
            let rows = database.get_rows(&table, &self.key_columns, keys, ALL_COLUMNS).await;
            if rows.is_err() {
                self.invalidate_cache();
            }
            // A collation may also match keys that are spelled differently, such as `A` for `a`.
            let rows = self.to_target_rows(shard, rows?);
            existing.extend(rows.into_iter().filter(|row| wanted_keys.contains(&row.key)));
        }
        Ok(existing)
    }

    fn scan(&self, content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        self.invalidate_cache();
        let columns = match content {
            ScanContent::Rows => ALL_COLUMNS,
            ScanContent::Keys => &self.key_columns,
        };
        let scan_shard = move |shard| async move {
            let table = self.table_schema(shard).await?;
            let database = self.database(shard);
            let key_columns = self.key_columns.clone();
            let scan = Scan { key_columns, columns: columns.to_vec(), ..Scan::default() };
            let chunks = database.scan(table, scan);
            Ok::<_, Error>(chunks.map_ok(move |chunk| self.to_target_rows(shard, chunk.rows)))
        };
        stream::iter(0..self.shards.count).then(scan_shard).try_flatten().boxed()
    }

    async fn check(&self) -> Result<()> {
        for shard in 0..self.shards.count {
            self.table_schema(shard).await?;
        }
        for marker in self.markers() {
            marker.ownership.check(&marker).await?;
        }
        Ok(())
    }

    async fn heartbeat(&self, _: bool) -> Result<()> {
        self.migration_checked.get_or_try_init(|| self.check_not_owned_by_migration()).await?;
        for marker in self.markers() {
            marker.ownership.confirm(&marker).await?;
        }
        Ok(())
    }

    fn state_token(&self) -> Option<String> {
        format_counts(self.ownerships.iter().map(|ownership| &ownership.writes))
    }

    fn restore_state(&self, token: &str) {
        restore_counts(self.ownerships.iter().map(|ownership| &ownership.writes), token);
    }
}

/// Returns true if a statement has failed because its table is missing, or the user may not use it.
fn is_missing_or_denied(error: &ServerError) -> bool {
    error.code == ER_NO_SUCH_TABLE || ACCESS_DENIED_ERRORS.contains(&error.code)
}

/// Returns a shard's location, which is its number. Dead letters store locations in this form.
fn shard_location(shard: u32) -> Location {
    shard.to_string().into()
}
