//! Moves a live table to new ones, with no stop of its writes and with a way back.
//!
//! `phases` decides, the `record` keeps what was decided, and `publish` tells the applications.
//! `jobs` runs the streams and the verify, all of which write through the `copier`.

mod config;
mod copier;
mod jobs;
mod phases;
mod publish;
mod record;
#[cfg(test)]
mod simulation;

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;
use snapsync_common::switch::{self, Phase, Presence, Reads, Switch};

use self::{
    config::Parts,
    phases::{DWELL, Roster, State},
    record::{Record, not_begun},
};
pub use self::{
    config::{MigrationConfig, Migrations},
    phases::{Step, Verified},
};
use crate::{
    Error, Finding, Host,
    check::source_findings,
    config::{Name, StreamConfig, Streams},
    error::Result,
    origin::Database,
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

/// Where a migration stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MigrationStatus {
    /// Its phase.
    pub phase: Phase,
    /// Counts the changes of phase.
    pub epoch: u64,
    /// Which reads go to the new tables while both sides are written.
    pub reads: Reads,
    /// Each application, and whether it has confirmed the phase.
    pub applications: BTreeMap<Name, bool>,
    /// The last verify in this phase.
    pub verified: Option<Verified>,
    /// What stands in the way of the next phase.
    pub blockers: Vec<String>,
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
        let (record, key) = (
            Record::new(Database::new(&new.servers[0])?, &new.name(0).0, name.clone()),
            forward.routes[&route].key(),
        );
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

    fn roster(&self) -> switch::Roster<'_> {
        switch::Roster { store: &*self.host.store, migration: &self.name }
    }

    /// What would keep the way back from working. [`check`](crate::check) covers the way there.
    pub async fn check(&self) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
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
    async fn begin(&self) -> Result<()> {
        if self.sides.record.read().await?.is_some() {
            return Ok(());
        }
        self.sides.old.probe().await?;
        self.sides.new.probe().await?;
        if let Some(fatal) = self.check().await?.into_iter().find(|finding| finding.is_fatal) {
            return Err(Error::Setup(fatal.message));
        }
        self.is_published(&State::first().switch, self.published().await?)?;
        self.sides.record.create().await
    }

    /// Brings the record up to date with the applications, and the switch with the record.
    async fn keep_up(&self) -> Result<(State, Roster)> {
        let (state, roster) = (self.state().await?, self.roster().read().await?);
        let mut observed = state.clone();
        observed.observe(&roster);
        let has_leavers = roster.values().any(|presence| presence.confirmed.is_none());
        if has_leavers || observed != state || state.since.is_none() {
            return self.change(|_, _| Ok(())).await;
        }
        self.publish().await.map(|()| (state, roster))
    }

    async fn state(&self) -> Result<State> {
        Ok(self.sides.record.read().await?.ok_or_else(not_begun)?.0)
    }

    /// Changes the state under its lock, and then publishes the switch.
    async fn change(
        &self,
        edit: impl FnOnce(&mut record::Locked<'_>, &Roster) -> Result<()>,
    ) -> Result<(State, Roster)> {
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
        edited.map(|()| (state, roster))
    }

    /// Where it stands. It changes nothing.
    pub async fn status(&self) -> Result<MigrationStatus> {
        let Some((state, _)) = self.sides.record.read().await? else {
            let first = self.describe((State::first(), Roster::new()));
            return Ok(MigrationStatus {
                epoch: 0,
                blockers: vec![not_begun().to_string()],
                ..first
            });
        };
        Ok(self.describe((state, self.roster().read().await?)))
    }

    fn describe(&self, (mut state, roster): (State, Roster)) -> MigrationStatus {
        state.observe(&roster);
        let mut applications: BTreeMap<_, _> =
            state.switch.applications.iter().map(|name| (name.clone(), true)).collect();
        applications.extend(state.laggards(&roster).map(|name| (name.clone(), false)));
        let Switch { phase, epoch, reads, .. } = state.switch.clone();
        let blockers = if phase == Phase::Done {
            Vec::new()
        } else {
            state.blockers(Step::Advance, &roster, self.host.clock.now())
        };
        MigrationStatus { phase, epoch, reads, applications, verified: state.verified, blockers }
    }

    /// Moves one phase from the epoch `from`, or fails with [`Error::Blocked`] and what stands in the way.
    pub async fn step(&self, step: Step, from: u64) -> Result<MigrationStatus> {
        loop {
            let mut wait = std::time::Duration::ZERO;
            let changed = self.change(|locked, roster| {
                let mut blockers = locked.state.blockers(step, roster, self.host.clock.now());
                blockers.extend(
                    (locked.state.switch.epoch != from)
                        .then(|| "someone else has just changed the phase".into()),
                );
                if !blockers.is_empty() {
                    return Err(Error::Blocked(blockers.join("\n")));
                }
                wait = locked
                    .state
                    .since
                    .map_or(DWELL, |since| DWELL.saturating_sub(locked.now.since(since)));
                if wait.is_zero() {
                    locked.state.take(step);
                }
                Ok(())
            });
            match changed.await? {
                changed if wait.is_zero() => return Ok(self.describe(changed)),
                _ => tokio::time::sleep(wait).await,
            }
        }
    }

    /// Has `percent` of the ids read from the new tables and, if it is given, replaces the list of further ones.
    pub async fn move_reads(
        &self,
        percent: f64,
        allow: Option<Vec<u64>>,
    ) -> Result<MigrationStatus> {
        let changed = self.change(|locked, _| {
            let switch = &mut locked.state.switch;
            if switch.phase >= Phase::New {
                return Err(Error::Blocked(format!(
                    "in the phase {} only the new tables are written, so all reads go there",
                    switch.phase
                )));
            }
            switch.reads.percent = percent;
            switch.reads.allow =
                allow.map_or(std::mem::take(&mut switch.reads.allow), FromIterator::from_iter);
            Ok(())
        });
        Ok(self.describe(changed.await?))
    }

    /// Stops waiting for an application. It must have stopped for good, or its writes may be lost.
    pub async fn forget(&self, application: &Name) -> Result<MigrationStatus> {
        if !self.status().await?.applications.contains_key(application) {
            return Err(Error::Setup(format!("no application named {application} has registered")));
        }
        self.roster()
            .write(application, Some(Presence { confirmed: None, time: self.host.clock.now() }))
            .await?;
        Ok(self.describe(self.change(|_, _| Ok(())).await?))
    }
}
