use std::{fmt::Debug, ops::RangeInclusive, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use snapsync_common::{
    DatasetName, LoadedVersion, Namespace, Result, Version,
    format::{CatalogEntry, Manifest, Mirror, Report, Segment, SegmentKind},
    store::{
        Catalog, Entries, EntryUpdate, Lease, LeaseStore, NodeRegistry, Notice, ReceivedReport,
        StateStore, Store, TrimBounds, VersionSource, VersionStore,
    },
};

/// What a interceptor is told of a call.
#[derive(Clone, Copy, Debug)]
pub enum Call<'a> {
    /// A version is committed.
    Commit(&'a Manifest),
    /// A notice is sent.
    Notify,
    /// Notices are asked for.
    Subscribe,
    /// The lease is asked for.
    Acquire,
    /// Anything else.
    Other,
}

/// Stands between a process and its store, to watch calls or to spoil them.
pub trait Interceptor: Debug + Send + Sync {
    /// Runs `call`, or does not.
    fn around<T: Send>(
        &self,
        kind: Call<'_>,
        call: impl Future<Output = Result<T>> + Send,
    ) -> impl Future<Output = Result<T>> + Send;
}

/// A store whose every call goes through a interceptor.
#[derive(Debug)]
pub struct InterceptedStore<T> {
    /// The real store.
    pub store: Arc<dyn Store>,
    /// The interceptor.
    pub interceptor: T,
}

/// Implements a store trait by passing each call through the interceptor. `[…]` holds methods to add as they are.
macro_rules! forward {
    ($trait:ident [$($extra:item)*] $($name:ident($($arg:ident: $type:ty),*) -> $output:ty = $kind:expr;)*) => {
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
    catalog() -> Catalog = Call::Other;
    manifests(dataset: &DatasetName, since: Version) -> Vec<(Version, Bytes)> = Call::Other;
    segment(dataset: &DatasetName, kind: SegmentKind, version: Version, at: u32) -> Option<Bytes> = Call::Other;
    held_segment(dataset: &DatasetName, index: u32) -> Option<Bytes> = Call::Other;
    subscribe() -> BoxStream<'static, Notice> = Call::Subscribe;
}

forward! {
    LeaseStore []
    acquire(lease: &Lease) -> bool = Call::Acquire;
    force_acquire(lease: &Lease) -> () = Call::Other;
    renew(lease: &Lease) -> () = Call::Other;
    release(lease: &Lease) -> () = Call::Other;
}

forward! {
    VersionStore []
    put_segment(lease: &Lease, segment: &Segment) -> () = Call::Other;
    commit(lease: &Lease, head: Option<Version>, manifest: &Manifest) -> () = Call::Commit(manifest);
    trim(lease: &Lease, retained: TrimBounds) -> () = Call::Other;
    count_segments(dataset: &DatasetName, kind: SegmentKind, range: RangeInclusive<Version>) -> u64 = Call::Other;
    put_held(lease: &Lease, index: u32, segment: &Segment) -> () = Call::Other;
    delete_held(lease: &Lease) -> () = Call::Other;
    write_mirror(mirror: &Mirror, content: &LoadedVersion) -> () = Call::Other;
    put_catalog_entry(dataset: &DatasetName, check: &CatalogEntry) -> () = Call::Other;
    notify(notice: &Notice) -> usize = Call::Notify;
}

forward! {
    NodeRegistry []
    put_report(report: &Report) -> () = Call::Other;
    delete_report(node: &str) -> () = Call::Other;
    reports() -> Vec<ReceivedReport> = Call::Other;
    uptime() -> Duration = Call::Other;
}

forward! {
    StateStore []
    entries(ledger: &DatasetName, part: &str) -> Entries = Call::Other;
    write_entries(ledger: &DatasetName, part: &str, lease: Option<&Lease>, edits: &[EntryUpdate]) -> () = Call::Other;
}
