//! Makes rows equal on both sides of a migration.
//!
//! The copier takes the same row locks as an application that writes both sides, in the same order.
//! It uses only the keys of the changes that its stream delivers, and reads the values under those
//! locks, so it cannot undo a newer write. It writes only rows that differ, so a change that was
//! copied in one direction is never copied back.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::stream::BoxStream;
use mysql_async::IsolationLevel::{ReadCommitted, RepeatableRead};
use snapsync_common::migration::Side;

use super::{MigrationTables, phases::MigrationState};
use crate::{
    Error,
    config::{Name, RouteConfig, StreamConfig},
    context::StreamContext,
    engine::Connectors,
    error::Result,
    model::{Key, Location, Row},
    sources::{self, StreamInputs},
    state::Checkpoint,
    targets::{
        KeyError, MissingColumn, Mutation, ScanContent, SqlTarget, SqlWriter, StartMode, Target,
        TargetCapabilities, TargetRow, WriteBatch,
    },
    verify::{Difference, compare},
};

/// The most keys that one copy may lock.
pub(super) const MAX_LOCKED_ROWS: usize = 250;

/// The old table is not sharded, so it has only this shard.
const OLD_TABLE_SHARD: u32 = 0;

/// Copies rows in one direction. It is the target of a migration's streams.
pub(super) struct Copier {
    sides: Arc<MigrationTables>,
    /// The side that rows are copied from.
    pub(super) from: Side,
    /// How many rows were written on one side only, since a verify last took this count.
    one_sided_rows: AtomicU64,
}

/// Says whether a copy compares the rows again after it has written them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadBack {
    Yes,
    No,
}

/// What one copy did.
pub(super) struct CopyResult {
    /// The number of keys that were written or deleted.
    pub(super) written: usize,
    /// The keys that could not be made equal.
    pub(super) key_errors: Vec<KeyError>,
}

/// The open transactions of one copy.
struct CopyTransactions<'a> {
    old: SqlWriter<'a>,
    new: SqlWriter<'a>,
}

/// The rows that the two sides have for one key.
#[derive(Default)]
struct RowPair {
    old: Option<String>,
    /// There are several rows if the key is in more than one shard.
    new: Vec<TargetRow>,
}

/// A key whose rows differ between the two sides.
struct DifferingKey {
    key: Key,
    rows: RowPair,
    difference: Difference,
}

impl Copier {
    pub(super) fn new(sides: Arc<MigrationTables>, from: Side) -> Self {
        Self { sides, from, one_sided_rows: AtomicU64::new(0) }
    }

    /// Returns the number of rows that were written on one side only, and resets it.
    pub(super) fn take_one_sided_rows(&self) -> u64 {
        self.one_sided_rows.swap(0, Relaxed)
    }

    /// Locks `keys` on both sides, and copies the rows that differ.
    ///
    /// It fails with [`Error::Blocked`] if the phase no longer allows copies in this direction.
    pub(super) async fn copy(&self, keys: &[Key], read_back: ReadBack) -> Result<CopyResult> {
        // On the old table, the locks must also cover rows that do not exist, which needs
        // REPEATABLE READ. On the new tables, it is enough to wait for commits in progress.
        let mut writers = CopyTransactions {
            old: SqlWriter::new(&self.sides.old, RepeatableRead),
            new: SqlWriter::new(&self.sides.new, ReadCommitted),
        };
        let state = self.sides.state_row.lock_shared(&mut writers.new).await?;
        let Some(state) = state.filter(|state| state.copy_from == Some(self.from)) else {
            return Err(Error::Blocked("the phase has changed".into()));
        };

        let differing = self.lock_and_compare(&mut writers, keys).await?;
        let (mutations, mut key_errors) = self.plan_mutations(&differing).await?;
        let destination = match self.from {
            Side::Old => &mut writers.new,
            Side::New => &mut writers.old,
        };
        key_errors.extend(destination.write(&mutations).await?);
        let mut written: Vec<_> = mutations.iter().map(|mutation| mutation.key.clone()).collect();
        written.retain(|key| key_errors.iter().all(|key_error| key_error.key != *key));
        self.count_one_sided_rows(&state, &written);

        if read_back == ReadBack::Yes && !written.is_empty() {
            let still_differing = self.lock_and_compare(&mut writers, &written).await?;
            for DifferingKey { key, difference, .. } in &still_differing {
                let cause = format!("after a copy, still {difference}");
                key_errors.push(KeyError::permanent(key, cause));
            }
        }

        // Commit on the new database first, because that transaction locks the migration's state
        // row. If the lock was lost, the phase may have changed. This commit then fails, and the
        // old database is not changed.
        let CopyTransactions { old, new } = writers;
        new.commit().await?;
        old.commit().await?;
        Ok(CopyResult { written: written.len(), key_errors })
    }

    /// Locks `keys` in the old table and then in each new table. Returns the keys that differ.
    async fn lock_and_compare(
        &self,
        writers: &mut CopyTransactions<'_>,
        keys: &[Key],
    ) -> Result<Vec<DifferingKey>> {
        let mut pairs = HashMap::<Key, RowPair>::default();
        for row in writers.old.lock_rows(OLD_TABLE_SHARD, keys).await? {
            pairs.entry(row.key).or_default().old = Some(row.json);
        }
        for shard in 0..self.sides.new.shards.count {
            for row in writers.new.lock_rows(shard, keys).await? {
                pairs.entry(row.key.clone()).or_default().new.push(row);
            }
        }
        let converts_types = true;
        let mut differing = Vec::new();
        for (key, rows) in pairs {
            if let Some(difference) = compare(&key, rows.old.as_deref(), &rows.new, converts_types)
            {
                differing.push(DifferingKey { key, rows, difference });
            }
        }
        Ok(differing)
    }

    /// Returns the writes that make the keys equal, and the errors of keys that cannot be copied.
    async fn plan_mutations<'a>(
        &self,
        differing: &'a [DifferingKey],
    ) -> Result<(Vec<Mutation<'a>>, Vec<KeyError>)> {
        let mut mutations = Vec::new();
        let mut key_errors = Vec::new();
        for DifferingKey { key, rows, .. } in differing {
            let json = match (self.from, rows.new.as_slice()) {
                (Side::Old, _) => rows.old.clone(),
                (Side::New, []) => None,
                (Side::New, [row]) if !row.is_misplaced => {
                    Some(self.keep_old_columns(&row.json).await?)
                }
                (Side::New, _) => {
                    let cause = format!("{key:?} is in a shard that it does not belong in");
                    key_errors.push(KeyError::retryable(key, cause));
                    continue;
                }
            };
            // If no new table has the key, there is no shard from which it must be removed.
            let is_insert = self.from == Side::Old && rows.new.is_empty();
            mutations.push(Mutation {
                key,
                json: json.map(Into::into),
                old_locations: is_insert.then_some(&[]),
            });
        }
        Ok((mutations, key_errors))
    }

    /// Returns a row of a new table without the columns that the old table lacks.
    async fn keep_old_columns(&self, json: &str) -> Result<String> {
        let row = Row::parse(json).map_err(Error::Setup)?;
        let old_table = self.sides.old.table_schema(OLD_TABLE_SHARD).await?;
        let fields = row.fields().filter(|(name, _)| old_table.column(name).is_ok());
        Ok(Row::from_fields(fields).into_json())
    }

    /// Counts the `copied` keys if no copy should have been necessary. That is the case once a
    /// verify has finished in a phase in which the applications write both sides.
    fn count_one_sided_rows(&self, state: &MigrationState, copied: &[Key]) {
        let writes_both_sides = state.switch.phase.writes().len() == 2;
        let should_be_equal = state.last_verify.is_some() && writes_both_sides;
        if should_be_equal && let Some(key) = copied.first() {
            let previous_count = self.one_sided_rows.fetch_add(copied.len() as u64, Relaxed);
            if previous_count == 0 {
                tracing::warn!(
                    "{key:?} was written on one side only: by an application that failed, or that \
                     ignores the switch"
                );
            }
        }
    }

    /// Returns the side that rows are copied to.
    fn destination(&self) -> &SqlTarget {
        match self.from {
            Side::Old => &self.sides.new,
            Side::New => &self.sides.old,
        }
    }
}

#[async_trait]
impl Target for Copier {
    fn capabilities(&self) -> &TargetCapabilities {
        self.destination().capabilities()
    }

    fn locations(&self, row: &Row, missing: MissingColumn) -> Result<Vec<Location>, String> {
        self.destination().locations(row, missing)
    }

    /// Starts a backward stream without a backfill. The sides were equal when the direction
    /// changed, and each verify repairs the rows that the stream has missed.
    async fn open(&self, saved: Option<Checkpoint>) -> Result<StartMode> {
        if saved.is_none() && self.from == Side::New {
            return Ok(StartMode::FromNow);
        }
        Ok(saved.into())
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let keys: Vec<_> = batch.mutations.iter().map(|mutation| mutation.key.clone()).collect();
        let result = self.copy(&keys, ReadBack::No).await;
        if result.is_err() {
            self.sides.invalidate_cache();
        }
        match result {
            Ok(CopyResult { mut key_errors, .. }) => {
                // A migration makes no dead letters. Each verify tries such a row again, and if it
                // still fails, the cause blocks the next phase.
                key_errors.retain(|key_error| !key_error.is_permanent);
                Ok(key_errors)
            }
            // These changes are dropped, because their side is no longer the source of truth.
            Err(Error::Blocked(_)) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        self.destination().get(keys).await
    }

    fn scan(&self, content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        self.sides.invalidate_cache();
        self.destination().scan(content)
    }

    async fn check(&self) -> Result<()> {
        self.destination().check().await
    }
}

/// Gives a migration's streams their configured source, and the copier as their target.
pub(super) struct CopierConnectors(pub(super) Arc<Copier>);

impl Connectors for CopierConnectors {
    fn source(
        &self,
        context: &StreamContext,
        stream: &Name,
        config: &StreamConfig,
    ) -> Result<StreamInputs> {
        sources::build(context, stream, config)
    }

    fn target(
        &self,
        _: &StreamContext,
        _: String,
        _: &Arc<RouteConfig>,
    ) -> Result<Arc<dyn Target>> {
        Ok(self.0.clone())
    }
}
