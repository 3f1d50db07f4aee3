//! When a migration may change its phase, and what follows. All of it is pure.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use snapsync_common::{
    Timestamp,
    format::Document,
    migration::{ApplicationStatus, Phase, SWITCH_TTL, Side, Switch},
};

use crate::config::Name;

/// The least time in a phase.
pub(super) const DWELL: Duration = SWITCH_TTL.saturating_add(Duration::from_secs(1));
const ORDER: [Phase; 5] = [Phase::Copy, Phase::Dual, Phase::Flipped, Phase::New, Phase::Done];

pub(super) type Roster = BTreeMap<Name, ApplicationStatus>;

/// A change of phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// To the next one.
    Advance,
    /// To the one before.
    Back,
}

impl Step {
    /// The phase that it leads to from `phase`.
    pub fn from(self, phase: Phase) -> Option<Phase> {
        let index = phase as usize;
        let index = if self == Self::Advance { Some(index + 1) } else { index.checked_sub(1) };
        ORDER.get(index?).copied().filter(|_| phase != Phase::Done)
    }
}

/// All that is known of a migration. It is kept in the new database, and the switch is a copy of a part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) switch: Switch,
    /// Since when the phase is known to be published.
    pub(super) since: Option<Timestamp>,
    /// The side that rows may be copied from. Each copy checks it, so a flip stops them all at once.
    pub(super) copy_from: Option<Side>,
    /// The last comparison that began after every application had confirmed the phase.
    pub(super) verified: Option<Verified>,
    /// Counts the comparisons that were asked for. One that began before the last request does not count.
    #[serde(default)]
    pub(super) requests: u64,
    /// Rows that had to be copied in this phase, although every application writes both sides.
    #[serde(default)]
    pub(super) one_sided: u64,
}

impl Document for State {
    const NAME: &str = "migration";
}

/// How a comparison of the two sides ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verified {
    /// When.
    pub time: Timestamp,
    /// The rows that the old table had.
    pub checked: u64,
    /// The rows that were copied again.
    pub repaired: u64,
    /// The rows that could not be made equal.
    pub left: u64,
    /// Why the first of those could not.
    pub cause: Option<String>,
}

impl State {
    pub(super) fn first() -> Self {
        let mut switch = Switch::default();
        switch.epoch = 1;
        Self {
            switch,
            since: None,
            copy_from: Some(Side::Old),
            verified: None,
            requests: 0,
            one_sided: 0,
        }
    }

    /// Records who has come and gone, and lets copying begin once all go by the same truth.
    pub(super) fn observe(&mut self, roster: &Roster) {
        for (name, presence) in roster {
            match presence.confirmed {
                Some(_) => self.switch.applications.insert(name.clone()),
                None => self.switch.applications.remove(name),
            };
        }
        if self.switch.phase != Phase::Done && self.laggards(roster).next().is_none() {
            self.copy_from = Some(self.switch.phase.truth());
        }
    }

    /// The applications that have not confirmed the phase.
    pub(super) fn laggards<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = &'a Name> {
        let has_confirmed = |name| {
            roster.get(name).is_some_and(|presence| presence.confirmed == Some(self.switch.epoch))
        };
        self.switch.applications.iter().filter(move |&name| !has_confirmed(name))
    }

    /// Whether `step` lets the side that is now copied to overwrite the other, or ends the copying.
    pub(super) fn stakes_the_copy(&self, step: Step) -> bool {
        step.from(self.switch.phase)
            .is_some_and(|next| next == Phase::Done || next.truth() != self.switch.phase.truth())
    }

    pub(super) fn ask_for_verify(&mut self) {
        self.verified = None;
        self.requests += 1;
    }

    /// What stands in the way of `step`. `roster` must have been observed.
    pub(super) fn blockers(&self, step: Step, roster: &Roster, now: Timestamp) -> Vec<String> {
        let phase = self.switch.phase;
        let Some(next) = step.from(self.switch.phase) else {
            return vec![
                if phase == Phase::Done {
                    "the migration is done"
                } else {
                    "copy is the first phase"
                }
                .into(),
            ];
        };
        let unconfirmed = |name| match roster.get(name) {
            Some(presence) if presence.confirmed > Some(self.switch.epoch) => format!(
                "the application {name} confirms an epoch that this migration has not reached: mend it, or `forget` it"
            ),
            Some(presence) if now.since(presence.time) < Duration::from_secs(5) => {
                format!("the application {name} has not confirmed {phase}")
            }
            _ => format!(
                "the application {name} has not confirmed {phase}, and is silent: if it is gone for good, `forget` it"
            ),
        };
        let mut blockers: Vec<_> = self.laggards(roster).map(unconfirmed).collect();
        // A step back that keeps the truth relies on nothing that a verify shows.
        if step == Step::Advance || next.truth() != phase.truth() {
            blockers.extend(match &self.verified {
                None => Some(format!("there is no clean verify in {phase} yet: `run` makes one when all have confirmed")),
                Some(Verified { left: 0, .. }) => None,
                Some(Verified { left, cause, .. }) => Some(format!("the last verify left {left} differing: {}", cause.as_deref().unwrap_or(""))),
            });
        }
        blockers
    }

    /// Takes a step that nothing blocks.
    pub(super) fn take(&mut self, step: Step) {
        let Some(next) = step.from(self.switch.phase) else { return };
        match next {
            Phase::Copy => self.switch.reads = Default::default(),
            Phase::Dual if step == Step::Back => self.switch.reads = Default::default(),
            Phase::Dual => {}
            _ => self.switch.reads.percent = 100.0,
        }
        self.copy_from.take_if(|side| *side != next.truth() || next == Phase::Done);
        (self.switch.phase, self.since, self.verified) = (next, None, None);
        self.one_sided = 0;
        self.switch.epoch += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_in_format_1_opens() {
        let state = crate::golden::opened::<State>("migration").remove(0);
        assert_eq!((state.switch.phase, state.copy_from), (Phase::Dual, Some(Side::Old)));
    }
}
