//! A route's undelivered changes: those in its queue, and those that cannot enter it yet.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::{
    config::FlowControl,
    engine::{
        offsets::AckGuard,
        scheduler::{Dequeued, KeyQueue, Lane, QueueItem},
    },
    model::Key,
    state::ResyncScope,
};

/// A tenant is resynced alone only if its size exceeds the backlog's size divided by this number.
/// Dropping a smaller tenant would free too little memory.
const MIN_TENANT_SHARE_DIVISOR: usize = 8;

type Item = QueueItem<AckGuard>;

/// Why an item is kept out of the queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Deferral {
    /// Its write has failed. The queue counts the key as in flight, so that no newer change
    /// overtakes it.
    Retry,
    /// It was delivered, and must be delivered once more.
    Repeat,
}

pub(super) struct Backlog {
    queue: KeyQueue<AckGuard>,
    /// The first parts of a transaction that must be delivered whole.
    staged: Vec<Item>,
    /// Retries and repeated deletes, by the time at which they are due.
    deferred: BTreeMap<Instant, Vec<(Deferral, Item)>>,
    /// The size of `staged` and `deferred`.
    unqueued_bytes: usize,
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self {
            queue: KeyQueue::new(),
            staged: Vec::new(),
            deferred: BTreeMap::new(),
            unqueued_bytes: 0,
        }
    }

    pub(super) fn queue(&self) -> &KeyQueue<AckGuard> {
        &self.queue
    }

    /// Adds a change to the queue. Returns true if it merged with one that was waiting.
    pub(super) fn enqueue(&mut self, item: Item, flow: &FlowControl) -> bool {
        self.queue.enqueue(item, flow)
    }

    pub(super) fn take(
        &mut self,
        limit: usize,
        may_send_overflow_batch: bool,
        flow: &FlowControl,
    ) -> Dequeued<AckGuard> {
        self.queue.take(limit, may_send_overflow_batch, flow)
    }

    pub(super) fn take_all(&mut self, flow: &FlowControl) -> Dequeued<AckGuard> {
        self.queue.take_all(flow)
    }

    pub(super) fn complete(&mut self, key: &Key, flow: &FlowControl, now: Instant) {
        self.queue.complete(key, flow, now);
    }

    pub(super) fn requeue(&mut self, item: Item, flow: &FlowControl) {
        self.queue.requeue(item, flow);
    }

    pub(super) fn remove_idle_lanes(&mut self, now: Instant) {
        self.queue.remove_idle_lanes(now);
    }

    /// Keeps a change out of the queue until the rest of its transaction has been read.
    pub(super) fn stage(&mut self, item: Item) {
        self.unqueued_bytes += item.bytes();
        self.staged.push(item);
    }

    pub(super) fn take_staged(&mut self) -> Vec<Item> {
        let items = std::mem::take(&mut self.staged);
        self.unqueued_bytes -= items.iter().map(Item::bytes).sum::<usize>();
        items
    }

    pub(super) fn drop_staged(&mut self) {
        drop(self.take_staged());
    }

    pub(super) fn staged_len(&self) -> usize {
        self.staged.len()
    }

    /// Keeps a retry or a repeated delete out of the queue until `due`.
    pub(super) fn defer(&mut self, item: Item, deferral: Deferral, due: Instant) {
        self.unqueued_bytes += item.bytes();
        self.deferred.entry(due).or_default().push((deferral, item));
    }

    /// Makes the keys that are due ready for a request. Returns when more will be due.
    ///
    /// A shutdown closes the window at once, because no more changes will come.
    pub(super) fn advance(
        &mut self,
        is_shutting_down: bool,
        flow: &FlowControl,
        now: Instant,
    ) -> Option<Instant> {
        for (_, items) in self.deferred.extract_if(..=now, |_, _| true) {
            for (deferral, item) in items {
                self.unqueued_bytes -= item.bytes();
                if deferral == Deferral::Repeat {
                    self.queue.enqueue(QueueItem { changed_at: now, ..item }, flow);
                } else {
                    self.queue.requeue(item, flow);
                }
            }
        }
        if is_shutting_down {
            self.queue.close_window(flow);
        }
        let window_closes = self.queue.advance(flow, now);
        let next_deferred = self.deferred.keys().next().copied();
        window_closes.into_iter().chain(next_deferred).min()
    }

    /// Drops the queued and deferred changes in the lanes for which `should_drop` returns true.
    pub(super) fn drop_waiting(&mut self, should_drop: impl Fn(&Lane) -> bool, flow: &FlowControl) {
        for items in self.deferred.values_mut() {
            for (deferral, item) in items.extract_if(.., |(_, item)| should_drop(&item.lane)) {
                self.unqueued_bytes -= item.bytes();
                // A retry returns to the queue first, so that its key is no longer in flight.
                if deferral == Deferral::Retry {
                    self.queue.requeue(item, flow);
                }
            }
        }
        self.queue.drop_waiting(should_drop);
    }

    /// Returns about how much memory the backlog takes.
    fn bytes(&self) -> usize {
        self.queue.bytes() + self.unqueued_bytes
    }

    /// Returns about how much memory the backlog takes, without the queued keys of scans.
    pub(super) fn change_bytes(&self) -> usize {
        self.bytes() - self.queue.bytes_in(&Lane::Resync) - self.queue.bytes_in(&Lane::FanOut)
    }

    /// Returns the items that may have the oldest change of their lanes.
    pub(super) fn oldest_items(&self) -> impl Iterator<Item = &Item> {
        let deferred = self.deferred.values().flatten();
        let retries = deferred.filter(|(deferral, _)| *deferral == Deferral::Retry);
        self.queue.first_items().chain(self.staged.first()).chain(retries.map(|(_, item)| item))
    }

    /// Chooses what to drop and resync when the backlog is too large: the largest tenant, or all.
    pub(super) fn scope_to_drop(&self, flow: &FlowControl) -> ResyncScope {
        let lanes = self.queue.lanes(flow).filter(|stats| !stats.lane.is_scan());
        // The empty name also stands for NULL, and a scan by tenant would not find those rows.
        if let Some(largest) = lanes.max_by_key(|stats| stats.bytes)
            && let Lane::Tenant(tenant) = largest.lane
            && !tenant.is_empty()
            && largest.bytes > self.bytes() / MIN_TENANT_SHARE_DIVISOR
        {
            let deferred = self.deferred.values().flatten().map(|(_, item)| item);
            let mut items = self.queue.waiting_items().chain(deferred);
            let skips_sweep =
                !items.any(|item| item.operation.removes_row && item.lane == *largest.lane);
            return ResyncScope { skips_sweep, ..ResyncScope::for_tenants([tenant.to_string()]) };
        }
        ResyncScope::all()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{KeyOperation, RowAction};

    fn item(key: usize, lane: Lane) -> Item {
        QueueItem {
            key: key.to_string().into(),
            operation: KeyOperation::new(RowAction::Delete, Vec::new()),
            lane,
            guard: AckGuard::untracked(),
            changed_at: Instant::now(),
        }
    }

    fn tenant(name: impl ToString) -> Lane {
        Lane::Tenant(name.to_string().into())
    }

    /// Returns a backlog in which the key 1 waits for a retry at `due`.
    fn with_retry(due: Instant) -> Backlog {
        let flow = FlowControl::default();
        let mut backlog = Backlog::new();
        backlog.enqueue(item(1, tenant("a")), &flow);
        let in_flight = backlog.take_all(&flow).items.remove(0);
        backlog.defer(in_flight, Deferral::Retry, due);
        backlog
    }

    #[test]
    fn a_deferred_retry_blocks_its_key_until_it_is_due() {
        let flow = FlowControl::default();
        let now = Instant::now();
        let due = now + Duration::from_secs(1);
        let mut backlog = with_retry(due);
        backlog.enqueue(item(1, tenant("a")), &flow);
        assert_eq!(backlog.advance(false, &flow, now), Some(due));
        assert_eq!(backlog.take_all(&flow).items.len(), 0);
        assert_eq!(backlog.advance(false, &flow, due), None);
        assert_eq!(backlog.take_all(&flow).items.len(), 1);
        assert_eq!(backlog.bytes(), 0);
    }

    #[test]
    fn dropping_a_lane_frees_the_keys_of_its_retries_and_keeps_other_lanes() {
        let flow = FlowControl::default();
        let mut backlog = with_retry(Instant::now());
        backlog.enqueue(item(2, tenant("b")), &flow);
        backlog.drop_waiting(|lane| *lane == tenant("a"), &flow);
        assert!(!backlog.queue().contains("1") && backlog.queue().contains("2"));
        assert_eq!(backlog.bytes(), item(2, tenant("b")).bytes());
    }

    #[test]
    fn a_shutdown_closes_the_window() {
        let flow = FlowControl { window: Some(Default::default()), ..FlowControl::default() };
        let now = Instant::now();
        let mut backlog = Backlog::new();
        backlog.enqueue(item(1, Lane::Common), &flow);
        backlog.advance(false, &flow, now);
        assert!(!backlog.queue().is_ready(true));
        backlog.advance(true, &flow, now);
        assert!(backlog.queue().is_ready(true));
    }

    #[test]
    fn staged_changes_count_against_the_memory_and_the_keys_of_a_resync_do_not() {
        let flow = FlowControl::default();
        let mut backlog = Backlog::new();
        backlog.enqueue(item(1, Lane::Resync), &flow);
        backlog.stage(item(2, Lane::Common));
        assert_eq!(backlog.change_bytes(), item(2, Lane::Common).bytes());
        backlog.drop_staged();
        assert_eq!(backlog.change_bytes(), 0);
    }

    #[test]
    fn a_single_tenant_is_dropped_only_if_it_is_large_and_has_a_name() {
        let scope_of = |lanes: Vec<Lane>| {
            let flow = FlowControl::default();
            let mut backlog = Backlog::new();
            for (key, lane) in lanes.into_iter().enumerate() {
                backlog.enqueue(item(key, lane), &flow);
            }
            backlog.scope_to_drop(&flow)
        };
        let only_b = ResyncScope { skips_sweep: true, ..ResyncScope::for_tenants(["b".into()]) };
        assert_eq!(scope_of(vec![tenant("a"), tenant("b"), tenant("b")]), only_b);
        assert_eq!(scope_of(vec![Lane::Resync, Lane::Resync, tenant("b")]), only_b);
        assert_eq!(scope_of((0..9).map(tenant).collect()), ResyncScope::all());
        assert_eq!(scope_of(vec![tenant("")]), ResyncScope::all());
    }
}
