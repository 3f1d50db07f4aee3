//! The requests that a leader has taken on. One leaves the ledger only when it is done.

use std::collections::BTreeMap;

use snapsync_common::Timestamp;
use tokio::time::Instant;

use super::{Role, route::Route, term::Yard};
use crate::{
    Parked, Request, Scope,
    capture::{Batch, Change, Event, messages},
    checkpoint::Debts,
    config::StreamConfig,
    parked::Cargo,
    row::Row,
    work::{Action, Work},
};

pub(super) struct Desk {
    role: Role,
    open: BTreeMap<String, Case>,
    is_shut: bool,
}

#[derive(Default)]
struct Case {
    /// The routes that work on it, and their tickets.
    tickets: Vec<(usize, u64)>,
    /// Changes that are tried again. Each stays parked until that is done, and then only if it was parked anew.
    retried: Vec<(String, Parked)>,
}

impl Desk {
    pub(super) fn new(role: Role) -> Self {
        Self { role, open: BTreeMap::new(), is_shut: false }
    }

    pub(super) fn receive(
        &mut self,
        requests: BTreeMap<String, Request>,
        config: &StreamConfig,
        routes: &mut [Route],
        yard: &mut Yard,
    ) {
        self.open.retain(|id, _| requests.contains_key(id));
        for (id, request) in requests {
            // A stand-in may lack the routes that others' requests need.
            if self.is_shut
                || self.open.contains_key(&id)
                || self.role != Role::Leader && self.role != Role::StandIn(id.parse().unwrap_or(0))
            {
                continue;
            }
            let (before, mut case): (Vec<_>, _) =
                (routes.iter().map(Route::ticket).collect(), Case::default());
            let mut asked = None;
            match request {
                Request::Refresh { route, scope } => {
                    asked = routes.iter().position(|own| own.name == route);
                    let Some(index) = asked else { continue };
                    refresh(&mut routes[index], scope);
                }
                Request::Retry(ids) => {
                    let has_route = |parked: &&Parked| {
                        parked.route.iter().all(|route| config.routes.contains_key(route))
                    };
                    let find = |id: String| {
                        yard.lot
                            .entries()
                            .get(&id)
                            .filter(has_route)
                            .map(|parked| (id, parked.clone()))
                    };
                    case.retried = ids.into_iter().filter_map(find).collect();
                    case.retried.iter().for_each(|(_, parked)| retry(parked, config, routes, yard));
                }
                Request::Drop(ids) => ids.iter().for_each(|id| _ = yard.lot.remove(id)),
            }
            let tickets = routes.iter().map(Route::ticket).enumerate();
            case.tickets = tickets
                .filter(|&(index, ticket)| ticket != before[index] || asked == Some(index))
                .collect();
            self.open.insert(id, case);
        }
    }

    /// The ids of the requests that are done.
    pub(super) fn answered(&mut self, routes: &[Route], yard: &mut Yard) -> Vec<String> {
        let mut answered = Vec::new();
        for (id, case) in &mut self.open {
            if case.tickets.iter().all(|&(index, ticket)| routes[index].has_done(ticket)) {
                for (id, parked) in case.retried.drain(..) {
                    if yard.lot.entries().get(&id) == Some(&parked) {
                        yard.lot.remove(&id);
                    }
                }
                answered.push(id.clone());
            }
        }
        answered
    }

    /// Leaves new requests to the next leader.
    pub(super) fn shut(&mut self) {
        self.is_shut = true;
    }
}

fn refresh(route: &mut Route, scope: Scope) {
    match scope {
        Scope::Keys(keys) => {
            keys.into_iter().for_each(|key| {
                route.redo(key.into(), Work::new(Action::Fetch, Vec::new()), Instant::now())
            });
        }
        Scope::Tenants(tenants) => route.owe(Debts::of(tenants), "a refresh was asked for"),
        Scope::All => route.owe(Debts::all(), "a refresh was asked for"),
    }
}

fn retry(parked: &Parked, config: &StreamConfig, routes: &mut [Route], yard: &mut Yard) {
    let (now, mut batch) = (Instant::now(), Batch::default());
    let is_meant =
        |route: &&mut Route| parked.route.as_ref().is_none_or(|name| *name == route.name);
    match &parked.change {
        Cargo::Work(work) => {
            let key = parked.key.as_deref().unwrap_or_default();
            routes
                .iter_mut()
                .filter(is_meant)
                .for_each(|route| route.redo(key.into(), work.clone(), now));
        }
        Cargo::Row { table, before, after } => {
            let row = |json: &Option<String>| Row::parse(json.as_ref()?).ok();
            batch.events.push(Event::Row(Change {
                table: table.clone(),
                before: row(before),
                after: row(after),
            }));
        }
        Cargo::Message(message) => {
            messages::read(message.as_bytes(), &config.source.dialect, &mut batch)
        }
    }
    for event in batch.events {
        match event {
            Event::Row(change) => routes
                .iter_mut()
                .filter(is_meant)
                .for_each(|route| route.take_in_again(&change, yard, now)),
            Event::Malformed { cause, .. } => yard.lot.park(Parked {
                cause,
                time: Timestamp(parked.time.0 + 1),
                ..parked.clone()
            }),
            _ => {}
        }
    }
}
