use std::time::Duration;

use tokio::time::Instant;

/// Keeps the overflow lane to an eighth of a target's time, while other tenants are using it.
///
/// Turns alone are not enough: a target that is kept busy is slow for everyone.
#[derive(Debug, Default)]
pub(crate) struct Courtesy {
    others_seen: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Courtesy {
    /// The most keys in a delivery meanwhile.
    pub(crate) const BATCH: usize = 100;
    /// How long others count as present after a delivery of theirs, and the longest rest.
    const MEMORY: Duration = Duration::from_secs(2);

    pub(crate) fn note_others(&mut self, now: Instant) {
        self.others_seen = Some(now);
    }

    pub(crate) fn is_due(&self, now: Instant) -> bool {
        self.others_seen.is_some_and(|seen| now - seen < Self::MEMORY)
    }

    pub(crate) fn rest_after(&mut self, started: Instant, now: Instant) {
        let end = now + ((now - started) * 7).min(Self::MEMORY);
        self.rests_until = self.rests_until.max(Some(end));
    }

    pub(crate) fn rests_until(&self) -> Option<Instant> {
        self.rests_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rests_seven_times_as_long_as_it_worked_and_only_in_company() {
        let (mut courtesy, start) = (Courtesy::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        assert!(!courtesy.is_due(start));
        courtesy.note_others(start);
        courtesy.rest_after(start, at(10));
        assert_eq!(courtesy.rests_until(), Some(at(80)));
        assert!(courtesy.is_due(at(1999)) && !courtesy.is_due(at(2000)));
    }
}
