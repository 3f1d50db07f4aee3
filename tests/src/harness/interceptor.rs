//! Wraps a store, so that a test can observe its calls or make them fail.

use std::{fmt::Debug, ops::RangeInclusive, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use snapsync_common::{
    DatasetName, LoadedVersion, Namespace, Result, Timestamp, Version,
    format::{CatalogEntry, Manifest, Mirror, Report, Segment, SegmentKind},
    store::{
        Catalog, Entries, EntryUpdate, Lease, LeaseStore, NodeRegistry, Notice, ReceivedReport,
        StateStore, Store, TrimBounds, VersionSource, VersionStore,
    },
};

/// The kind of store call that an interceptor sees.
#[derive(Clone, Copy, Debug)]
pub enum StoreCall<'a> {
    /// Commits a version.
    Commit(&'a Manifest),
    /// Sends a notice.
    Notify,
    /// Subscribes to notices.
    Subscribe,
    /// Acquires a lease, perhaps by force.
    Acquire,
    /// Any other call.
    Other,
}

/// Observes the calls to a store, and may delay them or make them fail.
pub trait Interceptor: Debug + Send + Sync {
    /// Returns the result that the caller sees. It decides whether and when `call` runs.
    fn around<T: Send>(
        &self,
        kind: StoreCall<'_>,
        call: impl Future<Output = Result<T>> + Send,
    ) -> impl Future<Output = Result<T>> + Send;
}

/// A store that passes every call through an interceptor.
#[derive(Debug)]
pub struct InterceptedStore<T> {
    /// The real store.
    pub store: Arc<dyn Store>,
    /// The interceptor.
    pub interceptor: T,
}

/// Implements a store trait by passing each call through the interceptor.
///
/// The methods in `[…]` are added unchanged.
macro_rules! forward {
    (
        $trait:ident [$($extra:item)*]
        $($name:ident($($arg:ident: $type:ty),*) -> $output:ty = $kind:expr;)*
    ) => {
        #[async_trait]
        impl<T: Interceptor> $trait for InterceptedStore<T> {
            $($extra)*

            $(async fn $name(&self, $($arg: $type),*) -> Result<$output> {
                self.interceptor.around($kind, self.store.$name($($arg),*)).await
            })*
        }
    };
}

forward! {
    VersionSource [
        fn namespace(&self) -> Namespace {
            self.store.namespace()
        }
    ]
    time() -> Option<Timestamp> = StoreCall::Other;
    catalog() -> Catalog = StoreCall::Other;
    manifests(dataset: &DatasetName, since: Version) -> Vec<(Version, Bytes)> = StoreCall::Other;
    segment(dataset: &DatasetName, kind: SegmentKind, version: Version, position: u32)
        -> Option<Bytes> = StoreCall::Other;
    held_segment(dataset: &DatasetName, index: u32) -> Option<Bytes> = StoreCall::Other;
    subscribe() -> BoxStream<'static, Notice> = StoreCall::Subscribe;
}

forward! {
    LeaseStore []
    acquire(lease: &Lease) -> bool = StoreCall::Acquire;
    force_acquire(lease: &Lease) -> () = StoreCall::Acquire;
    renew(lease: &Lease) -> () = StoreCall::Other;
    release(lease: &Lease) -> () = StoreCall::Other;
}

forward! {
    VersionStore []
    put_segment(lease: &Lease, segment: &Segment) -> () = StoreCall::Other;
    commit(lease: &Lease, head: Option<Version>, manifest: &Manifest)
        -> () = StoreCall::Commit(manifest);
    trim(lease: &Lease, bounds: TrimBounds) -> () = StoreCall::Other;
    manifests_by_rank(dataset: &DatasetName, ranks: RangeInclusive<i64>)
        -> Vec<(Version, Bytes)> = StoreCall::Other;
    count_segments(dataset: &DatasetName, kind: SegmentKind, range: RangeInclusive<Version>)
        -> u64 = StoreCall::Other;
    put_held(lease: &Lease, index: u32, segment: &Segment) -> () = StoreCall::Other;
    delete_held(lease: &Lease) -> () = StoreCall::Other;
    write_mirror(mirror: &Mirror, version: &LoadedVersion) -> () = StoreCall::Other;
    put_catalog_entry(dataset: &DatasetName, entry: &CatalogEntry) -> () = StoreCall::Other;
    notify(notice: &Notice) -> Option<usize> = StoreCall::Notify;
}

forward! {
    NodeRegistry []
    put_report(report: &Report) -> () = StoreCall::Other;
    delete_report(node: &str) -> () = StoreCall::Other;
    reports() -> Vec<ReceivedReport> = StoreCall::Other;
    uptime() -> Duration = StoreCall::Other;
}

forward! {
    StateStore []
    entries(owner: &DatasetName, table: &str) -> Entries = StoreCall::Other;
    write_entries(owner: &DatasetName, table: &str, lease: Option<&Lease>, updates: &[EntryUpdate])
        -> () = StoreCall::Other;
}
