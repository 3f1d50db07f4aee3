//! Moves a live table to new tables. Writes never stop, and all steps but the last can be undone.
//!
//! - `config` derives the streams of a migration from its route.
//! - `phases` has the state, and the pure rules for changing it. `simulation` tests those rules.
//! - `state_row` stores the state in the new database, and `publish` copies the switch from there
//!   to Redis, where the applications read it.
//! - `runner` runs the streams of the current phase, and `verification` compares the two sides.
//!   Both write rows only through the `copier`, which `stream_target` connects to the streams.
//! - `decision` tells an expected difference from a write to one side only, and `one_sided` keeps
//!   the rows of such writes. `postponed` has the keys for which it is too early to tell.
//! - `privileges` checks that the users may do all this.
//! - `commands` has the commands of an operator.
//!
//! A *side* is either the old table or the set of new tables. In each phase, one side is the source
//! of truth, and rows are copied from it to the other side.

mod commands;
mod config;
mod copier;
mod decision;
mod one_sided;
mod phases;
mod postponed;
mod privileges;
mod publish;
mod runner;
#[cfg(test)]
mod simulation;
mod state_row;
mod stream_target;
mod verification;

use std::sync::Arc;

use futures_util::TryStreamExt;
use snapsync_collector::Schedule;
use snapsync_common::migration::ApplicationRegistry;

pub use self::{
    commands::MigrationStatus,
    config::{MigrationConfig, Migrations},
    phases::{MigrationStep, VerifySummary},
};
use self::{
    config::{MigrationPlan, switch_dataset},
    phases::{ApplicationStatuses, MigrationState},
    state_row::{LockedState, StateRow, not_started_error},
};
use crate::{
    Error,
    check::check_source,
    config::{Name, StreamConfig, Streams},
    context::StreamContext,
    error::Result,
    model::Finding,
    targets::{ScanContent, SqlTarget, Target},
};

/// A handle on one migration. It runs the migration's jobs, and an operator's commands.
pub struct Migration {
    context: StreamContext,
    name: Name,
    /// The dataset in which the switch is published.
    dataset: Name,
    route: Name,
    /// The stream from the old table to the new tables.
    forward: StreamConfig,
    /// The streams from the new tables to the old table, one for each new server.
    backward: Vec<StreamConfig>,
    verify_schedule: Option<Schedule>,
    sides: Arc<MigrationTables>,
}

/// The tables on both sides, and the state row that says in which direction rows may be copied.
struct MigrationTables {
    old: SqlTarget,
    new: SqlTarget,
    state_row: StateRow,
}

impl MigrationTables {
    /// Forgets the cached table schemas, because someone may have changed the tables.
    fn invalidate_cache(&self) {
        self.old.invalidate_cache();
        self.new.invalidate_cache();
    }
}

/// The state of a migration, with the application statuses that it already takes into account.
struct ObservedState {
    state: MigrationState,
    applications: ApplicationStatuses,
}

impl Migration {
    /// Creates the handle. It connects to the databases when it is first used.
    pub fn new(
        context: &StreamContext,
        name: &Name,
        config: &MigrationConfig,
        streams: &Streams,
    ) -> Result<Self> {
        let MigrationPlan { route, old, new, forward, backward, verify_schedule } =
            config.plan(streams)?;
        let key_columns = forward.routes[&route].key_columns();
        let state_row = StateRow::new(name.clone(), &old, &new, key_columns)?;
        let old = SqlTarget::new(old, key_columns)?;
        let new = SqlTarget::new(new, key_columns)?;
        Ok(Self {
            context: context.clone(),
            name: name.clone(),
            dataset: switch_dataset(name)?,
            route,
            forward,
            backward,
            verify_schedule,
            sides: Arc::new(MigrationTables { old, new, state_row }),
        })
    }

    /// Returns the missing privileges, and the problems that would stop rows from being copied back
    /// to the old table.
    ///
    /// [`check`](crate::check) covers the rest of the forward direction.
    pub async fn check(&self) -> Result<Vec<Finding>> {
        // The read fails if the migration was started with other tables than the config names.
        self.sides.state_row.read().await?;
        let key_columns = self.forward.routes[&self.route].key_columns();
        let mut findings = self.sides.check_privileges(&key_columns[0]).await?;
        for (config, database) in self.backward.iter().zip(&self.sides.new.databases) {
            for finding in check_source(&self.context, &self.name, config).await? {
                let message = format!("for the way back, {database}: {}", finding.message);
                findings.push(Finding { message, ..finding });
            }
        }
        Ok(findings)
    }

    fn registry(&self) -> ApplicationRegistry<'_> {
        ApplicationRegistry { store: &*self.context.store, migration: &self.name }
    }

    /// Checks both sides and creates the state row. If the row exists, it only creates the
    /// tables that an earlier release did not have.
    async fn initialize(&self, may_overwrite: bool) -> Result<()> {
        if self.sides.state_row.read().await?.is_some() {
            return self.sides.state_row.create_tables().await;
        }
        self.sides.old.check().await?;
        self.sides.new.check().await?;
        let findings = self.check().await?;
        if let Some(fatal) = findings.into_iter().find(|finding| finding.is_fatal) {
            return Err(Error::Setup(fatal.message));
        }
        let published = self.read_published_switch().await?;
        self.check_published_is_not_ahead(published.as_ref(), &MigrationState::initial().switch)?;
        if !may_overwrite && self.new_tables_have_rows().await? {
            let message = "the new tables have rows, which the copy would replace with those of \
                the old table: if that is meant, pass --overwrite";
            return Err(Error::Setup(message.into()));
        }
        // An earlier migration with this name may have left application statuses behind.
        for application in self.registry().read().await?.keys() {
            self.registry().write(application, None).await?;
        }
        self.sides.state_row.create().await
    }

    async fn new_tables_have_rows(&self) -> Result<bool> {
        let mut chunks = self.sides.new.scan(ScanContent::Keys);
        while let Some(rows) = chunks.try_next().await? {
            if !rows.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Updates the state from the application statuses, and the published switch from the state.
    ///
    /// It locks the state row only if there is something to change.
    async fn reconcile(&self) -> Result<ObservedState> {
        let state = self.read_state().await?;
        let applications = self.registry().read().await?;
        let mut updated = state.clone();
        updated.observe(&applications);
        let has_departures = applications.values().any(|status| status.confirmed.is_none());
        if has_departures || updated != state || state.published_at.is_none() {
            let ((), observed) = self.update_state(|_, _| ()).await?;
            return Ok(observed);
        }
        self.publish_switch().await?;
        Ok(ObservedState { state, applications })
    }

    /// Reads the state without a lock. It fails if the migration has not started.
    async fn read_state(&self) -> Result<MigrationState> {
        self.sides.state_row.read().await?.ok_or_else(not_started_error)
    }

    /// Calls `edit` while the state row is locked, saves the state, and publishes the switch.
    ///
    /// Returns the result of `edit`, and the saved state. The state is saved even if `edit` changes
    /// nothing, because this function also records which applications have joined or left.
    async fn update_state<T>(
        &self,
        edit: impl FnOnce(&mut LockedState<'_>, &ApplicationStatuses) -> T,
    ) -> Result<(T, ObservedState)> {
        self.publish_switch().await?;
        let mut locked = self.sides.state_row.lock().await?;
        let applications = self.registry().read().await?;
        let published = self.read_published_switch().await?;

        // An application that joins follows the published switch. Therefore, the time in a phase
        // counts from when the phase was published.
        let is_published =
            published.is_some_and(|switch| switch.epoch == locked.state.switch.epoch);
        if !is_published {
            locked.state.published_at = None;
        } else if locked.state.published_at.is_none() {
            locked.state.published_at = Some(locked.now);
        }
        locked.state.observe(&applications);
        let output = edit(&mut locked, &applications);
        let state = locked.save().await?;
        self.publish_switch().await?;

        // The saved state no longer lists applications that have left, so delete their statuses.
        for (application, status) in &applications {
            if status.confirmed.is_none() {
                self.registry().write(application, None).await?;
            }
        }
        Ok((output, ObservedState { state, applications }))
    }
}
