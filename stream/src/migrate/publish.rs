//! The switch's dataset, which any of a migration's commands may have to bring up to date.

use std::time::Duration;

use snapsync_collector::{IncrementalPublisher, PublishError};
use snapsync_common::{
    History, Version,
    format::{CatalogEntry, Document, Settings, delta::Delta},
    migration::Switch,
    store::Lease,
};
use tokio::time::{Instant, sleep};

use super::Migration;
use crate::{Error, error::Result};

impl Migration {
    /// The switch that Redis has.
    pub(super) async fn published(&self) -> Result<Option<Switch>> {
        Ok(Switch::read(&*self.host.store, &self.dataset, Version(0))
            .await?
            .map(|(switch, _)| switch))
    }

    /// It is an error if `published`, which must have been read first, is further than `recorded`.
    pub(super) fn is_published(
        &self,
        recorded: &Switch,
        published: Option<Switch>,
    ) -> Result<bool> {
        match published {
            Some(Switch { epoch, phase, .. }) if epoch > recorded.epoch => {
                Err(Error::Setup(format!(
                    "{} is in the phase {phase}, which the table snapsync_migrations knows nothing of: is the route's `sql` still the same database?",
                    self.dataset
                )))
            }
            _ => Ok(published.as_ref() == Some(recorded)),
        }
    }

    /// Publishes the record's switch, unless Redis has it.
    pub(super) async fn publish(&self) -> Result<()> {
        let deadline = Instant::now() + Lease::TTL * 2;
        loop {
            let published = self.published().await?;
            if self.is_published(&self.state().await?.switch, published)? {
                return Ok(());
            }
            let owner = format!("the migration {}", self.name);
            let mut feed = IncrementalPublisher::new(
                self.host.publishing.clone(),
                self.dataset.clone(),
                owner,
                Settings::default(),
            )
            .without_takeover();
            // The record is read under the lease, so an older switch cannot overtake a newer one.
            match feed.open().await {
                Err(PublishError::Busy) if Instant::now() < deadline => {
                    sleep(Duration::from_millis(20)).await
                }
                Err(error) => return Err(error.into()),
                Ok(_) => {
                    let published = self.publish_through(&mut feed).await;
                    feed.close().await;
                    return published;
                }
            }
        }
    }

    async fn publish_through(&self, feed: &mut IncrementalPublisher) -> Result<()> {
        let (json, mut record) = (self.state().await?.switch.encode(), Delta::default());
        record.push(Switch::KEY.as_bytes(), Some(json.as_bytes()));
        Ok(feed.apply(record, json).await?)
    }

    /// Says that the switch is current, which is what its dataset's age counts from.
    pub(super) async fn renew(&self) -> Result<()> {
        let history = History::read(&*self.host.store, &self.dataset, Version(0)).await?;
        if let Some(head) = history.head()? {
            let check = CatalogEntry {
                id: head.id(),
                time: self.host.clock.now(),
                attempted: None,
                collector: None,
            };
            self.host.store.put_catalog_entry(&self.dataset, &check).await?;
        }
        Ok(())
    }
}
