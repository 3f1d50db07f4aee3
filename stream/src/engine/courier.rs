//! One delivery: completes the work that needs the source or the target, and hands it over.

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;
use tokio::time::Instant;

use super::route::Hold;
use crate::{
    checkpoint::Checkpoint,
    error::Result,
    fetch::{Documents, Fetcher},
    position::Position,
    row::{Key, Row},
    scheduler::Item,
    targets::{Delivery, Order, Setback, Stage, Target},
    work::Action,
};

pub(super) struct Courier {
    pub(super) target: Arc<dyn Target>,
    pub(super) fetcher: Fetcher,
}

/// Keys in flight.
pub(super) struct Parcel {
    pub(super) items: Vec<Item<Hold>>,
    pub(super) stage: Stage,
    pub(super) checkpoint: Checkpoint,
    /// The route's position once these are delivered.
    pub(super) reached: Option<Arc<Position>>,
    /// The end of the last change that it has read.
    pub(super) newest: Option<Arc<Position>>,
}

impl Courier {
    pub(super) async fn deliver(&self, parcel: &Parcel) -> Result<Vec<Setback>> {
        let (mut documents, mut setbacks) = (self.complete(parcel).await?, Vec::new());
        let (gate, tenant) = (&parcel.checkpoint.gate, self.fetcher.route.tenant_column.as_deref());
        let mut orders = Vec::with_capacity(parcel.items.len());
        for Item { key, work, .. } in &parcel.items {
            let former = Some(&work.former[..]);
            orders.push(match &work.action {
                Action::Put(json) => Order { key, json: Some(Cow::Borrowed(json)), former },
                Action::Delete => Order { key, json: None, former },
                Action::Patch(_) | Action::Fetch => match documents.remove(key) {
                    Some(Some(json)) if gate.shuts_out_document(&json, tenant) => continue,
                    Some(json) => Order { key, json: json.map(Cow::Owned), former: None },
                    None => {
                        setbacks.push(Setback::delay(
                            key,
                            "the answer to `fetch` leaves a key out; write null for none",
                        ));
                        continue;
                    }
                },
            });
        }
        let reached = parcel.reached.as_deref().filter(|_| setbacks.is_empty());
        setbacks.extend(
            self.target
                .deliver(Delivery {
                    orders,
                    stage: parcel.stage,
                    checkpoint: &parcel.checkpoint,
                    reached,
                })
                .await?,
        );
        Ok(setbacks)
    }

    /// The whole documents of the keys that are to be patched or fetched.
    async fn complete(&self, parcel: &Parcel) -> Result<Documents> {
        let mut documents = self.patch(parcel).await?;
        let is_wanted = |item: &&Item<Hold>| {
            matches!(item.work.action, Action::Patch(_) | Action::Fetch)
                && !documents.contains_key(&item.key)
        };
        let (keys, times): (Vec<Key>, Vec<Instant>) = parcel
            .items
            .iter()
            .filter(is_wanted)
            .map(|item| (item.key.clone(), item.changed))
            .unzip();
        if let Some(changed) = times.into_iter().max() {
            if let Some(origin) = &self.fetcher.origin {
                origin.await_visible(parcel.newest.as_deref(), changed).await?;
            }
            if self.fetcher.can_fetch() {
                documents.extend(self.fetcher.fetch(&keys).await?);
            } else {
                documents.extend(
                    keys.into_iter()
                        .map(|key| (key, None))
                        .filter(|_| !self.fetcher.route.target.holds_rows()),
                );
            }
        }
        Ok(documents)
    }

    /// The patches that fit what the target holds, applied to that.
    async fn patch(&self, parcel: &Parcel) -> Result<Documents> {
        let patch = |item: &Item<Hold>| match &item.work.action {
            Action::Patch(json) => Some((item.key.clone(), Row::parse(json).ok()?)),
            _ => None,
        };
        let patches: HashMap<Key, Row> = parcel.items.iter().filter_map(patch).collect();
        if patches.is_empty() {
            return Ok(Documents::default());
        }
        let held = self.target.read(&patches.keys().cloned().collect::<Vec<_>>()).await?;
        let patched = held.into_iter().filter_map(|held| {
            let document = patched(&Row::parse(&held.json).ok()?, patches.get(&held.key)?)?;
            Some((held.key, Some(document.into_json())))
        });
        Ok(patched.collect())
    }
}

/// `None` unless the document has each field under the same name, as the same kind of value.
fn patched(document: &Row, patch: &Row) -> Option<Row> {
    let kind = |json: &str| match json.as_bytes()[0] {
        b'-' | b'0'..=b'9' => b'0',
        b'f' => b't',
        other => other,
    };
    let fits = |(name, new): (&str, &str)| {
        document.fields().any(|(held, old)| held == name && kind(old) == kind(new))
    };
    patch.fields().all(fits).then(|| document.with(patch))
}
