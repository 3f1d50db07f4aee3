//! The dirty keys of one route.
//!
//! A key is in the window, then in its lane, then in flight. A change to it merges with the one
//! that waits; if it is in flight, the change waits until that delivery has ended.

use std::{
    collections::{VecDeque, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashMapExt};
use tokio::time::Instant;

use super::Pace;
use crate::{config::Flow, row::Key, work::Work};

/// How many keys a tenant delivers in one turn.
const TURN: usize = 16;
/// While other tenants wait, the overflow lane gets one batch in this many.
const OVERFLOW_SHARE: u32 = 8;
/// A tenant is hot once it is this far ahead of its rate.
const BURST: Duration = Duration::from_secs(1);
/// What a key costs beside its text and its work, with the slack of the tables that hold it.
const KEY_BYTES: usize = 448;
/// A batch ends at about this size.
const BATCH_BYTES: usize = 4 << 20;

/// Whose turn a key waits for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    /// Changes that have no tenant.
    Common,
    Tenant(Arc<str>),
    /// Keys that are read again from the source. They give way to changes.
    Resync,
}

/// A dirty key. `M` marks its oldest change that is not delivered.
#[derive(Clone, Debug)]
pub(crate) struct Item<M> {
    pub(crate) key: Key,
    pub(crate) work: Work,
    pub(crate) lane: Lane,
    pub(crate) mark: M,
    /// When its newest change came.
    pub(crate) changed: Instant,
}

impl<M> Item<M> {
    pub(crate) fn bytes(&self) -> usize {
        KEY_BYTES + self.key.len() + self.work.bytes()
    }
}

/// Keys that are now in flight. Each must come back to [`Queue::settle`] or [`Queue::put_back`].
#[derive(Debug)]
pub(crate) struct Taken<M> {
    pub(crate) items: Vec<Item<M>>,
    pub(crate) is_overflow: bool,
}

#[derive(Debug)]
struct Slot<M> {
    waiting: Option<Item<M>>,
    is_in_flight: bool,
}

#[derive(Debug, Default)]
struct Line {
    /// May name keys that have since left the lane, which are passed over.
    keys: VecDeque<Key>,
    waiting: usize,
    bytes: usize,
    meter: Pace,
    is_hot: bool,
    has_turn: bool,
}

#[derive(Debug)]
pub(crate) struct Queue<M> {
    slots: HashMap<Key, Slot<M>>,
    lines: HashMap<Lane, Line>,
    /// The lanes that have keys, in the order of their turns: the usual ones, and the hot ones.
    turns: [VecDeque<Lane>; 2],
    batches_since_overflow: u32,
    /// The keys in the window, and when the first came.
    window: (Vec<Key>, Option<Instant>),
    bytes: usize,
}

impl<M: Ord> Queue<M> {
    pub(crate) fn new() -> Self {
        let (turns, window) = Default::default();
        Self {
            slots: HashMap::new(),
            lines: HashMap::new(),
            turns,
            batches_since_overflow: 0,
            window,
            bytes: 0,
        }
    }

    /// Adds a change, and tells whether it merged with one that was waiting.
    pub(crate) fn offer(&mut self, item: Item<M>, flow: &Flow) -> bool {
        let (key, now) = (item.key.clone(), item.changed);
        let line = self.lines.entry(item.lane.clone()).or_default();
        if let (Lane::Tenant(_), Some(rate)) = (&item.lane, flow.tenant_rate) {
            line.meter.spend(1, rate, now);
            line.meter.forgive(5 * BURST, now);
            line.is_hot |= line.meter.debt(now) > BURST;
        }
        let (has_merged, needs_turn) = self.store(item, false);
        if needs_turn {
            self.admit(key, flow, now);
        }
        has_merged
    }

    /// Merges `item` with the one that waits. Tells if there was one, and if the key needs a turn.
    fn store(&mut self, mut item: Item<M>, is_older: bool) -> (bool, bool) {
        let slot = self
            .slots
            .entry(item.key.clone())
            .or_insert(Slot { waiting: None, is_in_flight: false });
        let former_lane = slot.waiting.take().map(|mut other| {
            let (line, lane) =
                (self.lines.entry(other.lane.clone()).or_default(), other.lane.clone());
            line.waiting -= 1;
            line.bytes -= other.bytes();
            self.bytes -= other.bytes();
            if !is_older {
                std::mem::swap(&mut item, &mut other);
            }
            item.work.merge(other.work);
            item.changed = other.changed;
            if other.mark < item.mark {
                item.mark = other.mark;
            }
            if other.lane != Lane::Resync {
                item.lane = other.lane;
            }
            lane
        });
        let line = self.lines.entry(item.lane.clone()).or_default();
        line.waiting += 1;
        line.bytes += item.bytes();
        self.bytes += item.bytes();
        let needs_turn = !slot.is_in_flight && former_lane.as_ref() != Some(&item.lane);
        slot.waiting = Some(item);
        (former_lane.is_some(), needs_turn)
    }

    fn admit(&mut self, key: Key, flow: &Flow, now: Instant) {
        let is_resync = || self.waiting(&key).is_some_and(|item| item.lane == Lane::Resync);
        if flow.window.is_none() || is_resync() {
            return self.line_up(key, flow, false);
        }
        self.window.0.push(key);
        self.window.1.get_or_insert(now);
    }

    fn waiting(&self, key: &Key) -> Option<&Item<M>> {
        self.slots.get(key)?.waiting.as_ref()
    }

    fn line_up(&mut self, key: Key, flow: &Flow, is_first: bool) {
        let Some(lane) = self.waiting(&key).map(|item| item.lane.clone()) else { return };
        let line = self.lines.entry(lane.clone()).or_default();
        if is_first {
            line.keys.push_front(key)
        } else {
            line.keys.push_back(key)
        }
        if !std::mem::replace(&mut line.has_turn, true) {
            self.turns[usize::from(overflows(&lane, line, flow))].push_back(lane);
        }
    }

    /// Lets the window's keys go if it is due. If it is not, tells when it will be.
    pub(crate) fn advance(&mut self, flow: &Flow, now: Instant) -> Option<Instant> {
        let (opened, window) = (self.window.1?, flow.window);
        let due = window
            .filter(|window| self.window.0.len() < window.keys)
            .map(|window| opened + window.time);
        due.filter(|due| now < *due).or_else(|| {
            self.close_window(flow);
            None
        })
    }

    pub(crate) fn close_window(&mut self, flow: &Flow) {
        for key in std::mem::take(&mut self.window).0 {
            self.line_up(key, flow, false);
        }
    }

    /// Whether [`take`](Self::take) may find a key.
    pub(crate) fn is_ready(&self, may_overflow: bool) -> bool {
        !self.turns[0].is_empty() || may_overflow && !self.turns[1].is_empty()
    }

    /// Up to `limit` keys, from the usual lanes or else from the hot ones.
    pub(crate) fn take(&mut self, limit: usize, may_overflow: bool, flow: &Flow) -> Taken<M> {
        let is_due = self.turns[0].is_empty() || self.batches_since_overflow + 1 >= OVERFLOW_SHARE;
        let is_overflow = may_overflow && is_due && !self.turns[1].is_empty();
        self.batches_since_overflow =
            if is_overflow { 0 } else { self.batches_since_overflow.saturating_add(1) };
        let (mut items, before) = (Vec::new(), self.bytes);
        while items.len() < limit
            && before - self.bytes < BATCH_BYTES
            && let Some(lane) = self.turns[usize::from(is_overflow)].pop_front()
        {
            self.take_turn(lane, is_overflow, limit.min(items.len() + TURN), flow, &mut items);
        }
        Taken { items, is_overflow }
    }

    /// Every key that waits, in the window too.
    pub(crate) fn take_all(&mut self, flow: &Flow) -> Taken<M> {
        self.close_window(flow);
        let mut items = Vec::new();
        while self.is_ready(true) {
            items.append(&mut self.take(usize::MAX, true, flow).items);
        }
        Taken { items, is_overflow: false }
    }

    fn take_turn(
        &mut self,
        lane: Lane,
        is_overflow: bool,
        until: usize,
        flow: &Flow,
        items: &mut Vec<Item<M>>,
    ) {
        let Some(line) = self.lines.get_mut(&lane) else { return };
        let overflows = overflows(&lane, line, flow);
        while overflows == is_overflow
            && items.len() < until
            && let Some(key) = line.keys.pop_front()
        {
            let Some(slot) = self.slots.get_mut(&key).filter(|slot| !slot.is_in_flight) else {
                continue;
            };
            let Some(item) = slot.waiting.take_if(|item| item.lane == lane) else { continue };
            slot.is_in_flight = true;
            line.waiting -= 1;
            line.bytes -= item.bytes();
            self.bytes -= item.bytes();
            items.push(item);
        }
        line.has_turn = !line.keys.is_empty();
        if line.has_turn {
            self.turns[usize::from(overflows)].push_back(lane);
        }
    }

    /// Ends the flight of a key that needs no more work.
    pub(crate) fn settle(&mut self, key: &Key, flow: &Flow, now: Instant) {
        let Entry::Occupied(mut slot) = self.slots.entry(key.clone()) else { return };
        if slot.get().waiting.is_none() {
            slot.remove();
        } else {
            slot.get_mut().is_in_flight = false;
            self.admit(key.clone(), flow, now);
        }
    }

    /// Ends the flight of a key that was not delivered. It goes first.
    pub(crate) fn put_back(&mut self, item: Item<M>, flow: &Flow) {
        let key = item.key.clone();
        self.store(item, true);
        self.slots.entry(key.clone()).and_modify(|slot| slot.is_in_flight = false);
        self.line_up(key, flow, true);
    }

    /// Drops the keys that wait in the lanes that `is_dropped` picks.
    pub(crate) fn shed(&mut self, is_dropped: impl Fn(&Lane) -> bool) {
        self.slots.retain(|_, slot| {
            slot.waiting.take_if(|item| is_dropped(&item.lane));
            slot.is_in_flight || slot.waiting.is_some()
        });
        self.slots.shrink_to_fit();
        self.window.0.retain(|key| self.slots.contains_key(key));
        for (_, line) in self.lines.iter_mut().filter(|(lane, _)| is_dropped(lane)) {
            self.bytes -= line.bytes;
            (line.keys, line.waiting, line.bytes) = Default::default();
        }
    }

    /// Lets tenants that have calmed down back in, and forgets those with nothing to remember.
    pub(crate) fn tidy(&mut self, now: Instant) {
        self.lines
            .retain(|_, line| line.has_turn || line.waiting > 0 || !line.meter.debt(now).is_zero());
        if self.slots.len() < self.slots.capacity() / 8 {
            self.slots.shrink_to(1024);
        }
    }

    pub(crate) fn contains(&self, key: &str) -> bool {
        self.slots.contains_key(key)
    }

    /// How many keys wait or are in flight.
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    /// About how much memory the waiting keys take.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Each lane, with the keys and the bytes that wait in it, and whether it is an overflow.
    pub(crate) fn lanes(&self, flow: &Flow) -> impl Iterator<Item = (&Lane, usize, usize, bool)> {
        self.lines
            .iter()
            .map(move |(lane, line)| (lane, line.waiting, line.bytes, overflows(lane, line, flow)))
    }

    pub(crate) fn waiting_in(&self, lane: &Lane) -> usize {
        self.lines.get(lane).map_or(0, |line| line.waiting)
    }
}

fn overflows(lane: &Lane, line: &Line, flow: &Flow) -> bool {
    match lane {
        Lane::Common => false,
        Lane::Tenant(tenant) => {
            line.is_hot && flow.tenant_rate.is_some() || flow.slow.contains(&**tenant)
        }
        Lane::Resync => true,
    }
}
