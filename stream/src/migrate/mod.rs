//! Moves a live table to new ones, with no stop of its writes and with a way back.
//!
//! `phases` decides, the `record` keeps what was decided, and `publish` tells the applications.
//! `jobs` runs the streams and the verify, all of which write through the `copier`. `operate` has
//! what an operator does.

mod config;
mod copier;
mod jobs;
mod operate;
mod phases;
mod publish;
mod record;
#[cfg(test)]
mod simulation;

use std::sync::Arc;

use futures_util::TryStreamExt;
use snapsync_common::migration::{
    Switch, {self},
};

use self::{
    config::Parts,
    phases::{Roster, State},
    record::{Record, not_begun},
};
pub use self::{
    config::{MigrationConfig, Migrations},
    operate::MigrationStatus,
    phases::{Step, Verified},
};
use crate::{
    Error, Finding, Host,
    check::source_findings,
    config::{Name, StreamConfig, Streams},
    error::Result,
    targets::{Tables, Target},
};

/// One migration, for an operator's commands and for its jobs.
pub struct Migration {
    host: Host,
    name: Name,
    /// The dataset of its switch.
    dataset: Name,
    route: Name,
    forward: StreamConfig,
    backward: Vec<StreamConfig>,
    sides: Arc<Sides>,
}

struct Sides {
    old: Tables,
    new: Tables,
    record: Record,
}

impl Sides {
    fn forget(&self) {
        self.old.forget();
        self.new.forget();
    }
}

impl Migration {
    /// It connects when it is first used.
    pub fn new(
        host: &Host,
        name: &Name,
        config: &MigrationConfig,
        streams: &Streams,
    ) -> Result<Self> {
        let Parts { route, old, new, forward, backward } = config.parts(streams)?;
        let key = forward.routes[&route].key();
        let record = Record::new(name.clone(), &old, &new, key)?;
        let sides =
            Sides { old: Tables::new(old, key)?, new: Tables::new(new, key)?, record }.into();
        let dataset = Switch::dataset(name).map_err(|error| Error::Setup(error.to_string()))?;
        Ok(Self {
            host: host.clone(),
            name: name.clone(),
            dataset,
            route,
            forward,
            backward,
            sides,
        })
    }

    fn roster(&self) -> migration::ApplicationRegistry<'_> {
        migration::ApplicationRegistry { store: &*self.host.store, migration: &self.name }
    }

    /// What would keep the way back from working. [`check`](crate::check) covers the way there.
    pub async fn check(&self) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        self.sides.record.read().await?;
        for (config, database) in self.backward.iter().zip(&self.sides.new.databases) {
            let about = |found: Finding| Finding {
                message: format!("for the way back, {database}: {}", found.message),
                ..found
            };
            findings.extend(source_findings(database, config).await?.into_iter().map(about));
        }
        Ok(findings)
    }

    /// Makes the record, unless there is one.
    async fn begin(&self, may_overwrite: bool) -> Result<()> {
        if self.sides.record.read().await?.is_some() {
            return Ok(());
        }
        self.sides.old.probe().await?;
        self.sides.new.probe().await?;
        if let Some(fatal) = self.check().await?.into_iter().find(|finding| finding.is_fatal) {
            return Err(Error::Setup(fatal.message));
        }
        self.is_published(&State::first().switch, self.published().await?)?;
        let mut rows =
            self.sides.new.scan(false).try_filter(|rows| std::future::ready(!rows.is_empty()));
        if !may_overwrite && rows.try_next().await?.is_some() {
            return Err(Error::Setup("the new tables have rows, which the copy would replace with those of the old table: if that is meant, pass --overwrite".into()));
        }
        // An earlier migration of this name may have left some.
        for name in self.roster().read().await?.keys() {
            self.roster().write(name, None).await?;
        }
        self.sides.record.create().await
    }

    /// Brings the record up to date with the applications, and the switch with the record.
    async fn keep_up(&self) -> Result<(State, Roster)> {
        let (state, roster) = (self.state().await?, self.roster().read().await?);
        let mut observed = state.clone();
        observed.observe(&roster);
        let has_leavers = roster.values().any(|presence| presence.confirmed.is_none());
        if has_leavers || observed != state || state.since.is_none() {
            return self.change(|_, _| ()).await.map(|((), state, roster)| (state, roster));
        }
        self.publish().await.map(|()| (state, roster))
    }

    async fn state(&self) -> Result<State> {
        Ok(self.sides.record.read().await?.ok_or_else(not_begun)?.0)
    }

    /// Changes the state under its lock, and then publishes the switch.
    async fn change<T>(
        &self,
        edit: impl FnOnce(&mut record::Locked<'_>, &Roster) -> T,
    ) -> Result<(T, State, Roster)> {
        self.publish().await?;
        let mut locked = self.sides.record.lock().await?;
        let (roster, published) = (self.roster().read().await?, self.published().await?);
        // An application that joins goes by what is published, so the time in a phase counts from then.
        let is_published =
            published.is_some_and(|switch| switch.epoch == locked.state.switch.epoch);
        locked.state.since = is_published.then(|| locked.state.since.unwrap_or(locked.now));
        locked.state.observe(&roster);
        let edited = edit(&mut locked, &roster);
        let state = locked.save().await?;
        self.publish().await?;
        for (name, _) in roster.iter().filter(|(_, presence)| presence.confirmed.is_none()) {
            self.roster().write(name, None).await?;
        }
        Ok((edited, state, roster))
    }
}
