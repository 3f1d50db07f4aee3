//! One row, written by applications that learn of each phase at their own pace, and are killed at random.
//!
//! The real phase logic decides. A row is the set of the writes that it reflects.

use std::collections::BTreeSet;

use snapsync_common::{
    Timestamp,
    migration::{ApplicationStatus, Phase, Side, Switch},
};

use super::phases::{Roster, State, Step, Verified};

type Value = BTreeSet<u32>;
const COPIER: usize = usize::MAX;

/// A rule to break, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    StepsUnconfirmed,
    StepsUnverified,
    AcknowledgesEarly,
    CopiesUnlocked,
    CopiesAfterTheFlip,
}

#[derive(Default)]
struct Table {
    value: Value,
    holder: Option<usize>,
}

/// A transaction: how many of its steps are done, and what it writes.
#[derive(Default)]
struct Progress(usize, Value);

/// The switch that it pinned, its number, and how far it is.
type Write = (Switch, u32, Progress);

struct World {
    random: fastrand::Rng,
    flaw: Flaw,
    tables: [Table; 2],
    state: State,
    roster: Roster,
    /// Each application's switch, and its transaction.
    applications: Vec<(Switch, Option<Write>)>,
    /// The copy under way: from which side, and the epoch that it verifies, if it does.
    copy: Option<(Side, Option<u64>, Progress)>,
    acknowledged: Value,
    writes: u32,
}

impl World {
    fn lock(&mut self, side: Side, who: usize) -> bool {
        *self.tables[side as usize].holder.get_or_insert(who) == who
    }

    fn release(&mut self, who: usize) {
        self.tables.iter_mut().for_each(|table| _ = table.holder.take_if(|holder| *holder == who));
    }

    fn check_in(&mut self, who: usize) {
        let (known, transaction) = &mut self.applications[who];
        let confirmed = Some(transaction.as_ref().map_or(known.epoch, |(pinned, ..)| pinned.epoch));
        self.roster.insert(
            who.to_string().parse().unwrap(),
            ApplicationStatus { confirmed, time: Timestamp(0) },
        );
        known.clone_from(&self.state.switch);
    }

    /// Locks each side, commits the truth, commits the other side, and acknowledges.
    fn write(&mut self, who: usize) {
        let (known, transaction) = &mut self.applications[who];
        self.writes += 1;
        let (pinned, id, Progress(done, mut value)) =
            transaction.take().unwrap_or((known.clone(), self.writes, Progress::default()));
        let (sides, truth) = (pinned.phase.writes(), pinned.phase.truth());
        let is_done = match done.checked_sub(sides.len()) {
            None => self.lock(sides[done], who),
            Some(0) => {
                value = &self.tables[truth as usize].value | &Value::from([id]);
                self.tables[truth as usize] = Table { value: value.clone(), holder: None };
                self.acknowledged.extend((self.flaw == Flaw::AcknowledgesEarly).then_some(id));
                true
            }
            Some(_) => {
                sides.iter().filter(|side| **side != truth).for_each(|side| {
                    self.tables[*side as usize] = Table { value: value.clone(), holder: None }
                });
                self.acknowledged.insert(id);
                return;
            }
        };
        self.applications[who].1 = Some((pinned, id, Progress(done + usize::from(is_done), value)));
    }

    /// Locks both sides, reads the one, and writes the other.
    fn copy(&mut self) {
        self.state.observe(&self.roster);
        let epoch =
            self.state.laggards(&self.roster).next().is_none().then_some(self.state.switch.epoch);
        let fresh = self.state.copy_from.map(|from| (from, epoch, Progress::default()));
        let Some((from, epoch, Progress(done, mut value))) = self.copy.take().or(fresh) else {
            return;
        };
        let is_done = match done {
            0 | 1 => {
                self.flaw == Flaw::CopiesUnlocked || self.lock([Side::Old, Side::New][done], COPIER)
            }
            2 => {
                value.clone_from(&self.tables[from as usize].value);
                true
            }
            _ => {
                if self.state.copy_from == Some(from) || self.flaw == Flaw::CopiesAfterTheFlip {
                    self.tables[1 - from as usize].value = value;
                    if epoch == Some(self.state.switch.epoch) {
                        self.state.verified = Some(Verified::default());
                    }
                }
                // A forerunner that is not fenced off never learns that it should stop.
                self.copy = (self.flaw == Flaw::CopiesAfterTheFlip && self.random.bool())
                    .then(|| (from, Some(self.state.switch.epoch), Progress::default()));
                return self.release(COPIER);
            }
        };
        self.copy = Some((from, epoch, Progress(done + usize::from(is_done), value)));
    }

    fn step(&mut self) {
        let step = if self.random.u8(..5) < 3
            && (self.state.switch.phase < Phase::New || self.random.u8(..4) == 0)
        {
            Step::Advance
        } else {
            Step::Back
        };
        self.state.observe(&self.roster);
        let counts = |blocker: &String| match self.flaw {
            Flaw::StepsUnconfirmed => blocker.contains("verify left"),
            Flaw::StepsUnverified => !blocker.contains("verify"),
            _ => true,
        };
        if !self.state.blockers(step, &self.roster, Timestamp(0)).iter().any(counts) {
            self.state.take(step);
        }
    }
}

/// The number of steps that were taken, or `None` if an acknowledged write was lost.
fn run(seed: u64, flaw: Flaw) -> Option<u64> {
    let state = State::first();
    let (applications, random) =
        ((0..3).map(|_| (state.switch.clone(), None)).collect(), fastrand::Rng::with_seed(seed));
    let (tables, roster, copy, acknowledged, writes) = Default::default();
    let mut world =
        World { random, flaw, tables, state, roster, applications, copy, acknowledged, writes };
    (0..3).for_each(|who| world.check_in(who));
    // In some runs the copier is slow, and in others the writers.
    let copies = world.random.u8(45..85);
    for _ in 0..1500 {
        let who = world.random.usize(..3);
        match world.random.u8(..100) {
            0..2 => {
                world.applications[who].1 = None;
                world.release(who);
            }
            2 => {
                world.copy = None;
                world.release(COPIER);
            }
            3 => {
                world.state.observe(&world.roster);
                world.roster.clear();
            }
            4..14 => world.step(),
            14..40 => world.check_in(who),
            roll if roll < copies => world.copy(),
            _ => world.write(who),
        }
        world
            .acknowledged
            .is_subset(&world.tables[world.state.switch.phase.truth() as usize].value)
            .then_some(())?;
    }
    Some(world.state.switch.epoch - 1)
}

#[test]
fn no_acknowledged_write_is_lost() {
    let steps: u64 =
        (0..300).map(|seed| run(seed, Flaw::None).unwrap_or_else(|| panic!("seed {seed}"))).sum();
    assert!(steps > 300 * 6, "only {steps} changes of phase");
}

#[test]
fn each_rule_is_needed() {
    for flaw in [
        Flaw::StepsUnconfirmed,
        Flaw::StepsUnverified,
        Flaw::AcknowledgesEarly,
        Flaw::CopiesUnlocked,
        Flaw::CopiesAfterTheFlip,
    ] {
        assert!((0..2000).any(|seed| run(seed, flaw).is_none()), "{flaw:?} loses nothing");
    }
}
