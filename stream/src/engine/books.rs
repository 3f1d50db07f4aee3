//! A leader's dealings with the ledger: one round trip at a time, beside its deliveries.

use std::{collections::BTreeMap, time::Duration};

use snapsync_common::{Error::Fenced, store::Lease};
use tokio::time::{Instant, sleep};

use super::{Assignment, Role, route::Hold};
use crate::{
    Error, Parked, Request, StreamStatus,
    checkpoint::Checkpoint,
    error::Result,
    ledger::{Leader, Ledger},
    status::registry,
};

/// A leader that could not renew its lease for this long stops delivering, before another can start.
const TRUST: Duration = Duration::from_secs(8);
/// How often the lease is renewed, the status written and requests are read.
const ROUND: Duration = Duration::from_millis(250);

pub(super) struct Books {
    clerk: Clerk,
    /// The checkpoints that the ledger is known to have.
    saved: BTreeMap<String, Checkpoint>,
    confirmed: Instant,
    last_round: Option<Instant>,
    pub(super) is_busy: bool,
}

/// What one errand to the ledger takes along.
#[derive(Default)]
pub(super) struct Errand {
    pub(super) parked: Vec<(String, Option<Parked>)>,
    /// They keep the checkpoints behind the changes in `parked`, until those are safe.
    pub(super) holds: Vec<Hold>,
    pub(super) checkpoints: BTreeMap<String, Checkpoint>,
    /// The ids of the requests that are done.
    pub(super) answered: Vec<String>,
    /// Up to here a broker's messages may be acknowledged afterwards.
    pub(super) receipt: u64,
    /// With a status, it is a whole round.
    pub(super) status: Option<StreamStatus>,
}

pub(super) enum Reply {
    /// With the open requests, and the time before the lease was renewed, after a whole round.
    Saved(Option<(BTreeMap<String, Request>, Instant)>),
    /// The lease had lapsed or was lost, and is held again. The ledger may lack anything.
    Regained,
    /// Another process leads, or has led since.
    Deposed,
}

#[derive(Clone)]
pub(super) struct Clerk {
    ledger: Ledger,
    lease: Lease,
    /// Where the status goes, and under which name.
    registry: Option<(Ledger, String)>,
}

impl Books {
    pub(super) fn new(ledger: &Ledger, lease: &Lease, assignment: &Assignment) -> Self {
        let registry = (assignment.role == Role::Leader)
            .then(|| (registry(&assignment.host), assignment.name.to_string()));
        let clerk = Clerk { ledger: ledger.clone(), lease: lease.clone(), registry };
        // Starting renews the lease each second.
        Self {
            clerk,
            saved: BTreeMap::new(),
            confirmed: Instant::now(),
            last_round: None,
            is_busy: false,
        }
    }

    pub(super) fn may_deliver(&self, now: Instant) -> bool {
        now < self.confirmed + TRUST
    }

    /// Whether the next errand is to be a whole round.
    pub(super) fn is_round_due(&mut self, now: Instant) -> bool {
        self.last_round.take_if(|last| now >= *last + ROUND);
        self.last_round.is_none().then(|| self.last_round = Some(now)).is_some()
    }

    /// Leaves out of `errand` what the ledger has, and gives the clerk to run it.
    pub(super) fn begin(&mut self, errand: &mut Errand) -> Clerk {
        errand.checkpoints.retain(|route, checkpoint| self.saved.get(route) != Some(checkpoint));
        self.is_busy = true;
        self.clerk.clone()
    }

    pub(super) fn end(&mut self, errand: &mut Errand, reply: &Result<Reply>) {
        self.is_busy = false;
        match reply {
            Ok(Reply::Saved(round)) => {
                self.saved.append(&mut errand.checkpoints);
                self.confirmed = round.as_ref().map_or(self.confirmed, |(_, renewed)| *renewed);
            }
            _ => (self.saved, self.last_round) = Default::default(),
        }
    }
}

impl Clerk {
    pub(super) async fn run(&self, errand: &Errand) -> Result<Reply> {
        let (ledger, began) = (&self.ledger, Instant::now());
        match self.save(errand).await {
            Err(Fenced) => {
                let is_free = ledger.store.acquire(&self.lease).await?;
                let is_unbroken = ledger
                    .read::<Leader>()
                    .await?
                    .values()
                    .all(|last| last.token == self.lease.token);
                Ok(if is_free && is_unbroken { Reply::Regained } else { Reply::Deposed })
            }
            Ok(()) if errand.status.is_some() => {
                Ok(Reply::Saved(Some((ledger.read().await?, began))))
            }
            saved => Ok(saved.map(|()| Reply::Saved(None))?),
        }
    }

    /// Parked changes go first, since the checkpoints may pass them.
    async fn save(&self, errand: &Errand) -> snapsync_common::Result<()> {
        let (ledger, lease) = (&self.ledger, Some(&self.lease));
        if errand.status.is_some() {
            ledger.store.renew(&self.lease).await?;
            ledger
                .write(lease, [("last".into(), Some(Leader { token: self.lease.token.clone() }))])
                .await?;
        }
        ledger.write(lease, errand.parked.iter().cloned()).await?;
        ledger
            .write(
                lease,
                errand
                    .checkpoints
                    .iter()
                    .map(|(route, checkpoint)| (route.clone(), Some(checkpoint.clone()))),
            )
            .await?;
        if let Some(((registry, name), status)) = self.registry.as_ref().zip(errand.status.as_ref())
        {
            registry.write(None, [(name.clone(), Some(status.clone()))]).await?;
        }
        ledger.write::<Request>(lease, errand.answered.iter().map(|id| (id.clone(), None))).await
    }
}

/// Renews `lease` until it is lost.
pub(crate) async fn hold<T>(ledger: &Ledger, lease: &Lease) -> Result<T> {
    loop {
        sleep(Duration::from_secs(1)).await;
        if ledger.store.renew(lease).await == Err(Fenced) {
            return Err(Error::Unavailable("the lease was lost".into()));
        }
    }
}
