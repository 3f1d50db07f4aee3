//! The requests that a leader has taken on. One leaves the ledger only when it is done.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{route::Route, term::Yard};
use crate::{
    Parked, Request, Scope,
    capture::{Batch, Change, Event, messages},
    checkpoint::Debts,
    config::StreamConfig,
    parked::Cargo,
    row::Row,
    work::{Action, Work},
};

#[derive(Default)]
pub(super) struct Desk {
    /// For each request, the routes that work on it, and their tickets.
    open: BTreeMap<String, Vec<(usize, u64)>>,
    is_shut: bool,
}

impl Desk {
    pub(super) fn receive(
        &mut self,
        requests: BTreeMap<String, Request>,
        config: &StreamConfig,
        routes: &mut [Route],
        yard: &mut Yard,
    ) {
        self.open.retain(|id, _| requests.contains_key(id));
        for (id, request) in requests {
            if self.is_shut || self.open.contains_key(&id) {
                continue;
            }
            let before: Vec<_> = routes.iter().map(Route::ticket).collect();
            let mut busy = Vec::new();
            match request {
                Request::Refresh { route, scope } => {
                    // A stand-in may have only another route.
                    let Some(index) = routes.iter().position(|own| own.name == route) else {
                        continue;
                    };
                    refresh(&mut routes[index], scope);
                    busy.push(index);
                }
                Request::Retry(ids) => {
                    let parked: Vec<_> = ids.iter().filter_map(|id| yard.lot.remove(id)).collect();
                    parked.into_iter().for_each(|parked| retry(parked, config, routes, yard));
                    busy.extend(
                        (0..routes.len()).filter(|&index| routes[index].ticket() != before[index]),
                    );
                }
                Request::Drop(ids) => ids.iter().for_each(|id| _ = yard.lot.remove(id)),
            }
            self.open.insert(
                id,
                busy.into_iter().map(|index| (index, routes[index].ticket())).collect(),
            );
        }
    }

    /// The ids of the requests that are done.
    pub(super) fn answered(&self, routes: &[Route]) -> Vec<String> {
        let is_done = |tickets: &[(usize, u64)]| {
            tickets.iter().all(|&(index, ticket)| routes[index].has_done(ticket))
        };
        self.open.iter().filter(|(_, tickets)| is_done(tickets)).map(|(id, _)| id.clone()).collect()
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

fn retry(parked: Parked, config: &StreamConfig, routes: &mut [Route], yard: &mut Yard) {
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
            Event::Malformed { cause, .. } => yard.lot.park(Parked { cause, ..parked.clone() }),
            _ => {}
        }
    }
}
