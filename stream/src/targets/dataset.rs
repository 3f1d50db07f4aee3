//! A dataset, which nodes serve. Each delivery is one version, whose manifest holds the checkpoint.

use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashSet;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use snapsync_collector::{IncrementalPublisher, PublishError};
use snapsync_common::{
    DatasetName, Digest, History, LoadPath, LoadedVersion, NoCache, PageCache, PageTable, Version,
    format::{Document, Entry, Settings, delta::Delta},
    load::load,
    store::Store,
};
use tokio::sync::Mutex;

use super::{Delivery, Held, Opening, Order, Setback, Stage, Target};
use crate::{
    Error, Host,
    checkpoint::{Checkpoint, Debts},
    error::Result,
    row::Key,
};

/// The longest key and the largest record, in bytes.
const LIMITS: (usize, usize) = (1 << 10, 8 << 20);

/// A head's digest and checkpoint.
type Seal = (Digest, Option<String>);

pub(super) struct Dataset {
    store: Arc<dyn Store>,
    name: DatasetName,
    state: Mutex<State>,
    anchor: parking_lot::Mutex<Option<String>>,
}

struct State {
    feed: IncrementalPublisher,
    is_leader: bool,
    /// The head as it was last seen.
    head: Option<LoadedVersion>,
    /// The checkpoint of a publish that failed, and yet may have landed.
    attempted: Option<String>,
    /// The changes of a resync, and their keys. Nodes get them in one version, when it is complete.
    gathered: (Delta, HashSet<Key>),
}

impl Dataset {
    pub(super) fn new(host: &Host, name: DatasetName, owner: String, settings: Settings) -> Self {
        let feed = IncrementalPublisher::new(
            host.publishing.clone(),
            name.clone(),
            format!("the route {owner}"),
            settings,
        );
        let state = State {
            feed,
            is_leader: false,
            head: None,
            attempted: None,
            gathered: Default::default(),
        };
        Self { store: host.store.clone(), name, state: state.into(), anchor: None.into() }
    }

    /// The records that nodes serve, and the keys that are about to differ.
    async fn records(&self) -> Result<(Option<PageTable>, tokio::sync::MutexGuard<'_, State>)> {
        let mut state = self.state.lock().await;
        if state.is_leader {
            state.resume().await?;
        } else {
            let history = History::read(&*self.store, &self.name, Version(0)).await?;
            if let Some(head) = history.head()? {
                let (known, cache): (_, Arc<dyn PageCache>) =
                    (state.head.as_ref(), Arc::new(NoCache));
                let route = LoadPath::to(head, known.map(|known| known.id().digest), &history)?;
                state.head = Some(
                    load(&*self.store, &self.name, &route, known.map(LoadedVersion::table), &cache)
                        .await?
                        .content,
                );
            }
        }
        Ok((state.head.as_ref().map(|head| head.table().clone()), state))
    }

    fn note(&self, state: &State) {
        *self.anchor.lock() = state.head.as_ref().map(|head| head.id().digest.to_string());
    }
}

fn seal(head: Option<&LoadedVersion>) -> Option<Seal> {
    head.map(|head| (head.id().digest, head.manifest().checkpoint.clone()))
}

impl State {
    /// Opens the feed, and makes sure that the head is still the one that the route left.
    async fn resume(&mut self) -> Result<()> {
        let head = self.feed.open().await?.cloned();
        let (before, found) = (seal(self.head.as_ref()), seal(head.as_ref()));
        let has_landed = self
            .attempted
            .take()
            .is_some_and(|ours| found.as_ref().is_some_and(|seal| seal.1 == Some(ours)));
        self.head = head;
        if before == found || has_landed {
            return Ok(());
        }
        self.gathered = Default::default();
        Err(Error::Diverged("the dataset's head is not the one that the route published".into()))
    }

    fn gather(&mut self, orders: &[Order<'_>], stage: Stage) {
        let (table, (changes, keys)) =
            (self.head.as_ref().map(LoadedVersion::table), &mut self.gathered);
        for Order { key, json, .. } in orders {
            let (name, value) = (key.as_bytes(), json.as_deref().map(str::as_bytes));
            let is_held = || {
                table.and_then(|table| table.get(name)).map(|entry| entry.value()).as_deref()
                    == value
            };
            if stage == Stage::Live || keys.contains(*key) || !is_held() {
                changes.push(name, value);
                if stage == Stage::Filling {
                    keys.insert((*key).clone());
                }
            }
        }
    }

    async fn publish(&mut self, checkpoint: String) -> Result<(), PublishError> {
        self.attempted = Some(checkpoint.clone());
        self.feed.apply(std::mem::take(&mut self.gathered).0, checkpoint).await?;
        self.head = self.feed.open().await?.cloned();
        self.attempted = None;
        Ok(())
    }
}

#[async_trait]
impl Target for Dataset {
    async fn open(&self, saved: Option<Checkpoint>) -> Result<Opening> {
        let mut state = self.state.lock().await;
        state.is_leader = true;
        state.head = match state.feed.open().await {
            Err(PublishError::Refused(_)) => None,
            head => head?.cloned(),
        };
        self.note(&state);
        let Some((_, Some(own))) = seal(state.head.as_ref()) else { return Ok(Opening::Fill) };
        let own = Checkpoint::decode(own.as_bytes())?;
        // The ledger moves on while nothing changes. It is right as long as the records are the same.
        let is_later =
            |saved: &Checkpoint| saved.position.iter().zip(&own.position).all(|(a, b)| a.covers(b));
        Ok(match saved {
            Some(saved) if saved.anchor == self.anchor() && is_later(&saved) => {
                Opening::Resume(saved.into())
            }
            // A broker will not send again what a head that was restored from a node may lack.
            None if own.position.is_none() => Opening::Fill,
            _ => Opening::Resume(own.into()),
        })
    }

    async fn deliver(
        &self,
        Delivery { mut orders, stage, checkpoint, reached }: Delivery<'_>,
    ) -> Result<Vec<Setback>> {
        let is_unfit = |order: &mut Order<'_>| {
            order.key.is_empty()
                || order.key.len() > LIMITS.0
                || order.json.as_ref().is_some_and(|json| json.len() > LIMITS.1)
        };
        let refuse = |order: Order<'_>| {
            order.json.map(|_| {
                Setback::refusal(
                    order.key,
                    "a key must have 1 to 1024 bytes, and a record at most 8 MiB",
                )
            })
        };
        let refused: Vec<_> = orders.extract_if(.., is_unfit).filter_map(refuse).collect();
        let mut state = self.state.lock().await;
        state.resume().await?;
        state.gather(&orders, stage);
        if stage == Stage::Filling {
            return Ok(refused);
        }
        // What is refused is not yet parked, so the checkpoint must not pass it.
        let position =
            reached.filter(|_| refused.is_empty()).or(checkpoint.position.as_ref()).cloned();
        let debts = Debts { all: false, ..checkpoint.debts.clone() };
        match state
            .publish(Checkpoint { position, debts, anchor: None, ..checkpoint.clone() }.encode())
            .await
        {
            Err(error) if stage == Stage::Filled => {
                return Err(Error::Diverged(format!("the resync was not published: {error}")));
            }
            published => published?,
        }
        self.note(&state);
        Ok(refused)
    }

    async fn read(&self, keys: &[Key]) -> Result<Vec<Held>> {
        let (table, state) = self.records().await?;
        let held = |key: &Key| {
            let value = table.as_ref()?.get(key.as_bytes())?.value();
            Some(Held::new(key.clone(), String::from_utf8_lossy(&value)))
        };
        Ok(keys.iter().filter(|key| !state.gathered.1.contains(*key)).filter_map(held).collect())
    }

    fn scan(&self, values: bool) -> BoxStream<'_, Result<Vec<Held>>> {
        let chunks = async move {
            let (table, state) = self.records().await?;
            let pages: Vec<_> =
                table.iter().flat_map(PageTable::pages).map(|(_, page)| page.clone()).collect();
            let gathered: Vec<_> =
                state.gathered.1.iter().map(|key| Held::new(key.clone(), "")).collect();
            let held = pages.into_iter().flat_map(move |page| {
                let held = |entry: Entry<'_>| {
                    let json = if values { entry.value() } else { Vec::new() };
                    Held::new(String::from_utf8_lossy(entry.key), String::from_utf8_lossy(&json))
                };
                page.entries().map(held).collect::<Vec<_>>()
            });
            Ok::<_, Error>(stream::iter(held.chain(gathered)).chunks(1000).map(Ok))
        };
        stream::once(chunks).try_flatten().boxed()
    }

    async fn probe(&self) -> Result<()> {
        Ok(self.store.catalog().await.map(drop)?)
    }

    async fn maintain(&self, is_current: bool) -> Result<()> {
        let mut state = self.state.lock().await;
        state.resume().await?;
        Ok(state.feed.heartbeat(is_current).await?)
    }

    fn anchor(&self) -> Option<String> {
        self.anchor.lock().clone()
    }

    async fn close(&self) {
        self.state.lock().await.feed.close().await;
    }
}
