//! An application's side of a migration: it says which tables each transaction writes and reads.
//!
//! ```no_run
//! # use snapsync_node::{Node, migration::Side};
//! # async fn example(node: Node) -> Result<(), Box<dyn std::error::Error>> {
//! let migration = node.join("points", "api-1").await?;
//!
//! let switch = migration.pin()?; // keep it until the transaction has ended
//! for side in switch.phase.writes() {
//!     // Lock the row on this side.
//! }
//! // Read the row from `switch.phase.truth()`, and write the whole row to each side.
//! // Commit the side of `truth()` first.
//! drop(switch);
//!
//! let reads_new = migration.pin()?.read_side(42) == Side::New;
//! migration.leave().await?;
//! # Ok(()) }
//! ```

// This file has the API for applications, and `registration` has the calls to the store.
mod registration;

use std::{
    ops::Deref,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
pub use snapsync_common::migration::{Phase, Reads, Side, Switch};
use snapsync_common::{InvalidName, Version};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::registration::Registration;
use crate::Node;

/// How often an application confirms its epoch and reads the switch.
const CHECK_IN_INTERVAL: Duration = Duration::from_millis(250);
/// How often an application that is leaving checks whether its last pin is gone.
const PIN_CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// Why an application has no usable switch. Without one, it must not write.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoSwitch {
    /// A name is not valid, or the migration has too many applications.
    #[error("{0}")]
    Invalid(String),
    /// Redis has no current switch for that migration.
    #[error("Redis has no current switch for this migration: is `snapsync migrate` running?")]
    Unknown,
    /// The switch cannot be read or trusted now. Try again later.
    #[error("{0}")]
    Unavailable(String),
}

impl From<snapsync_common::Error> for NoSwitch {
    fn from(error: snapsync_common::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<InvalidName> for NoSwitch {
    fn from(error: InvalidName) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// An application's membership in a migration.
///
/// It confirms each new phase as soon as no [`Pinned`] switch of an earlier phase is left. If you
/// drop it without calling [`leave`](Self::leave), the migration waits until an application with
/// the same name joins again.
#[derive(Debug)]
pub struct Migration {
    registration: Registration,
    state: Arc<Mutex<SwitchState>>,
    check_in_task: AbortOnDropHandle<()>,
}

/// The switch as it was when a transaction began.
///
/// While this value exists, the application does not confirm a later phase, so the migration waits.
#[derive(Clone, Debug)]
pub struct Pinned(Arc<Switch>);

/// The switches that an application uses.
#[derive(Debug)]
struct SwitchState {
    current: Arc<Switch>,
    /// Earlier switches, which transactions may still have pinned.
    previous: Vec<Weak<Switch>>,
    /// When `current` becomes unusable. It never does once it lists this application.
    expires_at: Option<Instant>,
}

impl Node {
    /// Joins a migration.
    ///
    /// `application` must be unique to this process, and must stay the same after a restart.
    pub async fn join(&self, migration: &str, application: &str) -> Result<Migration, NoSwitch> {
        let registration = Registration::new(self, migration, application)?;
        let requested_at = Instant::now();
        let (switch, version) = registration.check_in(0, None).await?;
        let expires_at = registration.switch_ttl(&switch).map(|ttl| requested_at + ttl);
        let state = Arc::new(Mutex::new(SwitchState::new(switch, expires_at)));
        let task = tokio::spawn(run_check_ins(registration.clone(), state.clone(), version));
        Ok(Migration { registration, state, check_in_task: AbortOnDropHandle::new(task) })
    }
}

/// Confirms the application's epoch and reads the switch, until the task is aborted.
///
/// `since` is the version of the switch's dataset that was read last.
async fn run_check_ins(
    registration: Registration,
    state: Arc<Mutex<SwitchState>>,
    mut since: Version,
) {
    loop {
        let confirmed = state.lock().lowest_epoch_in_use();
        let requested_at = Instant::now();
        match registration.check_in(confirmed, Some(since)).await {
            Ok((switch, version)) => {
                since = version;
                let expires_at = registration.switch_ttl(&switch).map(|ttl| requested_at + ttl);
                state.lock().update(switch, expires_at);
            }
            // The store may have lost that version, so the next read accepts earlier ones too.
            Err(_) => since = Version(0),
        }
        sleep(CHECK_IN_INTERVAL).await;
    }
}

impl Migration {
    /// Returns the switch for one transaction. This touches nothing outside the process.
    ///
    /// It fails only if Redis is lost before the migration has recorded this application.
    pub fn pin(&self) -> Result<Pinned, NoSwitch> {
        self.state.lock().pin()
    }

    /// Waits until no pin is left, and then tells the migration to stop waiting for this
    /// application.
    pub async fn leave(self) -> Result<(), NoSwitch> {
        self.check_in_task.abort();
        // The task was just aborted, so its result is only the cancellation.
        let _ = self.check_in_task.await;
        while self.state.lock().is_pinned() {
            sleep(PIN_CHECK_INTERVAL).await;
        }
        self.registration.leave().await
    }
}

impl Deref for Pinned {
    type Target = Switch;

    fn deref(&self) -> &Switch {
        &self.0
    }
}

impl SwitchState {
    fn new(switch: Switch, expires_at: Option<Instant>) -> Self {
        Self { current: Arc::new(switch), previous: Vec::new(), expires_at }
    }

    fn pin(&self) -> Result<Pinned, NoSwitch> {
        if self.expires_at.is_some_and(|expires_at| Instant::now() >= expires_at) {
            return Err(NoSwitch::Unknown);
        }
        Ok(Pinned(self.current.clone()))
    }

    /// Returns the lowest epoch that a transaction uses or may still pin. This is safe to confirm.
    fn lowest_epoch_in_use(&self) -> u64 {
        let pinned = self.previous.iter().filter_map(Weak::upgrade);
        pinned.map(|switch| switch.epoch).fold(self.current.epoch, u64::min)
    }

    fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.current) > 1
            || self.previous.iter().any(|switch| switch.strong_count() > 0)
    }

    /// Makes `switch` the current one, unless it is from an earlier epoch.
    fn update(&mut self, switch: Switch, expires_at: Option<Instant>) {
        if switch.epoch < self.current.epoch {
            return;
        }
        let replaced = std::mem::replace(&mut self.current, Arc::new(switch));
        self.previous.retain(|switch| switch.strong_count() > 0);
        self.previous.push(Arc::downgrade(&replaced));
        self.expires_at = expires_at;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn switch(epoch: u64) -> Switch {
        let mut switch = Switch::default();
        switch.epoch = epoch;
        switch
    }

    #[test]
    fn an_epoch_is_confirmed_only_after_the_pins_of_earlier_epochs_are_gone() {
        let mut state = SwitchState::new(switch(1), None);
        let pinned = state.pin().unwrap();
        state.update(switch(2), None);
        assert_eq!(state.lowest_epoch_in_use(), 1);
        assert!(state.is_pinned());

        drop(pinned);
        assert_eq!(state.lowest_epoch_in_use(), 2);
        assert!(!state.is_pinned());
    }

    #[test]
    fn a_switch_from_an_earlier_epoch_is_ignored() {
        let mut state = SwitchState::new(switch(2), None);
        state.update(switch(1), None);
        assert_eq!(state.pin().unwrap().epoch, 2);
    }

    #[test]
    fn an_expired_switch_cannot_be_pinned_until_it_is_read_again() {
        let mut state = SwitchState::new(switch(1), Some(Instant::now()));
        assert!(state.pin().is_err());

        state.update(switch(1), None);
        assert!(state.pin().is_ok());
    }
}
