//! Follows a counter that a target increments with each write. If it goes back, writes were lost.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// How many of the latest counts are remembered. It is more than a route has writes in flight.
const MAX_REMEMBERED_COUNTS: usize = 256;

/// What is known about one counter of a target.
#[derive(Default)]
pub(in crate::targets) struct WriteCount(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// The least count that the target must have. It is `None` if the target was never reached.
    expected: Option<u64>,
    /// The latest counts that writes have returned. A count that was only read is not among them,
    /// because a write in flight may be about to return it.
    written: BTreeSet<u64>,
}

impl WriteCount {
    /// Returns the least count that the target must have. Call it before a request is sent.
    pub(in crate::targets) fn expected(&self) -> u64 {
        self.0.lock().expected.unwrap_or(0)
    }

    pub(in crate::targets) fn is_known(&self) -> bool {
        self.0.lock().expected.is_some()
    }

    /// Records a count that was read. Returns false if it shows a loss, which it does only once.
    pub(in crate::targets) fn record_read(&self, expected: u64, count: u64) -> bool {
        let mut counts = self.0.lock();
        let is_intact = count >= expected;
        if !is_intact || counts.expected.is_none() {
            *counts = Counts { expected: Some(count), written: BTreeSet::new() };
        }
        is_intact
    }

    /// Records the count after a write. Returns false if it shows a loss, which it does only once.
    ///
    /// Concurrent writes may end in any order, but no two of them can get the same count.
    pub(in crate::targets) fn record_write(&self, expected: u64, count: u64) -> bool {
        let mut counts = self.0.lock();
        let is_intact = count > expected && counts.written.insert(count);
        if !is_intact {
            *counts = Counts { expected: Some(count), written: BTreeSet::from([count]) };
            return false;
        }
        counts.expected = counts.expected.max(Some(count));
        if counts.written.len() > MAX_REMEMBERED_COUNTS {
            counts.written.pop_first();
        }
        true
    }
}

/// Returns the state token of a target with these counters, or `None` if it was never reached.
pub(in crate::targets) fn format_counts<'a>(
    counts: impl IntoIterator<Item = &'a WriteCount>,
) -> Option<String> {
    let mut is_any_known = false;
    let mut numbers = Vec::new();
    for count in counts {
        is_any_known |= count.is_known();
        numbers.push(count.expected().to_string());
    }
    is_any_known.then(|| numbers.join(","))
}

/// Sets the counters from a token of [`format_counts`]. It ignores any other text.
pub(in crate::targets) fn restore_counts<'a>(
    counts: impl IntoIterator<Item = &'a WriteCount>,
    token: &str,
) {
    for (count, number) in counts.into_iter().zip(token.split(',')) {
        *count.0.lock() = Counts { expected: number.parse().ok(), written: BTreeSet::new() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(token: &str) -> WriteCount {
        let count = WriteCount::default();
        restore_counts([&count], token);
        count
    }

    #[test]
    fn a_count_that_has_gone_back_is_reported_once() {
        let count = restored("7");
        assert!(count.record_read(count.expected(), 7));
        assert!(!count.record_read(count.expected(), 3));
        assert!(count.record_write(count.expected(), 4));
        assert!(!count.record_write(count.expected(), 4));
        assert_eq!(format_counts([&count]).as_deref(), Some("4"));
    }

    #[test]
    fn concurrent_writes_may_end_in_any_order_but_never_share_a_count() {
        let count = restored("7");
        assert!(count.record_read(7, 9));
        assert!(count.record_write(7, 9) && count.record_write(7, 8));
        assert!(!count.record_write(7, 8));
    }

    #[test]
    fn a_first_read_that_overtakes_a_write_shows_no_loss() {
        let count = WriteCount::default();
        assert!(count.record_read(0, 1));
        assert!(count.record_write(0, 1));
        assert_eq!(count.expected(), 1);
    }

    #[test]
    fn a_token_without_a_count_expects_nothing() {
        for token in ["-1", "", "{}"] {
            assert_eq!(format_counts([&restored(token)]), None);
        }
    }
}
