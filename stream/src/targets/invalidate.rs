//! A Redis cache, whose keys are deleted when their rows change.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use redis::cmd;
use snapsync_common::store::{RedisClient, RedisUrl};

use super::{Delivery, Held, Opening, Order, Setback, Target, Template};
use crate::{
    Host,
    checkpoint::Checkpoint,
    config::RouteConfig,
    error::Result,
    row::{Key, Row, splits},
    work::Place,
};

pub(super) struct Cache {
    link: RedisClient,
    templates: Vec<Template>,
    route: Arc<RouteConfig>,
    /// What snapsync's own keys start with, in case the cache shares their Redis.
    own: String,
    /// A key that says that the route has run. It tells a lost checkpoint from a first start.
    marker: String,
}

impl Cache {
    pub(super) fn new(
        host: &Host,
        owner: &str,
        url: RedisUrl,
        templates: Vec<Template>,
        route: &Arc<RouteConfig>,
    ) -> Self {
        let own = format!("{}:", host.store.namespace());
        Self {
            link: RedisClient::new(url),
            templates,
            route: route.clone(),
            marker: format!("{own}invalidates:{owner}"),
            own,
        }
    }

    /// The keys of a row that is refreshed. Of one that is gone, only the row's own key is known.
    fn keys_of(&self, order: &Order<'_>) -> Vec<Place> {
        let of_key = |parts: Vec<&str>| {
            let values: Vec<_> =
                parts.into_iter().map(|part| serde_json::Value::from(part).to_string()).collect();
            Row::of(
                self.route.key().iter().map(String::as_str).zip(values.iter().map(String::as_str)),
            )
        };
        let rows: Vec<_> = match &order.json {
            Some(json) => Row::parse(json).into_iter().collect(),
            None => splits(order.key, self.route.key().len()).into_iter().map(of_key).collect(),
        };
        rows.iter()
            .flat_map(|row| {
                self.templates.iter().filter_map(|template| template.render(row).ok()?)
            })
            .collect()
    }
}

#[async_trait]
impl Target for Cache {
    async fn open(&self, saved: Option<Checkpoint>) -> Result<Opening> {
        Ok(match saved {
            Some(saved) => Opening::Resume(saved.into()),
            None if self.link.query(cmd("SETNX").arg((&self.marker, 1))).await == Ok(true) => {
                Opening::Fresh
            }
            None => Opening::Fill,
        })
    }

    async fn deliver(&self, delivery: Delivery<'_>) -> Result<Vec<Setback>> {
        let mut unlink = cmd("UNLINK");
        for order in &delivery.orders {
            match order.former {
                Some(keys) => keys.iter().for_each(|key| _ = unlink.arg(&**key)),
                None => self.keys_of(order).iter().for_each(|key| _ = unlink.arg(&**key)),
            }
        }
        if unlink.args_iter().len() > 1 {
            self.link.query::<()>(&unlink).await?;
        }
        Ok(Vec::new())
    }

    async fn read(&self, _: &[Key]) -> Result<Vec<Held>> {
        Ok(Vec::new())
    }

    fn scan(&self, _: bool) -> BoxStream<'_, Result<Vec<Held>>> {
        self.suspects(&[])
    }

    /// The cache's own keys, since rows that were deleted meanwhile can no longer say what theirs were.
    fn suspects<'a>(&'a self, tenants: &'a [String]) -> BoxStream<'a, Result<Vec<Held>>> {
        let column = self.route.tenant_column.as_deref();
        let known = tenants
            .iter()
            .map(|tenant| column.zip(Some(tenant.as_str())))
            .chain(tenants.is_empty().then_some(None));
        let patterns: BTreeSet<_> = known
            .flat_map(|known| self.templates.iter().map(move |key| key.pattern(known)))
            .collect();
        let held = |keys: Vec<Vec<u8>>| {
            let keys = keys.into_iter().filter_map(|key| String::from_utf8(key).ok());
            keys.filter(|key| !key.starts_with(&self.own)).map(|key| Held::new(key, "")).collect()
        };
        stream::iter(patterns)
            .flat_map(|pattern| self.link.scan(pattern))
            .map(move |keys| Ok(held(keys?)))
            .boxed()
    }

    async fn probe(&self) -> Result<()> {
        Ok(self.link.query(cmd("EXISTS").arg(&self.marker)).await?)
    }

    async fn maintain(&self, _: bool) -> Result<()> {
        match self.link.query(cmd("SETNX").arg((&self.marker, 1))).await {
            // A full Redis still deletes.
            Err(snapsync_common::Error::OutOfMemory) => Ok(()),
            other => Ok(other?),
        }
    }
}
