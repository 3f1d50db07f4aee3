//! Makes rows equal on both sides, under the locks that a dual writer takes, and in the same order.
//!
//! It takes only keys from its stream, and writes only what differs. So it can neither undo a newer
//! write, nor echo one back.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::stream::BoxStream;
use mysql_async::IsolationLevel::{ReadCommitted, RepeatableRead};
use snapsync_common::migration::Side;

use super::Sides;
use crate::{
    Error,
    checkpoint::Checkpoint,
    error::Result,
    row::{Key, Row},
    targets::{Delivery, Held, Opening, Order, Setback, Tables, Target, Writer},
    verify::{Difference, compare},
};

/// How many rows are locked at a time.
pub(super) const LOCKED: usize = 250;

pub(super) struct Copier {
    pub(super) sides: Arc<Sides>,
    pub(super) from: Side,
    /// Rows that were written on one side only, since a verify last took the count.
    pub(super) one_sided: AtomicU64,
}

/// What each side has for a key.
#[derive(Default)]
struct Pair {
    old: Option<String>,
    new: Vec<Held>,
}

impl Copier {
    /// Gives the number of rows that it wrote, and those that it could not. `is_checked` reads them back.
    pub(super) async fn copy(
        &self,
        keys: &[Key],
        is_checked: bool,
    ) -> Result<(usize, Vec<Setback>)> {
        let Sides { old, new, record } = &*self.sides;
        // The old table's locks cover absent rows too. The new ones need only wait for commits under way.
        let mut writers = [Writer::new(old, RepeatableRead), Writer::new(new, ReadCommitted)];
        let (fence, params) = record.query("LOCK IN SHARE MODE");
        let state = record.decode(writers[1].must(0, &fence, params).await?)?;
        let Some((state, _)) = state.filter(|(state, _)| state.copy_from == Some(self.from)) else {
            return Err(Error::Blocked("the phase has changed".into()));
        };
        let (mut orders, mut setbacks) = (Vec::new(), Vec::new());
        let differing = self.differing(&mut writers, keys).await?;
        for (key, pair, _) in &differing {
            let json = match (self.from, &pair.new[..]) {
                (Side::Old, _) => pair.old.clone(),
                (Side::New, []) => None,
                (Side::New, [held]) if !held.is_misplaced => Some(self.narrowed(&held.json).await?),
                (Side::New, _) => {
                    setbacks.push(Setback::delay(
                        key,
                        format!("{key:?} is in a shard that it does not belong in"),
                    ));
                    continue;
                }
            };
            let is_only_added = self.from == Side::Old && pair.new.is_empty();
            orders.push(Order {
                key,
                json: json.map(Into::into),
                former: is_only_added.then_some(&[]),
            });
        }
        let [old, new] = &mut writers;
        setbacks.extend(if self.from == Side::Old { new } else { old }.write(&orders).await?);
        let mut written: Vec<_> = orders.iter().map(|order| order.key.clone()).collect();
        written.retain(|key| setbacks.iter().all(|setback| setback.key != *key));
        let should_be_equal = state.verified.is_some() && state.switch.phase.writes().len() == 2;
        if let Some(key) = written.first().filter(|_| should_be_equal)
            && self.one_sided.fetch_add(written.len() as u64, Relaxed) == 0
        {
            tracing::warn!(
                "{key:?} was written on one side only: by an application that failed, or that ignores the switch"
            );
        }
        if is_checked && !written.is_empty() {
            let stubborn = self.differing(&mut writers, &written).await?;
            setbacks.extend(stubborn.iter().map(|(key, _, difference)| {
                Setback::refusal(key, format!("after a copy, still {difference}"))
            }));
        }
        // The fence goes first, so that nothing is committed if it was lost.
        let [old, new] = writers;
        new.commit().await?;
        old.commit().await.map(|()| (written.len(), setbacks))
    }

    async fn differing(
        &self,
        [old, new]: &mut [Writer<'_>; 2],
        keys: &[Key],
    ) -> Result<Vec<(Key, Pair, Difference)>> {
        let mut pairs = HashMap::<Key, Pair>::default();
        for held in old.lock(0, keys).await? {
            pairs.entry(held.key).or_default().old = Some(held.json);
        }
        for shard in 0..self.sides.new.shards.count {
            for held in new.lock(shard, keys).await? {
                pairs.entry(held.key.clone()).or_default().new.push(held);
            }
        }
        let differs = |(key, pair): (Key, Pair)| {
            compare(&key, pair.old.as_deref(), &pair.new, true).map(|found| (key, pair, found))
        };
        Ok(pairs.into_iter().filter_map(differs).collect())
    }

    /// A new row, without the columns that the old table lacks.
    async fn narrowed(&self, json: &str) -> Result<String> {
        let (row, table) =
            (Row::parse(json).map_err(Error::Setup)?, self.sides.old.table(0).await?);
        Ok(Row::of(row.fields().filter(|(name, _)| table.column(name).is_ok())).into_json())
    }

    fn written(&self) -> &Tables {
        if self.from == Side::Old { &self.sides.new } else { &self.sides.old }
    }
}

#[async_trait]
impl Target for Copier {
    /// The way back needs no backfill: the sides were equal, and each verify repairs what it misses.
    async fn open(&self, saved: Option<Checkpoint>) -> Result<Opening> {
        Ok(if saved.is_none() && self.from == Side::New { Opening::Fresh } else { saved.into() })
    }

    async fn deliver(&self, delivery: Delivery<'_>) -> Result<Vec<Setback>> {
        let keys: Vec<_> = delivery.orders.iter().map(|order| order.key.clone()).collect();
        let mut setbacks = match self.copy(&keys, false).await.inspect_err(|_| self.sides.forget())
        {
            // These changes come from a side that is no longer the truth.
            Err(Error::Blocked(_)) => Vec::new(),
            copied => copied?.1,
        };
        // Nothing is parked: each verify tries such a row again, and blocks the next phase with its cause.
        setbacks.retain(|setback| !setback.is_final);
        Ok(setbacks)
    }

    async fn read(&self, keys: &[Key]) -> Result<Vec<Held>> {
        self.written().read(keys).await
    }

    fn scan(&self, values: bool) -> BoxStream<'_, Result<Vec<Held>>> {
        self.sides.forget();
        self.written().scan(values)
    }

    async fn probe(&self) -> Result<()> {
        self.written().probe().await
    }
}
