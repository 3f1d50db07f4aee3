//! What a change means for a route: work for the keys that it touches, or nothing.

use tokio::time::Instant;

use super::{Hold, Route, schema_of};
use crate::{
    Parked,
    capture::{Batch, Change, Event, Upheaval},
    checkpoint::Debts,
    config::{RouteConfig, TableConfig, TablePattern, TargetConfig},
    engine::term::Yard,
    parked::Cargo,
    row::{Key, Row},
    scheduler::{Item, Lane},
    work::{Action, Work},
};

/// What is to be done about a key, and in whose turn.
type Task = (Key, Work, Lane);

impl Route {
    pub(in crate::engine) fn take_in(&mut self, batch: &Batch, yard: &mut Yard, now: Instant) {
        let hold = self.trail.hold(batch.time.unwrap_or_else(|| self.clock.now()));
        let (is_past, is_staged) =
            (self.trail.is_past(batch), batch.is_partial && self.is_atomic());
        if !is_staged && !matches!(batch.events.first(), Some(Event::Rewound)) {
            for item in self.aside.unstage() {
                self.offer(item);
            }
        }
        let (config, mut followed) = (self.courier.fetcher.route.clone(), (None, Vec::new()));
        for event in &batch.events {
            match event {
                Event::Row(change) if !is_past => {
                    if followed.0 != Some(&change.table) {
                        let tables = config
                            .tables
                            .iter()
                            .filter(|followed| followed.table.matches(&change.table));
                        followed = (Some(&change.table), tables.collect());
                    }
                    for table in &followed.1 {
                        for item in self.items(change, table, &hold, yard, now) {
                            if is_staged { self.aside.stage(item) } else { self.offer(item) }
                        }
                    }
                }
                Event::Upheaval(upheaval) => self.heed(upheaval),
                Event::Rewound => _ = self.aside.unstage(),
                _ => {}
            }
        }
        self.trail.advance(batch);
    }

    /// Takes in a change that was parked. The row may have changed since, so it is read afresh if it can be.
    pub(in crate::engine) fn take_in_again(
        &mut self,
        change: &Change,
        yard: &mut Yard,
        now: Instant,
    ) {
        let (config, hold) =
            (self.courier.fetcher.route.clone(), self.trail.hold(self.clock.now()));
        for table in config.tables.iter().filter(|followed| followed.table.matches(&change.table)) {
            for item in self.items(change, table, &hold, yard, now) {
                self.redo(item.key, item.work, now);
            }
        }
    }

    /// Has `work` done for `key`, unless a later change is about to take its place.
    pub(in crate::engine) fn redo(&mut self, key: Key, mut work: Work, now: Instant) {
        if self.courier.fetcher.can_fetch() && self.config().target.holds_rows() {
            work.action = Action::Fetch;
        }
        if work.action == Action::Fetch
            || !self.config().target.holds_rows()
            || !self.queue.contains(&key)
        {
            let mark = self.trail.hold(self.clock.now());
            self.offer(Item { key, work, lane: Lane::Common, mark, changed: now });
        }
    }

    pub(super) fn offer(&mut self, item: Item<Hold>) {
        if let Some(resync) = &mut self.resync {
            resync.spare(&item.key);
        }
        self.counts.merged += u64::from(self.queue.offer(item, &self.flow));
    }

    fn items(
        &mut self,
        change: &Change,
        table: &TableConfig,
        hold: &Hold,
        yard: &mut Yard,
        now: Instant,
    ) -> Vec<Item<Hold>> {
        self.counts.received += 1;
        if self.owed.all {
            return Vec::new();
        }
        let mut tasks =
            match tasks(self.config(), table, change, self.courier.fetcher.origin.is_some()) {
                Ok(tasks) => tasks,
                Err(cause) => {
                    let json = |row: &Option<Row>| row.as_ref().map(|row| row.json().into());
                    let change = Cargo::Row {
                        table: change.table.clone(),
                        before: json(&change.before),
                        after: json(&change.after),
                    };
                    yard.park(
                        Parked {
                            route: Some(self.name.clone()),
                            key: None,
                            cause,
                            time: self.clock.now(),
                            change,
                        },
                        hold.clone(),
                    );
                    return Vec::new();
                }
            };
        tasks.retain(|(.., lane)| match lane {
            Lane::Tenant(tenant) => self.flow.gate.admits(tenant),
            _ => true,
        });
        self.counts.dropped += u64::from(tasks.is_empty());
        tasks.retain(|(.., lane)| !matches!(lane, Lane::Tenant(tenant) if self.owed.tenants.contains(&**tenant)));
        tasks
            .into_iter()
            .map(|(key, work, lane)| Item { key, work, lane, mark: hold.clone(), changed: now })
            .collect()
    }

    fn heed(&mut self, Upheaval { tables, cause, is_emptied, schema }: &Upheaval) {
        let config = self.courier.fetcher.route.clone();
        let is_followed = |name: &&String| {
            let whole = TablePattern::try_from((*name).clone()).ok().filter(TablePattern::is_glob);
            config.follows(name)
                || whole.is_some_and(|whole| {
                    config.tables.iter().any(|own| whole.matches(&own.table.to_string()))
                })
        };
        let cause = match tables.as_ref().map(|tables| tables.iter().find(is_followed)) {
            Some(None) => return,
            Some(Some(table)) => format!("{table}: {cause}"),
            None => {
                self.trail.fall_in();
                cause.clone()
            }
        };
        self.courier.fetcher.forget();
        if let Some(tables) = schema {
            self.record.schema = Some(schema_of(&config, tables));
        }
        let is_only = matches!(&config.tables[..], [only] if !only.table.is_glob());
        match (self.can_resync(), is_emptied) {
            (false, true) if is_only => self.wipe(),
            (false, false) => {
                tracing::warn!(route = %self.name, "{cause}; without `origin`, its rows stay as they were delivered")
            }
            _ => self.owe(Debts::all(), &cause),
        }
    }
}

/// The work that `change` to one of the route's tables makes. The error is why it must be parked.
fn tasks(
    route: &RouteConfig,
    table: &TableConfig,
    change: &Change,
    has_origin: bool,
) -> Result<Vec<Task>, String> {
    let (before, after) = (change.before.as_ref(), change.after.as_ref());
    let changed = before.zip(after).map(|(before, after)| changed(route, table, before, after));
    if changed.as_ref().is_some_and(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let key = |row: Option<&Row>| {
        row.map(|row| row.key(table.key.names())).transpose().map(Option::flatten)
    };
    let (old, new, is_one_of_several) = (key(before)?, key(after)?, route.tables.len() > 1);
    let is_first = std::ptr::eq(table, &route.tables[0]);
    let places = |row: Option<&Row>| match row {
        None => Ok(Vec::new()),
        Some(row) if is_first => route.target.places(row, is_one_of_several),
        Some(row) => route.target.places(&with_route_key(route, table, row), true),
    };
    let task = |key: Key, row: Option<&Row>, work: Work| {
        let tenant =
            row.zip(route.tenant_column.as_ref()).and_then(|(row, column)| row.text(column).ok());
        let lane =
            tenant.map_or(Lane::Common, |tenant| Lane::Tenant(tenant.unwrap_or_default().into()));
        (key, Work { table: table.table.is_glob().then(|| change.table.clone()), ..work }, lane)
    };
    if let TargetConfig::Invalidate { .. } = route.target {
        let mut keys = [places(before)?, places(after)?].concat();
        keys.sort_unstable();
        keys.dedup();
        return Ok(vec![task(
            new.or(old).unwrap_or_default(),
            after.or(before),
            Work::new(Action::Delete, keys),
        )]);
    }
    let mut tasks = Vec::new();
    if let Some(old) = old.clone().filter(|old| Some(old) != new.as_ref()) {
        // A row that leaves one table of a glob may live on in another.
        let is_unsure = route.fetch.is_some() || has_origin && table.table.is_glob();
        tasks.push(task(
            old,
            before,
            Work::new(if is_unsure { Action::Fetch } else { Action::Delete }, places(before)?),
        ));
    }
    match (after, new) {
        (Some(row), Some(new)) => {
            let is_patched = |(name, _): &(&str, &str)| {
                route.patch.iter().any(|column| column.eq_ignore_ascii_case(name))
            };
            let action = match changed {
                _ if route.fetch.is_none() => Action::Put(row.json().into()),
                Some(fields) if is_first && fields.iter().all(is_patched) => {
                    Action::Patch(Row::of(fields).into_json().into())
                }
                _ => Action::Fetch,
            };
            let former = if old.as_ref() == Some(&new) { places(before)? } else { Vec::new() };
            tasks.push(task(new, after, Work::new(action, former)));
        }
        // A child row may belong to no document.
        (Some(_), None) if is_first => {
            return Err("the row's key is NULL".into());
        }
        _ => {}
    }
    Ok(tasks)
}

/// A row of a later table, with its key under the names that the first table has for it.
fn with_route_key(route: &RouteConfig, table: &TableConfig, row: &Row) -> Row {
    let (names, own) = (route.key(), table.key.names());
    let pairs = names.iter().zip(own).filter(|_| names.len() == own.len());
    let key = pairs.filter_map(|(name, own)| Some((name.as_str(), row.get(own)?)));
    // Of two names that differ in case, the first is found.
    Row::of(key.clone().chain(row.fields()).chain(key))
}

/// The fields of `after` that differ from those of `before`, and matter to the route.
fn changed<'a>(
    route: &RouteConfig,
    table: &TableConfig,
    before: &Row,
    after: &'a Row,
) -> Vec<(&'a str, &'a str)> {
    let matters = |name: &str| {
        let named = table
            .columns
            .iter()
            .chain(table.key.names())
            .chain(&route.patch)
            .chain(&route.tenant_column);
        table.columns.is_empty()
            || named.chain(route.target.columns()).any(|column| column.eq_ignore_ascii_case(name))
    };
    let pairs = after.fields().zip(before.fields().map(Some).chain(std::iter::repeat(None)));
    let differs = |&((name, new), old): &((&str, &str), _)| {
        old != Some((name, new)) && before.get(name) != Some(new) && matters(name)
    };
    pairs.filter(differs).map(|(field, _)| field).collect()
}
