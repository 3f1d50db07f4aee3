//! How far a route has come. Whatever is undelivered has a [`Hold`] on the place before it, so
//! the route has passed every place before the oldest hold that is alive.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Weak},
};

use snapsync_common::Timestamp;

use crate::{capture::Batch, position::Position};

/// A place in a source, between transactions.
#[derive(Clone, Debug, Default)]
pub(super) struct Spot {
    pub(super) position: Option<Arc<Position>>,
    pub(super) receipt: u64,
}

#[derive(Debug)]
struct Mark {
    ticket: u64,
    before: Spot,
    time: Timestamp,
}

/// Keeps a route's checkpoint behind a batch, until its last clone is dropped. Older ones sort first.
#[derive(Clone, Debug)]
pub(in crate::engine) struct Hold(Arc<Mark>);

impl Hold {
    /// One that holds nothing back, and gives way to any other when work is merged.
    pub(super) fn loose() -> Self {
        Self(Arc::new(Mark { ticket: u64::MAX, before: Spot::default(), time: Timestamp(0) }))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Ord for Hold {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.ticket.cmp(&other.0.ticket)
    }
}

impl PartialOrd for Hold {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Hold {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Hold {}

#[derive(Debug, Default)]
pub(super) struct Trail {
    marks: VecDeque<Weak<Mark>>,
    next_ticket: u64,
    /// The end of the last whole transaction that was taken in, or leapt over.
    read: Spot,
    /// The same, with any part of the next.
    pub(super) newest: Option<Arc<Position>>,
    /// Whether the source's reader may not have come as far as `read` yet.
    is_ahead: bool,
}

impl Trail {
    pub(super) fn new(position: Option<Position>) -> Self {
        let mut trail = Self::default();
        if let Some(position) = position {
            trail.leap(position);
        }
        trail
    }

    /// Has the changes up to `position` passed over.
    pub(super) fn leap(&mut self, position: Position) {
        if !self.has_read(&position) {
            let position = Some(Arc::new(position));
            (self.read.position, self.newest, self.is_ahead) = (position.clone(), position, true);
        }
    }

    /// Takes every batch from now on, since the reader is in another binlog.
    pub(super) fn fall_in(&mut self) {
        self.is_ahead = false;
    }

    pub(super) fn has_read(&self, position: &Position) -> bool {
        self.read.position.as_ref().is_some_and(|read| read.covers(position))
    }

    /// Whether the changes of `batch` are passed over.
    pub(super) fn is_past(&self, batch: &Batch) -> bool {
        self.is_ahead && batch.position.as_ref().is_some_and(|position| self.has_read(position))
    }

    /// A hold on the place before the batch that comes next.
    pub(super) fn hold(&mut self, time: Timestamp) -> Hold {
        while self.marks.pop_front_if(|mark| mark.strong_count() == 0).is_some() {}
        if self.marks.len() == self.marks.capacity() {
            self.marks.retain(|mark| mark.strong_count() > 0);
            self.marks.reserve(self.marks.len());
        }
        let mark = Arc::new(Mark { ticket: self.next_ticket, before: self.read.clone(), time });
        self.next_ticket += 1;
        self.marks.push_back(Arc::downgrade(&mark));
        Hold(mark)
    }

    pub(super) fn advance(&mut self, batch: &Batch) {
        let is_level =
            batch.position.iter().zip(&self.read.position).all(|(batch, read)| batch.covers(read));
        self.is_ahead &= !is_level;
        if !self.is_ahead {
            self.newest.clone_from(&batch.position);
            if !batch.is_partial {
                self.read = Spot { position: batch.position.clone(), receipt: batch.receipt };
            }
        }
    }

    fn oldest(&self) -> Option<Arc<Mark>> {
        self.marks.iter().find_map(Weak::upgrade)
    }

    pub(super) fn oldest_time(&self) -> Option<Timestamp> {
        self.oldest().map(|mark| mark.time)
    }

    /// The place before which all is delivered.
    pub(super) fn passed(&self) -> Spot {
        self.passed_without([].into_iter())
    }

    /// The same, once `holds` are dropped.
    pub(super) fn passed_without<'a>(&self, holds: impl Iterator<Item = &'a Hold>) -> Spot {
        let mut leaving = BTreeMap::<_, usize>::new();
        holds.for_each(|hold| *leaving.entry(Arc::as_ptr(&hold.0)).or_default() += 1);
        let stays = |mark: &&Weak<Mark>| {
            mark.strong_count() > leaving.get(&mark.as_ptr()).copied().unwrap_or(0)
        };
        self.marks
            .iter()
            .filter(stays)
            .find_map(Weak::upgrade)
            .map_or_else(|| self.read.clone(), |mark| mark.before.clone())
    }

    pub(super) fn ticket(&self) -> u64 {
        self.next_ticket
    }

    /// Whether every hold from before `ticket` is dropped.
    pub(super) fn is_drained(&self, ticket: u64) -> bool {
        self.is_drained_but(ticket, None)
    }

    pub(super) fn is_drained_but(&self, ticket: u64, exception: Option<&Hold>) -> bool {
        let mut alive = self.marks.iter().filter_map(Weak::upgrade).map(Hold);
        alive.find(|hold| Some(hold) != exception).is_none_or(|hold| hold.0.ticket >= ticket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64) -> Position {
        Position { offset, ..Position::default() }
    }

    fn batch(offset: u64, is_partial: bool) -> Batch {
        Batch { position: Some(at(offset).into()), is_partial, ..Batch::default() }
    }

    #[test]
    fn passes_only_whole_transactions_that_nothing_holds() {
        let mut trail = Trail::new(Some(at(10)));
        let [first, second, third] =
            [batch(20, false), batch(30, true), batch(40, false)].map(|batch| {
                let hold = trail.hold(Timestamp(0));
                trail.advance(&batch);
                hold
            });
        let offset = |spot: Spot| spot.position.unwrap().offset;
        drop(second);
        assert_eq!(offset(trail.passed()), 10);
        assert_eq!(offset(trail.passed_without([&first].into_iter())), 20);
        drop((first, third));
        assert_eq!(offset(trail.passed()), 40);
    }

    #[test]
    fn stays_where_it_leapt_until_the_reader_arrives() {
        let mut trail = Trail::new(Some(at(50)));
        trail.advance(&batch(20, false));
        assert!(trail.is_past(&batch(50, false)) && !trail.is_past(&batch(51, false)));
        assert_eq!(trail.passed().position.unwrap().offset, 50);
    }
}
