//! A target that keeps a Redis hash with a field for each row.
//!
//! A second key is the marker. One script checks it and writes the hash, so no write comes between.

use std::fmt;

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use redis::{ToRedisArgs, cmd};
use snapsync_common::store::{RedisClient, RedisUrl};

use super::{
    KeyError, LeaseDeadline, ScanContent, Target, TargetCapabilities, TargetRow, WriteBatch,
    ownership::{ClaimResult, Marker, MarkerState, Ownership, format_counts, restore_counts},
};
use crate::{Error, error::Result, model::Key};

const SCRIPT: &str = include_str!("mirror.lua");
const SCRIPT_KEY_COUNT: usize = 2;
/// The COUNT of each HSCAN. It is small, because Redis serves no other client during the call.
const SCAN_PAGE_FIELDS: usize = 250;

/// The reply to HSCAN: the next cursor, and pairs of a field and its value.
type ScanReply = (u64, Vec<(Vec<u8>, Vec<u8>)>);

pub(super) struct MirrorTarget {
    client: RedisClient,
    hash_key: String,
    marker_key: String,
    ownership: Ownership,
}

impl MirrorTarget {
    pub(super) fn new(url: RedisUrl, hash_key: String, ownership: Ownership) -> Self {
        // In a Redis cluster, both keys must be in the same slot. The text in a key's first pair of
        // braces decides its slot, so the marker either repeats that pair or adds one.
        let preferred_name = if hash_key.contains('}') {
            format!("{hash_key}:snapsync")
        } else {
            format!("{{{hash_key}}}:snapsync")
        };
        let marker_key = url.key_beside(&hash_key, preferred_name);
        Self { client: RedisClient::new(url), hash_key, marker_key, ownership }
    }

    /// Runs an operation of the script. Returns the marker afterwards, or `None` if it has refused.
    async fn run_script(&self, args: impl ToRedisArgs) -> Result<Option<MarkerState>> {
        let mut eval = cmd("EVAL");
        eval.arg((SCRIPT, SCRIPT_KEY_COUNT, &self.hash_key, &self.marker_key)).arg(args);
        let (status, claim, writes): (String, String, u64) = self.client.query(&eval).await?;
        match status.as_str() {
            "refused" => Ok(None),
            "foreign marker" => Err(Error::Setup(format!(
                "the key {} shows that {self} is a dataset's `mirror`: \
                 to hand it over, remove that setting and {}",
                self.marker_key,
                self.how_to_release()
            ))),
            "no hash" => Err(Error::Setup(format!(
                "the key {} is no hash: choose another `hash`, or delete that key",
                self.hash_key
            ))),
            _ => Ok(Some(MarkerState { claim: (!claim.is_empty()).then_some(claim), writes })),
        }
    }
}

#[async_trait]
impl Marker for MirrorTarget {
    async fn read(&self) -> Result<MarkerState> {
        Ok(self.run_script("read").await?.unwrap_or_default())
    }

    async fn replace_claim(&self, old: Option<&str>, new: &str) -> Result<ClaimResult> {
        match self.run_script(("claim", old.unwrap_or(""), new)).await? {
            Some(_) => Ok(ClaimResult::Stored),
            None => Ok(ClaimResult::Outdated),
        }
    }

    fn how_to_release(&self) -> String {
        format!("run DEL {}", self.marker_key)
    }
}

impl fmt::Display for MirrorTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the hash {:?}", self.hash_key)
    }
}

#[async_trait]
impl Target for MirrorTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        static CAPABILITIES: TargetCapabilities = TargetCapabilities::KEY_VALUE;
        &CAPABILITIES
    }

    fn start_term(&self, lease: &LeaseDeadline) {
        self.ownership.start_term(lease);
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let claim = self.ownership.claim(self).await?.unwrap_or_default();
        let expected = self.ownership.writes.expected();
        let mut fields = Vec::with_capacity(batch.mutations.len());
        for mutation in &batch.mutations {
            fields.push((&**mutation.key, mutation.json.as_deref().unwrap_or("")));
        }
        let Some(marker) = self.run_script(("write", claim, expected, fields)).await? else {
            return Err(self.ownership.explain_refusal(self).await);
        };
        self.ownership.record_write(expected, marker.writes, self)?;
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
        self.ownership.check(self).await
    }

    async fn heartbeat(&self, _: bool) -> Result<()> {
        self.ownership.confirm(self).await
    }

    fn state_token(&self) -> Option<String> {
        format_counts([&self.ownership.writes])
    }

    fn restore_state(&self, token: &str) {
        restore_counts([&self.ownership.writes], token);
    }
}
