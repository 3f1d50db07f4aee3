//! Makes the embedded store fail in the ways that Redis can, for tests.

use fastrand::Rng;
use tokio::time::Instant;

use super::{EmbeddedStore, Server, State};
use crate::{Clock, format::SegmentKind};

/// All data of a store at one moment, like a Redis dump file. The default is empty.
#[derive(Clone, Debug, Default)]
pub struct Dump(State);

impl EmbeddedStore {
    /// Creates a store with a clock of its own. Without `counts_subscribers`, it is like a Cluster.
    pub fn like_redis(clock: Clock, counts_subscribers: bool) -> Self {
        Self { clock: Some(clock), counts_subscribers, ..Self::default() }
    }

    /// Returns a copy of the store's data.
    pub fn dump(&self) -> Dump {
        Dump(self.state.lock().clone())
    }

    /// Restarts the store with the data in `dump`. This ends every subscription.
    pub fn restart(&self, dump: Dump) {
        *self.state.lock() = dump.0;
        *self.server.lock() = Server::started_at(Instant::now());
    }

    /// Deletes all data but keeps the subscriptions, as `FLUSHALL` does.
    pub fn flush(&self) {
        *self.state.lock() = State::default();
    }

    /// Deletes the data that would be one random key in Redis.
    pub fn evict(&self, rng: &mut Rng) {
        let state = &mut *self.state.lock();
        let key_kind = rng.u8(..7);
        let dataset = rng.choice(state.datasets.values_mut());
        match (key_kind, dataset) {
            (0, Some(dataset)) => dataset.manifests.clear(),
            (1, Some(dataset)) => dataset.lease = None,
            (2, Some(dataset)) => {
                dataset.segments.retain(|(kind, _), _| *kind != SegmentKind::Snapshot);
            }
            (3, Some(dataset)) => {
                dataset.segments.retain(|(kind, _), _| *kind != SegmentKind::Delta);
            }
            (4, Some(dataset)) => {
                dataset.segments.retain(|(kind, _), _| *kind != SegmentKind::Staged);
            }
            (5, _) => state.catalog.clear(),
            _ => state.reports.clear(),
        }
    }

    /// Flips one bit in a random segment. Returns `None` if it found no segment to corrupt.
    pub fn corrupt(&self, rng: &mut Rng) -> Option<()> {
        let mut state = self.state.lock();
        let dataset = rng.choice(state.datasets.values_mut())?;
        let segments = rng.choice(dataset.segments.values_mut())?;
        let original = rng.choice(segments.iter())?.clone();
        segments.remove(&original);

        let mut bytes = original.to_vec();
        let bit = 1_u8 << rng.u8(..8);
        let byte = rng.choice(bytes.iter_mut())?;
        *byte ^= bit;
        let is_new = segments.insert(bytes.into());
        is_new.then_some(())
    }
}
