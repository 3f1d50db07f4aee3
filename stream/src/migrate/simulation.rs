//! A randomized test that a migration loses no acknowledged write.
//!
//! Several applications write one row. Each learns of a new phase at its own speed, and is killed
//! at random. Another writer ignores the switch, and writes only the old table. The real rules from
//! `phases` decide when the phase may change, and those from `decision` which rows are kept. The
//! applications, the copier and the databases are models.

use std::collections::BTreeSet;

use snapsync_common::{
    Timestamp,
    migration::{ApplicationStatus, Phase, Side, Switch},
};

use super::{
    decision::{Decision, Evidence, RowPair, decide, new_row},
    one_sided::OneSidedCounts,
    phases::{ApplicationStatuses, MigrationState, MigrationStep, VerifySummary},
};
use crate::model::{Key, Location};

const APPLICATION_COUNT: usize = 3;
const EVENTS_PER_RUN: usize = 1500;
/// The order in which the copier locks the row.
const LOCK_ORDER: [Side; 2] = [Side::Old, Side::New];

/// A set of writes, by their ids. The value of a row is the set of the writes that it contains.
type WriteIds = BTreeSet<u32>;

/// A rule that a run breaks on purpose, to show that the simulation notices the lost writes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum BrokenRule {
    /// The phase changes although applications have not confirmed it.
    StepsUnconfirmed,
    /// The phase changes without a verify.
    StepsUnverified,
    /// An application acknowledges a write before it has committed both sides.
    AcknowledgesEarly,
    /// The copier takes no row locks.
    CopiesUnlocked,
    /// The copier does not check that its side is still the source of truth.
    CopiesAfterTheFlip,
    /// The copier does not keep a row that was written in the old table alone.
    KeepsNoRows,
}

#[derive(Clone, Copy, PartialEq)]
enum LockOwner {
    Application(usize),
    Copier,
}

/// The row on one side.
#[derive(Default)]
struct RowModel {
    value: WriteIds,
    locked_by: Option<LockOwner>,
}

struct Application {
    /// The latest switch that the application has received.
    switch: Switch,
    transaction: Option<WriteTransaction>,
}

/// An application's write that is in progress.
struct WriteTransaction {
    id: u32,
    /// The switch that the application had when the transaction started.
    switch: Switch,
    steps_done: usize,
    /// The value that was committed to the source of truth.
    value: WriteIds,
}

/// A copy that is in progress.
struct CopyTransaction {
    from: Side,
    /// The epoch for which this copy counts as a verify, if any.
    verifies_epoch: Option<u64>,
    steps_done: usize,
    /// The value that was read from the side `from`.
    value: WriteIds,
}

impl CopyTransaction {
    fn new(from: Side, verifies_epoch: Option<u64>) -> Self {
        Self { from, verifies_epoch, steps_done: 0, value: WriteIds::new() }
    }
}

struct Simulation {
    random: fastrand::Rng,
    broken_rule: Option<BrokenRule>,
    /// The row on the old side and on the new side.
    rows: [RowModel; 2],
    state: MigrationState,
    /// The application statuses that Redis has.
    statuses: ApplicationStatuses,
    applications: Vec<Application>,
    copy: Option<CopyTransaction>,
    /// The writes that applications have reported as successful.
    acknowledged: WriteIds,
    /// The writes to the old table alone that must stay there, or in the new tables, or be kept.
    one_sided_writes: WriteIds,
    /// The writes in the rows that the copier has kept.
    kept: WriteIds,
    one_sided_counts: OneSidedCounts,
    /// The rows that the new side had before its changes since the last copy.
    earlier_new_rows: Vec<Location>,
    last_write_id: u32,
}

impl Simulation {
    fn new(seed: u64, broken_rule: Option<BrokenRule>) -> Self {
        let state = MigrationState::initial();
        let applications = (0..APPLICATION_COUNT)
            .map(|_| Application { switch: state.switch.clone(), transaction: None })
            .collect();
        Self {
            random: fastrand::Rng::with_seed(seed),
            broken_rule,
            rows: Default::default(),
            state,
            statuses: ApplicationStatuses::new(),
            applications,
            copy: None,
            acknowledged: WriteIds::new(),
            one_sided_writes: WriteIds::new(),
            kept: WriteIds::new(),
            one_sided_counts: OneSidedCounts::default(),
            earlier_new_rows: Vec::new(),
            last_write_id: 0,
        }
    }

    fn breaks(&self, rule: BrokenRule) -> bool {
        self.broken_rule == Some(rule)
    }

    fn row(&mut self, side: Side) -> &mut RowModel {
        &mut self.rows[side as usize]
    }

    /// Locks the row on one side. Returns false if another owner holds the lock.
    fn try_lock(&mut self, side: Side, owner: LockOwner) -> bool {
        let holder = self.row(side).locked_by.get_or_insert(owner);
        *holder == owner
    }

    fn release_locks(&mut self, owner: LockOwner) {
        for row in &mut self.rows {
            if row.locked_by == Some(owner) {
                row.locked_by = None;
            }
        }
    }

    /// Commits an application's write on one side, which releases the lock there.
    fn commit(&mut self, side: Side, value: &WriteIds) {
        let new_row = RowModel { value: value.clone(), locked_by: None };
        let replaced = std::mem::replace(self.row(side), new_row).value;
        match side {
            // An application that overwrites such a write before the copier has seen it is beyond
            // the migration's control.
            Side::Old => {
                self.one_sided_writes.retain(|id| value.contains(id) || !replaced.contains(id))
            }
            Side::New => self.earlier_new_rows.push(to_json(&replaced).into()),
        }
    }

    /// Lets the writer that ignores the switch write the old table, unless the row is locked.
    fn write_old_table_alone(&mut self) {
        if self.row(Side::Old).locked_by.is_none() {
            self.last_write_id += 1;
            let id = self.last_write_id;
            self.row(Side::Old).value.insert(id);
            self.one_sided_writes.insert(id);
        }
    }

    /// Records the old row if the real rules say so. The copier is about to make the sides equal.
    fn record_if_one_sided(&mut self) {
        let earlier_rows = std::mem::take(&mut self.earlier_new_rows);
        let [old, new] = &self.rows;
        if old.value == new.value || self.breaks(BrokenRule::KeepsNoRows) {
            return;
        }
        let key = Key::from("1");
        let new_json = to_json(&new.value);
        let rows = RowPair { old: Some(to_json(&old.value)), new: vec![new_row(&key, &new_json)] };
        let evidence = if earlier_rows.is_empty() {
            Evidence::Unresolved(rows.hashes())
        } else {
            Evidence::NewSideChanged { earlier_rows: &earlier_rows, last_row: Some(&new_json) }
        };
        if decide(&self.state, &key, &rows, evidence) == Decision::RecordAndCopy(Side::Old) {
            self.kept.extend(&old.value);
            self.one_sided_counts.old_side_in_phase += 1;
        }
    }

    /// Lets an application confirm the oldest epoch that it uses, and receive the current switch.
    fn confirm(&mut self, index: usize) {
        let application = &mut self.applications[index];
        let epoch = match &application.transaction {
            Some(transaction) => transaction.switch.epoch,
            None => application.switch.epoch,
        };
        let status = ApplicationStatus { confirmed: Some(epoch), time: Timestamp(0) };
        self.statuses.insert(index.to_string().parse().unwrap(), status);
        application.switch.clone_from(&self.state.switch);
    }

    /// Takes the next step of an application's write. A write locks each side, commits the source
    /// of truth, and finally commits the other side and acknowledges.
    fn continue_write(&mut self, index: usize) {
        self.last_write_id += 1;
        let application = &mut self.applications[index];
        let mut write = application.transaction.take().unwrap_or_else(|| WriteTransaction {
            id: self.last_write_id,
            switch: application.switch.clone(),
            steps_done: 0,
            value: WriteIds::new(),
        });
        let sides = write.switch.phase.writes();
        let truth = write.switch.phase.truth();
        if let Some(&side) = sides.get(write.steps_done) {
            if self.try_lock(side, LockOwner::Application(index)) {
                write.steps_done += 1;
            }
        } else if write.steps_done == sides.len() {
            write.value = self.row(truth).value.clone();
            write.value.insert(write.id);
            self.commit(truth, &write.value);
            if self.breaks(BrokenRule::AcknowledgesEarly) {
                self.acknowledged.insert(write.id);
            }
            write.steps_done += 1;
        } else {
            if sides.contains(&opposite(truth)) {
                self.commit(opposite(truth), &write.value);
            }
            self.acknowledged.insert(write.id);
            return;
        }
        self.applications[index].transaction = Some(write);
    }

    /// Takes the next step of a copy. A copy locks both sides, reads one, and writes the other.
    fn continue_copy(&mut self) {
        self.state.observe(&self.statuses);
        let mut copy = match (self.copy.take(), self.state.copy_from) {
            (Some(copy), _) => copy,
            (None, Some(from)) => {
                CopyTransaction::new(from, self.state.confirmed_epoch(&self.statuses))
            }
            (None, None) => return,
        };
        if let Some(&side) = LOCK_ORDER.get(copy.steps_done) {
            if self.breaks(BrokenRule::CopiesUnlocked) || self.try_lock(side, LockOwner::Copier) {
                copy.steps_done += 1;
            }
        } else if copy.steps_done == LOCK_ORDER.len() {
            copy.value = self.row(copy.from).value.clone();
            copy.steps_done += 1;
        } else {
            self.finish_copy(copy);
            return;
        }
        self.copy = Some(copy);
    }

    fn finish_copy(&mut self, copy: CopyTransaction) {
        let epoch = self.state.switch.epoch;
        let ignores_flip = self.breaks(BrokenRule::CopiesAfterTheFlip);
        if self.state.copy_from == Some(copy.from) || ignores_flip {
            self.record_if_one_sided();
            self.row(opposite(copy.from)).value = copy.value;
            if copy.verifies_epoch == Some(epoch) {
                self.state.last_verify = Some(VerifySummary::default());
            }
        }
        // A copier from an earlier phase that does not check the state never learns that it should
        // stop, so it may start another copy in the same direction.
        if ignores_flip && self.random.bool() {
            self.copy = Some(CopyTransaction::new(copy.from, Some(epoch)));
        }
        self.release_locks(LockOwner::Copier);
    }

    /// Lets the operator try a random change of phase.
    fn try_step(&mut self) {
        // The last step is chosen less often, because no further step can follow it.
        let advances = self.random.u8(..5) < 3
            && (self.state.switch.phase < Phase::New || self.random.u8(..4) == 0);
        let step = if advances { MigrationStep::Advance } else { MigrationStep::Back };
        self.state.observe(&self.statuses);
        let is_respected = |blocker: &String| match self.broken_rule {
            Some(BrokenRule::StepsUnconfirmed) => blocker.contains("verify left"),
            Some(BrokenRule::StepsUnverified) => !blocker.contains("verify"),
            _ => true,
        };
        let mut blockers = self.state.blockers(step, &self.statuses, Timestamp(0));
        let is_forced = self.random.u8(..4) > 0;
        if !is_forced {
            blockers.extend(self.state.one_sided_blocker(step, self.one_sided_counts));
        }
        if !blockers.iter().any(is_respected) {
            self.state.apply_step(step);
            self.one_sided_counts = OneSidedCounts::default();
        }
    }

    fn kill_application(&mut self, index: usize) {
        self.applications[index].transaction = None;
        self.release_locks(LockOwner::Application(index));
    }

    fn kill_copier(&mut self) {
        self.copy = None;
        self.release_locks(LockOwner::Copier);
    }

    /// Loses the application statuses, after the migration has recorded which applications exist.
    fn flush_redis(&mut self) {
        self.state.observe(&self.statuses);
        self.statuses.clear();
    }

    fn has_lost_a_write(&self) -> bool {
        let truth = self.state.switch.phase.truth();
        let can_be_found =
            |id| self.kept.contains(id) || self.rows.iter().any(|row| row.value.contains(id));
        !self.acknowledged.is_subset(&self.rows[truth as usize].value)
            || !self.one_sided_writes.iter().all(can_be_found)
    }
}

fn to_json(value: &WriteIds) -> String {
    format!(r#"{{"writes":"{value:?}"}}"#)
}

fn opposite(side: Side) -> Side {
    match side {
        Side::Old => Side::New,
        Side::New => Side::Old,
    }
}

/// Returns the number of phase changes in one run, or `None` if an acknowledged write was lost.
fn simulate(seed: u64, broken_rule: Option<BrokenRule>) -> Option<u64> {
    let mut simulation = Simulation::new(seed, broken_rule);
    for index in 0..APPLICATION_COUNT {
        simulation.confirm(index);
    }
    // This threshold makes the copier slow in some runs, and the applications slow in others.
    let copy_threshold = simulation.random.u8(45..85);
    for _ in 0..EVENTS_PER_RUN {
        let application = simulation.random.usize(..APPLICATION_COUNT);
        match simulation.random.u8(..100) {
            0..2 => simulation.kill_application(application),
            2 => simulation.kill_copier(),
            3 => simulation.flush_redis(),
            4..14 => simulation.try_step(),
            14 => simulation.write_old_table_alone(),
            15..40 => simulation.confirm(application),
            number if number < copy_threshold => simulation.continue_copy(),
            _ => simulation.continue_write(application),
        }
        if simulation.has_lost_a_write() {
            return None;
        }
    }
    Some(simulation.state.switch.epoch - 1)
}

#[test]
fn no_acknowledged_write_is_lost() {
    const RUNS: u64 = 300;
    let mut phase_changes = 0;
    for seed in 0..RUNS {
        phase_changes += simulate(seed, None).unwrap_or_else(|| panic!("seed {seed} lost a write"));
    }
    assert!(phase_changes > RUNS * 6, "only {phase_changes} changes of phase");
}

#[test]
fn breaking_any_rule_loses_a_write() {
    for rule in [
        BrokenRule::StepsUnconfirmed,
        BrokenRule::StepsUnverified,
        BrokenRule::AcknowledgesEarly,
        BrokenRule::CopiesUnlocked,
        BrokenRule::CopiesAfterTheFlip,
        BrokenRule::KeepsNoRows,
    ] {
        let loses_a_write = (0..2000).any(|seed| simulate(seed, Some(rule)).is_none());
        assert!(loses_a_write, "{rule:?} loses nothing");
    }
}
