//! When a dataset is due. It is pure: the time is an input.

use std::time::Duration;

use croner::Cron;
use jiff::tz::TimeZone;
use snapsync_common::Timestamp;

use crate::error::Quoted;

/// When to collect a dataset.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Kind);

#[derive(Clone, Debug, PartialEq)]
enum Kind {
    Every(Duration),
    Cron(Box<Cron>, TimeZone),
}

impl Schedule {
    /// This long from the start of one collection to the start of the next.
    pub fn every(period: Duration) -> Self {
        Self(Kind::Every(period))
    }

    /// At the times of a cron pattern, in an IANA time zone.
    pub fn cron(pattern: &str, zone: &str) -> Result<Self, String> {
        let cron =
            pattern.parse().map_err(|error| format!("`cron` = {}: {error}", Quoted(pattern)))?;
        let unknown = |_| format!("{} is no time zone; one is \"Asia/Shanghai\"", Quoted(zone));
        let timetable = Self(Kind::Cron(Box::new(cron), TimeZone::get(zone).map_err(unknown)?));
        match timetable.next(Timestamp(0)) {
            Some(_) => Ok(timetable),
            None => Err(format!("`cron` = {} never comes", Quoted(pattern))),
        }
    }

    /// Whether it names times of day, so that a start in between is no reason to collect.
    pub(super) fn is_cron(&self) -> bool {
        matches!(self.0, Kind::Cron(..))
    }

    /// How long from `now` until the collection that follows the one which began at `last`.
    pub fn wait(&self, last: Timestamp, now: Timestamp) -> Duration {
        // A clock that was set back must not stop collections until it has caught up.
        self.next(last.min(now)).map_or(Duration::MAX, |next| next.since(now))
    }

    fn next(&self, last: Timestamp) -> Option<Timestamp> {
        match &self.0 {
            Kind::Every(period) => Some(Timestamp(last.0 + period.as_millis() as u64)),
            Kind::Cron(cron, zone) => {
                let last = jiff::Timestamp::from_second(last.0 as i64 / 1000)
                    .ok()?
                    .to_zoned_datetime(zone.clone());
                let next = cron.find_next_occurrence(&last, false).ok()?;
                Some(Timestamp(next.timestamp().as_millisecond() as u64))
            }
        }
    }
}

impl Default for Schedule {
    fn default() -> Self {
        Self::every(Duration::from_secs(60))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Timestamp {
        Timestamp(text.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64)
    }

    #[test]
    fn cron_follows_its_time_zone_through_a_change_of_the_clocks() {
        let nightly = Schedule::cron("30 2 * * *", "Europe/Berlin").unwrap();
        for (last, next) in [
            ("2026-01-10T01:30:00.004Z", "2026-01-11T01:30:00Z"),
            ("2026-03-28T01:30:00Z", "2026-03-29T01:00:00Z"),
            ("2026-10-25T00:30:00Z", "2026-10-26T01:30:00Z"),
        ] {
            assert_eq!(nightly.next(at(last)), Some(at(next)), "after {last}");
        }
        for (pattern, zone) in [("61 * * * *", "UTC"), ("0 0 30 2 *", "UTC"), ("* * * * *", "Mars")]
        {
            assert!(Schedule::cron(pattern, zone).is_err(), "{pattern} {zone}");
        }
    }

    #[test]
    fn a_jump_of_the_clock_delays_by_one_period_at_most() {
        let wait = |last, now| Schedule::default().wait(Timestamp(last), Timestamp(now)).as_secs();
        assert_eq!([wait(0, 20_000), wait(0, 99_000), wait(9_000_000, 0)], [40, 0, 60]);
    }
}
