//! What can befall Redis, done to the embedded store.

use fastrand::Rng;
use tokio::{sync::broadcast, time::Instant};

use super::{EmbeddedStore, State};

/// Everything that a store held at one moment. The default is empty.
#[derive(Clone, Debug, Default)]
pub struct Dump(State);

impl EmbeddedStore {
    /// Saves the store.
    pub fn dump(&self) -> Dump {
        Dump(self.state.lock().clone())
    }

    /// Starts again from `dump`, which ends every subscription.
    pub fn restart(&self, dump: Dump) {
        *self.state.lock() = dump.0;
        *self.server.lock() = (Instant::now(), broadcast::Sender::new(1024));
    }

    /// Loses everything but the connections, as `FLUSHALL` does.
    pub fn flush(&self) {
        *self.state.lock() = State::default();
    }

    /// Loses what would be one key in Redis.
    pub fn evict(&self, rng: &mut Rng) {
        let state = &mut *self.state.lock();
        match (rng.u8(..6), rng.choice(state.datasets.values_mut())) {
            (0, Some(dataset)) => dataset.manifests.clear(),
            (1, Some(dataset)) => dataset.lease = None,
            (kind @ (2 | 3), Some(dataset)) => {
                dataset.segments.retain(|(own, _), _| *own as u8 != kind - 1);
            }
            (4, _) => state.catalog.clear(),
            _ => state.reports.clear(),
        }
    }

    /// Flips a bit in one segment, if there is any.
    pub fn corrupt(&self, rng: &mut Rng) -> Option<()> {
        let mut state = self.state.lock();
        let dataset = rng.choice(state.datasets.values_mut())?;
        let run = rng.choice(dataset.segments.values_mut())?;
        let mut bytes = run.take(&rng.choice(run.iter())?.clone())?.to_vec();
        *rng.choice(bytes.iter_mut())? ^= 1 << rng.u8(..8);
        run.insert(bytes.into()).then_some(())
    }
}
