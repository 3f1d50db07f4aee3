//! A target that keeps a Redis hash with a field for each row.
//!
//! A second key, the marker, counts the writes. If that count goes down, Redis has lost writes.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use redis::cmd;
use snapsync_common::store::{RedisClient, RedisUrl};

use super::{
    KeyError, Mutation, ScanContent, StartMode, Target, TargetCapabilities, TargetRow, WriteBatch,
};
use crate::{Error, error::Result, model::Key, state::Checkpoint};

const WRITE_SCRIPT: &str = include_str!("mirror.lua");
const WRITE_SCRIPT_KEY_COUNT: usize = 2;
/// The write count before Redis has returned any. It is lower than every real count.
const UNKNOWN_WRITE_COUNT: i64 = -1;
/// The COUNT of each HSCAN. It is small, because Redis serves no other client during the call.
const SCAN_PAGE_FIELDS: usize = 250;

/// The reply to HSCAN: the next cursor, and pairs of a field and its value.
type ScanReply = (u64, Vec<(Vec<u8>, Vec<u8>)>);

pub(super) struct MirrorTarget {
    client: RedisClient,
    hash_key: String,
    marker_key: String,
    /// The highest write count that Redis has returned.
    write_count: AtomicI64,
}

impl MirrorTarget {
    pub(super) fn new(url: RedisUrl, hash_key: String) -> Self {
        // In a Redis cluster, both keys must be in the same slot. The text in a key's first pair of
        // braces decides its slot, so the marker either repeats that pair or adds one.
        let marker_key = if hash_key.contains('}') {
            format!("{hash_key}:snapsync")
        } else {
            format!("{{{hash_key}}}:snapsync")
        };
        Self {
            client: RedisClient::new(url),
            hash_key,
            marker_key,
            write_count: AtomicI64::new(UNKNOWN_WRITE_COUNT),
        }
    }

    /// Applies `mutations` to the hash. Fails with `Diverged` if Redis has lost earlier writes.
    async fn write_fields(&self, mutations: &[Mutation<'_>]) -> Result<()> {
        let count_before = self.write_count.load(SeqCst);
        let mut eval = cmd("EVAL");
        eval.arg(WRITE_SCRIPT)
            .arg(WRITE_SCRIPT_KEY_COUNT)
            .arg(&self.hash_key)
            .arg(&self.marker_key);
        for mutation in mutations {
            eval.arg(&**mutation.key).arg(mutation.json.as_deref().unwrap_or(""));
        }
        let count_after: i64 = self.client.query(&eval).await?;
        if count_after <= count_before {
            self.write_count.store(count_after, SeqCst);
            let cause = format!("Redis has lost writes to the hash {:?}", self.hash_key);
            return Err(Error::Diverged(cause));
        }
        self.write_count.fetch_max(count_after, SeqCst);
        Ok(())
    }
}

#[async_trait]
impl Target for MirrorTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        static CAPABILITIES: TargetCapabilities = TargetCapabilities::KEY_VALUE;
        &CAPABILITIES
    }

    async fn open(&self, saved: Option<Checkpoint>) -> Result<StartMode> {
        let state_token = saved.as_ref().and_then(|saved| saved.state_token.as_ref());
        let saved_count = state_token.and_then(|token| token.parse().ok());
        self.write_count.store(saved_count.unwrap_or(UNKNOWN_WRITE_COUNT), SeqCst);
        Ok(saved.into())
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        self.write_fields(&batch.mutations).await?;
        Ok(Vec::new())
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let fields: Vec<&str> = keys.iter().map(|key| &**key).collect();
        let values: Vec<Option<Vec<u8>>> =
            self.client.query(cmd("HMGET").arg(&self.hash_key).arg(fields)).await?;
        let mut rows = Vec::new();
        for (key, value) in keys.iter().zip(values) {
            if let Some(json) = value {
                rows.push(TargetRow::new(key.clone(), String::from_utf8_lossy(&json)));
            }
        }
        Ok(rows)
    }

    fn scan(&self, _: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        // The cursor is `None` after the last page.
        let read_page = move |cursor: Option<u64>| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let mut hscan = cmd("HSCAN");
            hscan.arg(&self.hash_key).arg(cursor).arg("COUNT").arg(SCAN_PAGE_FIELDS);
            let (next_cursor, fields): ScanReply = self.client.query(&hscan).await?;
            let rows = fields.iter().map(|(key, json)| {
                TargetRow::new(String::from_utf8_lossy(key), String::from_utf8_lossy(json))
            });
            let next_cursor = if next_cursor == 0 { None } else { Some(next_cursor) };
            Ok(Some((rows.collect(), next_cursor)))
        };
        stream::try_unfold(Some(0), read_page).boxed()
    }

    async fn check(&self) -> Result<()> {
        Ok(self.client.query(cmd("HLEN").arg(&self.hash_key)).await?)
    }

    /// Writes an empty batch, so that a loss of data is noticed even while no row changes.
    async fn heartbeat(&self, _: bool) -> Result<()> {
        self.write_fields(&[]).await
    }

    fn state_token(&self) -> Option<String> {
        Some(self.write_count.load(SeqCst).to_string())
    }
}
