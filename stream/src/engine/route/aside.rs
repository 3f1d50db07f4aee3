//! A route's work that is not in its queue.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::Hold;
use crate::scheduler::{Item, Lane};

type Items = Vec<Item<Hold>>;

#[derive(Default)]
pub(super) struct Aside {
    /// The first parts of a transaction that must be delivered whole.
    staged: Items,
    /// Keys that are tried again later, and second deletes, by when they are due.
    deferred: BTreeMap<Instant, Items>,
    bytes: usize,
}

impl Aside {
    pub(super) fn stage(&mut self, item: Item<Hold>) {
        self.bytes += item.bytes();
        self.staged.push(item);
    }

    pub(super) fn unstage(&mut self) -> Items {
        let items = std::mem::take(&mut self.staged);
        self.release(items)
    }

    pub(super) fn staged(&self) -> usize {
        self.staged.len()
    }

    pub(super) fn defer(&mut self, item: Item<Hold>, due: Instant) {
        self.bytes += item.bytes();
        self.deferred.entry(due).or_default().push(item);
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.deferred.keys().next().copied()
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Items {
        let due = self.deferred.extract_if(..=now, |_, _| true);
        let items = due.flat_map(|(_, items)| items).collect();
        self.release(items)
    }

    /// What is deferred in the lanes that `is_picked` picks, due or not.
    pub(super) fn take_lanes(&mut self, is_picked: impl Fn(&Lane) -> bool) -> Items {
        let mut picked = Vec::new();
        for items in self.deferred.values_mut() {
            picked.extend(items.extract_if(.., |item| is_picked(&item.lane)));
        }
        self.release(picked)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    fn release(&mut self, items: Items) -> Items {
        self.bytes -= items.iter().map(Item::bytes).sum::<usize>();
        items
    }
}
