//! An operator's commands: where a migration stands, and its steps.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;
use snapsync_common::migration::{ApplicationStatus, Phase, Reads, Side, Switch};
use tokio::time::sleep;

use super::{
    Migration,
    phases::{DWELL, Roster, State, Step, Verified},
    record::not_begun,
};
use crate::{Error, config::Name, error::Result};

const NOT_RUNNING: &str = "nothing is being copied: is `run` running?";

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
    /// Rows that had to be copied in this phase, although every application writes both sides.
    pub one_sided: u64,
    /// What stands in the way of the next phase.
    pub blockers: Vec<String>,
}

impl Migration {
    /// Where it stands. It changes nothing.
    pub async fn status(&self) -> Result<MigrationStatus> {
        let Some((mut state, _)) = self.sides.record.read().await? else {
            let first = describe(State::first(), &Roster::new(), vec![not_begun().to_string()]);
            return Ok(MigrationStatus { epoch: 0, ..first });
        };
        let (roster, mut blockers) = (self.roster().read().await?, Vec::new());
        state.observe(&roster);
        if state.switch.phase != Phase::Done {
            blockers = state.blockers(Step::Advance, &roster, self.host.clock.now());
            blockers.extend(self.stall(&state).await);
        }
        if self.published().await?.is_none() {
            let cure =
                format!("start `run`, or if it is paused, `snapsync resume {}`", self.dataset);
            blockers.push(format!("Redis has no switch, so no application can start: {cure}"));
        }
        Ok(describe(state, &roster, blockers))
    }

    /// Why the other side is not being kept up to date, if it should be.
    async fn stall(&self, state: &State) -> Option<String> {
        match self.running(state.copy_from?).await {
            Some(routes) => routes
                .into_iter()
                .find_map(|route| route.error.filter(|_| route.resyncing))
                .map(|cause| format!("the backfill cannot finish: {cause}")),
            None => Some(NOT_RUNNING.into()),
        }
    }

    /// Moves one phase from the epoch `from`, or fails with [`Error::Blocked`] and what stands in the way.
    pub async fn step(&self, step: Step, from: u64) -> Result<MigrationStatus> {
        // The last verify may be hours old, and whatever the copy has lost since would be lost for good.
        if self.state().await?.stakes_the_copy(step) {
            self.when_free(step, from, State::ask_for_verify).await?;
            self.await_verify(from).await?;
        }
        self.when_free(step, from, |state| state.take(step)).await?;
        self.status().await
    }

    /// Makes `edit` if nothing blocks `step`, once the phase has lasted long enough.
    async fn when_free(&self, step: Step, from: u64, edit: impl Fn(&mut State)) -> Result<()> {
        loop {
            let state = self.state().await?;
            let stall = if step == Step::Advance || state.stakes_the_copy(step) {
                self.stall(&state).await
            } else {
                None
            };
            let attempt = self.change(|locked, roster| {
                let mut blockers = locked.state.blockers(step, roster, self.host.clock.now());
                blockers.extend(stall);
                if locked.state.switch.epoch != from {
                    blockers.push("someone else has just changed the phase".into());
                }
                if !blockers.is_empty() {
                    return Err(Error::Blocked(blockers.join("\n")));
                }
                let lasted =
                    locked.state.since.map_or(Duration::ZERO, |since| locked.now.since(since));
                if lasted >= DWELL {
                    edit(&mut locked.state);
                }
                Ok(DWELL.saturating_sub(lasted))
            });
            match attempt.await?.0? {
                Duration::ZERO => return Ok(()),
                wait => sleep(wait).await,
            }
        }
    }

    /// Waits for as long as a verify can be expected.
    async fn await_verify(&self, epoch: u64) -> Result<()> {
        tracing::info!("waiting for a fresh verify");
        loop {
            let (state, roster) = (self.state().await?, self.roster().read().await?);
            let is_coming = state.switch.epoch == epoch && state.laggards(&roster).next().is_none();
            if state.verified.is_some() || !is_coming || self.stall(&state).await.is_some() {
                return Ok(());
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Has `percent` of the ids read from the new tables and, if it is given, replaces the list of further ones.
    pub async fn move_reads(
        &self,
        percent: f64,
        allow: Option<Vec<u64>>,
    ) -> Result<MigrationStatus> {
        let stall = self.stall(&self.state().await?).await;
        let moved = self.change(|locked, _| {
            let Switch { phase, reads, .. } = &mut locked.state.switch;
            let allow = allow.map_or(reads.allow.clone(), FromIterator::from_iter);
            let leaves_truth = match phase.truth() {
                Side::Old => percent > reads.percent || !allow.is_subset(&reads.allow),
                Side::New => percent < reads.percent,
            };
            match stall {
                _ if *phase >= Phase::New => Err(format!(
                    "in the phase {phase} only the new tables are written, so all reads go there"
                )),
                Some(cause) if leaves_truth => {
                    Err(format!("that side may be stale, because {cause}"))
                }
                _ => {
                    (reads.percent, reads.allow) = (percent, allow);
                    Ok(())
                }
            }
        });
        moved.await?.0.map_err(Error::Blocked)?;
        self.status().await
    }

    /// Stops waiting for an application. It must have stopped for good, or its writes may be lost.
    pub async fn forget(&self, application: &Name) -> Result<MigrationStatus> {
        if !self.status().await?.applications.contains_key(application) {
            return Err(Error::Setup(format!("no application named {application} has registered")));
        }
        let gone = ApplicationStatus { confirmed: None, time: self.host.clock.now() };
        self.roster().write(application, Some(gone)).await?;
        self.change(|_, _| ()).await?;
        self.status().await
    }
}

fn describe(state: State, roster: &Roster, blockers: Vec<String>) -> MigrationStatus {
    let mut applications: BTreeMap<_, _> =
        state.switch.applications.iter().map(|name| (name.clone(), true)).collect();
    applications.extend(state.laggards(roster).map(|name| (name.clone(), false)));
    let State { switch: Switch { phase, epoch, reads, .. }, verified, one_sided, .. } = state;
    MigrationStatus { phase, epoch, reads, applications, verified, one_sided, blockers }
}
