//! Makes rows equal on both sides of a migration.
//!
//! The copier takes the same row locks as an application that writes both sides, in the same order.
//! It copies the values that it reads under those locks, and not those that a stream delivers, so
//! it cannot undo a newer write. It writes only rows that differ, so a change that was copied in
//! one direction is never copied back. Only the first backfill takes a shorter way.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use mysql_async::IsolationLevel::{ReadCommitted, RepeatableRead};
use snapsync_common::{migration::Side, runtime::Backoff};
use tokio::time::sleep;

use super::{
    MigrationTables,
    decision::{Decision, Evidence, RowPair, decide},
    one_sided::OneSidedRow,
    phases::MigrationState,
    postponed::PostponedKeys,
};
use crate::{
    Error,
    error::Result,
    model::{Column, ColumnType, Key, Row},
    targets::{KeyError, Mutation, SqlTarget, SqlWriter, TargetRow},
    verify::Difference,
};

/// The most keys that one copy may lock.
pub(super) const MAX_LOCKED_ROWS: usize = 250;

/// The old table is not sharded, so it has only this shard.
const OLD_TABLE_SHARD: u32 = 0;

const MAX_REPAIR_RETRIES: u32 = 10;
const MAX_REPAIR_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Returns what is known about how a key came to differ.
pub(super) type EvidenceOf<'a> = dyn Fn(&Key) -> Evidence<'a> + Sync + 'a;

/// Copies rows in one direction.
pub(super) struct Copier {
    pub(super) sides: Arc<MigrationTables>,
    /// The side that rows are copied from.
    pub(super) from: Side,
    pub(super) postponed: PostponedKeys,
    /// Set when a stream has skipped or dropped changes, so that a verify is needed.
    pub(super) may_have_missed_changes: AtomicBool,
    /// The last epoch in which a one-sided row was logged.
    warned_epoch: AtomicU64,
}

/// Says whether a copy compares the rows again after it has written them.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadBack {
    Yes,
    No,
}

/// What one copy did.
#[derive(Default)]
pub(super) struct CopyResult {
    /// The number of keys that were written or deleted.
    pub(super) written: usize,
    /// The keys that could not be made equal.
    pub(super) key_errors: Vec<KeyError>,
    /// The keys that were left as they are, until the streams have caught up.
    pub(super) postponed: Vec<Key>,
}

impl CopyResult {
    pub(super) fn add(&mut self, other: Self) {
        self.written += other.written;
        self.key_errors.extend(other.key_errors);
        self.postponed.extend(other.postponed);
    }
}

/// What a copy will do with the keys that differ.
#[derive(Default)]
struct CopyPlan<'a> {
    mutations: Vec<Mutation<'a>>,
    one_sided: Vec<OneSidedRow<'a>>,
    key_errors: Vec<KeyError>,
    postponed: Vec<Key>,
}

/// The open transactions of one copy.
struct CopyTransactions<'a> {
    old: SqlWriter<'a>,
    new: SqlWriter<'a>,
}

/// A key whose rows differ between the two sides.
pub(super) struct DifferingKey {
    pub(super) key: Key,
    pub(super) rows: RowPair,
    difference: Difference,
}

impl Copier {
    pub(super) fn new(sides: Arc<MigrationTables>, from: Side) -> Self {
        let postponed = PostponedKeys::default();
        Self {
            sides,
            from,
            postponed,
            may_have_missed_changes: AtomicBool::new(false),
            warned_epoch: AtomicU64::new(0),
        }
    }

    /// Copies `keys` and reads them back. It tries several times, because a copy waits only briefly
    /// for the locks that applications hold.
    pub(super) async fn repair(
        &self,
        keys: &[Key],
        evidence: &EvidenceOf<'_>,
    ) -> Result<CopyResult> {
        let mut backoff = Backoff::up_to(MAX_REPAIR_RETRY_DELAY);
        for _ in 0..MAX_REPAIR_RETRIES {
            match self.copy(keys, evidence, ReadBack::Yes).await {
                Err(Error::Unavailable(_)) => sleep(backoff.next_wait()).await,
                result => return result,
            }
        }
        self.copy(keys, evidence, ReadBack::Yes).await
    }

    /// Locks `keys` on both sides, and copies the rows that differ.
    ///
    /// It fails with [`Error::Blocked`] if the phase no longer allows copies in this direction.
    pub(super) async fn copy(
        &self,
        keys: &[Key],
        evidence: &EvidenceOf<'_>,
        read_back: ReadBack,
    ) -> Result<CopyResult> {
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
        let CopyPlan { mutations, mut one_sided, mut key_errors, postponed } =
            self.plan(&state, &differing, evidence).await?;
        let destination = match self.from {
            Side::Old => &mut writers.new,
            Side::New => &mut writers.old,
        };
        key_errors.extend(destination.write(&mutations).await?);
        let mut written: Vec<_> = mutations.iter().map(|mutation| mutation.key.clone()).collect();
        written.retain(|key| key_errors.iter().all(|key_error| key_error.key != *key));
        one_sided.retain(|row| written.contains(row.key));
        for row in &one_sided {
            self.sides.state_row.one_sided.insert(&mut writers.new, &state, row).await?;
        }

        if read_back == ReadBack::Yes && !written.is_empty() {
            let still_differing = self.lock_and_compare(&mut writers, &written).await?;
            for DifferingKey { key, difference, .. } in &still_differing {
                let cause = format!("after a copy, still {difference}");
                key_errors.push(KeyError::permanent(key, cause));
            }
        }

        // Commit on the new database first, because that transaction locks the migration's state
        // row. If the lock was lost, the phase may have changed. This commit then fails, and the
        // old database is not changed. That transaction also keeps the one-sided rows.
        let CopyTransactions { old, new } = writers;
        new.commit().await?;
        old.commit().await?;

        self.warn_once(&state, &one_sided);
        let result = CopyResult { written: written.len(), key_errors, postponed };
        self.postponed.update(keys, &result);
        Ok(result)
    }

    /// Writes rows of the first backfill as an ordinary route would, with no lock on the old table.
    ///
    /// That is safe only until the first change of phase, because until then no application writes
    /// the new tables. After it, this writes nothing and returns `None`.
    pub(super) async fn fill(&self, mutations: &[Mutation<'_>]) -> Result<Option<Vec<KeyError>>> {
        let mut writer = SqlWriter::new(&self.sides.new, ReadCommitted);
        let state = self.sides.state_row.lock_shared(&mut writer).await?;
        if state.is_none_or(|state| state.switch.epoch != MigrationState::initial().switch.epoch) {
            return Ok(None);
        }
        let key_errors = writer.write(mutations).await?;
        writer.commit().await?;
        Ok(Some(key_errors))
    }

    /// Locks `keys` in the old table and then in each new table. Returns the keys that differ.
    async fn lock_and_compare(
        &self,
        writers: &mut CopyTransactions<'_>,
        keys: &[Key],
    ) -> Result<Vec<DifferingKey>> {
        let old_rows = writers.old.lock_rows(OLD_TABLE_SHARD, keys).await?;
        let mut new_rows = Vec::new();
        for shard in 0..self.sides.new.shards.count {
            new_rows.extend(writers.new.lock_rows(shard, keys).await?);
        }
        self.differing_keys(old_rows, new_rows).await
    }

    /// Pairs the rows of the two sides by key, and returns the keys whose rows differ.
    pub(super) async fn differing_keys(
        &self,
        old_rows: Vec<TargetRow>,
        new_rows: Vec<TargetRow>,
    ) -> Result<Vec<DifferingKey>> {
        let mut pairs = HashMap::<Key, RowPair>::default();
        for row in old_rows {
            pairs.entry(row.key).or_default().old = Some(row.json);
        }
        for row in new_rows {
            pairs.entry(row.key.clone()).or_default().new.push(row);
        }
        let json_columns = self.json_columns().await?;
        let mut differing = Vec::new();
        for (key, rows) in pairs {
            if let Some(difference) = rows.difference(&key, &json_columns) {
                differing.push(DifferingKey { key, rows, difference });
            }
        }
        Ok(differing)
    }

    /// Returns the names of the columns that have the type JSON on both sides.
    async fn json_columns(&self) -> Result<Vec<String>> {
        let old_table = self.sides.old.table_schema(OLD_TABLE_SHARD).await?;
        let new_table = self.sides.new.table_schema(0).await?;
        let is_json = |column: &Column| column.column_type == ColumnType::Json;
        let is_json_on_both_sides =
            |column: &&Column| is_json(column) && new_table.column(&column.name).is_ok_and(is_json);
        let columns = old_table.columns.iter().filter(is_json_on_both_sides);
        Ok(columns.map(|column| column.name.clone()).collect())
    }

    /// Decides what to do with each key that differs. The keys must be locked.
    async fn plan<'a>(
        &self,
        state: &MigrationState,
        differing: &'a [DifferingKey],
        evidence: &EvidenceOf<'_>,
    ) -> Result<CopyPlan<'a>> {
        let mut plan = CopyPlan::default();
        for DifferingKey { key, rows, .. } in differing {
            let json = match (self.from, rows.new.as_slice()) {
                (Side::Old, _) => rows.old.clone(),
                (Side::New, []) => None,
                (Side::New, [row]) if !row.is_misplaced => {
                    Some(self.keep_old_columns(&row.json).await?)
                }
                (Side::New, _) => {
                    let cause = format!("{key:?} is in a shard that it does not belong in");
                    plan.key_errors.push(KeyError::retryable(key, cause));
                    continue;
                }
            };
            match decide(state, key, rows, evidence(key)) {
                Decision::Copy => {}
                Decision::RecordAndCopy(written_side) => {
                    plan.one_sided.push(OneSidedRow {
                        key,
                        written_side,
                        old_row: rows.old.as_deref(),
                    });
                }
                Decision::Postpone => {
                    self.postponed.insert(key, rows.hashes());
                    plan.postponed.push(key.clone());
                    continue;
                }
            }
            // If no new table has the key, there is no shard from which it must be removed.
            let is_insert = self.from == Side::Old && rows.new.is_empty();
            plan.mutations.push(Mutation {
                key,
                json: json.map(Into::into),
                old_locations: is_insert.then_some(&[]),
            });
        }
        Ok(plan)
    }

    /// Returns a row of a new table without the columns that the old table lacks.
    async fn keep_old_columns(&self, json: &str) -> Result<String> {
        let row = Row::parse(json).map_err(Error::Setup)?;
        let old_table = self.sides.old.table_schema(OLD_TABLE_SHARD).await?;
        let fields = row.fields().filter(|(name, _)| old_table.column(name).is_ok());
        Ok(Row::from_fields(fields).into_json())
    }

    /// Logs the first of the rows that one copy has found to be one-sided, at most once a phase.
    fn warn_once(&self, state: &MigrationState, one_sided: &[OneSidedRow<'_>]) {
        let epoch = state.switch.epoch;
        if let Some(OneSidedRow { key, .. }) = one_sided.first()
            && self.warned_epoch.swap(epoch, Relaxed) != epoch
        {
            tracing::warn!(
                "{key:?} was written on one side only: by an application that failed, or that \
                 ignores the switch. {} lists such rows",
                self.sides.state_row.one_sided.table
            );
        }
    }

    /// Returns the side that rows are copied to.
    pub(super) fn destination(&self) -> &SqlTarget {
        match self.from {
            Side::Old => &self.sides.new,
            Side::New => &self.sides.old,
        }
    }
}
