//! Runs streams. One task leads each, and owns all its state.
//!
//! A leader's `term` begins at `start`, reads batches into each `route`, sends a `courier` with
//! each delivery, takes requests at its `desk`, and has its `books` kept in the ledger.

mod books;
mod courier;
mod desk;
mod route;
mod start;
mod term;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::select;
use snapsync_common::runtime::Backoff;
use tokio::{sync::watch, task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::term::Ending;
use crate::{
    Board, Error, Host, State, StreamStatus,
    config::{Name, StreamConfig, Streams, Transport},
    error::{Result, joined},
    ledger::Ledger,
    status::registry,
    targets::Target,
};

/// How long a target may fail before a replay or a request gives up.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

/// A stream, and the part that this process plays in it.
#[derive(Clone)]
pub(crate) struct Assignment {
    pub(crate) host: Host,
    pub(crate) name: Name,
    pub(crate) role: Role,
    pub(crate) board: Board,
    /// A target to take the place of those in the config.
    pub(crate) target: Option<Arc<dyn Target>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Leader,
    /// It carries out the request with this id while no one leads, and reads no changes.
    StandIn(u64),
}

impl Assignment {
    pub(crate) fn new(host: &Host, name: Name, role: Role) -> Self {
        Self { host: host.clone(), name, role, board: Board::default(), target: None }
    }

    /// Lets `status` show why a leader cannot start.
    async fn record_failure(&self, error: Error) -> Error {
        let (registry, name) = (registry(&self.host), self.name.to_string());
        if self.role == Role::Leader
            && let Some(last) =
                registry.read::<StreamStatus>().await.unwrap_or_default().remove(&name)
        {
            let status =
                StreamStatus { state: State::Stopped, error: Some(error.to_string()), ..last };
            let _it_is_logged_too = registry.write(None, [(name, Some(status))]).await;
        }
        error
    }

    fn show(&self, state: State, error: Option<String>) {
        let status =
            StreamStatus { state, error, time: self.host.clock.now(), ..StreamStatus::default() };
        self.board.0.lock().insert(self.name.clone(), status);
    }
}

/// Runs `streams`, following each new set of them, until `shutdown` or until all have ended.
///
/// A stream ends with its file, or when only a person can mend it. The errors are those of such ends.
pub async fn run(
    host: Host,
    mut streams: watch::Receiver<Streams>,
    board: Board,
    shutdown: CancellationToken,
) -> Vec<Error> {
    let (mut running, mut tasks) =
        (BTreeMap::<Name, (watch::Sender<StreamConfig>, CancellationToken)>::new(), JoinSet::new());
    let mut errors = BTreeMap::new();
    streams.mark_changed();
    loop {
        tokio::select! {
            biased;
            Ok(()) = streams.changed(), if !shutdown.is_cancelled() => {
                let wanted = streams.borrow_and_update().clone();
                for (name, (_, stop)) in running.extract_if(.., |name, _| !wanted.contains_key(name)) {
                    errors.remove(&name);
                    stop.cancel();
                }
                for (name, config) in wanted {
                    let is_tried_again = errors.remove(&name).is_some();
                    if let Some((sender, _)) = running.get(&name).filter(|_| !is_tried_again) {
                        sender.send_replace(config);
                        continue;
                    }
                    let ((sender, configs), stop) = (watch::channel(config), shutdown.child_token());
                    let assignment = Assignment { board: board.clone(), ..Assignment::new(&host, name.clone(), Role::Leader) };
                    running.insert(name, (sender, stop.clone()));
                    tasks.spawn(async move { (lead(&assignment, configs, &stop).await, assignment.name) });
                }
            }
            ended = tasks.join_next() => match ended.map(joined) {
                None => return errors.into_values().collect(),
                Some((_, name)) if !running.contains_key(&name) => {
                    board.0.lock().remove(&name);
                    let _it_shows_as_stopped = registry(&host).write::<StreamStatus>(None, [(name.to_string(), None)]).await;
                }
                Some((Err(error), name)) => {
                    if !tasks.is_empty() {
                        tracing::error!(stream = %name, "the stream has stopped: {error}");
                    }
                    errors.insert(name.clone(), error.about(name));
                }
                Some((Ok(()), _)) => {}
            },
        }
    }
}

/// Leads one stream whenever no other process does, until `stop`, or until it ends.
pub(crate) async fn lead(
    assignment: &Assignment,
    configs: watch::Receiver<StreamConfig>,
    stop: &CancellationToken,
) -> Result<()> {
    let led = Box::pin(take_terms(assignment, configs, stop));
    led.instrument(tracing::info_span!("stream", name = %assignment.name)).await
}

async fn take_terms(
    assignment: &Assignment,
    mut configs: watch::Receiver<StreamConfig>,
    stop: &CancellationToken,
) -> Result<()> {
    let ledger = Ledger::of_stream(&assignment.host, &assignment.name);
    let (mut backoff, mut said) = (Backoff::up_to(Duration::from_secs(1)), String::new());
    while !stop.is_cancelled() {
        let (config, lease) = (configs.borrow_and_update().clone(), ledger.lease());
        let is_brief = assignment.role != Role::Leader
            || matches!(config.source.transport, Transport::File(_));
        let term = async {
            if !ledger.store.acquire(&lease).await? {
                return Ok(None);
            }
            let started = async {
                let start = std::pin::pin!(start::start(assignment, config, &ledger, &lease));
                let hold = std::pin::pin!(books::hold(&ledger, &lease));
                select(start, hold).await.factor_first().0
            };
            let ending = match stop.run_until_cancelled(started).await {
                Some(Ok(term)) => term.run(&mut configs, stop).await,
                Some(Err(error)) => Err(assignment.record_failure(error).await),
                None => Ok(Ending::Stopped),
            };
            let _expires_anyway = ledger.store.release(&lease).await;
            ending.map(Some)
        };
        let (state, error, news) = match term.await {
            Ok(Some(Ending::Stopped)) => return Ok(()),
            Ok(Some(Ending::Interrupted)) => continue,
            Ok(None) => (
                State::Standby,
                None,
                "standing by, since another process has the lease".to_owned(),
            ),
            Err(error) if is_brief || matches!(error, Error::Setup(_)) => {
                assignment.show(State::Stopped, Some(error.to_string()));
                return Err(error);
            }
            Err(error) => {
                (State::Stopped, Some(error.to_string()), format!("cannot start yet: {error}"))
            }
        };
        if assignment.role == Role::Leader && std::mem::replace(&mut said, news) != said {
            if error.is_some() { tracing::warn!("{said}") } else { tracing::info!("{said}") }
        }
        assignment.show(state, error);
        stop.run_until_cancelled(sleep(backoff.next_wait())).await;
    }
    Ok(())
}
