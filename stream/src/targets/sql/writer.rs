//! Writes a batch to its shards, in one transaction on each server.

use std::collections::{BTreeMap, btree_map::Entry};

use foldhash::HashSet;
use mysql_async::{IsolationLevel, ServerError, Transaction, Value, prelude::Queryable};

use super::{ALL_COLUMNS, SqlTarget, upsert::KeyedRow};
use crate::{
    Error,
    config::Shards,
    error::Result,
    model::{Key, Row},
    origin::mysql::{convert_rows, key_condition, range_condition},
    targets::{KeyError, Mutation, TargetRow},
};

/// In this mode, a value that does not fit its column is an error, but every value that the origin
/// may contain is accepted, such as an id of 0 or an invalid date.
const SQL_MODE: &str = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES";
/// The most keys in one SELECT or DELETE.
const MAX_KEYS_PER_STATEMENT: usize = 1024;
/// Keys that are at most this far apart on average are looked up as one range.
const MAX_KEY_DISTANCE: u64 = 32;

/// Runs statements on the shards of a target. It begins a transaction on each server that it uses.
///
/// Nothing is saved until [`SqlWriter::commit`] is called.
pub(crate) struct SqlWriter<'a> {
    pub(super) target: &'a SqlTarget,
    isolation: IsolationLevel,
    /// The open transactions, by the index of their server.
    transactions: BTreeMap<usize, Transaction<'static>>,
}

impl<'a> SqlWriter<'a> {
    pub(crate) fn new(target: &'a SqlTarget, isolation: IsolationLevel) -> Self {
        Self { target, isolation, transactions: BTreeMap::new() }
    }

    /// Runs a statement on a shard's server.
    ///
    /// The inner error means that the server rejected the statement. The outer error is any other
    /// failure, such as a lost connection.
    pub(crate) async fn try_execute(
        &mut self,
        shard: u32,
        statement: &str,
        params: Vec<Value>,
    ) -> Result<Result<Vec<mysql_async::Row>, ServerError>> {
        let database = self.target.database(shard);
        let execute = async {
            let transaction = self.transaction(shard).await?;
            match transaction.exec(statement, params).await {
                Ok(rows) => Ok(Ok(rows)),
                Err(mysql_async::Error::Server(error)) => Ok(Err(error)),
                Err(error) => Err(error.into()),
            }
        };
        database.with_timeout(execute).await
    }

    /// Returns the transaction on a shard's server, and begins it if there is none yet.
    async fn transaction(&mut self, shard: u32) -> Result<&mut Transaction<'static>> {
        match self.transactions.entry(self.target.shards.server_index(shard)) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => {
                let transaction = self.target.database(shard).begin(self.isolation).await?;
                let transaction = entry.insert(transaction);
                // The transaction waits only one second for a lock, because applications may be
                // waiting for the locks that it already holds.
                // An interrupted swap may have left the connection with foreign key checks off.
                let settings = format!(
                    "SET sql_mode = '{SQL_MODE}', innodb_lock_wait_timeout = 1, \
                     foreign_key_checks = DEFAULT"
                );
                transaction.query_drop(settings).await?;
                Ok(transaction)
            }
        }
    }

    /// Returns true if the writer has run a statement on a shard's server.
    pub(super) fn has_transaction(&self, shard: u32) -> bool {
        self.transactions.contains_key(&self.target.shards.server_index(shard))
    }

    /// Runs a statement on a shard's server, and returns the rows of its result.
    pub(crate) async fn execute(
        &mut self,
        shard: u32,
        statement: &str,
        params: Vec<Value>,
    ) -> Result<Vec<mysql_async::Row>> {
        let result = self.try_execute(shard, statement, params).await?;
        result.map_err(|error| self.server_error(shard, error))
    }

    /// Runs a statement that cannot be prepared. Does nothing if the shard's server has no open
    /// transaction.
    pub(super) async fn execute_unprepared(&mut self, shard: u32, statement: &str) -> Result<()> {
        let server_index = self.target.shards.server_index(shard);
        let Some(transaction) = self.transactions.get_mut(&server_index) else { return Ok(()) };
        let execute = async { Ok(transaction.query_drop(statement).await?) };
        self.target.database(shard).with_timeout(execute).await
    }

    /// Converts an error from a shard's server, and adds the server's name to it.
    pub(super) fn server_error(&self, shard: u32, error: ServerError) -> Error {
        Error::from(mysql_async::Error::Server(error)).context(self.target.database(shard))
    }

    /// Locks and returns the rows of one shard that have one of `keys`.
    pub(crate) async fn lock_rows(&mut self, shard: u32, keys: &[Key]) -> Result<Vec<TargetRow>> {
        self.select(shard, keys, ALL_COLUMNS, "FOR UPDATE").await
    }

    /// Reads the rows of one shard whose key is spelled exactly like one of `keys`.
    ///
    /// The server may return more rows, because a collation can treat `a` and `A` as equal.
    async fn select(
        &mut self,
        shard: u32,
        keys: &[Key],
        columns: &[String],
        lock_clause: &str,
    ) -> Result<Vec<TargetRow>> {
        let table = self.target.table_schema(shard).await?;
        let key_columns = table.key_columns(&self.target.key_columns)?;
        // A range must not lock the other rows in it.
        let range = range_condition(&key_columns, keys, MAX_KEY_DISTANCE)
            .filter(|_| lock_clause.is_empty());
        let Some((condition, params)) = range.or_else(|| key_condition(&key_columns, keys)) else {
            return Ok(Vec::new());
        };
        let query = format!(
            "SELECT {} FROM {} WHERE {condition} {lock_clause}",
            table.select_list(columns),
            table.quoted_name
        );
        let result = self.execute(shard, &query, params).await?;
        let mut rows = self.target.to_target_rows(shard, convert_rows(&result, 0)?);
        let wanted_keys: HashSet<_> = keys.iter().collect();
        rows.retain(|row| wanted_keys.contains(&row.key));
        Ok(rows)
    }

    /// Returns those of `keys` that a shard has in exactly that spelling.
    pub(super) async fn existing_keys(&mut self, shard: u32, keys: &[Key]) -> Result<HashSet<Key>> {
        let key_columns = &self.target.key_columns;
        let mut existing_keys = HashSet::default();
        for chunk in keys.chunks(MAX_KEYS_PER_STATEMENT) {
            let rows = self.select(shard, chunk, key_columns, "").await?;
            existing_keys.extend(rows.into_iter().map(|row| row.key));
        }
        Ok(existing_keys)
    }

    /// Applies `mutations`, and returns an error for each key that could not be written.
    pub(crate) async fn write(&mut self, mutations: &[Mutation<'_>]) -> Result<Vec<KeyError>> {
        let WritePlan { deletes, upserts, moved_out, mut key_errors } =
            WritePlan::new(&self.target.shards, mutations);
        // Deletes go first, because they free unique values that the upserts may need.
        for (shard, keys) in deletes {
            self.delete(shard, &keys).await?;
        }
        for (shard, rows) in upserts {
            key_errors.extend(self.upsert(shard, rows).await?);
        }
        // A row is removed from its old shard only after it has been written to the new one.
        let failed_keys: HashSet<_> = key_errors.iter().map(|error| &error.key).collect();
        for (shard, mut keys) in moved_out {
            keys.retain(|key| !failed_keys.contains(key));
            self.delete(shard, &keys).await?;
        }
        Ok(key_errors)
    }

    /// Deletes the rows of one shard whose key is spelled exactly like one of `keys`.
    pub(super) async fn delete(&mut self, shard: u32, keys: &[Key]) -> Result<()> {
        let table = self.target.table_schema(shard).await?;
        let key_columns = table.key_columns(&self.target.key_columns)?;
        let existing_keys = Vec::from_iter(self.existing_keys(shard, keys).await?);
        for chunk in existing_keys.chunks(MAX_KEYS_PER_STATEMENT) {
            if let Some((condition, params)) = key_condition(&key_columns, chunk) {
                let statement = format!("DELETE FROM {} WHERE {condition}", table.quoted_name);
                self.execute(shard, &statement, params).await?;
            }
        }
        Ok(())
    }

    /// Commits the transactions, one server after another.
    pub(crate) async fn commit(self) -> Result<()> {
        for (server_index, transaction) in self.transactions {
            let commit = async { Ok(transaction.commit().await?) };
            self.target.databases[server_index].with_timeout(commit).await?;
        }
        Ok(())
    }
}

/// The mutations of a batch, grouped by what must be done and by shard.
#[derive(Default)]
struct WritePlan<'a> {
    /// The keys of rows that no longer exist.
    deletes: BTreeMap<u32, Vec<Key>>,
    upserts: BTreeMap<u32, Vec<KeyedRow<'a>>>,
    /// The keys of rows that may be in this shard, but now belong in another.
    moved_out: BTreeMap<u32, Vec<Key>>,
    /// The errors of rows that cannot be parsed, or whose shard cannot be computed.
    key_errors: Vec<KeyError>,
}

impl<'a> WritePlan<'a> {
    fn new(shards: &Shards, mutations: &[Mutation<'a>]) -> Self {
        let mut plan = Self::default();
        for mutation in mutations {
            if let Err(cause) = plan.add(shards, mutation) {
                plan.key_errors.push(KeyError::permanent(mutation.key, cause));
            }
        }
        plan
    }

    fn add(&mut self, shards: &Shards, mutation: &Mutation<'a>) -> Result<(), String> {
        let key = mutation.key;
        let Some(json) = &mutation.json else {
            for old_shard in old_shards(shards, mutation) {
                self.deletes.entry(old_shard).or_default().push(key.clone());
            }
            return Ok(());
        };
        let similar = self.upserts.values().next().and_then(|rows| rows.first());
        let row = Row::parse_like(json, similar.map(|keyed| &keyed.row))?;
        let new_shard = shards.shard_of(&row)?;
        self.upserts.entry(new_shard).or_default().push(KeyedRow { key, row });
        for old_shard in old_shards(shards, mutation) {
            if old_shard != new_shard {
                self.moved_out.entry(old_shard).or_default().push(key.clone());
            }
        }
        Ok(())
    }
}

/// Returns the shards that may have had the row before this mutation.
fn old_shards(shards: &Shards, mutation: &Mutation<'_>) -> Vec<u32> {
    let Some(locations) = mutation.old_locations else { return (0..shards.count).collect() };
    let numbers = locations.iter().filter_map(|location| location.parse::<u32>().ok());
    numbers.filter(|&shard| shard < shards.count).collect()
}
