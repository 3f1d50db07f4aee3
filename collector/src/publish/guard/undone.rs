//! Remembers what a rollback undid, and notices when most of it comes back.
//!
//! The memory must fit into every node's report, so it is a sample of hashes. A record is described
//! by its traits: that it exists, its whole text, and the name and the value of each field.

use snapsync_common::{
    KeyHash, PageTable, RecordDiff, ShortHash,
    format::{Entry, UndoneChange},
    json,
};

/// How many of the undone changes are remembered. They come in hash order, so they are a fair sample.
const SAMPLE_CHANGES: usize = 64;
/// How many of a changed record's fields are remembered.
const MAX_FIELDS: usize = 4;
/// The trait of every record that exists.
const EXISTS: u32 = 0;

/// Describes the changes that lead from the `good` records to the `bad` ones.
pub(in crate::publish) fn sample(bad: &PageTable, good: &PageTable) -> Vec<UndoneChange> {
    let describe = |difference: RecordDiff<'_>| {
        let (present, absent) = match difference {
            RecordDiff::Added(bad) => (vec![hash(&bad.value())], Vec::new()),
            RecordDiff::Removed(_) => (Vec::new(), vec![EXISTS]),
            RecordDiff::Changed(good, bad) => changed_traits(&good, &bad),
        };
        UndoneChange(KeyHash::of(difference.key()).short().0, present, absent)
    };
    bad.changes_since(good).take(SAMPLE_CHANGES).map(describe).collect()
}

/// Returns the traits that the bad record has gained, and those that it has lost.
///
/// Only the fields that changed count, so the record is recognized even if other fields move on.
fn changed_traits(good: &Entry<'_>, bad: &Entry<'_>) -> (Vec<u32>, Vec<u32>) {
    let good_value = good.value();
    let bad_value = bad.value();
    let good_traits = traits(&good_value);
    let bad_traits = traits(&bad_value);
    let is_in = |traits: &[u32], wanted: &u32| traits.binary_search(wanted).is_ok();

    let fields = json::members(&bad_value).map(|member| field_trait(&member));
    let mut gained: Vec<_> =
        fields.filter(|field| !is_in(&good_traits, field)).take(MAX_FIELDS).collect();
    let names = json::members(&good_value).map(|member| hash(&member.name()));
    let lost: Vec<_> =
        names.filter(|name| !is_in(&bad_traits, name)).take(MAX_FIELDS - gained.len()).collect();
    if gained.is_empty() && lost.is_empty() {
        // Only the order of the fields has changed.
        gained.push(hash(&bad_value));
    }
    (gained, lost)
}

/// Returns true if `records` has most of the undone changes.
pub(in crate::publish) fn is_in(undone: &[UndoneChange], records: &PageTable) -> bool {
    let is_back = |UndoneChange(record, present, absent): &&UndoneChange| {
        let entry = records.with_short_hash(ShortHash(*record)).next();
        let traits = entry.map(|entry| traits(&entry.value())).unwrap_or_default();
        let has = |wanted: &&u32| traits.binary_search(wanted).is_ok();
        let matching =
            present.iter().filter(has).count() + absent.iter().filter(|lost| !has(lost)).count();
        // Half is enough, because a bad value often comes with a time that changes in each export.
        2 * matching >= present.len() + absent.len()
    };
    2 * undone.iter().filter(is_back).count() > undone.len()
}

/// Returns all traits of a record, sorted.
fn traits(record: &[u8]) -> Vec<u32> {
    let mut traits = vec![EXISTS, hash(record)];
    for member in json::members(record) {
        traits.extend([hash(&member.name()), field_trait(&member)]);
    }
    traits.sort_unstable();
    traits
}

fn field_trait(member: &json::Member<'_>) -> u32 {
    u128::from(KeyHash::of(&member.name()).digest(member.value)) as u32
}

fn hash(bytes: &[u8]) -> u32 {
    KeyHash::of(bytes).short().0
}
