//! Tracks how far the keys of a scan are delivered, so that the scan can go on after a restart.

use std::collections::VecDeque;

use crate::engine::offsets::{AckGuard, OffsetTracker};

/// Waits until the keys that carry one guard are delivered.
struct Drain {
    guard: AckGuard,
    /// A change that merges with one of the keys replaces its guard. Once the last guard is gone,
    /// such changes are all in the batches before this id.
    next_batch_id: Option<u64>,
}

/// The points that a scan has passed. A `T` describes one point.
pub(super) struct Milestones<T> {
    /// The guard for the keys after the newest point.
    guard: AckGuard,
    undelivered: VecDeque<(T, Drain)>,
    /// The last point up to which all keys are delivered.
    delivered: T,
}

impl<T> Milestones<T> {
    pub(super) fn new(start: T) -> Self {
        Self { guard: AckGuard::untracked(), undelivered: VecDeque::new(), delivered: start }
    }

    /// Returns the guard for a key that the scan enqueues.
    pub(super) fn key_guard(&self) -> AckGuard {
        self.guard.clone()
    }

    /// Records that all keys up to `point` are enqueued.
    pub(super) fn pass(&mut self, point: T) {
        let guard = std::mem::replace(&mut self.guard, AckGuard::untracked());
        self.undelivered.push_back((point, Drain { guard, next_batch_id: None }));
    }

    /// Notices which points have been delivered. It does not wait for the `ignored` guard.
    pub(super) fn advance(&mut self, offsets: &OffsetTracker, ignored: Option<&AckGuard>) {
        // Each point starts to wait for the changes as early as it can, or a busy route would
        // need a round of deliveries for each.
        for (_, drain) in &mut self.undelivered {
            if !drain.guard.is_last_clone() {
                break;
            }
            drain.next_batch_id.get_or_insert(offsets.next_batch_id());
        }
        let is_drained = |batch_id| offsets.is_drained_before(batch_id, ignored);
        while let Some((point, _)) =
            self.undelivered.pop_front_if(|(_, drain)| drain.next_batch_id.is_some_and(is_drained))
        {
            self.delivered = point;
        }
    }

    /// Returns the last point up to which all keys are enqueued.
    pub(super) fn newest(&self) -> &T {
        self.undelivered.back().map_or(&self.delivered, |(point, _)| point)
    }

    pub(super) fn delivered(&self) -> &T {
        &self.delivered
    }

    /// Returns true if the newest point is delivered.
    pub(super) fn is_drained(&self) -> bool {
        self.undelivered.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use snapsync_common::Timestamp;

    use super::*;

    #[test]
    fn a_point_is_delivered_after_its_keys_the_earlier_points_and_the_changes_read_until_then() {
        let mut offsets = OffsetTracker::default();
        let mut milestones = Milestones::new(0);
        let first_key = milestones.key_guard();
        milestones.pass(1);
        milestones.pass(2);
        let _later_key = milestones.key_guard();
        milestones.pass(3);
        milestones.advance(&offsets, None);
        assert_eq!((*milestones.delivered(), *milestones.newest()), (0, 3));

        let merged_change = offsets.track(Timestamp(0));
        drop(first_key);
        milestones.advance(&offsets, None);
        assert_eq!(*milestones.delivered(), 0);
        drop(merged_change);
        milestones.advance(&offsets, None);
        assert_eq!(*milestones.delivered(), 2);
    }
}
