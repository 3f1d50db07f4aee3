//! The marker of a mirror, which is a Redis hash. One script checks it and writes the rows, so no
//! other write comes between.

use std::{collections::BTreeMap, fmt};

use async_trait::async_trait;
use redis::{ToRedisArgs, cmd};
use snapsync_common::store::{RedisClient, RedisUrl};

use crate::{
    Error,
    config::MirrorLayout,
    error::Result,
    targets::ownership::{ClaimResult, Marker, MarkerState, Ownership},
};

const SCRIPT: &str = include_str!("mirror.lua");
/// The markers of rows that have keys of their own start with this, whatever the namespace.
pub(super) const KEYS_MARKER_PREFIX: &str = "snapsync:mirrors:";

pub(super) struct MirrorMarker {
    pub(super) client: RedisClient,
    pub(super) ownership: Ownership,
    key: String,
    /// The hash that has the rows, if there is one.
    hash: Option<String>,
    description: String,
}

impl MirrorMarker {
    pub(super) fn new(url: RedisUrl, layout: &MirrorLayout, ownership: Ownership) -> Self {
        let (key, hash, description) = match layout {
            MirrorLayout::Hash(hash) => {
                (marker_key_beside(&url, hash), Some(hash.clone()), format!("the hash {hash:?}"))
            }
            MirrorLayout::Keys { template, .. } => {
                let pattern = template.scan_pattern(None);
                (format!("{KEYS_MARKER_PREFIX}{pattern}"), None, format!("the pattern {pattern:?}"))
            }
        };
        Self { client: RedisClient::new(url), ownership, key, hash, description }
    }

    /// Writes rows if the route still owns the target, and counts the write. `row_keys` and `args`
    /// are those of the script's operation `write`.
    pub(super) async fn write(&self, row_keys: &[&str], args: impl ToRedisArgs) -> Result<()> {
        let claim = self.ownership.claim(self).await?.unwrap_or_default();
        let expected = self.ownership.writes.expected();
        match self.run_script("write", row_keys, (claim, expected, args)).await? {
            Some(marker) => self.ownership.record_write(expected, marker.writes, self),
            None => Err(self.ownership.explain_refusal(self).await),
        }
    }

    /// Runs an operation of the script. Returns what it tells of the marker, or `None` if it has
    /// refused.
    async fn run_script(
        &self,
        operation: &str,
        row_keys: &[&str],
        args: impl ToRedisArgs,
    ) -> Result<Option<MarkerState>> {
        let slot = self.ownership.slot();
        let layout = if self.hash.is_some() { "hash" } else { "keys" };
        let key_count = 1 + self.hash.iter().len() + row_keys.len();
        let mut eval = cmd("EVAL");
        eval.arg((SCRIPT, key_count, &self.key, &self.hash, row_keys));
        eval.arg((operation, &slot, layout)).arg(args);
        let (status, writes, fields): (String, u64, BTreeMap<String, String>) =
            self.client.query(&eval).await?;
        match status.as_str() {
            "refused" => Ok(None),
            "foreign marker" => Err(Error::Setup(format!(
                "the key {} shows that {self} is a dataset's `mirror`: \
                 to hand it over, remove that setting and {}",
                self.key,
                self.how_to_release("")
            ))),
            "no hash" => Err(Error::Setup(format!(
                "the key {} is no hash: choose another `hash`, or delete that key",
                self.hash.as_deref().unwrap_or_default()
            ))),
            _ => {
                let to_claim =
                    |(field, json): (String, _)| Some((field.strip_prefix("claim")?.into(), json));
                let mut other_claims: BTreeMap<String, _> =
                    fields.into_iter().filter_map(to_claim).collect();
                Ok(Some(MarkerState { claim: other_claims.remove(&slot), writes, other_claims }))
            }
        }
    }
}

/// Returns the key of the marker for the hash `hash`.
///
/// In a Redis cluster, both keys must be in the same slot. The text in a key's first pair of braces
/// decides its slot, so the marker either repeats that pair or adds one.
fn marker_key_beside(url: &RedisUrl, hash: &str) -> String {
    let preferred_name = if hash.contains('}') {
        format!("{hash}:snapsync")
    } else {
        format!("{{{hash}}}:snapsync")
    };
    url.key_beside(hash, preferred_name)
}

#[async_trait]
impl Marker for MirrorMarker {
    async fn read(&self) -> Result<MarkerState> {
        Ok(self.run_script("read", &[], None::<&str>).await?.unwrap_or_default())
    }

    async fn replace_claim(
        &self,
        old: Option<&str>,
        new: &str,
        obsolete_slots: &[String],
    ) -> Result<ClaimResult> {
        match self.run_script("claim", &[], (old.unwrap_or(""), new, obsolete_slots)).await? {
            Some(_) => Ok(ClaimResult::Stored),
            None => Ok(ClaimResult::Outdated),
        }
    }

    fn how_to_release(&self, slot: &str) -> String {
        match slot {
            "" => format!("run DEL {}", self.key),
            _ => format!("run HDEL {} claim{slot}", self.key),
        }
    }
}

impl fmt::Display for MirrorMarker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
