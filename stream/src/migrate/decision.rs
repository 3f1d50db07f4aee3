//! Decides what to do with a row that differs between the two sides. This file does no I/O.
//!
//! After the flip, a row differs either because a change to the new tables is still on its way, or
//! because something wrote the old table alone. In the first case, the old table has a value that
//! the new tables had before. Any other value exists nowhere else, so it must be kept.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use snapsync_common::migration::Side;

use super::phases::MigrationState;
use crate::{
    model::{Key, Location},
    targets::TargetRow,
    verify::{Difference, Storage, compare},
};

/// The rows that the two sides have for one key.
#[derive(Default)]
pub(super) struct RowPair {
    pub(super) old: Option<String>,
    /// There are several rows if the key is in more than one shard.
    pub(super) new: Vec<TargetRow>,
}

/// The hashes of a [`RowPair`], which show later whether its rows have changed.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowHashes {
    old: u64,
    new: u64,
}

/// What is known about how a key came to differ.
#[derive(Clone, Copy)]
pub(super) enum Evidence<'a> {
    /// Nothing is known yet.
    None,
    /// A stream delivers changes from the new tables.
    NewSideChanged {
        /// The JSON of the row before each change.
        earlier_rows: &'a [Location],
        /// The JSON of the row after the last change, or `None` after a delete.
        last_row: Option<&'a str>,
    },
    /// A stream has missed changes from the new tables, so their earlier rows are not known.
    ChangesMissed,
    /// The key differed with these rows. The streams have since caught up without resolving that.
    Unresolved(RowHashes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// The difference is expected, so the row is just copied.
    Copy,
    /// The row was written on this side only. It is recorded as such, and then copied.
    RecordAndCopy(Side),
    /// The row is left as it is, until the streams have caught up.
    Postpone,
}

impl RowPair {
    /// Compares the rows. In `json_columns`, which are JSON on both sides, `"1"` differs from `1`.
    pub(super) fn difference(&self, key: &Key, json_columns: &[String]) -> Option<Difference> {
        compare(key, self.old.as_deref(), &self.new, Storage::Table { exact_columns: json_columns })
    }

    pub(super) fn hashes(&self) -> RowHashes {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let new_row = self.new.first().map(|row| &row.json);
        RowHashes { old: hasher.hash_one(&self.old), new: hasher.hash_one(new_row) }
    }
}

/// Decides about a key whose `rows` differ, while rows are copied from the source of truth.
pub(super) fn decide(
    state: &MigrationState,
    key: &Key,
    rows: &RowPair,
    evidence: Evidence<'_>,
) -> Decision {
    let truth = state.switch.phase.truth();
    let copy_from_truth =
        if state.sides_should_be_equal() { Decision::RecordAndCopy(truth) } else { Decision::Copy };
    if truth == Side::Old {
        return copy_from_truth;
    }
    let keep_old_row = Decision::RecordAndCopy(Side::Old);
    match evidence {
        Evidence::None => Decision::Postpone,
        Evidence::NewSideChanged { .. } | Evidence::ChangesMissed if rows.old.is_none() => {
            copy_from_truth
        }
        Evidence::ChangesMissed => keep_old_row,
        Evidence::NewSideChanged { earlier_rows, last_row } => {
            let equals_old_row = |json: &Location| {
                compare_rows(key, rows.old.as_deref(), &[new_row(key, json)]).is_none()
            };
            if earlier_rows.iter().any(equals_old_row) {
                copy_from_truth
            } else if compare_rows(key, last_row, &rows.new).is_none() {
                keep_old_row
            } else {
                // More changes will come. The old row may be a copy of one of those, because a copy
                // takes the present row and not the one that the stream has reached.
                Decision::Postpone
            }
        }
        Evidence::Unresolved(earlier) => {
            // If both rows have changed, the streams of another process have copied the key.
            let present = rows.hashes();
            let have_both_changed = present.old != earlier.old && present.new != earlier.new;
            if have_both_changed { Decision::Postpone } else { keep_old_row }
        }
    }
}

/// Returns `json` as a row of the new tables that is in the right shard.
pub(super) fn new_row(key: &Key, json: &str) -> TargetRow {
    TargetRow { key: key.clone(), json: json.into(), is_misplaced: false }
}

fn compare_rows(key: &Key, row: Option<&str>, new_rows: &[TargetRow]) -> Option<Difference> {
    compare(key, row, new_rows, Storage::Table { exact_columns: &[] })
}

#[cfg(test)]
mod tests {
    use snapsync_common::migration::Phase;

    use super::{Decision::*, *};
    use crate::migrate::VerifySummary;

    const ONE: &str = r#"{"n":1}"#;
    const TWO: &str = r#"{"n":2}"#;
    const THREE: &str = r#"{"n":3}"#;

    fn verified_state(phase: Phase) -> MigrationState {
        let mut state = MigrationState::initial();
        state.switch.phase = phase;
        state.last_verify = Some(VerifySummary::default());
        state
    }

    fn rows(old: Option<&str>, new: Option<&str>) -> RowPair {
        let new = new.map(|json| new_row(&"1".into(), json));
        RowPair { old: old.map(String::from), new: Vec::from_iter(new) }
    }

    fn decide_in(phase: Phase, rows: RowPair, evidence: Evidence<'_>) -> Decision {
        decide(&verified_state(phase), &"1".into(), &rows, evidence)
    }

    #[test]
    fn a_string_differs_from_a_number_only_in_a_column_that_is_json_on_both_sides() {
        let rows = rows(Some(r#"{"n":"1"}"#), Some(ONE));
        assert!(rows.difference(&"1".into(), &[]).is_none());
        assert!(rows.difference(&"1".into(), &["n".into()]).is_some());
    }

    #[test]
    fn before_the_flip_a_difference_counts_from_the_first_verify_in_dual() {
        let decide_for = |state: &MigrationState| {
            decide(state, &"1".into(), &rows(Some(TWO), Some(ONE)), Evidence::None)
        };
        assert_eq!(decide_for(&verified_state(Phase::Copy)), Copy);

        let mut dual = verified_state(Phase::Dual);
        assert_eq!(decide_for(&MigrationState { last_verify: None, ..dual.clone() }), Copy);
        assert_eq!(decide_for(&dual), RecordAndCopy(Side::Old));
        dual.request_verify();
        assert_eq!(decide_for(&dual), RecordAndCopy(Side::Old));
    }

    #[test]
    fn an_old_row_is_kept_unless_the_new_tables_once_had_it() {
        let earlier_rows = [r#"{"n":1,"only_new":0}"#.into()];
        let updated = Evidence::NewSideChanged { earlier_rows: &earlier_rows, last_row: Some(TWO) };
        let deleted = Evidence::NewSideChanged { earlier_rows: &earlier_rows, last_row: None };
        for (old, new, evidence, expected) in [
            (Some(ONE), Some(TWO), updated, Copy),
            (Some(ONE), Some(THREE), updated, Copy),
            (None, Some(TWO), updated, Copy),
            (Some(ONE), None, deleted, Copy),
            (Some(THREE), Some(TWO), updated, RecordAndCopy(Side::Old)),
            (Some(THREE), None, deleted, RecordAndCopy(Side::Old)),
            (Some(TWO), Some(THREE), updated, Postpone),
            (Some(ONE), Some(TWO), Evidence::ChangesMissed, RecordAndCopy(Side::Old)),
        ] {
            assert_eq!(
                decide_in(Phase::New, rows(old, new), evidence),
                expected,
                "{old:?} {new:?}"
            );
        }
        let in_flipped = decide_in(Phase::Flipped, rows(Some(ONE), Some(TWO)), updated);
        assert_eq!(in_flipped, RecordAndCopy(Side::New));
    }

    #[test]
    fn a_difference_that_no_stream_resolves_was_written_on_the_old_side() {
        for phase in [Phase::Flipped, Phase::New] {
            assert_eq!(decide_in(phase, rows(Some(ONE), None), Evidence::None), Postpone);
            let unresolved = Evidence::Unresolved(rows(Some(ONE), None).hashes());
            for (old, new, expected) in [
                (ONE, None, RecordAndCopy(Side::Old)),
                (TWO, None, RecordAndCopy(Side::Old)),
                (ONE, Some(TWO), RecordAndCopy(Side::Old)),
                (TWO, Some(THREE), Postpone),
            ] {
                assert_eq!(decide_in(phase, rows(Some(old), new), unresolved), expected);
            }
        }
    }
}
