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
    DatasetName, Error, LoadedVersion, Namespace, Result, Version,
    format::{CatalogEntry, Document, Manifest, Mirror, Report, Segment, SegmentKind},
};

/// A store in this process's memory, for a collector and a node that run together.
#[derive(Debug)]
pub struct EmbeddedStore {
    state: Mutex<State>,
    /// When it started, and its channel for notices.
    server: Mutex<(Instant, broadcast::Sender<Notice>)>,
}

#[derive(Clone, Debug, Default)]
struct State {
    datasets: BTreeMap<DatasetName, Dataset>,
    catalog: Catalog,
    reports: BTreeMap<String, (Instant, Report)>,
}

#[derive(Clone, Debug, Default)]
struct Dataset {
    manifests: BTreeMap<Version, Bytes>,
    /// Sorted by their bytes within a run, as in a ZSET.
    segments: BTreeMap<(SegmentKind, Version), BTreeSet<Bytes>>,
    held: BTreeMap<u32, Bytes>,
    ledger: BTreeMap<String, Entries>,
    /// The holder's token, and when it expires.
    lease: Option<(String, Instant)>,
}

impl Dataset {
    fn holder(&self) -> Option<&str> {
        let lease = self.lease.as_ref().filter(|(_, expiry)| Instant::now() < *expiry);
        lease.map(|(token, _)| token.as_str())
    }

    fn extend(&mut self, lease: &Lease) {
        self.lease = Some((lease.token.clone(), Instant::now() + Lease::TTL));
    }

    fn count(&self, kind: SegmentKind, range: RangeInclusive<Version>) -> u64 {
        let runs =
            self.segments.iter().filter(|((k, version), _)| *k == kind && range.contains(version));
        runs.map(|(_, run)| run.len() as u64).sum()
    }
}

impl Default for EmbeddedStore {
    fn default() -> Self {
        // No node can have known a store that lives in one process, so it counts as long running.
        let started = Instant::now().checked_sub(Lease::TTL).unwrap_or_else(Instant::now);
        Self {
            state: Mutex::default(),
            server: Mutex::new((started, broadcast::Sender::new(1024))),
        }
    }
}

impl EmbeddedStore {
    fn read<T: Default>(
        &self,
        dataset: &DatasetName,
        read: impl FnOnce(&Dataset) -> T,
    ) -> Result<T> {
        Ok(self.state.lock().datasets.get(dataset).map(read).unwrap_or_default())
    }

    fn write(&self, lease: &Lease, write: impl FnOnce(&mut Dataset) -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        let dataset = state.datasets.get_mut(&lease.dataset);
        write(dataset.filter(|d| d.holder() == Some(&lease.token)).ok_or(Error::Fenced)?)
    }
}

#[async_trait]
impl VersionSource for EmbeddedStore {
    fn namespace(&self) -> Namespace {
        Namespace::default()
    }

    async fn catalog(&self) -> Result<Catalog> {
        Ok(self.state.lock().catalog.clone())
    }

    async fn manifests(
        &self,
        dataset: &DatasetName,
        since: Version,
    ) -> Result<Vec<(Version, Bytes)>> {
        self.read(dataset, |d| d.manifests.range(since..).map(|(v, m)| (*v, m.clone())).collect())
    }

    async fn segment(
        &self,
        dataset: &DatasetName,
        kind: SegmentKind,
        version: Version,
        position: u32,
    ) -> Result<Option<Bytes>> {
        self.read(dataset, |d| {
            d.segments.get(&(kind, version))?.iter().nth(position as usize).cloned()
        })
    }

    async fn held_segment(&self, dataset: &DatasetName, index: u32) -> Result<Option<Bytes>> {
        self.read(dataset, |dataset| dataset.held.get(&index).cloned())
    }

    async fn subscribe(&self) -> Result<BoxStream<'static, Notice>> {
        let next =
            async |mut notices: broadcast::Receiver<_>| Some((notices.recv().await.ok()?, notices));
        Ok(stream::unfold(self.server.lock().1.subscribe(), next).boxed())
    }
}

#[async_trait]
impl LeaseStore for EmbeddedStore {
    async fn acquire(&self, lease: &Lease) -> Result<bool> {
        let mut state = self.state.lock();
        let dataset = state.datasets.entry(lease.dataset.clone()).or_default();
        let free = dataset.holder().is_none_or(|token| token == lease.token);
        if free {
            dataset.extend(lease);
        }
        Ok(free)
    }

    async fn force_acquire(&self, lease: &Lease) -> Result<()> {
        self.state.lock().datasets.entry(lease.dataset.clone()).or_default().extend(lease);
        Ok(())
    }

    async fn renew(&self, lease: &Lease) -> Result<()> {
        self.write(lease, |dataset| {
            dataset.extend(lease);
            Ok(())
        })
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        let _lost_already = self.write(lease, |dataset| {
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
            let run = dataset.segments.entry((segment.kind(), segment.version())).or_default();
            run.insert(segment.bytes().clone());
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
            let whole = |kind| {
                dataset.count(kind, version..=version)
                    == u64::from(manifest.segment_stats(kind).segments)
            };
            if !whole(SegmentKind::Snapshot) || !whole(SegmentKind::Delta) {
                return Err(super::segments_vanished());
            }
            dataset.manifests.insert(version, manifest.encode().into());
            Ok(())
        })
    }

    async fn trim(&self, lease: &Lease, retained: TrimBounds) -> Result<()> {
        self.write(lease, |dataset| {
            dataset.manifests.retain(|version, _| *version >= retained.oldest);
            dataset.segments.retain(|(kind, version), _| {
                let newest = match kind {
                    SegmentKind::Snapshot => retained.newest_snapshot,
                    _ => retained.newest_delta,
                };
                (retained.oldest..=newest).contains(version)
            });
            Ok(())
        })
    }

    async fn count_segments(
        &self,
        dataset: &DatasetName,
        kind: SegmentKind,
        range: RangeInclusive<Version>,
    ) -> Result<u64> {
        self.read(dataset, |dataset| dataset.count(kind, range))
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

    /// No other client can reach this store, so there is no one to copy for.
    async fn write_mirror(&self, _: &Mirror, _: &LoadedVersion) -> Result<()> {
        Ok(())
    }

    async fn put_catalog_entry(&self, dataset: &DatasetName, check: &CatalogEntry) -> Result<()> {
        self.state.lock().catalog.insert(dataset.clone(), check.clone());
        Ok(())
    }

    async fn notify(&self, notice: &Notice) -> Result<usize> {
        Ok(self.server.lock().1.send(notice.clone()).unwrap_or(0))
    }
}

#[async_trait]
impl NodeRegistry for EmbeddedStore {
    async fn put_report(&self, report: &Report) -> Result<()> {
        self.state.lock().reports.insert(report.name.clone(), (Instant::now(), report.clone()));
        Ok(())
    }

    async fn delete_report(&self, node: &str) -> Result<()> {
        self.state.lock().reports.remove(node);
        Ok(())
    }

    async fn reports(&self) -> Result<Vec<ReceivedReport>> {
        let heard = |(sent, report): &(Instant, Report)| ReceivedReport {
            age: sent.elapsed(),
            report: report.clone(),
        };
        Ok(self.state.lock().reports.values().map(heard).collect())
    }

    async fn uptime(&self) -> Result<Duration> {
        Ok(self.server.lock().0.elapsed())
    }
}

#[async_trait]
impl StateStore for EmbeddedStore {
    async fn entries(&self, ledger: &DatasetName, part: &str) -> Result<Entries> {
        self.read(ledger, |dataset| dataset.ledger.get(part).cloned().unwrap_or_default())
    }

    async fn write_entries(
        &self,
        ledger: &DatasetName,
        part: &str,
        lease: Option<&Lease>,
        edits: &[EntryUpdate],
    ) -> Result<()> {
        let mut state = self.state.lock();
        let dataset = state.datasets.entry(ledger.clone()).or_default();
        if lease.is_some_and(|lease| dataset.holder() != Some(&lease.token)) {
            return Err(Error::Fenced);
        }
        let entries = dataset.ledger.entry(part.into()).or_default();
        for (name, value) in edits {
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
    #[tokio::test(start_paused = true)]
    async fn keeps_the_contract() {
        super::super::contract::run(&super::EmbeddedStore::default()).await;
    }
}
