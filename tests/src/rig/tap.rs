use std::{fmt::Debug, ops::RangeInclusive, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use snapsync_common::{
    Content, DatasetName, Namespace, Result, Version,
    format::{Check, Kind, Manifest, Mirror, Report, Segment},
    store::{Catalog, Edit, Entries, Heard, Lease, Notice, Retained, Store},
};

/// What a tap is told of a call.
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
pub trait Tap: Debug + Send + Sync {
    /// Runs `call`, or does not.
    fn around<T: Send>(
        &self,
        kind: Call<'_>,
        call: impl Future<Output = Result<T>> + Send,
    ) -> impl Future<Output = Result<T>> + Send;
}

/// A store whose every call goes through a tap.
#[derive(Debug)]
pub struct Tapped<T> {
    /// The real store.
    pub store: Arc<dyn Store>,
    /// The tap.
    pub tap: T,
}

macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ty),*) -> $output:ty = $kind:expr;)*) => {
        #[async_trait]
        impl<T: Tap> Store for Tapped<T> {
            fn namespace(&self) -> Namespace {
                self.store.namespace()
            }

            $(async fn $name(&self, $($arg: $type),*) -> Result<$output> {
                self.tap.around($kind, self.store.$name($($arg),*)).await
            })*
        }
    };
}

forward! {
    uptime() -> Duration = Call::Other;
    manifests(dataset: &DatasetName, since: Version) -> Vec<(Version, Bytes)> = Call::Other;
    segment(dataset: &DatasetName, kind: Kind, version: Version, at: u32) -> Option<Bytes> = Call::Other;
    count(dataset: &DatasetName, kind: Kind, range: RangeInclusive<Version>) -> u64 = Call::Other;
    acquire(lease: &Lease) -> bool = Call::Acquire;
    seize(lease: &Lease) -> () = Call::Other;
    held(dataset: &DatasetName, index: u32) -> Option<Bytes> = Call::Other;
    put_held(lease: &Lease, index: u32, segment: &Segment) -> () = Call::Other;
    drop_held(lease: &Lease) -> () = Call::Other;
    mirror(mirror: &Mirror, content: &Content) -> () = Call::Other;
    renew(lease: &Lease) -> () = Call::Other;
    release(lease: &Lease) -> () = Call::Other;
    put(lease: &Lease, segment: &Segment) -> () = Call::Other;
    commit(lease: &Lease, head: Option<Version>, manifest: &Manifest) -> () = Call::Commit(manifest);
    trim(lease: &Lease, retained: Retained) -> () = Call::Other;
    entries(ledger: &DatasetName, part: &str) -> Entries = Call::Other;
    edit(ledger: &DatasetName, part: &str, lease: Option<&Lease>, edits: &[Edit]) -> () = Call::Other;
    catalog() -> Catalog = Call::Other;
    record_check(dataset: &DatasetName, check: &Check) -> () = Call::Other;
    notify(notice: &Notice) -> usize = Call::Notify;
    subscribe() -> BoxStream<'static, Notice> = Call::Subscribe;
    report(report: &Report) -> () = Call::Other;
    withdraw(node: &str) -> () = Call::Other;
    reports() -> Vec<Heard> = Call::Other;
}
