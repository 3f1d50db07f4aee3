//! When a route delivers, what, and what follows from the result.

use std::time::Duration;

use foldhash::HashMap;
use snapsync_common::runtime::Backoff;
use tokio::time::Instant;

use super::{Route, Trouble};
use crate::{
    Error, Parked,
    checkpoint::Debts,
    config::TargetConfig,
    engine::{courier::Parcel, term::Yard},
    error::Result,
    parked::{Cargo, key_id},
    scheduler::{Claim, Courtesy, Item, Lane, Taken},
    targets::{Setback, Stage},
    work::{Action, Work},
};

/// How often a target is looked after, and how long a single key waits to be tried again.
const BEAT: Duration = Duration::from_secs(1);
/// How far the usual lanes may run ahead of the rate. The overflow lane may not, so it gives way.
const LEEWAY: Duration = Duration::from_millis(50);

/// A call to the target that is under way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) struct Flight {
    started: Instant,
    is_overflow: bool,
}

/// How a delivery ended or, without a parcel, the target's upkeep.
pub(in crate::engine) struct Outcome {
    pub(in crate::engine) flight: Flight,
    pub(in crate::engine) parcel: Option<Parcel>,
    pub(in crate::engine) result: Result<Vec<Setback>>,
}

impl Route {
    /// Lets go what is due, and tells when something next will be.
    pub(in crate::engine) fn advance(&mut self, is_closing: bool, now: Instant) -> Option<Instant> {
        for item in self.aside.take_due(now) {
            if item.work.is_echo {
                self.queue.offer(Item { changed: now, ..item }, &self.flow);
            } else {
                self.queue.put_back(item, &self.flow);
            }
        }
        if is_closing {
            self.queue.close_window(&self.flow);
        }
        let debt = self.pace.debt(now);
        let paid = [debt, debt.saturating_sub(LEEWAY)]
            .map(|wait| Some(now + wait).filter(|_| self.queue.len() > 0));
        let times = [
            self.queue.advance(&self.flow, now),
            self.aside.next_due(),
            self.courtesy.rests_until().filter(|_| self.must_give_way(now)),
            self.trouble.as_ref().map(|trouble| trouble.retry),
        ];
        times.into_iter().chain(paid).flatten().filter(|time| *time > now).min()
    }

    fn has_room(&self, now: Instant) -> bool {
        match &self.trouble {
            Some(trouble) => self.flights.is_empty() && now >= trouble.retry,
            None => self.flights.len() < self.flow.concurrency,
        }
    }

    /// The overflow lane leaves one delivery free for the others.
    fn may_overflow(&self, now: Instant) -> bool {
        let used = self.flights.iter().filter(|flight| flight.is_overflow).count();
        let most = if self.must_give_way(now) {
            1
        } else {
            self.flow.concurrency.saturating_sub(1).max(1)
        };
        used < most && !self.is_resting(now) && self.pace.debt(now).is_zero()
    }

    pub(super) fn is_resting(&self, now: Instant) -> bool {
        self.must_give_way(now) && self.courtesy.rests_until().is_some_and(|time| now < time)
    }

    /// Whether hot tenants must leave the target mostly idle, since others are using it.
    fn must_give_way(&self, now: Instant) -> bool {
        self.config().tenant_column.is_some() && !self.is_filling() && self.courtesy.is_due(now)
    }

    /// The deliveries that count against the stream's limit. One that hangs must not hold up other routes.
    pub(in crate::engine) fn fresh_flights(&self, now: Instant) -> usize {
        self.flights.iter().filter(|flight| now - flight.started < BEAT).count()
    }

    /// Its claim on the stream's next delivery, if it has work and its target takes it.
    pub(in crate::engine) fn claim(&mut self, route: usize, now: Instant) -> Option<Claim<'_>> {
        let has_work = self.queue.is_ready(self.may_overflow(now)) && self.pace.debt(now) <= LEEWAY;
        let is_ready = self.has_room(now) && (has_work || self.is_filled());
        let is_past_mark = self.trouble.is_none() && self.queue.len() > self.flow.mark;
        (is_ready || is_past_mark).then_some(Claim {
            route,
            priority: self.flow.priority,
            is_past_mark,
            is_ready,
            share: &mut self.share,
        })
    }

    /// The next delivery, after its claim was chosen.
    pub(in crate::engine) fn send(&mut self, now: Instant) -> (Flight, Parcel) {
        let stage = self.next_stage();
        let Taken { items, is_overflow } = if self.is_atomic() && stage != Stage::Filling {
            self.queue.take_all(&self.flow)
        } else {
            // Small batches keep a rate even, and let other tenants in between.
            let paced = self.flow.rate.map_or(usize::MAX, |rate| (rate.0 / 50.0).ceil() as usize);
            let (mut limit, may_overflow) =
                (self.limit.min(self.flow.batch).min(paced), self.may_overflow(now));
            if may_overflow && self.must_give_way(now) {
                limit = limit.min(Courtesy::BATCH);
            }
            self.queue.take(limit, may_overflow, &self.flow)
        };
        if !is_overflow && !items.is_empty() {
            self.courtesy.note_others(now);
        }
        if let Some(rate) = self.flow.rate {
            self.pace.spend(items.len(), rate, now);
        }
        let reached = self.trail.passed_without(items.iter().map(|item| &item.mark)).position;
        let parcel = Parcel {
            items,
            stage,
            checkpoint: self.checkpoint(),
            reached,
            newest: self.trail.newest.clone(),
        };
        (self.take_off(is_overflow, now), parcel)
    }

    /// A flight for the target's upkeep if that is due, and whether the target is up to date.
    pub(in crate::engine) fn upkeep(&mut self, now: Instant) -> Option<(Flight, bool)> {
        (now >= self.upkeep && self.has_room(now)).then(|| {
            self.upkeep = now + BEAT;
            (self.take_off(false, now), !self.is_resyncing() && self.lag() < 5 * BEAT)
        })
    }

    fn take_off(&mut self, is_overflow: bool, started: Instant) -> Flight {
        *self.flights.push_mut(Flight { started, is_overflow })
    }

    /// Whether it has nothing that it could deliver without the source.
    pub(in crate::engine) fn is_idle(&self) -> bool {
        self.flights.is_empty()
            && (self.trouble.is_some()
                || self.trail.is_drained(u64::MAX)
                || self.aside.staged() > 0)
    }

    pub(in crate::engine) fn land(
        &mut self,
        Outcome { flight, parcel, result }: Outcome,
        yard: &mut Yard,
        now: Instant,
    ) {
        if let Some(at) = self.flights.iter().position(|other| *other == flight) {
            self.flights.swap_remove(at);
        }
        if flight.is_overflow {
            self.courtesy.rest_after(flight.started, now);
        }
        match (result, parcel) {
            (Ok(setbacks), parcel) => {
                self.record.anchor = self.courier.target.anchor();
                // A target that can be reached may still refuse its deliveries.
                if (parcel.is_some() || self.queue.len() == 0) && self.trouble.take().is_some() {
                    tracing::info!(route = %self.name, "delivering again");
                }
                if let Some(parcel) = parcel {
                    self.settle(parcel, &setbacks, yard, now);
                }
            }
            (Err(Error::Diverged(cause)), parcel) => {
                for item in parcel.map_or(Vec::new(), |parcel| parcel.items) {
                    self.queue.put_back(item, &self.flow);
                }
                self.record.anchor = self.courier.target.anchor();
                self.owe(Debts::all(), &cause);
            }
            (Err(error), parcel) => self.fail(error.to_string(), parcel, now),
        }
    }

    fn settle(&mut self, parcel: Parcel, setbacks: &[Setback], yard: &mut Yard, now: Instant) {
        let setbacks: HashMap<_, _> =
            setbacks.iter().map(|setback| (&setback.key, setback)).collect();
        let again_after = if let TargetConfig::Invalidate { again_after, .. } = self.config().target
        {
            again_after
        } else {
            None
        };
        self.limit = self.limit.saturating_mul(2);
        for mut item in parcel.items {
            let parked =
                (!yard.lot.entries().is_empty()).then(|| key_id(self.name.as_str(), &item.key));
            if let Some(setback) =
                setbacks.get(&item.key).filter(|setback| !setback.is_final || yard.lot.is_full())
            {
                if self.delay.replace((setback.cause.clone(), now)).is_none() {
                    tracing::warn!(route = %self.name, "some keys will be tried again: {}", setback.cause);
                }
                if self.retry <= now {
                    self.retry = now + BEAT / 2;
                }
                self.aside.defer(item, self.retry);
                continue;
            }
            self.queue.settle(&item.key, &self.flow, now);
            // A parked change that this one overtakes may have left the key in an earlier place.
            let overtaken = match parked.and_then(|id| yard.lot.remove(&id)) {
                Some(Parked { change: Cargo::Work(work), .. }) => work.former,
                _ => Vec::new(),
            };
            let has_strayed = overtaken.iter().any(|place| !item.work.former.contains(place));
            item.work.former.extend(overtaken);
            if let Some(Setback { key, cause, .. }) = setbacks.get(&item.key) {
                let (route, key, change) =
                    (Some(self.name.clone()), Some(key.to_string()), Cargo::Work(item.work));
                yard.park(
                    Parked { route, key, cause: cause.clone(), time: self.clock.now(), change },
                    item.mark,
                );
                continue;
            }
            self.counts.delivered += u64::from(!item.work.is_echo);
            if has_strayed {
                self.queue.put_back(item, &self.flow);
            } else if let Some(wait) =
                again_after.filter(|_| !item.work.is_echo && item.work.action == Action::Delete)
            {
                self.aside
                    .defer(Item { work: Work { is_echo: true, ..item.work }, ..item }, now + wait);
            }
        }
        if parcel.stage == Stage::Filled {
            self.end_resync();
        }
    }

    fn fail(&mut self, cause: String, parcel: Option<Parcel>, now: Instant) {
        self.counts.failures += 1;
        if self.trouble.is_none() {
            tracing::warn!(route = %self.name, "cannot deliver, and will keep trying: {cause}");
        }
        let fresh = || Trouble {
            cause: String::new(),
            since: now,
            retry: now,
            backoff: Backoff::up_to(2 * BEAT),
        };
        let trouble = self.trouble.get_or_insert_with(fresh);
        (trouble.cause, trouble.retry) = (cause, now + trouble.backoff.next_wait());
        let Some(Parcel { items, stage, .. }) = parcel else { return };
        self.limit = (items.len() / 2).max(1);
        if stage == Stage::Filled
            && let Some(resync) = &mut self.resync
        {
            resync.try_again();
        }
        let is_singled_out = items.len() == 1 && self.config().fetch.is_some();
        for item in items.into_iter().rev() {
            if is_singled_out {
                self.aside.defer(item, now + 5 * BEAT)
            } else {
                self.queue.put_back(item, &self.flow)
            }
        }
    }

    /// Drops all that waits in the lanes that `is_dropped` picks.
    pub(super) fn drop_waiting(&mut self, is_dropped: impl Fn(&Lane) -> bool) {
        for item in self.aside.take_lanes(&is_dropped) {
            if !item.work.is_echo {
                self.queue.put_back(item, &self.flow);
            }
        }
        self.queue.shed(is_dropped);
    }
}
