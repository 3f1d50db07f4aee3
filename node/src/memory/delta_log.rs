//! The deltas of a dataset's recent versions, as they arrived, for the nodes that follow this one.
//!
//! The log stays empty until a follower asks for the dataset, so other nodes spend no memory on it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use snapsync_common::{
    Version, VersionId,
    format::{Document, Manifest, Segment},
};
use tokio::time::Instant;

use super::{PagePool, reservation::Reservation};

/// The most memory that the log of one dataset takes.
const MAX_BYTES: usize = 32 << 20;
/// How long a delta stays, and for how long after a follower's last request deltas are added.
const MAX_AGE: Duration = Duration::from_secs(600);
/// The memory that an entry takes in addition to its manifest and its segments.
const ENTRY_OVERHEAD_BYTES: usize = 300;

/// Consecutive deltas, oldest first.
#[derive(Debug, Default)]
pub(crate) struct DeltaLog {
    deltas: VecDeque<Arc<LoggedDelta>>,
    bytes: usize,
    last_wanted: Option<Instant>,
}

/// The delta that leads from one version to the next.
#[derive(Debug)]
pub(crate) struct LoggedDelta {
    pub(crate) parent: VersionId,
    pub(crate) id: VersionId,
    /// The version's manifest in its stored form. It lists no snapshot.
    pub(crate) manifest: String,
    pub(crate) segments: Vec<Segment>,
    pub(crate) bytes: usize,
    added: Instant,
    _reservation: Reservation,
}

impl DeltaLog {
    /// Records that a follower wants this dataset.
    pub(crate) fn mark_wanted(&mut self, now: Instant) {
        self.last_wanted = Some(now);
    }

    /// Adds the delta of `manifest`. If it does not continue the log, the log starts again with it.
    pub(crate) fn push(
        &mut self,
        manifest: &Manifest,
        segments: &[Segment],
        now: Instant,
        pool: &Arc<PagePool>,
    ) {
        let is_wanted = self.last_wanted.is_some_and(|wanted| now - wanted < MAX_AGE);
        if self.deltas.back().map(|last| last.id) != manifest.parent {
            self.clear();
        }
        let Some(parent) = manifest.parent.filter(|_| is_wanted) else { return };

        let id = manifest.id();
        let manifest = Manifest { snapshot: None, ..manifest.clone() }.encode();
        let segment_bytes: usize = segments.iter().map(|segment| segment.bytes().len()).sum();
        let bytes = manifest.len() + segment_bytes + ENTRY_OVERHEAD_BYTES;
        // Without room for the delta, followers get a snapshot.
        let Ok(_reservation) = Reservation::new(pool, bytes as u64) else { return };
        let segments = segments.to_vec();
        let delta = LoggedDelta { parent, id, manifest, segments, bytes, added: now, _reservation };
        self.deltas.push_back(Arc::new(delta));
        self.bytes += bytes;
        self.trim(now);
    }

    /// Removes the oldest deltas until the log is within its limits.
    pub(crate) fn trim(&mut self, now: Instant) {
        while let Some(oldest) = self.deltas.front()
            && (self.bytes > MAX_BYTES || now - oldest.added >= MAX_AGE)
        {
            self.bytes -= oldest.bytes;
            self.deltas.pop_front();
        }
    }

    /// Removes all deltas. Returns true if there were any.
    pub(crate) fn clear(&mut self) -> bool {
        self.bytes = 0;
        !std::mem::take(&mut self.deltas).is_empty()
    }

    /// Returns the deltas that lead from one version to another, if the log has them all.
    pub(crate) fn between(&self, from: Version, to: Version) -> Option<Vec<Arc<LoggedDelta>>> {
        if from == to {
            return Some(Vec::new());
        }
        let first = self.deltas.binary_search_by_key(&from, |delta| delta.parent.version).ok()?;
        let last = self.deltas.binary_search_by_key(&to, |delta| delta.id.version).ok()?;
        (first <= last).then(|| self.deltas.range(first..=last).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(log: &mut DeltaLog, parent: u64, version: u64, now: Instant) {
        let parent = VersionId { version: Version(parent), ..VersionId::default() };
        let manifest =
            Manifest { version: Version(version), parent: Some(parent), ..Manifest::default() };
        log.push(&manifest, &[], now, &Arc::new(PagePool::new(None)));
    }

    fn length(log: &DeltaLog, from: u64, to: u64) -> Option<usize> {
        log.between(Version(from), Version(to)).map(|deltas| deltas.len())
    }

    #[test]
    fn keeps_only_consecutive_recent_deltas_that_a_follower_wants() {
        let now = Instant::now();
        let mut log = DeltaLog::default();
        push(&mut log, 1, 2, now);
        assert_eq!(length(&log, 1, 2), None);

        log.mark_wanted(now);
        push(&mut log, 2, 3, now);
        push(&mut log, 3, 5, now);
        assert_eq!(
            [length(&log, 2, 5), length(&log, 4, 5), length(&log, 3, 3)],
            [Some(2), None, Some(0)]
        );

        push(&mut log, 6, 7, now);
        assert_eq!([length(&log, 2, 7), length(&log, 6, 7)], [None, Some(1)]);

        log.trim(now + MAX_AGE);
        assert_eq!(length(&log, 6, 7), None);
    }
}
