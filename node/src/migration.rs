//! An application's side of a migration: which tables to write and read, one transaction at a time.
//!
//! ```no_run
//! # use snapsync_node::{Node, migration::Side};
//! # async fn example(node: Node) -> Result<(), Box<dyn std::error::Error>> {
//! let migration = node.join("points", "api-1").await?;
//!
//! let switch = migration.pin()?; // hold it until the transaction has ended
//! for side in switch.phase.writes() {
//!     // Lock the row on this side.
//! }
//! // Read it from `switch.phase.truth()`, write it whole to each side, and commit the truth first.
//! drop(switch);
//!
//! let reads_new = migration.pin()?.read_side(42) == Side::New;
//! migration.leave().await?;
//! # Ok(()) }
//! ```

use std::{
    ops::Deref,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
pub use snapsync_common::migration::{Phase, Reads, Side, Switch};
use snapsync_common::{
    DatasetName, InvalidName, Version,
    migration::{ApplicationRegistry, ApplicationStatus, SWITCH_TTL},
};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::Node;

const CHECK_IN: Duration = Duration::from_millis(250);
/// The most applications in one migration.
const MOST: usize = 1000;

/// Why an application has no switch to go by, and so must not write.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NoSwitch {
    /// A name is not valid.
    #[error("{0}")]
    Invalid(String),
    /// Redis has no current switch for that migration.
    #[error("Redis has no current switch for this migration: is `snapsync migrate` running?")]
    Unknown,
    /// Try again later.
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

/// An application's part in a migration. It confirms each phase once no pin of an earlier one is left.
///
/// If it is dropped without [`leave`](Self::leave), the migration waits for its name to come back.
#[derive(Debug)]
pub struct Migration {
    seat: Seat,
    view: Arc<Mutex<View>>,
    task: AbortOnDropHandle<()>,
}

/// The switch as it was when a transaction began. The migration cannot leave it behind while it is held.
#[derive(Clone, Debug)]
pub struct Pinned(Arc<Switch>);

#[derive(Debug)]
struct View {
    current: Arc<Switch>,
    /// Earlier switches, which may still be pinned.
    retired: Vec<Weak<Switch>>,
    expires: Option<Instant>,
}

/// An application's name in a migration.
#[derive(Clone, Debug)]
pub(crate) struct Seat {
    node: Node,
    migration: DatasetName,
    pub(crate) application: DatasetName,
}

impl Node {
    /// Takes part in a migration. `application` must be this process's alone, and the same after a restart.
    pub async fn join(&self, migration: &str, application: &str) -> Result<Migration, NoSwitch> {
        let (seat, asked) = (Seat::new(self, migration, application)?, Instant::now());
        let (switch, mut version) = seat.check_in(0, None).await?;
        let view = View {
            expires: seat.expiry(&switch, asked),
            current: switch.into(),
            retired: Vec::new(),
        };
        let view = Arc::new(Mutex::new(view));
        let (own, shared) = (seat.clone(), view.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let (confirmed, asked) = (shared.lock().confirmed(), Instant::now());
                match own.check_in(confirmed, Some(version)).await {
                    Ok((switch, newest)) => {
                        version = newest;
                        shared.lock().switch_to(own.expiry(&switch, asked), switch);
                    }
                    Err(_) => version = Version(0),
                }
                sleep(CHECK_IN).await;
            }
        }));
        Ok(Migration { seat, view, task })
    }
}

impl Migration {
    /// The switch for one transaction. It touches nothing outside the process.
    ///
    /// It fails only if Redis is lost before the migration has recorded this application.
    pub fn pin(&self) -> Result<Pinned, NoSwitch> {
        let view = self.view.lock();
        match view.expires {
            Some(expires) if Instant::now() >= expires => Err(NoSwitch::Unknown),
            _ => Ok(Pinned(view.current.clone())),
        }
    }

    /// Waits until no pin is left, and tells the migration not to wait for this application any more.
    pub async fn leave(self) -> Result<(), NoSwitch> {
        self.task.abort();
        let _cancelled = self.task.await;
        while self.view.lock().is_pinned() {
            sleep(CHECK_IN / 10).await;
        }
        self.seat.leave().await
    }
}

impl Deref for Pinned {
    type Target = Switch;

    fn deref(&self) -> &Switch {
        &self.0
    }
}

impl View {
    fn confirmed(&self) -> u64 {
        self.retired
            .iter()
            .filter_map(Weak::upgrade)
            .fold(self.current.epoch, |lowest, pinned| lowest.min(pinned.epoch))
    }

    fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.current) > 1
            || self.retired.iter().any(|switch| switch.strong_count() > 0)
    }

    fn switch_to(&mut self, expires: Option<Instant>, switch: Switch) {
        if switch.epoch >= self.current.epoch {
            let former = std::mem::replace(&mut self.current, switch.into());
            self.retired.retain(|switch| switch.strong_count() > 0);
            self.retired.push(Arc::downgrade(&former));
            self.expires = expires;
        }
    }
}

impl Seat {
    pub(crate) fn new(node: &Node, migration: &str, application: &str) -> Result<Self, NoSwitch> {
        Ok(Self {
            node: node.clone(),
            migration: migration.parse()?,
            application: application.parse()?,
        })
    }

    fn roster(&self) -> ApplicationRegistry<'_> {
        ApplicationRegistry { store: &*self.node.0.store, migration: &self.migration }
    }

    fn expiry(&self, switch: &Switch, asked: Instant) -> Option<Instant> {
        (!switch.applications.contains(&self.application)).then(|| asked + SWITCH_TTL)
    }

    /// Confirms an epoch, and gives the switch: from the store, since a copy may be any age.
    pub(crate) async fn check_in(
        &self,
        confirmed: u64,
        since: Option<Version>,
    ) -> Result<(Switch, Version), NoSwitch> {
        let (store, dataset) = (&*self.node.0.store, Switch::dataset(&self.migration)?);
        let served =
            self.node.snapshot(dataset.as_str()).map_or(Version(0), |snapshot| snapshot.version());
        let found = Switch::read(store, &dataset, served.max(since.unwrap_or_default())).await?;
        if confirmed == 0 {
            let (roster, epoch) =
                (self.roster().read().await?, found.as_ref().ok_or(NoSwitch::Unknown)?.0.epoch);
            // Redis may have come back from an old copy. Given time to check in, the others know better.
            if store.uptime().await? < CHECK_IN * 4 {
                return Err(NoSwitch::Unavailable("Redis has only just started".into()));
            }
            if let Some((name, _)) = roster.iter().find(|(_, other)| other.confirmed > Some(epoch))
            {
                return Err(NoSwitch::Unavailable(format!(
                    "{name} has confirmed a later epoch than Redis has: see `snapsync migrate` and its `status`"
                )));
            }
            if roster.len() >= MOST && !roster.contains_key(&self.application) {
                return Err(NoSwitch::Invalid(format!(
                    "a migration is limited to {MOST} applications"
                )));
            }
        }
        // It speaks up even if Redis has gone back, which warns those that join.
        if found.is_some() || since.is_some() || served > Version(0) {
            self.say(Some(confirmed)).await?;
        }
        found.filter(|(switch, _)| switch.epoch >= confirmed).ok_or(NoSwitch::Unknown)
    }

    pub(crate) async fn leave(&self) -> Result<(), NoSwitch> {
        let switch =
            Switch::read(&*self.node.0.store, &Switch::dataset(&self.migration)?, Version(0))
                .await?;
        let is_known = switch.ok_or(NoSwitch::Unknown)?.0.applications.contains(&self.application)
            || self.roster().read().await?.contains_key(&self.application);
        if is_known { self.say(None).await } else { Ok(()) }
    }

    async fn say(&self, confirmed: Option<u64>) -> Result<(), NoSwitch> {
        let presence = ApplicationStatus { confirmed, time: self.node.0.clock.now() };
        Ok(self.roster().write(&self.application, Some(presence)).await?)
    }
}
