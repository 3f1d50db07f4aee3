//! A Redis hash with a field for each row.
//!
//! A key beside it counts the writes. If that count goes back, Redis has lost some of them.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use redis::cmd;
use snapsync_common::store::{RedisClient, RedisUrl};

use super::{Delivery, Held, Opening, Order, Setback, Target};
use crate::{Error, checkpoint::Checkpoint, error::Result, row::Key};

pub(super) struct Mirror {
    link: RedisClient,
    hash: String,
    marker: String,
    /// The highest count that Redis has given; -1 before any.
    writes: AtomicI64,
}

impl Mirror {
    pub(super) fn new(url: RedisUrl, hash: String) -> Self {
        // In a cluster the two keys must share a slot, which the text in the first braces decides.
        let marker = if hash.contains('}') {
            format!("{hash}:snapsync")
        } else {
            format!("{{{hash}}}:snapsync")
        };
        Self { link: RedisClient::new(url), hash, marker, writes: AtomicI64::new(-1) }
    }

    async fn write(&self, orders: &[Order<'_>]) -> Result<()> {
        let (mut script, known) = (cmd("EVAL"), self.writes.load(SeqCst));
        script.arg((include_str!("mirror.lua"), 2, &self.hash, &self.marker));
        orders.iter().for_each(|order| {
            _ = script.arg(&**order.key).arg(order.json.as_deref().unwrap_or(""))
        });
        let writes: i64 = self.link.query(&script).await?;
        if writes <= known {
            self.writes.store(writes, SeqCst);
            return Err(Error::Diverged(format!(
                "Redis has lost writes to the hash {:?}",
                self.hash
            )));
        }
        self.writes.fetch_max(writes, SeqCst);
        Ok(())
    }
}

#[async_trait]
impl Target for Mirror {
    async fn open(&self, saved: Option<Checkpoint>) -> Result<Opening> {
        let writes = saved.as_ref().and_then(|saved| saved.anchor.as_ref()?.parse().ok());
        self.writes.store(writes.unwrap_or(-1), SeqCst);
        Ok(saved.into())
    }

    async fn deliver(&self, delivery: Delivery<'_>) -> Result<Vec<Setback>> {
        self.write(&delivery.orders).await.map(|()| Vec::new())
    }

    async fn read(&self, keys: &[Key]) -> Result<Vec<Held>> {
        let fields: Vec<&str> = keys.iter().map(|key| &**key).collect();
        let values: Vec<Option<Vec<u8>>> =
            self.link.query(cmd("HMGET").arg(&self.hash).arg(fields)).await?;
        let held = |(key, value): (&Key, Option<Vec<u8>>)| {
            Some(Held::new(key.clone(), String::from_utf8_lossy(&value?)))
        };
        Ok(keys.iter().zip(values).filter_map(held).collect())
    }

    fn scan(&self, _: bool) -> BoxStream<'_, Result<Vec<Held>>> {
        /// Redis answers no one else during a step.
        const PAGE: usize = 250;
        type Page = (u64, Vec<(Vec<u8>, Vec<u8>)>);
        let step = move |cursor: Option<u64>| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let (next, fields): Page =
                self.link.query(cmd("HSCAN").arg((&self.hash, cursor, "COUNT", PAGE))).await?;
            let held = fields.iter().map(|(key, json)| {
                Held::new(String::from_utf8_lossy(key), String::from_utf8_lossy(json))
            });
            Ok(Some((held.collect(), (next != 0).then_some(next))))
        };
        stream::try_unfold(Some(0), step).boxed()
    }

    async fn probe(&self) -> Result<()> {
        Ok(self.link.query(cmd("HLEN").arg(&self.hash)).await?)
    }

    async fn maintain(&self, _: bool) -> Result<()> {
        self.write(&[]).await
    }

    fn anchor(&self) -> Option<String> {
        Some(self.writes.load(SeqCst).to_string())
    }
}
