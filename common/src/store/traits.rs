//! The jobs of a store, one trait for each. Code asks for the smallest trait that it needs.
//!
//! Every call has a deadline and is safe to repeat. A write that names a [`Lease`] fails with
//! [`Fenced`](crate::Error::Fenced) unless the caller still has that lease.

use std::{fmt::Debug, ops::RangeInclusive, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::{Catalog, Entries, EntryUpdate, Lease, Notice, ReceivedReport, TrimBounds};
use crate::{
    DatasetName, LoadedVersion, Namespace, Result, Version,
    format::{CatalogEntry, Manifest, Mirror, Report, Segment, SegmentKind},
};

/// Where published versions are read from. This is all that a follower needs, and it cannot write.
#[async_trait]
pub trait VersionSource: Debug + Send + Sync {
    /// What tells this installation from others.
    fn namespace(&self) -> Namespace;

    /// Lists the datasets.
    async fn catalog(&self) -> Result<Catalog>;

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
        kind: SegmentKind,
        version: Version,
        position: u32,
    ) -> Result<Option<Bytes>>;

    /// One segment of the held collection.
    async fn held_segment(&self, dataset: &DatasetName, index: u32) -> Result<Option<Bytes>>;

    /// The notices sent from now on. The stream ends when the connection does.
    async fn subscribe(&self) -> Result<BoxStream<'static, Notice>>;
}

/// Grants leases, so that only one process at a time writes a dataset or leads a stream.
#[async_trait]
pub trait LeaseStore: Debug + Send + Sync {
    /// Takes the lease for [`Lease::TIME`], unless someone else holds it.
    async fn acquire(&self, lease: &Lease) -> Result<bool>;

    /// Takes the lease from whoever holds it, whose further writes are refused.
    async fn force_acquire(&self, lease: &Lease) -> Result<()>;

    /// Holds the lease for another [`Lease::TIME`].
    async fn renew(&self, lease: &Lease) -> Result<()>;

    /// Gives the lease up, if it is still held.
    async fn release(&self, lease: &Lease) -> Result<()>;
}

/// Where a publisher writes versions.
#[async_trait]
pub trait VersionStore: VersionSource + LeaseStore {
    /// Adds a segment, which no reader looks at until a manifest lists it.
    async fn put_segment(&self, lease: &Lease, segment: &Segment) -> Result<()>;

    /// Makes `manifest` the head, if the head is still `head` and its segments are all there.
    /// A manifest with the number of a stored one replaces it, which is how a snapshot is added.
    async fn commit(&self, lease: &Lease, head: Option<Version>, manifest: &Manifest)
    -> Result<()>;

    /// Removes every manifest and segment outside `retained`.
    async fn trim(&self, lease: &Lease, retained: TrimBounds) -> Result<()>;

    /// How many segments of one kind the versions in `range` have.
    async fn count_segments(
        &self,
        dataset: &DatasetName,
        kind: SegmentKind,
        range: RangeInclusive<Version>,
    ) -> Result<u64>;

    /// Adds a segment to the held collection.
    async fn put_held(&self, lease: &Lease, index: u32, segment: &Segment) -> Result<()>;

    /// Removes the held collection.
    async fn delete_held(&self, lease: &Lease) -> Result<()>;

    /// Makes `mirror` hold `content`, in one step, unless it holds that or a later version.
    async fn write_mirror(&self, mirror: &Mirror, content: &LoadedVersion) -> Result<()>;

    /// Writes a dataset's entry in the catalog.
    async fn put_catalog_entry(&self, dataset: &DatasetName, check: &CatalogEntry) -> Result<()>;

    /// Sends a notice, and returns how many subscribers are known to have been sent it.
    async fn notify(&self, notice: &Notice) -> Result<usize>;
}

/// Where each node puts a report of what it serves, for publishers and operators to read.
#[async_trait]
pub trait NodeRegistry: Debug + Send + Sync {
    /// Replaces a node's report.
    async fn put_report(&self, report: &Report) -> Result<()>;

    /// Removes a node's report.
    async fn delete_report(&self, node: &str) -> Result<()>;

    /// The last report of every node, by name.
    async fn reports(&self) -> Result<Vec<ReceivedReport>>;

    /// A lower bound on how long the server has been running.
    async fn uptime(&self) -> Result<Duration>;
}

/// Where streams and migrations keep their state, as small tables of named entries.
#[async_trait]
pub trait StateStore: LeaseStore {
    /// The entries of one part of a ledger. Streams and migrations keep their state in these.
    async fn entries(&self, ledger: &DatasetName, part: &str) -> Result<Entries>;

    /// Sets entries, and removes those without a value, in one step. With a `lease`, only if it is held.
    async fn write_entries(
        &self,
        ledger: &DatasetName,
        part: &str,
        lease: Option<&Lease>,
        edits: &[EntryUpdate],
    ) -> Result<()>;
}

/// A backend that does every job. It is for the code that opens a store and hands out its parts.
pub trait Store: VersionStore + NodeRegistry + StateStore {}

impl<T: VersionStore + NodeRegistry + StateStore> Store for T {}
