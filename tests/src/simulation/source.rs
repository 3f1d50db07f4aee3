//! The simulated source.

use std::collections::BTreeMap;

use snapsync_collector::{CollectError, Collection};
use snapsync_common::Digest;

/// The fewest records that the guard lets through.
pub(super) const MIN_RECORDS: u64 = 2;

/// What the source gives at one time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Good(u32),
    /// Too few records for the guard.
    Shrunk(u32),
    Down,
}

impl State {
    /// Neighbouring revisions differ in a few records, so most versions are deltas.
    pub(super) fn records(self) -> BTreeMap<String, String> {
        let (keys, revision) = match self {
            Self::Good(revision) => (0..12 + revision % 3, revision),
            Self::Shrunk(revision) => (0..1, revision),
            Self::Down => (0..0, 0),
        };
        let record = |key: u32| {
            let (n, noise) =
                (revision / (1 + key.pow(3)), fastrand::Rng::with_seed(key.into()).u128(..));
            (format!("k{key}"), format!("{{\"n\":{n},\"noise\":\"{noise:x}\"}}"))
        };
        keys.map(record).collect()
    }

    pub(super) fn collect(self) -> Result<Collection, CollectError> {
        match self {
            Self::Down => Err(CollectError::Source("the source is down".into())),
            _ => Collection::from_records(self.records()),
        }
    }

    /// What a node that serves this state reports. `Down` stands for a tombstone.
    pub(super) fn digest(self) -> Digest {
        Collection::from_records(self.records()).unwrap().digest()
    }
}
