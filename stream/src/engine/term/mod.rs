//! One leader's time in office: a loop that owns the routes, and runs their I/O as jobs.

mod accounts;

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, MissedTickBehavior, interval, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Assignment, Role,
    books::{Books, Errand, Reply},
    desk::Desk,
    route::{Hold, Outcome, Route, Stepped},
};
use crate::{
    Error, Parked, RouteStatus, State,
    capture::{Batch, Event},
    config::{Name, StreamConfig, Transport},
    error::{Result, joined},
    parked::{Cargo, Lot},
    scheduler::choose,
    verify::keep_verifying,
};

/// How often checkpoints are saved.
const TICK: Duration = Duration::from_millis(50);
/// How long a leader that must stop goes on delivering what it has read.
const FAREWELL: Duration = Duration::from_secs(5);
/// How long one backlog may keep a broker from sending, before it is given up for a resync.
const CROWDING: Duration = Duration::from_secs(2);

/// The engine's end of its connection with a source.
pub(super) struct Inlet {
    pub(super) batches: mpsc::Receiver<Batch>,
    pub(super) settle: watch::Sender<u64>,
    pub(super) trouble: watch::Receiver<Option<String>>,
    pub(super) reader: BoxFuture<'static, Result<()>>,
}

/// The parked changes, and the holds of those that are not yet in the ledger.
pub(super) struct Yard {
    pub(super) lot: Lot,
    holds: Vec<Hold>,
}

impl Yard {
    pub(super) fn park(&mut self, parked: Parked, hold: Hold) {
        self.lot.park(parked);
        self.holds.push(hold);
    }
}

pub(super) enum Ending {
    Stopped,
    /// It may lead again: it lost the lease, or its config is another.
    Interrupted,
}

enum Done {
    Flight(usize, Box<Outcome>),
    Step(usize, Stepped),
    Errand(Box<Errand>, Result<Reply>),
}

pub(super) struct Term {
    assignment: Assignment,
    config: StreamConfig,
    routes: Vec<Route>,
    /// The routes that are left out of `config`, and why.
    unfit: BTreeMap<Name, String>,
    yard: Yard,
    desk: Desk,
    books: Books,
    inlet: Inlet,
    jobs: JoinSet<Done>,
    /// Once it reads no more: how it ends, and by when.
    closing: Option<(Result<Ending>, Option<Instant>)>,
}

impl Term {
    pub(super) fn new(
        assignment: Assignment,
        config: StreamConfig,
        routes: Vec<Route>,
        unfit: BTreeMap<Name, String>,
        lot: Lot,
        books: Books,
        inlet: Inlet,
    ) -> Self {
        let (yard, desk) = (Yard { lot, holds: Vec::new() }, Desk::new(assignment.role));
        Self {
            assignment,
            config,
            routes,
            unfit,
            yard,
            desk,
            books,
            inlet,
            jobs: JoinSet::new(),
            closing: None,
        }
    }

    pub(super) async fn run(
        mut self,
        configs: &mut watch::Receiver<StreamConfig>,
        stop: &CancellationToken,
    ) -> Result<Ending> {
        let (verdicts, mut verdict) = mpsc::unbounded_channel();
        let _verifiers = keep_verifying(&self.assignment, &self.config, configs, verdicts);
        let (mut tick, mut has_greeted) = (interval(TICK), self.assignment.role != Role::Leader);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let now = Instant::now();
            let may_read = self.closing.is_none() && self.relieve();
            let wake = self.dispatch(now);
            if self.is_over(now) {
                return self.finish().await;
            }
            let is_open = self.closing.as_ref().is_none_or(|(_, deadline)| deadline.is_none());
            tokio::select! {
                biased;
                Some(done) = self.jobs.join_next() => {
                    if !self.conclude(joined(done), &mut has_greeted) {
                        tracing::warn!("another process has taken the lead");
                        return Ok(Ending::Interrupted);
                    }
                }
                _ = tick.tick() => self.keep_books(Instant::now()),
                () = stop.cancelled(), if is_open => self.close(Ok(Ending::Stopped)),
                Ok(()) = configs.changed(), if self.closing.is_none() => self.reconfigure(configs.borrow_and_update().clone()),
                Some((route, left)) = verdict.recv() => self.routes[route].differences = Some(left),
                batch = self.inlet.batches.recv(), if may_read => match batch {
                    Some(batch) => self.take_in(&batch, Instant::now()),
                    None => match (&mut self.inlet.reader).await {
                        Ok(()) => self.closing = Some((Ok(Ending::Stopped), None)),
                        Err(error) => self.close(Err(error)),
                    },
                },
                () = sleep_until(wake.unwrap_or(now)), if wake.is_some() => {}
            }
        }
    }

    fn close(&mut self, ending: Result<Ending>) {
        self.closing = Some((ending, Some(Instant::now() + FAREWELL)));
    }

    fn reconfigure(&mut self, config: StreamConfig) {
        if !self.config.is_built_like(&config) {
            tracing::info!("starting afresh, since its source or its routes have changed");
            return self.close(Ok(Ending::Interrupted));
        }
        self.routes
            .iter_mut()
            .zip(config.routes.values())
            .for_each(|(route, config)| route.adjust(config.flow.clone()));
        self.config = config;
    }

    fn take_in(&mut self, batch: &Batch, now: Instant) {
        for event in &batch.events {
            match event {
                Event::Malformed { message, cause } => {
                    let (time, change) =
                        (self.assignment.host.clock.now(), Cargo::Message(message.clone()));
                    self.yard.lot.park(Parked {
                        route: None,
                        key: None,
                        cause: cause.clone(),
                        time,
                        change,
                    });
                }
                Event::Crowded if self.is_shared() => {
                    let oldest = self
                        .routes
                        .iter_mut()
                        .filter(|route| route.can_resync())
                        .max_by_key(|route| route.lag());
                    if let Some(route) = oldest.filter(|route| route.lag() > CROWDING) {
                        route.shed("its backlog holds up the broker");
                    }
                }
                _ => {}
            }
        }
        self.routes.iter_mut().for_each(|route| route.take_in(batch, &mut self.yard, now));
    }

    /// Whether one backlog could hold up another route or tenant.
    fn is_shared(&self) -> bool {
        !self.is_replay()
            && (self.routes.len() > 1
                || self.routes.iter().any(|route| route.config().tenant_column.is_some()))
    }

    fn is_replay(&self) -> bool {
        matches!(self.config.source.transport, Transport::File(_))
    }

    /// Keeps the queues within their memory. Tells whether more may be read.
    fn relieve(&mut self) -> bool {
        let (limit, is_shared) = (self.config.memory.as_u64() as usize / 2, self.is_shared());
        if self.routes.iter().map(Route::sheddable).sum::<usize>() <= limit {
            return !self.yard.lot.is_overfull();
        }
        let largest = self.routes.iter_mut().max_by_key(|route| route.sheddable());
        let largest =
            largest.filter(|route| route.can_resync() && (is_shared || !route.is_draining()));
        largest.map(|route| route.shed("its backlog has outgrown `memory`")).is_some()
    }

    /// Starts every job that can start, and tells when another may.
    fn dispatch(&mut self, now: Instant) -> Option<Instant> {
        let (is_closing, is_heard) =
            (self.closing.is_some(), self.inlet.trouble.borrow().is_none());
        let wake = self.routes.iter_mut().filter_map(|route| route.advance(is_closing, now)).min();
        if !self.books.may_deliver(now) {
            return None;
        }
        for (index, route) in self.routes.iter_mut().enumerate() {
            if let Some(job) = route.resync_job(now) {
                self.jobs.spawn(async move { Done::Step(index, job.await) });
            }
            if let Some((flight, is_current)) = route.upkeep(now) {
                let (courier, is_current) = (
                    route.courier.clone(),
                    is_current && is_heard && self.assignment.role == Role::Leader,
                );
                let upkeep = async move {
                    let result = courier.target.maintain(is_current).await.map(|()| Vec::new());
                    Done::Flight(index, Outcome { flight, parcel: None, result }.into())
                };
                self.jobs.spawn(upkeep.in_current_span());
            }
        }
        while self.routes.iter().map(|route| route.fresh_flights(now)).sum::<usize>()
            < self.config.concurrency
        {
            let mut claims: Vec<_> = self
                .routes
                .iter_mut()
                .enumerate()
                .filter_map(|(index, route)| route.claim(index, now))
                .collect();
            let Some(index) = choose(&mut claims, now) else { break };
            let (courier, (flight, parcel)) =
                (self.routes[index].courier.clone(), self.routes[index].send(now));
            let deliver = async move {
                let result = courier.deliver(&parcel).await;
                Done::Flight(index, Outcome { flight, parcel: Some(parcel), result }.into())
            };
            self.jobs.spawn(deliver.in_current_span());
        }
        wake
    }

    /// Acts on a job's result. Tells whether it still leads.
    fn conclude(&mut self, done: Done, has_greeted: &mut bool) -> bool {
        let now = Instant::now();
        match done {
            Done::Flight(route, outcome) => self.routes[route].land(*outcome, &mut self.yard, now),
            Done::Step(route, stepped) => self.routes[route].take_step(stepped, now),
            Done::Errand(mut errand, reply) => {
                self.books.end(&mut errand, &reply);
                match reply {
                    Ok(Reply::Deposed) => return false,
                    Ok(Reply::Saved(round)) => {
                        self.inlet.settle.send_if_modified(|settled| {
                            std::mem::replace(settled, errand.receipt) != errand.receipt
                        });
                        if !std::mem::replace(has_greeted, true) {
                            tracing::info!("streaming");
                        }
                        if let Some((requests, _)) = round {
                            self.desk.receive(
                                requests,
                                &self.config,
                                &mut self.routes,
                                &mut self.yard,
                            );
                        }
                    }
                    // The link has logged an outage.
                    Ok(Reply::Regained) | Err(_) => {
                        self.yard.lot.distrust(errand.parked.into_iter().map(|(id, _)| id));
                        self.yard.holds.append(&mut errand.holds);
                    }
                }
            }
        }
        true
    }

    fn is_over(&self, now: Instant) -> bool {
        match &self.closing {
            Some((_, Some(deadline))) => {
                now >= *deadline || !self.books.is_busy && self.routes.iter().all(Route::is_idle)
            }
            Some((_, None)) => {
                !self.books.is_busy && self.routes.iter().all(|route| route.has_done(u64::MAX))
            }
            None => false,
        }
    }

    /// Saves the checkpoints a last time, and has the broker told.
    async fn finish(mut self) -> Result<Ending> {
        let is_finished = matches!(self.closing, Some((Ok(_), None)));
        // What is still in flight keeps its holds, since the jobs are not yet dropped.
        let status =
            self.report(if is_finished { State::Finished } else { State::Stopped }, Instant::now());
        for (name, RouteStatus { counts, .. }) in status.routes.iter().filter(|_| is_finished) {
            match counts.received {
                0 => tracing::warn!(route = %name, "the file has no change to the route's tables"),
                received => {
                    tracing::info!(route = %name, received, delivered = counts.delivered, "replayed")
                }
            }
        }
        self.desk.shut();
        let saved = self.errand(Some(status)).await;
        self.conclude(saved, &mut true);
        self.jobs.shutdown().await;
        if matches!(self.config.source.transport, Transport::Amqp { .. } | Transport::Kafka { .. })
        {
            sleep(4 * TICK).await;
        }
        join_all(self.routes.iter().map(|route| route.courier.target.close())).await;
        match self.yard.lot.entries().len() {
            parked @ 1.. if is_finished => {
                Err(Error::Blocked(format!("{parked} parked: see `snapsync parked list`")))
            }
            _ => self.closing.map_or(Ok(Ending::Stopped), |(ending, _)| ending),
        }
    }
}
