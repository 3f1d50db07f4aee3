//! The store in Redis: its keys and its scripts. [`client`] keeps the connection.

mod adaptive_timeout;
mod client;
mod connect;
mod mirror;
mod url;

use std::{ops::RangeInclusive, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, future::ready, stream::BoxStream};
use redis::{InfoDict, Script, ToRedisArgs, Value, cmd};

pub use self::{
    client::RedisClient,
    url::{InvalidUrl, RedisUrl},
};
use super::{
    Catalog, Entries, EntryUpdate, Lease, LeaseStore, NodeRegistry, Notice, ReceivedReport,
    StateStore, TrimBounds, VersionSource, VersionStore,
};
use crate::{
    DatasetName, Error, LoadedVersion, Namespace, Result, Version,
    format::{CatalogEntry, Document, Manifest, Mirror, Report, Segment, SegmentKind},
};

const LEASE_MILLIS: u64 = Lease::TTL.as_millis() as u64;

/// A namespace in Redis.
#[derive(Debug)]
pub struct RedisStore {
    link: RedisClient,
    namespace: Namespace,
    channel: String,
    dataset_script: Script,
    hash_script: Script,
    state_script: Script,
}

impl RedisStore {
    /// Prepares to use Redis. It connects when first needed, and again whenever it must.
    pub fn new(url: RedisUrl, namespace: Namespace) -> Self {
        Self {
            // Pub/sub ignores the database number, so the channel names it.
            channel: format!("{namespace}:notices:{}", url.database()),
            link: RedisClient::new(url),
            namespace,
            dataset_script: Script::new(include_str!("dataset.lua")),
            hash_script: Script::new(include_str!("hash.lua")),
            state_script: Script::new(include_str!("state.lua")),
        }
    }

    /// The braces are a hash tag: they keep a dataset's keys in one Cluster slot.
    fn key(&self, dataset: &DatasetName, part: &str) -> String {
        format!("{}:{{{dataset}}}:{part}", self.namespace)
    }

    fn segments_key(&self, dataset: &DatasetName, kind: SegmentKind) -> String {
        self.key(dataset, if kind == SegmentKind::Snapshot { "snapshots" } else { "deltas" })
    }

    fn hash_key(&self, hash: &str) -> String {
        format!("{}:{hash}", self.namespace)
    }

    /// Runs one operation of `dataset.lua`.
    async fn write(
        &self,
        operation: &str,
        lease: &Lease,
        args: impl ToRedisArgs + Send,
    ) -> Result<()> {
        let mut call = self.dataset_script.prepare_invoke();
        for part in ["lease", "versions", "snapshots", "deltas", "held"] {
            call.key(self.key(&lease.dataset, part));
        }
        call.arg(operation).arg(&lease.token).arg(args);
        match self.link.invoke::<String>(&call).await?.as_str() {
            "done" => Ok(()),
            "incomplete" => Err(super::segments_vanished()),
            _ => Err(Error::Fenced),
        }
    }

    async fn set_field(&self, hash: &str, field: &str, document: String) -> Result<()> {
        self.link.invoke(self.hash_script.key(self.hash_key(hash)).arg(field).arg(document)).await
    }

    /// The fields of a hash in order, each with its age. Those that cannot be read are left out.
    async fn fields<T: Document>(&self, hash: &str) -> Result<Vec<(String, Duration, T)>> {
        let (now, mut fields): (u64, Vec<(Bytes, Bytes)>) =
            self.link.invoke(&self.hash_script.key(self.hash_key(hash))).await?;
        fields.sort();
        let read = |(field, value): (Bytes, Bytes)| {
            let (written, document) = str::from_utf8(&value).ok()?.split_once(' ')?;
            let age = Duration::from_millis(now.saturating_sub(written.parse().ok()?));
            Some((
                str::from_utf8(&field).ok()?.to_owned(),
                age,
                T::decode(document.as_bytes()).ok()?,
            ))
        };
        Ok(fields.into_iter().filter_map(read).collect())
    }
}

/// Whether a write went through, where losing the lease is an answer and no error.
fn accepted(result: Result<()>) -> Result<bool> {
    match result {
        Err(Error::Fenced) => Ok(false),
        other => other.map(|()| true),
    }
}

#[async_trait]
impl VersionSource for RedisStore {
    fn namespace(&self) -> Namespace {
        self.namespace.clone()
    }

    async fn catalog(&self) -> Result<Catalog> {
        let fields = self.fields("datasets").await?.into_iter();
        Ok(fields.filter_map(|(name, _, check)| Some((name.parse().ok()?, check))).collect())
    }

    async fn manifests(
        &self,
        dataset: &DatasetName,
        since: Version,
    ) -> Result<Vec<(Version, Bytes)>> {
        let mut range = cmd("ZRANGEBYSCORE");
        range.arg(self.key(dataset, "versions")).arg((since.0, "+inf", "WITHSCORES"));
        let scored: Vec<(Bytes, f64)> = self.link.query(&range).await?;
        Ok(scored.into_iter().map(|(bytes, score)| (Version(score as u64), bytes)).collect())
    }

    async fn segment(
        &self,
        dataset: &DatasetName,
        kind: SegmentKind,
        version: Version,
        position: u32,
    ) -> Result<Option<Bytes>> {
        let mut range = cmd("ZRANGEBYSCORE");
        range
            .arg(self.segments_key(dataset, kind))
            .arg((version.0, version.0, "LIMIT", position, 1));
        let _in_flight = self.link.patience.transfer();
        Ok(self.link.query::<Vec<Bytes>>(&range).await?.pop())
    }

    async fn held_segment(&self, dataset: &DatasetName, index: u32) -> Result<Option<Bytes>> {
        let _in_flight = self.link.patience.transfer();
        self.link.query(cmd("HGET").arg(self.key(dataset, "held")).arg(index)).await
    }

    async fn subscribe(&self) -> Result<BoxStream<'static, Notice>> {
        let read = |message: String| match message.split_once(' ') {
            Some(("published", dataset)) => dataset.parse().ok().map(Notice::Published),
            _ => (message == "roll-call").then_some(Notice::ReportRequest),
        };
        let messages = self.link.subscribe(&self.channel).await?;
        Ok(messages.filter_map(move |message| ready(read(message))).boxed())
    }
}

#[async_trait]
impl LeaseStore for RedisStore {
    async fn acquire(&self, lease: &Lease) -> Result<bool> {
        accepted(self.write("acquire", lease, LEASE_MILLIS).await)
    }

    async fn force_acquire(&self, lease: &Lease) -> Result<()> {
        self.write("seize", lease, LEASE_MILLIS).await
    }

    async fn renew(&self, lease: &Lease) -> Result<()> {
        self.write("renew", lease, LEASE_MILLIS).await
    }

    async fn release(&self, lease: &Lease) -> Result<()> {
        accepted(self.write("release", lease, None::<&str>).await).map(drop)
    }
}

#[async_trait]
impl VersionStore for RedisStore {
    async fn put_segment(&self, lease: &Lease, segment: &Segment) -> Result<()> {
        let _in_flight = self.link.patience.transfer();
        self.write("put", lease, (segment.kind().name(), segment.version().0, &segment.bytes()[..]))
            .await
    }

    async fn commit(
        &self,
        lease: &Lease,
        head: Option<Version>,
        manifest: &Manifest,
    ) -> Result<()> {
        let parent = head.map_or("-1".into(), |head| head.to_string());
        let counts = [SegmentKind::Snapshot, SegmentKind::Delta]
            .map(|kind| manifest.segment_stats(kind).segments);
        self.write("commit", lease, (parent, manifest.version.0, manifest.encode(), &counts)).await
    }

    async fn trim(&self, lease: &Lease, retained: TrimBounds) -> Result<()> {
        let bounds = (retained.oldest.0, retained.newest_snapshot.0, retained.newest_delta.0);
        self.write("trim", lease, bounds).await
    }

    async fn count_segments(
        &self,
        dataset: &DatasetName,
        kind: SegmentKind,
        range: RangeInclusive<Version>,
    ) -> Result<u64> {
        let key = self.segments_key(dataset, kind);
        self.link.query(cmd("ZCOUNT").arg(key).arg(range.start().0).arg(range.end().0)).await
    }

    async fn put_held(&self, lease: &Lease, index: u32, segment: &Segment) -> Result<()> {
        let _in_flight = self.link.patience.transfer();
        self.write("put-held", lease, (index, &segment.bytes()[..])).await
    }

    async fn delete_held(&self, lease: &Lease) -> Result<()> {
        self.write("drop-held", lease, None::<&str>).await
    }

    async fn write_mirror(&self, mirror: &Mirror, content: &LoadedVersion) -> Result<()> {
        let _in_flight = self.link.patience.transfer();
        mirror::write(&self.link, mirror, content).await
    }

    async fn put_catalog_entry(&self, dataset: &DatasetName, check: &CatalogEntry) -> Result<()> {
        self.set_field("datasets", dataset.as_str(), check.encode()).await
    }

    async fn notify(&self, notice: &Notice) -> Result<usize> {
        let message = match notice {
            Notice::Published(dataset) => format!("published {dataset}"),
            Notice::ReportRequest => "roll-call".into(),
        };
        self.link.query(cmd("PUBLISH").arg(&self.channel).arg(message)).await
    }
}

#[async_trait]
impl NodeRegistry for RedisStore {
    async fn put_report(&self, report: &Report) -> Result<()> {
        self.set_field("nodes", &report.name, report.encode()).await
    }

    async fn delete_report(&self, node: &str) -> Result<()> {
        self.link.query(cmd("HDEL").arg(self.hash_key("nodes")).arg(node)).await
    }

    async fn reports(&self) -> Result<Vec<ReceivedReport>> {
        let fields = self.fields("nodes").await?.into_iter();
        Ok(fields.map(|(_, age, report)| ReceivedReport { age, report }).collect())
    }

    async fn uptime(&self) -> Result<Duration> {
        // A Cluster answers for each of its masters.
        let servers = match self.link.query(cmd("INFO").arg("server")).await? {
            Value::Map(servers) => servers.into_iter().map(|(_, info)| info).collect(),
            info => vec![info],
        };
        let seconds =
            |info| redis::from_redis_value::<InfoDict>(info).ok()?.get("uptime_in_seconds");
        let youngest: Option<u64> = servers.into_iter().filter_map(seconds).min();
        // Redis subtracts whole seconds, so it may count up to one too many.
        Ok(youngest.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.saturating_sub(1))))
    }
}

#[async_trait]
impl StateStore for RedisStore {
    async fn entries(&self, ledger: &DatasetName, part: &str) -> Result<Entries> {
        self.link.query(cmd("HGETALL").arg(self.key(ledger, part))).await
    }

    async fn write_entries(
        &self,
        ledger: &DatasetName,
        part: &str,
        lease: Option<&Lease>,
        edits: &[EntryUpdate],
    ) -> Result<()> {
        let mut call = self.state_script.prepare_invoke();
        call.key(self.key(ledger, "lease")).key(self.key(ledger, part));
        call.arg(lease.map_or("", |lease| &lease.token));
        for (name, value) in edits {
            call.arg(name).arg(value.as_deref().unwrap_or(""));
        }
        self.link.invoke::<bool>(&call).await?.then_some(()).ok_or(Error::Fenced)
    }
}
