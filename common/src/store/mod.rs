//! Where published data lives: [`RedisStore`], or [`EmbeddedStore`] within one process.
//!
//! A store knows scores, leases and counts, and nothing of what the bytes mean. One contract
//! suite holds both implementations to the same behaviour.

#[cfg(any(test, feature = "testing"))]
pub mod contract;
mod embedded;
pub mod held;
mod redis;
#[cfg(feature = "testing")]
mod seed;

use std::{collections::BTreeMap, fmt::Debug, ops::RangeInclusive, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

#[cfg(feature = "testing")]
pub use self::embedded::faults::Dump;
#[cfg(feature = "testing")]
pub use self::seed::seed;
pub use self::{
    embedded::EmbeddedStore,
    redis::{InvalidUrl, Link as RedisLink, RedisStore, RedisUrl},
};
use crate::{
    Content, DatasetName, Namespace, Result, Version,
    format::{Check, Kind, Manifest, Mirror, Report, Segment},
};

/// The datasets of a namespace, each with its last check.
pub type Catalog = BTreeMap<DatasetName, Check>;

/// One part of a ledger.
pub type Entries = BTreeMap<String, String>;
/// The name of an entry, and its new value if it is to have one.
pub type Edit = (String, Option<String>);

/// The storage that publishers write and nodes read.
///
/// Every call has a deadline and is safe to repeat. A write that names a [`Lease`] fails with
/// [`Superseded`](crate::Error::Superseded) unless that lease is held.
#[async_trait]
pub trait Store: Debug + Send + Sync {
    /// What tells this installation from others.
    fn namespace(&self) -> Namespace;

    /// A lower bound on how long the server has been running.
    async fn uptime(&self) -> Result<Duration>;

    /// The stored manifests from version `since` on, oldest first, with their scores.
    async fn manifests(
        &self,
        dataset: &DatasetName,
        since: Version,
    ) -> Result<Vec<(Version, Bytes)>>;

    /// The segment that sorts at `position` among those of one kind and version.
    async fn segment(
        &self,
        dataset: &DatasetName,
        kind: Kind,
        version: Version,
        position: u32,
    ) -> Result<Option<Bytes>>;

    /// How many segments of one kind the versions in `range` have.
    async fn count(
        &self,
        dataset: &DatasetName,
        kind: Kind,
        range: RangeInclusive<Version>,
    ) -> Result<u64>;

    /// Takes the lease for [`Lease::TIME`], unless someone else holds it.
    async fn acquire(&self, lease: &Lease) -> Result<bool>;

    /// Takes the lease from whoever holds it, whose further writes are refused.
    async fn seize(&self, lease: &Lease) -> Result<()>;

    /// Holds the lease for another [`Lease::TIME`].
    async fn renew(&self, lease: &Lease) -> Result<()>;

    /// Gives the lease up, if it is still held.
    async fn release(&self, lease: &Lease) -> Result<()>;

    /// Adds a segment, which no reader looks at until a manifest lists it.
    async fn put(&self, lease: &Lease, segment: &Segment) -> Result<()>;

    /// Makes `manifest` the head, if the head is still `head` and its segments are all there.
    /// A manifest with the number of a stored one replaces it, which is how a snapshot is added.
    async fn commit(&self, lease: &Lease, head: Option<Version>, manifest: &Manifest)
    -> Result<()>;

    /// Removes every manifest and segment outside `retained`.
    async fn trim(&self, lease: &Lease, retained: Retained) -> Result<()>;

    /// One segment of the held collection.
    async fn held(&self, dataset: &DatasetName, index: u32) -> Result<Option<Bytes>>;

    /// Adds a segment to the held collection.
    async fn put_held(&self, lease: &Lease, index: u32, segment: &Segment) -> Result<()>;

    /// Removes the held collection.
    async fn drop_held(&self, lease: &Lease) -> Result<()>;

    /// Makes `mirror` hold `content`, in one step, unless it holds that or a later version.
    async fn mirror(&self, mirror: &Mirror, content: &Content) -> Result<()>;

    /// The entries of one part of a ledger. Streams and migrations keep their state in these.
    async fn entries(&self, ledger: &DatasetName, part: &str) -> Result<Entries>;

    /// Sets entries, and removes those without a value, in one step. With a `lease`, only if it is held.
    async fn edit(
        &self,
        ledger: &DatasetName,
        part: &str,
        lease: Option<&Lease>,
        edits: &[Edit],
    ) -> Result<()>;

    /// Lists the datasets.
    async fn catalog(&self) -> Result<Catalog>;

    /// Writes a dataset's entry in the catalog.
    async fn record_check(&self, dataset: &DatasetName, check: &Check) -> Result<()>;

    /// Sends a notice, and returns how many subscribers are known to have been sent it.
    async fn notify(&self, notice: &Notice) -> Result<usize>;

    /// The notices sent from now on. The stream ends when the connection does.
    async fn subscribe(&self) -> Result<BoxStream<'static, Notice>>;

    /// Replaces a node's report.
    async fn report(&self, report: &Report) -> Result<()>;

    /// Removes a node's report.
    async fn withdraw(&self, node: &str) -> Result<()>;

    /// The last report of every node, by name.
    async fn reports(&self) -> Result<Vec<Heard>>;
}

/// The right to write one dataset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The dataset that it covers.
    pub dataset: DatasetName,
    /// Tells this holder from every other.
    pub token: String,
}

impl Lease {
    /// How long a lease lasts unless it is renewed.
    pub const TIME: Duration = Duration::from_secs(10);

    /// A lease with a random token, not yet acquired.
    pub fn new(dataset: DatasetName) -> Self {
        Self { dataset, token: format!("{:032x}", fastrand::u128(..)) }
    }
}

/// What a trim leaves. Segments above the two upper bounds were never committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retained {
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
    RollCall,
}

/// A report, with its age by the store's clock, so that nodes' clocks do not matter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heard {
    /// The time since the node sent it.
    pub age: Duration,
    /// What the node said.
    pub report: Report,
}

impl Heard {
    /// Whether the node has reported recently enough to count as running.
    pub fn is_live(&self) -> bool {
        self.age < 5 * Report::EVERY
    }
}

/// Why a commit is refused although the lease holds.
fn segments_vanished() -> crate::Error {
    crate::Error::damaged("segments vanished before the commit: is Redis evicting keys?")
}
