//! `migrate run`: keeps the switch published, and the stream and the verify of the current phase going.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{TryStreamExt, future::try_join_all};
use snapsync_common::{
    migration::{Phase, Side},
    runtime::Backoff,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Migration,
    copier::{Copier, LOCKED},
    phases::Verified,
};
use crate::{
    Board, Comparison, Error, RouteStatus, State, StreamStatus,
    config::{Name, StreamConfig},
    engine::{Assignment, Role, lead},
    error::Result,
    targets::Target,
    verify::Inquiry,
};

const POLL: Duration = Duration::from_millis(200);
/// Every so many polls the switch's age is renewed.
const RENEWAL: u32 = 10;
/// A verify is followed by a rest ten times as long, and at least this long.
const REST: Duration = Duration::from_secs(5);

/// What the jobs need to know of the state.
#[derive(Clone, Copy, Default, PartialEq)]
struct Orders {
    copy_from: Option<Side>,
    /// The epoch, once every application has confirmed it.
    confirmed: Option<u64>,
    requests: u64,
}

impl Migration {
    /// Runs the jobs of each phase, until the migration is done or `shutdown` fires.
    ///
    /// It begins on new tables that have rows only if it `may_overwrite` them.
    pub async fn run(
        &self,
        may_overwrite: bool,
        board: &Board,
        shutdown: &CancellationToken,
    ) -> Result<()> {
        let (orders, stop) = (watch::Sender::new(Orders::default()), shutdown.child_token());
        let follow = async {
            let _on_return = stop.drop_guard_ref();
            stop.run_until_cancelled(self.follow(may_overwrite, &orders)).await.unwrap_or(Ok(()))
        };
        let work = async {
            let _on_return = stop.drop_guard_ref();
            self.work(orders.subscribe(), board, &stop).await
        };
        let (followed, worked) = tokio::join!(Box::pin(follow), Box::pin(work));
        followed.and(worked)
    }

    async fn follow(&self, may_overwrite: bool, orders: &watch::Sender<Orders>) -> Result<()> {
        let (mut has_begun, mut said) = (false, String::new());
        for round in 0.. {
            let look = async {
                if !has_begun {
                    self.begin(may_overwrite).await?;
                    has_begun = true;
                }
                if round % RENEWAL == 0 {
                    self.renew().await?;
                }
                self.keep_up().await
            };
            match look.await {
                Ok((state, roster)) => {
                    let news = format!("in the phase {}", state.switch.phase);
                    if std::mem::replace(&mut said, news) != said {
                        tracing::info!(migration = %self.name, "{said}");
                    }
                    if state.switch.phase == Phase::Done {
                        orders.send_replace(Orders::default());
                        self.withdraw([Side::Old, Side::New]).await;
                        break;
                    }
                    let confirmed =
                        state.laggards(&roster).next().is_none().then_some(state.switch.epoch);
                    let new =
                        Orders { copy_from: state.copy_from, confirmed, requests: state.requests };
                    orders.send_if_modified(|orders| std::mem::replace(orders, new) != new);
                }
                Err(error @ Error::Setup(_)) => return Err(error),
                Err(error) if std::mem::replace(&mut said, error.to_string()) != said => {
                    tracing::warn!("{error}")
                }
                Err(_) => {}
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn work(
        &self,
        mut orders: watch::Receiver<Orders>,
        board: &Board,
        stop: &CancellationToken,
    ) -> Result<()> {
        while let Some(from) = stop.run_until_cancelled(next_source(&mut orders)).await.flatten() {
            let copier = Arc::new(Copier { sides: self.sides.clone(), from, one_sided: 0.into() });
            let halt = stop.child_token();
            let streams = self.streams(from)?.into_iter().map(async |(name, config)| {
                let target = Some(copier.clone() as Arc<dyn Target>);
                let assignment = Assignment {
                    target,
                    board: board.clone(),
                    ..Assignment::new(&self.host, name, Role::Leader)
                };
                lead(&assignment, watch::Sender::new(config).subscribe(), &halt).await
            });
            let (mut changes, verify) =
                (orders.clone(), self.keep_verifying(&copier, orders.clone()));
            let supervise = async {
                let _on_return = halt.drop_guard_ref();
                tokio::select! {
                    _ = async { changes.wait_for(|orders| orders.copy_from != Some(from)).await.map(drop) } => {}
                    () = halt.cancelled() => {}
                    () = verify => {}
                }
                Ok(())
            };
            tokio::try_join!(try_join_all(streams), supervise)?;
            if !stop.is_cancelled() || orders.borrow().copy_from != Some(from) {
                board.0.lock().clear();
                self.withdraw([from]).await;
            }
        }
        Ok(())
    }

    /// The streams that copy from a side: one for each of its servers.
    fn streams(&self, from: Side) -> Result<Vec<(Name, StreamConfig)>> {
        let name = |suffix: String| {
            format!("migration.{}{suffix}", self.name)
                .parse()
                .map_err(|error| Error::Setup(format!("{error}")))
        };
        match from {
            Side::Old => Ok(vec![(name(String::new())?, self.forward.clone())]),
            Side::New => self
                .backward
                .iter()
                .enumerate()
                .map(|(index, config)| Ok((name(format!(".back{index}"))?, config.clone())))
                .collect(),
        }
    }

    /// Takes streams that have ended by design out of `status`.
    async fn withdraw(&self, sides: impl IntoIterator<Item = Side>) {
        let names = sides
            .into_iter()
            .flat_map(|side| self.streams(side).unwrap_or_default())
            .map(|(name, _)| (name.to_string(), None));
        let _they_show_as_stopped = crate::status::registry(&self.host)
            .write::<StreamStatus>(None, names.collect::<Vec<_>>())
            .await;
    }

    async fn keep_verifying(&self, copier: &Copier, mut orders: watch::Receiver<Orders>) {
        loop {
            let (Orders { confirmed, requests, .. }, began) =
                (*orders.borrow_and_update(), Instant::now());
            let rest = match confirmed {
                Some(epoch) if self.is_streaming(copier.from).await => {
                    match self.verify(copier, epoch, requests).await {
                        Ok(()) => REST.max(began.elapsed() * 10),
                        Err(error) => {
                            tracing::warn!("the verify will start again: {error}");
                            REST / 5
                        }
                    }
                }
                _ => POLL,
            };
            let _either_way = tokio::time::timeout(rest, orders.changed()).await;
        }
    }

    /// The statuses of the routes that copy from a side; `None` unless all of them run.
    pub(super) async fn running(&self, from: Side) -> Option<Vec<RouteStatus>> {
        let mut all = StreamStatus::read_all(&self.host).await.ok()?;
        let route = |(name, _): (Name, _)| {
            all.remove(name.as_str())
                .filter(|status| status.state == State::Running)?
                .routes
                .remove(&self.route)
        };
        self.streams(from).ok()?.into_iter().map(route).collect()
    }

    async fn is_streaming(&self, from: Side) -> bool {
        self.running(from).await.is_some_and(|routes| routes.iter().all(|route| !route.resyncing))
    }

    /// Reads both sides once, and looks at each suspect under its locks, where no change is on its way.
    async fn verify(&self, copier: &Copier, epoch: u64, requests: u64) -> Result<()> {
        let inquiry = Inquiry::new(
            &self.host,
            (&self.name, &self.route),
            &self.forward,
            &Comparison::default(),
        )?;
        let (mut suspects, mut verified) = (inquiry.suspects().await?, Verified::default());
        self.sides.forget();
        while let Some(keys) = suspects.try_next().await? {
            for keys in keys.chunks(LOCKED) {
                let (written, setbacks) = insist(async || copier.copy(keys, true).await).await?;
                verified.repaired += written as u64;
                verified.left += setbacks.len() as u64;
                verified.cause = verified
                    .cause
                    .or(setbacks.first().map(|first| format!("{}: {}", first.key, first.cause)));
            }
        }
        let mut locked = self.sides.record.lock().await?;
        let one_sided = copier.one_sided.swap(0, Relaxed);
        if locked.state.switch.epoch == epoch {
            locked.state.one_sided += one_sided;
        }
        if (locked.state.switch.epoch, locked.state.requests) == (epoch, requests) {
            let Verified { repaired, left, .. } = verified;
            if locked.state.verified.is_none() || repaired + left > 0 {
                tracing::info!(migration = %self.name, checked = inquiry.checked(), repaired, left, "verified");
            }
            locked.state.verified =
                Some(Verified { time: locked.now, checked: inquiry.checked(), ..verified });
        }
        locked.save().await.map(drop)
    }
}

/// The side to copy from, once there is one.
async fn next_source(orders: &mut watch::Receiver<Orders>) -> Option<Side> {
    orders.wait_for(|orders| orders.copy_from.is_some()).await.ok()?.copy_from
}

/// Tries a few times, since a copy gives way to the locks of applications.
async fn insist<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    for _ in 0..10 {
        match attempt().await {
            Err(Error::Unavailable(_)) => sleep(backoff.next_wait()).await,
            result => return result,
        }
    }
    attempt().await
}
