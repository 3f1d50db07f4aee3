//! Counts a route's deletes in the cache itself. A cache that restarts from a dump, or fails over
//! to a replica, gets deleted keys back. Its count then goes back too.

use futures_util::future::join_all;
use redis::cmd;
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

pub(super) struct DeleteCounters {
    /// The first counter is the marker. It exists once the route has run, and so distinguishes a
    /// lost checkpoint from a first start.
    counters: Vec<Counter>,
}

struct Counter {
    key: String,
    count: WriteCount,
}

impl DeleteCounters {
    pub(super) fn new(url: &RedisUrl, marker_key: String) -> Self {
        let mut keys = vec![marker_key.clone()];
        for tag in url.spread_hash_tags(CLUSTER_COUNTERS) {
            keys.push(format!("{marker_key}:{tag}"));
        }
        let counters = keys.into_iter().map(|key| Counter { key, count: WriteCount::default() });
        Self { counters: counters.collect() }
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
        let increments = self.counters.iter().map(|Counter { key, count }| async move {
            let expected = count.expected();
            let found = client.query(cmd("INCR").arg(key)).await?;
            Ok(count.record_write(expected, found))
        });
        require_intact(join_all(increments).await)
    }

    /// Fails if the cache has lost deletes.
    pub(super) async fn confirm(&self, client: &RedisClient) -> Result<()> {
        require_intact(vec![self.create_marker(client).await.map(|_| true)])?;
        let reads = self.counters.iter().map(|Counter { key, count }| async move {
            let expected = count.expected();
            let found: Option<u64> = client.query(cmd("GET").arg(key)).await?;
            Ok(count.record_read(expected, found.unwrap_or(0)))
        });
        require_intact(join_all(reads).await)
    }

    pub(super) fn state_token(&self) -> Option<String> {
        format_counts(self.counters.iter().map(|counter| &counter.count))
    }

    pub(super) fn restore_state(&self, token: &str) {
        restore_counts(self.counters.iter().map(|counter| &counter.count), token);
    }
}

/// Combines the results of the counters, each of which is false if it has gone back.
///
/// A counter shows a loss only once, so a loss comes before any other error.
fn require_intact(results: Vec<Result<bool, RedisError>>) -> Result<()> {
    if results.contains(&Ok(false)) {
        return Err(Error::Diverged(
            "the cache has lost writes, so deleted keys may be back".into(),
        ));
    }
    match results.into_iter().filter_map(Result::err).find(|error| !can_still_delete(error)) {
        Some(error) => Err(error.into()),
        None => Ok(()),
    }
}

/// A Redis that is out of memory can still delete keys, and so can a user who may do nothing else.
fn can_still_delete(error: &RedisError) -> bool {
    *error == RedisError::OutOfMemory || error.to_string().contains("no permissions")
}
