//! Remembers the keys whose copy was postponed, and copies them once the streams have caught up.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Migration,
    copier::{Copier, CopyResult, MAX_LOCKED_ROWS},
    decision::{Evidence, RowHashes},
    runner::POLL_INTERVAL,
};
use crate::{
    Error,
    config::Name,
    error::Result,
    model::{Key, Position},
    origin::{self, Origin},
    state::{Checkpoint, StreamStore},
    targets::Target,
};

const CATCH_UP_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A stream whose checkpoint stands still for this long is not waited for. It may be stuck on a
/// unique value that only a postponed copy can free.
const MAX_STANDSTILL: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The keys that differ for an unknown reason. A key leaves when its sides are equal.
///
/// They are only in memory, because the verify at each start finds them again.
#[derive(Default)]
pub(super) struct PostponedKeys(Mutex<HashMap<Key, PostponedKey>>);

struct PostponedKey {
    since: Instant,
    hashes: RowHashes,
    /// True if a copy was tried and has failed. Only a verify tries such a key again.
    has_failed: bool,
}

impl PostponedKeys {
    /// Adds a key, or updates the hashes of one that is already waiting.
    pub(super) fn insert(&self, key: &Key, hashes: RowHashes) {
        let mut keys = self.0.lock();
        let new_entry = PostponedKey { since: Instant::now(), hashes, has_failed: false };
        keys.entry(key.clone()).or_insert(new_entry).hashes = hashes;
    }

    /// Updates the keys from the result of a copy of `keys` that has been committed.
    pub(super) fn update(&self, keys: &[Key], result: &CopyResult) {
        let mut postponed = self.0.lock();
        for key in keys {
            let Some(entry) = postponed.get_mut(key) else { continue };
            if result.key_errors.iter().any(|key_error| key_error.key == *key) {
                entry.has_failed = true;
            } else if !result.postponed.contains(key) {
                postponed.remove(key);
            }
        }
    }

    /// Returns what is known about `key`, if the streams have delivered all that was committed
    /// before `delivered_until`.
    fn evidence(&self, key: &Key, delivered_until: Instant) -> Evidence<'static> {
        match self.0.lock().get(key) {
            Some(entry) if entry.since <= delivered_until => Evidence::Unresolved(entry.hashes),
            _ => Evidence::None,
        }
    }

    fn waiting_keys(&self) -> Vec<Key> {
        let keys = self.0.lock();
        keys.iter().filter(|(_, entry)| !entry.has_failed).map(|(key, _)| key.clone()).collect()
    }
}

impl Copier {
    /// Postpones those of `keys` that seem to differ.
    ///
    /// It takes no locks, because nearly all these keys were just written by the copier itself or
    /// by an application. Locking them again would cause deadlocks with the next copy.
    pub(super) async fn postpone_differing(&self, keys: &[Key]) -> Result<()> {
        let old_rows = self.sides.old.get(keys).await?;
        let new_rows = self.sides.new.get(keys).await?;
        for differing in self.differing_keys(old_rows, new_rows).await? {
            self.postponed.insert(&differing.key, differing.rows.hashes());
        }
        Ok(())
    }
}

/// A stream from the new tables to the old table, and the server that it reads.
pub(super) struct BackwardStream {
    name: Name,
    origin: Arc<dyn Origin>,
}

impl Migration {
    pub(super) fn backward_streams(&self) -> Result<Vec<BackwardStream>> {
        let mut streams = Vec::new();
        for (index, config) in self.backward.iter().enumerate() {
            if let Some(origin) = origin::build(&config.source)? {
                streams.push(BackwardStream { name: self.backward_stream_name(index)?, origin });
            }
        }
        Ok(streams)
    }

    /// Copies the postponed keys as they come. It never returns.
    pub(super) async fn copy_postponed_repeatedly(
        &self,
        copier: &Copier,
        streams: &[BackwardStream],
    ) {
        loop {
            sleep(POLL_INTERVAL).await;
            let keys = copier.postponed.waiting_keys();
            match self.copy_postponed(copier, streams, &keys).await {
                // `Blocked` means that the phase has changed, so this task is about to end.
                Ok(_) | Err(Error::Blocked(_)) => {}
                Err(error) => {
                    tracing::warn!(
                        "cannot compare rows that were written in the old table: {error}"
                    );
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    /// Waits until `streams` have caught up, and then copies those of `keys` that still differ.
    pub(super) async fn copy_postponed(
        &self,
        copier: &Copier,
        streams: &[BackwardStream],
        keys: &[Key],
    ) -> Result<CopyResult> {
        let mut total = CopyResult::default();
        if keys.is_empty() {
            return Ok(total);
        }
        let started_at = Instant::now();
        for stream in streams {
            self.wait_until_caught_up(stream).await?;
        }
        let evidence = |key: &Key| copier.postponed.evidence(key, started_at);
        let mut unresolved = keys.to_vec();
        unresolved.retain(|key| matches!(evidence(key), Evidence::Unresolved(_)));
        for keys in unresolved.chunks(MAX_LOCKED_ROWS) {
            total.add(copier.repair(keys, &evidence).await?);
        }
        Ok(total)
    }

    /// Waits until `stream` has delivered everything that its server has committed so far.
    async fn wait_until_caught_up(&self, stream: &BackwardStream) -> Result<()> {
        let Some(wanted) = stream.origin.current_position().await? else { return Ok(()) };
        let store = StreamStore::for_stream(&self.context, &stream.name);
        let mut last_position: Option<Position> = None;
        let mut last_progress = Instant::now();
        while last_progress.elapsed() < MAX_STANDSTILL {
            let checkpoint = store.read::<Checkpoint>().await?.remove(self.route.as_str());
            let position = checkpoint.and_then(|checkpoint| checkpoint.position);
            if position.as_ref().is_some_and(|position| position.includes(&wanted)) {
                break;
            }
            if position != last_position {
                last_position = position;
                last_progress = Instant::now();
            }
            sleep(CATCH_UP_POLL_INTERVAL).await;
        }
        Ok(())
    }
}
