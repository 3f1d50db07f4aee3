//! A target that deletes the keys of a Redis cache when their rows change.
//!
//! Deletes do no harm if they come late or from several routes, so a cache has no owner. Its
//! `counters` only show when it has lost deletes.

mod counters;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use redis::cmd;
use snapsync_common::store::{RedisClient, RedisUrl};

use self::counters::DeleteCounters;
use super::{
    KeyError, MissingColumn, Mutation, ScanContent, StartMode, Target, TargetCapabilities,
    TargetRow, WriteBatch,
};
use crate::{
    config::{KeyTemplate, RouteConfig},
    context::StreamContext,
    error::Result,
    model::{Key, Location, Row},
    state::Checkpoint,
};

pub(super) struct InvalidateTarget {
    client: RedisClient,
    capabilities: TargetCapabilities,
    templates: Vec<KeyTemplate>,
    route: Arc<RouteConfig>,
    /// The prefix of snapsync's own keys. The cache may share their Redis, and a resync must not
    /// delete them.
    namespace_prefix: String,
    counters: DeleteCounters,
}

impl InvalidateTarget {
    pub(super) fn new(
        context: &StreamContext,
        owner: &str,
        url: RedisUrl,
        templates: Vec<KeyTemplate>,
        repeat_delete_after: Option<Duration>,
        route: &Arc<RouteConfig>,
    ) -> Self {
        let namespace_prefix = format!("{}:", context.store.namespace());
        let counters = DeleteCounters::new(&url, format!("{namespace_prefix}invalidates:{owner}"));
        let capabilities = TargetCapabilities {
            stores_rows: false,
            repeat_delete_after,
            location_columns: templates.iter().flat_map(KeyTemplate::columns).cloned().collect(),
            ..TargetCapabilities::KEY_VALUE
        };
        Self {
            client: RedisClient::new(url),
            capabilities,
            templates,
            route: route.clone(),
            namespace_prefix,
            counters,
        }
    }

    /// Returns the cache keys of a row that is being refreshed, and so has no list of locations.
    ///
    /// If the row no longer exists, only its key is known. A template that needs another column is
    /// then skipped.
    fn cache_keys(&self, mutation: &Mutation<'_>) -> Vec<Location> {
        let templates = self.templates.iter();
        let Some(json) = &mutation.json else {
            let key_columns = self.route.key_columns();
            return templates
                .flat_map(|template| template.render_key(mutation.key, key_columns))
                .collect();
        };
        let Ok(row) = Row::parse(json) else { return Vec::new() };
        templates.filter_map(|template| template.render(&row).ok()?).collect()
    }

    /// Returns the SCAN patterns for the cache keys of `tenants`, or of all rows if it is empty.
    fn scan_patterns(&self, tenants: &[String]) -> BTreeSet<String> {
        let mut patterns = BTreeSet::new();
        for template in &self.templates {
            match &self.route.tenant_column {
                Some(column) if !tenants.is_empty() => {
                    for tenant in tenants {
                        patterns.insert(template.scan_pattern(Some((column, tenant))));
                    }
                }
                _ => {
                    patterns.insert(template.scan_pattern(None));
                }
            }
        }
        patterns
    }

    /// Converts the keys that SCAN found. Skips snapsync's own keys, and those that are not UTF-8.
    fn to_target_rows(&self, keys: Vec<Vec<u8>>) -> Vec<TargetRow> {
        keys.into_iter()
            .filter_map(|key| String::from_utf8(key).ok())
            .filter(|key| !key.starts_with(&self.namespace_prefix))
            .map(|key| TargetRow::new(key, ""))
            .collect()
    }
}

#[async_trait]
impl Target for InvalidateTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        &self.capabilities
    }

    fn locations(&self, row: &Row, missing: MissingColumn) -> Result<Vec<Location>, String> {
        let mut cache_keys = Vec::new();
        for template in &self.templates {
            match template.render(row) {
                Ok(Some(cache_key)) => cache_keys.push(cache_key),
                Err(cause) if missing == MissingColumn::Fail => return Err(cause),
                Ok(None) | Err(_) => {}
            }
        }
        Ok(cache_keys)
    }

    async fn open(&self, saved: Option<Checkpoint>) -> Result<StartMode> {
        if let Some(saved) = saved {
            return Ok(StartMode::Resume(saved.into()));
        }
        let is_first_start = self.counters.create_marker(&self.client).await == Ok(true);
        Ok(if is_first_start { StartMode::FromNow } else { StartMode::Backfill })
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let mut unlink = cmd("UNLINK");
        for mutation in &batch.mutations {
            let cache_keys = match mutation.old_locations {
                Some(cache_keys) => cache_keys,
                None => &self.cache_keys(mutation),
            };
            for cache_key in cache_keys {
                unlink.arg(&**cache_key);
            }
        }
        // The first argument is the name of the command.
        let has_keys = unlink.args_iter().len() > 1;
        if has_keys {
            self.client.query::<()>(&unlink).await?;
            self.counters.count_write(&self.client).await?;
        }
        Ok(Vec::new())
    }

    async fn get(&self, _: &[Key]) -> Result<Vec<TargetRow>> {
        Ok(Vec::new())
    }

    fn scan(&self, _: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        self.resync_candidates(&[])
    }

    /// Returns the matching keys that are in the cache. They cannot be computed from the origin's
    /// rows, because some rows may have been deleted while changes were missed.
    fn resync_candidates<'a>(
        &'a self,
        tenants: &'a [String],
    ) -> BoxStream<'a, Result<Vec<TargetRow>>> {
        stream::iter(self.scan_patterns(tenants))
            .flat_map(|pattern| self.client.scan(pattern))
            .map(|keys| Ok(self.to_target_rows(keys?)))
            .boxed()
    }

    async fn check(&self) -> Result<()> {
        Ok(self.client.query(cmd("EXISTS").arg(self.counters.marker_key())).await?)
    }

    async fn heartbeat(&self, _: bool) -> Result<()> {
        self.counters.confirm(&self.client).await
    }

    fn state_token(&self) -> Option<String> {
        self.counters.state_token()
    }

    fn restore_state(&self, token: &str) {
        self.counters.restore_state(token);
    }
}
