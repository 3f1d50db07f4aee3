//! The rules on how many records a version has, and how many it changes.

use snapsync_common::format::{ChangeCounts, Guard, Percent};

/// The default limits on shrinking and growth apply only to datasets with at least this many
/// records, because it is normal for a smaller dataset to halve or double.
const MIN_RECORDS_FOR_DEFAULT_LIMITS: u64 = 100;

/// Checks a change of the record count from `before` to `after`.
pub(super) fn size_violation(guard: &Guard, before: u64, after: u64) -> Option<String> {
    if after < guard.min_records {
        return Some(match after {
            0 => "the source gave no records".into(),
            _ => format!(
                "the number of records, {after}, is below `min_records` = {}",
                guard.min_records
            ),
        });
    }
    let is_shrinking = after < before;
    let verb = if is_shrinking { "shrink" } else { "grow" };
    let setting = if is_shrinking { "max_shrink" } else { "max_growth" };
    let limit = if is_shrinking { guard.max_shrink } else { guard.max_growth };
    let halves_or_doubles = after * 2 <= before || after >= before * 2;
    let percent = 100.0 * before.abs_diff(after) as f64 / before as f64;
    let rule = match limit {
        Some(limit) if before > 0 && percent > limit.0 => format!("`{setting}` is {limit}"),
        None if before >= MIN_RECORDS_FOR_DEFAULT_LIMITS && halves_or_doubles => {
            format!("without `{setting}`, halving or doubling is held")
        }
        _ => return None,
    };
    Some(format!("it would {verb} from {before} to {after} records, by {percent:.1}%; {rule}"))
}

/// Checks which share of the `before` records a version changes or removes.
pub(super) fn change_violation(
    limit: Percent,
    before: u64,
    counts: ChangeCounts,
) -> Option<String> {
    let affected = counts.changed + counts.removed;
    let percent = 100.0 * affected as f64 / before.max(1) as f64;
    (percent > limit.0).then(|| {
        format!(
            "it would change or remove {affected} of {before} records, or {percent:.1}%; \
             `max_changed` is {limit}"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_held(guard: &Guard, before: u64, after: u64) -> bool {
        size_violation(guard, before, after).is_some()
    }

    #[test]
    fn the_default_guard_holds_an_empty_halved_or_doubled_collection() {
        for (before, after) in [(0, 0), (5, 0), (100, 50), (100, 200)] {
            assert!(is_held(&Guard::default(), before, after), "{before} to {after}");
        }
        for (before, after) in [(0, 1000), (99, 1), (99, 1000), (100, 51), (100, 199)] {
            assert!(!is_held(&Guard::default(), before, after), "{before} to {after}");
        }
    }

    #[test]
    fn a_configured_limit_applies_at_any_size_and_keeps_the_other_defaults() {
        let guard = Guard { max_shrink: Some(Percent(20.0)), ..Guard::default() };
        assert!(!is_held(&guard, 10, 8));
        assert!(is_held(&guard, 10, 7));
        assert!(is_held(&guard, 100, 200));

        let guard = Guard { max_growth: Some(Percent(0.0)), min_records: 3, ..Guard::default() };
        assert!(!is_held(&guard, 0, 9));
        assert!(is_held(&guard, 9, 10));
        assert!(is_held(&guard, 0, 2));
    }
}
