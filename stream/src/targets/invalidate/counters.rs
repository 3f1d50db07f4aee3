//! Counts a route's deletes in the cache itself. A cache that restarts from a dump, or fails over
//! to a replica, gets deleted keys back. Its count then goes back too.
//!
//! A cache may also evict a counter, which brings no key back. The replication id tells the two
//! apart, because a master gets a new one when it restarts or is promoted.

use std::{collections::BTreeSet, sync::Once};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use redis::{InfoDict, Value, cmd};
use snapsync_common::{
    Error as RedisError,
    store::{RedisClient, RedisUrl},
};

use crate::{
    Error,
    error::Result,
    targets::ownership::{WriteCount, format_counts, restore_counts},
};

/// Each master of a Cluster can lose writes by itself, so this many counters are spread over them.
const CLUSTER_COUNTERS: u16 = 16;

/// The replication id of each master. It is empty if the cache does not tell them.
type ReplicationIds = BTreeSet<String>;

pub(super) struct DeleteCounters {
    /// The first counter is the marker. It exists once the route has run, and so distinguishes a
    /// lost checkpoint from a first start.
    counters: Vec<Counter>,
    /// The ids at a moment up to which every loss has been reported. They are `None` at the start.
    replication_ids: Mutex<Option<ReplicationIds>>,
    permission_warning: Once,
}

struct Counter {
    key: String,
    count: WriteCount,
}

/// A counter that was found to be lower than `expected`.
struct Shortfall<'a> {
    counter: &'a Counter,
    expected: u64,
}

impl DeleteCounters {
    pub(super) fn new(url: &RedisUrl, marker_key: String) -> Self {
        let mut keys = vec![marker_key.clone()];
        for tag in url.spread_hash_tags(CLUSTER_COUNTERS) {
            keys.push(format!("{marker_key}:{tag}"));
        }
        let counters = keys.into_iter().map(|key| Counter { key, count: WriteCount::default() });
        Self {
            counters: counters.collect(),
            replication_ids: Mutex::new(None),
            permission_warning: Once::new(),
        }
    }

    pub(super) fn marker_key(&self) -> &str {
        &self.counters[0].key
    }

    /// Creates the marker unless it exists. Returns true if it is new.
    pub(super) async fn create_marker(&self, client: &RedisClient) -> Result<bool, RedisError> {
        client.query(cmd("SETNX").arg(self.marker_key()).arg(0)).await
    }

    /// Counts a delete that the cache has just confirmed. Fails if it has lost earlier ones.
    pub(super) async fn count_write(&self, client: &RedisClient) -> Result<()> {
        let known_ids = self.replication_ids.lock().clone();
        let increments = self.counters.iter().map(|counter| counter.increment(client));
        self.require_intact(client, known_ids, join_all(increments).await).await
    }

    /// Fails if the cache has lost deletes.
    pub(super) async fn confirm(&self, client: &RedisClient) -> Result<()> {
        self.require_usable(self.create_marker(client).await.err())?;
        let known_ids = self.replication_ids.lock().clone();
        // The ids are read before the counters, so that a restart in between shows in the counters.
        let first_ids = match known_ids {
            None => Some(read_replication_ids(client).await),
            Some(_) => None,
        };
        let reads = self.counters.iter().map(|counter| counter.read(client));
        self.require_intact(client, known_ids, join_all(reads).await).await?;
        if let Some(ids) = first_ids {
            self.replication_ids.lock().get_or_insert(ids);
        }
        Ok(())
    }

    /// Combines the results of the counters. `known_ids` are from before their commands were sent.
    ///
    /// A counter shows a loss only once, so a loss comes before any other error.
    async fn require_intact(
        &self,
        client: &RedisClient,
        known_ids: Option<ReplicationIds>,
        results: Vec<Result<Option<Shortfall<'_>>, RedisError>>,
    ) -> Result<()> {
        let shortfalls: Vec<_> = results.iter().flatten().flatten().collect();
        if !shortfalls.is_empty() {
            let ids = read_replication_ids(client).await;
            let is_eviction = !ids.is_empty() && known_ids.as_ref() == Some(&ids);
            *self.replication_ids.lock() = Some(ids);
            let restores = shortfalls.iter().map(|shortfall| shortfall.restore(client));
            if !is_eviction || try_join_all(restores).await.is_err() {
                let cause = "the cache has lost writes, so deleted keys may be back";
                return Err(Error::Diverged(cause.into()));
            }
        }
        self.require_usable(results.into_iter().filter_map(Result::err))
    }

    /// Fails with the first of `errors` that would also keep the route from deleting keys.
    ///
    /// A Redis that is out of memory can still delete keys, and so can a user who may not count.
    fn require_usable(&self, errors: impl IntoIterator<Item = RedisError>) -> Result<()> {
        for error in errors {
            if is_denied(&error) {
                self.permission_warning.call_once(|| {
                    tracing::warn!(
                        "lost deletes may go unnoticed: allow SETNX, INCR and GET on {}*: {error}",
                        self.marker_key()
                    );
                });
            } else if error != RedisError::OutOfMemory {
                return Err(error.into());
            }
        }
        Ok(())
    }

    pub(super) fn state_token(&self) -> Option<String> {
        format_counts(self.counters.iter().map(|counter| &counter.count))
    }

    pub(super) fn restore_state(&self, token: &str) {
        restore_counts(self.counters.iter().map(|counter| &counter.count), token);
    }
}

impl Counter {
    async fn increment(&self, client: &RedisClient) -> Result<Option<Shortfall<'_>>, RedisError> {
        let expected = self.count.expected();
        let found = client.query(cmd("INCR").arg(&self.key)).await?;
        let is_intact = self.count.record_write(expected, found);
        Ok((!is_intact).then_some(Shortfall { counter: self, expected }))
    }

    async fn read(&self, client: &RedisClient) -> Result<Option<Shortfall<'_>>, RedisError> {
        let expected = self.count.expected();
        let found: Option<u64> = client.query(cmd("GET").arg(&self.key)).await?;
        let is_intact = self.count.record_read(expected, found.unwrap_or(0));
        Ok((!is_intact).then_some(Shortfall { counter: self, expected }))
    }
}

impl Shortfall<'_> {
    /// Continues the count of an evicted counter, so that every earlier dump has a lower one.
    async fn restore(&self, client: &RedisClient) -> Result<(), RedisError> {
        let count = self.expected + 1;
        client.query::<()>(cmd("SET").arg(&self.counter.key).arg(count)).await?;
        self.counter.count.record_write(self.expected, count);
        Ok(())
    }
}

async fn read_replication_ids(client: &RedisClient) -> ReplicationIds {
    // A Cluster answers for each of its masters.
    let infos = match client.query(cmd("INFO").arg("replication")).await {
        Ok(Value::Map(masters)) => masters.into_iter().map(|(_, info)| info).collect(),
        Ok(info) => vec![info],
        Err(_) => Vec::new(),
    };
    let id_of = |info| redis::from_redis_value::<InfoDict>(info).ok()?.get("master_replid");
    infos.into_iter().map(id_of).collect::<Option<_>>().unwrap_or_default()
}

/// Returns true if the user's ACL has refused a command or a key.
fn is_denied(error: &RedisError) -> bool {
    error.to_string().to_lowercase().contains("no permissions")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_by_an_acl_is_recognized_in_the_words_of_each_redis_version() {
        for (message, expected) in [
            ("NOPERM this user has no permissions to access one of the keys", true),
            ("NOPERM No permissions to access a key", true),
            ("NOPERM User app has no permissions to run the 'incr' command", true),
            ("connection refused", false),
        ] {
            assert_eq!(is_denied(&RedisError::Unavailable(message.into())), expected);
        }
    }
}
