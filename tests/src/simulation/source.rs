//! The simulated source, from which the collectors read their records.

use std::collections::BTreeMap;

use snapsync_collector::{CollectError, Collection};
use snapsync_common::Digest;

/// The smallest number of records that the guard accepts.
pub(super) const MIN_RECORDS: u64 = 2;

/// What the source returns at one time. The number is a revision, which determines the records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SourceState {
    /// Enough records for the guard.
    Good(u32),
    /// Too few records, so the guard holds the collection.
    Shrunk(u32),
    /// Records that pass the guard, and that crash a node which serves them as a staged version.
    Poisonous(u32),
    /// Every read fails.
    Down,
}

impl SourceState {
    /// Returns the records by key.
    ///
    /// Consecutive revisions differ in only a few records, so most versions are deltas.
    pub(super) fn records(self) -> BTreeMap<String, String> {
        let (count, revision) = match self {
            Self::Good(revision) => (12 + revision % 3, revision),
            Self::Poisonous(revision) => (15, revision),
            Self::Shrunk(revision) => (1, revision),
            Self::Down => (0, 0),
        };
        let mut records = BTreeMap::new();
        for number in 0..count {
            // The higher a record's number is, the less often the record changes.
            let changes = revision / (1 + number.pow(3));
            let noise = fastrand::Rng::with_seed(number.into()).u128(..);
            let value = format!("{{\"n\":{changes},\"noise\":\"{noise:x}\"}}");
            records.insert(format!("k{number}"), value);
        }
        records
    }

    /// Returns what a collector gets when it reads the source.
    pub(super) fn collect(self) -> Result<Collection, CollectError> {
        match self {
            Self::Down => Err(CollectError::Source("the source is down".into())),
            _ => Collection::from_records(self.records()),
        }
    }

    /// Returns the digest that a node reports when it serves these records.
    ///
    /// `Down` has no records, so its digest is that of a tombstone.
    pub(super) fn digest(self) -> Digest {
        Collection::from_records(self.records()).unwrap().digest()
    }
}
