//! What a term tells the ledger: its checkpoints, its parked changes and its status.

use std::collections::BTreeMap;

use tokio::time::Instant;
use tracing::Instrument;

use super::{Done, Term};
use crate::{
    Error, RouteStatus, State, StreamStatus,
    engine::{PATIENCE, Role, books::Errand, route::Route},
};

impl Term {
    pub(super) fn errand(
        &mut self,
        status: Option<StreamStatus>,
    ) -> impl Future<Output = Done> + use<> {
        let mut errand = Errand {
            answered: self.desk.answered(&self.routes, &mut self.yard),
            parked: self.yard.lot.take_edits(),
            holds: std::mem::take(&mut self.yard.holds),
            checkpoints: self
                .routes
                .iter()
                .map(|route| (route.name.to_string(), route.checkpoint()))
                .collect(),
            receipt: self.routes.iter().map(Route::receipt).min().unwrap_or(0),
            status,
        };
        let clerk = self.books.begin(&mut errand);
        async move {
            let reply = clerk.run(&errand).await;
            Done::Errand(errand.into(), reply)
        }
    }

    pub(super) fn keep_books(&mut self, now: Instant) {
        if !self.books.is_busy {
            let status = self.books.is_round_due(now).then(|| self.report(State::Running, now));
            let errand = self.errand(status);
            self.jobs.spawn(errand.in_current_span());
        }
        let is_brief = self.assignment.role != Role::Leader || self.is_replay();
        if let Some(cause) =
            self.routes.iter().find_map(|route| route.failing_for(PATIENCE)).filter(|_| is_brief)
        {
            self.closing = Some((Err(Error::Unavailable(cause.into())), Some(now)));
        }
    }

    pub(super) fn report(&mut self, state: State, now: Instant) -> StreamStatus {
        let mut routes: BTreeMap<_, _> =
            self.routes.iter_mut().map(|route| (route.name.clone(), route.status(now))).collect();
        for route in self.yard.lot.entries().values().filter_map(|parked| parked.route.as_ref()) {
            routes.entry(route.clone()).and_modify(|route| route.parked += 1);
        }
        for (name, cause) in &self.unfit {
            routes.insert(
                name.clone(),
                RouteStatus { error: Some(cause.clone()), ..RouteStatus::default() },
            );
        }
        let error = match &self.closing {
            Some((Err(error), _)) => Some(error.to_string()),
            _ if self.yard.lot.is_overfull() => {
                Some("too many changes are parked: retry or drop them".into())
            }
            _ if !self.books.may_deliver(now) => {
                Some("deliveries wait until Redis confirms the lease".into())
            }
            _ => self.inlet.trouble.borrow().clone(),
        };
        let position = self.routes.iter().find_map(Route::newest);
        let status = StreamStatus {
            state,
            error,
            position,
            parked: self.yard.lot.entries().len(),
            time: self.assignment.host.clock.now(),
            routes,
        };
        self.assignment.board.0.lock().insert(self.assignment.name.clone(), status.clone());
        status
    }
}
