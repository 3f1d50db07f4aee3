//! Where routes deliver: one file for each kind, behind [`Target`].

mod dataset;
mod invalidate;
mod mirror;
mod search;
mod sql;
mod template;

use std::{borrow::Cow, sync::Arc};

use async_trait::async_trait;
use futures_util::stream::BoxStream;

pub(crate) use self::{
    sql::{Hash, MIGRATIONS, Shards, Tables, Writer},
    template::Template,
};
use crate::{
    Host,
    checkpoint::Checkpoint,
    config::{RouteConfig, TargetConfig},
    error::Result,
    position::Position,
    row::Key,
    work::Place,
};

/// Something that is kept equal to a source. Every write is safe to repeat.
#[async_trait]
pub(crate) trait Target: Send + Sync {
    /// Tells where its route goes on, given the checkpoint in the ledger. A leader calls it once.
    async fn open(&self, saved: Option<Checkpoint>) -> Result<Opening> {
        Ok(saved.into())
    }

    /// Carries out the orders, and gives those that it could not. An error means that any may be undone.
    async fn deliver(&self, delivery: Delivery<'_>) -> Result<Vec<Setback>>;

    /// What it holds for `keys`.
    async fn read(&self, keys: &[Key]) -> Result<Vec<Held>>;

    /// All that it holds, in any order. Without `values` the JSON may be empty.
    fn scan(&self, values: bool) -> BoxStream<'_, Result<Vec<Held>>>;

    /// The keys that may be out of date if changes of `tenants`, or of anyone, were missed.
    fn suspects<'a>(&'a self, _tenants: &'a [String]) -> BoxStream<'a, Result<Vec<Held>>> {
        self.scan(false)
    }

    /// Checks that it can be reached and is fit for the route. Writes nothing.
    async fn probe(&self) -> Result<()>;

    /// Called about once a second. `is_current` says that the source has nothing newer.
    async fn maintain(&self, _is_current: bool) -> Result<()> {
        Ok(())
    }

    /// What to keep in the checkpoint, so that a loss of data is noticed after a restart.
    fn anchor(&self) -> Option<String> {
        None
    }

    async fn close(&self) {}
}

pub(crate) enum Opening {
    Resume(Box<Checkpoint>),
    /// What it holds is unknown, so it must be filled from the source.
    Fill,
    /// It needs only the changes from now on.
    Fresh,
}

impl From<Option<Checkpoint>> for Opening {
    fn from(saved: Option<Checkpoint>) -> Self {
        saved.map_or(Self::Fill, |saved| Self::Resume(saved.into()))
    }
}

pub(crate) struct Delivery<'a> {
    /// No key is among them twice.
    pub(crate) orders: Vec<Order<'a>>,
    pub(crate) stage: Stage,
    /// The route's checkpoint without this delivery.
    pub(crate) checkpoint: &'a Checkpoint,
    /// Its position once all the orders are carried out.
    pub(crate) reached: Option<&'a Position>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Live,
    /// The target is being filled, and is not yet equal to the source at any one time.
    Filling,
    /// With this delivery it is.
    Filled,
}

/// Hold this under a key, or nothing.
pub(crate) struct Order<'a> {
    pub(crate) key: &'a Key,
    pub(crate) json: Option<Cow<'a, str>>,
    /// Where the key has been; `None` if it may have been anywhere.
    pub(crate) former: Option<&'a [Place]>,
}

/// Why one order was not carried out.
#[derive(Debug)]
pub(crate) struct Setback {
    pub(crate) key: Key,
    pub(crate) cause: String,
    /// Whether it would be refused again, and so is to be parked.
    pub(crate) is_final: bool,
}

impl Setback {
    pub(crate) fn refusal(key: &Key, cause: impl Into<String>) -> Self {
        Self { key: key.clone(), cause: cause.into(), is_final: true }
    }

    pub(crate) fn delay(key: &Key, cause: impl Into<String>) -> Self {
        Self { is_final: false, ..Self::refusal(key, cause) }
    }
}

/// What a target has under a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Held {
    pub(crate) key: Key,
    pub(crate) json: String,
    /// Whether it is in another shard than it belongs in.
    pub(crate) is_misplaced: bool,
}

impl Held {
    fn new(key: impl Into<Key>, json: impl Into<String>) -> Self {
        Self { key: key.into(), json: json.into(), is_misplaced: false }
    }
}

/// The target of `route`, which `owner` names as `STREAM.ROUTE`. It connects when first used.
pub(crate) fn build(
    host: &Host,
    owner: String,
    route: &Arc<RouteConfig>,
) -> Result<Arc<dyn Target>> {
    Ok(match route.target.clone() {
        TargetConfig::Dataset(name, settings) => {
            Arc::new(dataset::Dataset::new(host, name, owner, settings))
        }
        TargetConfig::Invalidate { redis, keys, .. } => {
            Arc::new(invalidate::Cache::new(host, &owner, redis, keys, route))
        }
        TargetConfig::Mirror { redis, hash } => Arc::new(mirror::Mirror::new(redis, hash)),
        TargetConfig::Search { endpoint, index } => {
            Arc::new(search::Index::new(host, endpoint, index)?)
        }
        TargetConfig::Sql(shards) => Arc::new(Tables::new(shards, route.key())?),
    })
}
