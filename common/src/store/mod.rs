//! Where published data lives: [`RedisStore`], or [`EmbeddedStore`] within one process.
//!
//! A store knows scores, leases and counts, and nothing of what the bytes mean. One contract
//! suite holds both implementations to the same behaviour.

#[cfg(any(test, feature = "testing"))]
pub mod contract;
mod embedded;
pub mod held;
mod lease;
mod redis;
#[cfg(feature = "testing")]
mod seed;
mod state_table;
mod traits;

use std::{collections::BTreeMap, time::Duration};

#[cfg(feature = "testing")]
pub use self::embedded::faults::Dump;
#[cfg(feature = "testing")]
pub use self::seed::seed;
pub use self::{
    embedded::EmbeddedStore,
    lease::{Lease, LeaseRenewer},
    redis::{InvalidUrl, RedisClient, RedisStore, RedisUrl},
    state_table::{StateEntry, StateTable},
    traits::{LeaseStore, NodeRegistry, StateStore, Store, VersionSource, VersionStore},
};
use crate::{
    DatasetName, Version,
    format::{CatalogEntry, Report},
};

/// The datasets of a namespace, each with its last check.
pub type Catalog = BTreeMap<DatasetName, CatalogEntry>;

/// One part of a ledger.
pub type Entries = BTreeMap<String, String>;
/// The name of an entry, and its new value if it is to have one.
pub type EntryUpdate = (String, Option<String>);

/// What a trim leaves. Segments above the two upper bounds were never committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrimBounds {
    /// The lowest version that stays.
    pub oldest: Version,
    /// The highest version whose delta stays.
    pub newest_delta: Version,
    /// The highest version whose snapshot stays.
    pub newest_snapshot: Version,
}

/// A message to nodes. It carries no data, and may be lost.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// This dataset has a new head.
    Published(DatasetName),
    /// Report now.
    ReportRequest,
}

/// A report, with its age by the store's clock, so that nodes' clocks do not matter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceivedReport {
    /// The time since the node sent it.
    pub age: Duration,
    /// What the node said.
    pub report: Report,
}

impl ReceivedReport {
    /// Whether the node has reported recently enough to count as running.
    pub fn is_live(&self) -> bool {
        self.age < 5 * Report::INTERVAL
    }
}

/// Why a commit is refused although the lease holds.
fn segments_vanished() -> crate::Error {
    crate::Error::corrupt("segments vanished before the commit: is Redis evicting keys?")
}
