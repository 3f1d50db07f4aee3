//! A store in this process's memory that behaves like the one in Redis.
//!
//! `faults` makes it fail in the ways that Redis can, for tests.

#[cfg(feature = "testing")]
pub(super) mod faults;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{sync::broadcast, time::Instant};

use super::{
    Catalog, Entries, EntryUpdate, Lease, LeaseStore, NodeRegistry, Notice, ReceivedReport,
    StateStore, TrimBounds, VersionSource, VersionStore,
};
use crate::{
    Clock, DatasetName, Error, LoadedVersion, Namespace, Result, Timestamp, Version,
    format::{CatalogEntry, Document, Manifest, Mirror, Report, Segment, SegmentKind},
};

/// How many notices a subscriber may fall behind before its subscription ends.
const NOTICE_CAPACITY: usize = 1024;

/// A store in this process's memory, for a collector and a node that run together.
#[derive(Debug)]
pub struct EmbeddedStore {
    state: Mutex<State>,
    server: Mutex<Server>,
    /// The store's own clock. It has one only in a simulation of several machines.
    clock: Option<Clock>,
    counts_subscribers: bool,
}

/// The part of the store that corresponds to the Redis process, and not to its data.
#[derive(Debug)]
struct Server {
    started: Instant,
    notices: broadcast::Sender<Notice>,
}

impl Server {
    fn started_at(started: Instant) -> Self {
        Self { started, notices: broadcast::Sender::new(NOTICE_CAPACITY) }
    }
}

/// The part of the store that corresponds to the keys in Redis.
#[derive(Clone, Debug, Default)]
struct State {
    datasets: BTreeMap<DatasetName, Dataset>,
    catalog: Catalog,
    reports: BTreeMap<String, StoredReport>,
}

#[derive(Clone, Debug)]
struct StoredReport {
    received: Instant,
    report: Report,
}

/// Everything that is stored under one dataset's name, or under one reserved name.
#[derive(Clone, Debug, Default)]
struct Dataset {
    manifests: BTreeMap<Version, Bytes>,
    /// The segments of one kind and version are sorted by their bytes, as in a ZSET.
    segments: BTreeMap<(SegmentKind, Version), BTreeSet<Bytes>>,
    held: BTreeMap<u32, Bytes>,
    state_tables: BTreeMap<String, Entries>,
    lease: Option<GrantedLease>,
}

#[derive(Clone, Debug)]
struct GrantedLease {
    token: String,
    expires: Instant,
}

impl Dataset {
    /// Returns the token of the lease, unless it has expired.
    fn lease_holder(&self) -> Option<&str> {
        let lease = self.lease.as_ref()?;
        (Instant::now() < lease.expires).then_some(&lease.token)
    }

    fn is_leased_to(&self, lease: &Lease) -> bool {
        self.lease_holder() == Some(&lease.token)
    }

    fn grant(&mut self, lease: &Lease) {
        let expires = Instant::now() + Lease::TTL;
        self.lease = Some(GrantedLease { token: lease.token.clone(), expires });
    }

    fn count_segments(&self, kind: SegmentKind, range: RangeInclusive<Version>) -> u64 {
        self.segments
            .iter()
            .filter(|((stored_kind, version), _)| *stored_kind == kind && range.contains(version))
            .map(|(_, segments)| segments.len() as u64)
            .sum()
    }
}

impl Default for EmbeddedStore {
    fn default() -> Self {
        // A publisher gives nodes time to reconnect to a store that has just started. No node can
        // have used this store before, so it claims to have been running for a while.
        let started = Instant::now().checked_sub(Lease::TTL).unwrap_or_else(Instant::now);
        Self {
            state: Mutex::default(),
            server: Mutex::new(Server::started_at(started)),
            clock: None,
            counts_subscribers: true,
        }
    }
}

impl EmbeddedStore {
    /// Calls `read` on a dataset. Returns the default value if there is no such dataset.
    fn read<T: Default>(
        &self,
        dataset: &DatasetName,
        read: impl FnOnce(&Dataset) -> T,
    ) -> Result<T> {
        Ok(self.state.lock().datasets.get(dataset).map(read).unwrap_or_default())
    }

    /// Calls `write` on the dataset of `lease`, unless the lease has been lost.
    fn write(&self, lease: &Lease, write: impl FnOnce(&mut Dataset) -> Result<()>) -> Result<()> {
        match self.state.lock().datasets.get_mut(&lease.dataset) {
            Some(dataset) if dataset.is_leased_to(lease) => write(dataset),
            _ => Err(Error::Fenced),
        }
    }
}

#[async_trait]
impl VersionSource for EmbeddedStore {
    fn namespace(&self) -> Namespace {
        Namespace::default()
    }

    async fn time(&self) -> Result<Option<Timestamp>> {
        Ok(self.clock.as_ref().map(Clock::now))
    }

    async fn catalog(&self) -> Result<Catalog> {
        Ok(self.state.lock().catalog.clone())
    }

    async fn manifests(
        &self,
        dataset: &DatasetName,
        since: Version,
    ) -> Result<Vec<(Version, Bytes)>> {
        self.read(dataset, |dataset| {
            let manifests = dataset.manifests.range(since..);
            manifests.map(|(version, bytes)| (*version, bytes.clone())).collect()
        })
    }

    async fn segment(
        &self,
        dataset: &DatasetName,
        kind: SegmentKind,
        version: Version,
        position: u32,
    ) -> Result<Option<Bytes>> {
        self.read(dataset, |dataset| {
            let segments = dataset.segments.get(&(kind, version))?;
            segments.iter().nth(position as usize).cloned()
        })
    }

    async fn held_segment(&self, dataset: &DatasetName, index: u32) -> Result<Option<Bytes>> {
        self.read(dataset, |dataset| dataset.held.get(&index).cloned())
    }

    async fn subscribe(&self) -> Result<BoxStream<'static, Notice>> {
        let receiver = self.server.lock().notices.subscribe();
        let notices = stream::unfold(receiver, async |mut receiver| {
            let notice = receiver.recv().await.ok()?;
            Some((notice, receiver))
        });
        Ok(notices.boxed())
    }
}

#[async_trait]
impl LeaseStore for EmbeddedStore {
    async fn acquire(&self, lease: &Lease) -> Result<bool> {
        let mut state = self.state.lock();
        let dataset = state.datasets.entry(lease.dataset.clone()).or_default();
        let is_available = dataset.lease_holder().is_none_or(|token| token == lease.token);
        if is_available {
            dataset.grant(lease);
        }
        Ok(is_available)
    }

    async fn force_acquire(&self, lease: &Lease) -> Result<()> {
        self.state.lock().datasets.entry(lease.dataset.clone()).or_default().grant(lease);
        Ok(())
    }

    async fn renew(&self, lease: &Lease) -> Result<()> {
        self.write(lease, |dataset| {
            dataset.grant(lease);
            Ok(())
        })
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        // This fails only if the lease is already lost, and then there is nothing to release.
        let _ = self.write(lease, |dataset| {
            dataset.lease = None;
            Ok(())
        });
        Ok(())
    }
}

#[async_trait]
impl VersionStore for EmbeddedStore {
    async fn put_segment(&self, lease: &Lease, segment: &Segment) -> Result<()> {
        self.write(lease, |dataset| {
            let segments = dataset.segments.entry((segment.kind(), segment.version())).or_default();
            segments.insert(segment.bytes().clone());
            Ok(())
        })
    }

    async fn commit(
        &self,
        lease: &Lease,
        head: Option<Version>,
        manifest: &Manifest,
    ) -> Result<()> {
        self.write(lease, |dataset| {
            let version = manifest.version;
            let current = dataset.manifests.last_key_value().map(|(version, _)| *version);
            if current != head && current != Some(version) {
                return Err(Error::Fenced);
            }
            let has_all_segments = |kind| {
                dataset.count_segments(kind, version..=version)
                    == u64::from(manifest.segment_stats(kind).segments)
            };
            if !has_all_segments(SegmentKind::Snapshot) || !has_all_segments(SegmentKind::Delta) {
                return Err(super::missing_segments_error());
            }
            dataset.manifests.insert(version, manifest.encode().into());
            Ok(())
        })
    }

    async fn trim(&self, lease: &Lease, bounds: TrimBounds) -> Result<()> {
        self.write(lease, |dataset| {
            dataset.manifests.retain(|version, _| *version >= bounds.oldest);
            dataset.segments.retain(|(kind, version), _| {
                let newest = match kind {
                    SegmentKind::Snapshot => bounds.newest_snapshot,
                    SegmentKind::Staged => return Some(*version) == bounds.staged,
                    _ => bounds.newest_delta,
                };
                (bounds.oldest..=newest).contains(version)
            });
            Ok(())
        })
    }

    async fn manifests_by_rank(
        &self,
        dataset: &DatasetName,
        ranks: RangeInclusive<i64>,
    ) -> Result<Vec<(Version, Bytes)>> {
        self.read(dataset, |dataset| {
            let count = dataset.manifests.len() as i64;
            let from_oldest = |rank: i64| if rank < 0 { count + rank } else { rank };
            let wanted = from_oldest(*ranks.start())..=from_oldest(*ranks.end());
            let in_range = (0..).zip(&dataset.manifests).filter(|(rank, _)| wanted.contains(rank));
            in_range.map(|(_, (version, bytes))| (*version, bytes.clone())).collect()
        })
    }

    async fn count_segments(
        &self,
        dataset: &DatasetName,
        kind: SegmentKind,
        range: RangeInclusive<Version>,
    ) -> Result<u64> {
        self.read(dataset, |dataset| dataset.count_segments(kind, range))
    }

    async fn put_held(&self, lease: &Lease, index: u32, segment: &Segment) -> Result<()> {
        self.write(lease, |dataset| {
            dataset.held.insert(index, segment.bytes().clone());
            Ok(())
        })
    }

    async fn delete_held(&self, lease: &Lease) -> Result<()> {
        self.write(lease, |dataset| {
            dataset.held.clear();
            Ok(())
        })
    }

    /// Does nothing, because no other client could read a mirror in this store.
    async fn write_mirror(&self, _: &Mirror, _: &LoadedVersion) -> Result<()> {
        Ok(())
    }

    async fn put_catalog_entry(&self, dataset: &DatasetName, entry: &CatalogEntry) -> Result<()> {
        self.state.lock().catalog.insert(dataset.clone(), entry.clone());
        Ok(())
    }

    async fn notify(&self, notice: &Notice) -> Result<Option<usize>> {
        let subscribers = self.server.lock().notices.send(notice.clone()).unwrap_or(0);
        Ok(self.counts_subscribers.then_some(subscribers))
    }
}

#[async_trait]
impl NodeRegistry for EmbeddedStore {
    async fn put_report(&self, report: &Report) -> Result<()> {
        let mut state = self.state.lock();
        let stored = StoredReport { received: Instant::now(), report: report.clone() };
        state.reports.insert(report.key(), stored);
        Ok(())
    }

    async fn delete_report(&self, key: &str) -> Result<()> {
        self.state.lock().reports.remove(key);
        Ok(())
    }

    async fn reports(&self) -> Result<Vec<ReceivedReport>> {
        let with_age = |stored: &StoredReport| ReceivedReport {
            age: stored.received.elapsed(),
            report: stored.report.clone(),
        };
        Ok(ReceivedReport::flatten(self.state.lock().reports.values().map(with_age)))
    }

    async fn uptime(&self) -> Result<Duration> {
        Ok(self.server.lock().started.elapsed())
    }
}

#[async_trait]
impl StateStore for EmbeddedStore {
    async fn entries(&self, owner: &DatasetName, table: &str) -> Result<Entries> {
        self.read(owner, |dataset| dataset.state_tables.get(table).cloned().unwrap_or_default())
    }

    async fn write_entries(
        &self,
        owner: &DatasetName,
        table: &str,
        lease: Option<&Lease>,
        updates: &[EntryUpdate],
    ) -> Result<()> {
        let mut state = self.state.lock();
        let dataset = state.datasets.entry(owner.clone()).or_default();
        if lease.is_some_and(|lease| !dataset.is_leased_to(lease)) {
            return Err(Error::Fenced);
        }
        let entries = dataset.state_tables.entry(table.into()).or_default();
        for (name, value) in updates {
            match value {
                Some(value) => entries.insert(name.clone(), value.clone()),
                None => entries.remove(name),
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::store::{EmbeddedStore, contract};

    #[tokio::test(start_paused = true)]
    async fn passes_the_contract_suite() {
        contract::run(&EmbeddedStore::default()).await;
    }
}
