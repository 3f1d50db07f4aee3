//! Makes the copier the target of a migration's streams.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::stream::BoxStream;
use snapsync_common::migration::Side;

use super::{
    copier::{Copier, MAX_LOCKED_ROWS, ReadBack},
    decision::Evidence,
};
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
        KeyError, MissingColumn, Mutation, ScanContent, StartMode, SyncPhase, Target,
        TargetCapabilities, TargetRow, WriteBatch,
    },
};

/// Passes the keys that one stream delivers to the copier.
#[derive(Clone)]
pub(super) struct CopierTarget {
    pub(super) copier: Arc<Copier>,
    /// The side whose binlog the stream reads. After the flip, one stream still reads the old side,
    /// to find rows that are written there alone.
    pub(super) reads: Side,
}

impl CopierTarget {
    /// Returns true if the stream reads the old table, although rows are copied to it.
    fn only_watches(&self) -> bool {
        self.reads != self.copier.from
    }

    /// Delivers the batch, and returns the keys that failed.
    async fn copy(&self, batch: &WriteBatch<'_>) -> Result<Vec<KeyError>> {
        // No shard has had such a row, so none must be searched for it.
        let is_new_row =
            |mutation: &Mutation<'_>| mutation.old_locations.is_some_and(<[_]>::is_empty);
        if batch.phase == SyncPhase::Resyncing
            && self.copier.from == Side::Old
            && batch.mutations.iter().all(is_new_row)
            && let Some(key_errors) = self.copier.fill(&batch.mutations).await?
        {
            return Ok(key_errors);
        }
        let mut key_errors = Vec::new();
        for mutations in batch.mutations.chunks(MAX_LOCKED_ROWS) {
            let keys: Vec<_> = mutations.iter().map(|mutation| mutation.key.clone()).collect();
            if self.only_watches() {
                self.copier.postpone_differing(&keys).await?;
                continue;
            }
            let evidence: HashMap<_, _> =
                mutations.iter().map(|mutation| (mutation.key, self.evidence(mutation))).collect();
            let evidence_of = |key: &Key| evidence.get(key).copied().unwrap_or(Evidence::None);
            key_errors
                .extend(self.copier.copy(&keys, &evidence_of, ReadBack::No).await?.key_errors);
        }
        Ok(key_errors)
    }

    fn evidence<'a>(&self, mutation: &'a Mutation<'a>) -> Evidence<'a> {
        match (self.reads, mutation.old_locations) {
            (Side::Old, _) => Evidence::None,
            (Side::New, None) => Evidence::ChangesMissed,
            (Side::New, Some(earlier_rows)) => {
                Evidence::NewSideChanged { earlier_rows, last_row: mutation.json.as_deref() }
            }
        }
    }
}

#[async_trait]
impl Target for CopierTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        self.copier.destination().capabilities()
    }

    /// Returns a row of the new tables as its own location. The engine collects the location before
    /// each change to a key, so a mutation then has all the rows that it replaces. The copier needs
    /// no real locations, because it looks in every shard.
    fn locations(&self, row: &Row, missing: MissingColumn) -> Result<Vec<Location>, String> {
        match self.reads {
            Side::Old => self.copier.destination().locations(row, missing),
            Side::New => Ok(vec![row.json().into()]),
        }
    }

    /// Starts a stream after the flip without a backfill. The sides were equal when the direction
    /// changed, and a verify repairs the rows that the stream has missed.
    async fn open(&self, saved: Option<Checkpoint>) -> Result<StartMode> {
        if saved.is_none() && self.copier.from == Side::New {
            self.copier.may_have_missed_changes.store(true, Relaxed);
            return Ok(StartMode::FromNow);
        }
        Ok(saved.into())
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let result = self.copy(&batch).await;
        if result.is_err() {
            self.copier.sides.invalidate_cache();
        }
        match result {
            Ok(mut key_errors) => {
                // A migration makes no dead letters. A verify tries such a row again, and if it
                // still fails, the cause blocks the next phase.
                if key_errors.iter().any(|key_error| key_error.is_permanent) {
                    self.copier.may_have_missed_changes.store(true, Relaxed);
                }
                key_errors.retain(|key_error| !key_error.is_permanent);
                Ok(key_errors)
            }
            // These changes are dropped, because their side is no longer the source of truth.
            Err(Error::Blocked(_)) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        self.copier.destination().get(keys).await
    }

    fn scan(&self, content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        self.copier.sides.invalidate_cache();
        self.copier.destination().scan(content)
    }

    async fn check(&self) -> Result<()> {
        self.copier.destination().check().await
    }
}

/// Gives a stream its configured source, and this target.
impl Connectors for CopierTarget {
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
        Ok(Arc::new(self.clone()))
    }
}
