//! Builds, searches and changes one leaf of a sorted index.
//!
//! The sort keys in a leaf start alike, and each entry keeps the six bytes that follow. A search
//! reads a record only if those six bytes are not enough.

use std::sync::Arc;

use snapsync_common::Result;

use super::{
    leaves::{Leaf, LeafChanges, MAX_LEAF_ENTRIES, split_for_leaves},
    members::{Member, MemberId, MemberReader, padded},
};
use crate::memory::PagePool;

pub(super) type SortedLeaf = Leaf<SortedEntry>;
/// The bytes of a sort key that follow the leaf's prefix.
type Abbreviation = [u8; 6];

#[derive(Clone, Copy, Debug)]
pub(super) struct SortedEntry {
    abbreviation: Abbreviation,
    pub(super) id: MemberId,
}

/// Creates a leaf from the sort keys and ids of `members`, which are in order and not empty.
pub(super) fn build<'a>(
    members: impl DoubleEndedIterator<Item = (&'a [u8], MemberId)> + Clone,
    pool: &Arc<PagePool>,
) -> Result<Arc<SortedLeaf>> {
    let (first, _) = members.clone().next().expect("a leaf has a member");
    let (last, _) = members.clone().next_back().expect("a leaf has a member");
    let prefix_length = first.iter().zip(last).take_while(|(a, b)| a == b).count();
    let entry = |(sort_key, id): (&[u8], _)| SortedEntry {
        abbreviation: abbreviate(&sort_key[prefix_length..]),
        id,
    };
    Leaf::new(first.into(), prefix_length, members.map(entry).collect(), pool)
}

/// Returns how many of the leaf's entries come before `sort_key`.
pub(super) fn count_before(leaf: &SortedLeaf, sort_key: &[u8], reader: MemberReader<'_>) -> usize {
    match sort_key.strip_prefix(prefix(leaf)) {
        Some(rest) => position(&leaf.entries, abbreviate(rest), sort_key, reader),
        None if sort_key < prefix(leaf) => 0,
        None => leaf.entries.len(),
    }
}

/// Returns the leaves that replace one with changes. `reader` reads the new version.
pub(super) fn rewrite(
    changes: &LeafChanges<'_, SortedEntry, Member<'_>>,
    reader: MemberReader<'_>,
    pool: &Arc<PagePool>,
) -> Result<Vec<Arc<SortedLeaf>>> {
    let mut removed_ids: Vec<_> = changes.removed.iter().map(|member| member.id).collect();
    removed_ids.sort_unstable();
    let mut kept = changes.leaf.map_or_else(Vec::new, |leaf| leaf.entries.to_vec());
    kept.retain(|entry| removed_ids.binary_search(&entry.id).is_err());

    let new_length = kept.len() + changes.added.len();
    match changes.leaf {
        Some(leaf)
            if (1..=MAX_LEAF_ENTRIES).contains(&new_length)
                && changes.added.iter().all(|member| fits(leaf, &member.sort_key)) =>
        {
            let entries = merge(leaf, &kept, changes.added, reader);
            Ok(vec![Leaf::new(leaf.fence.clone(), leaf.prefix_length, entries.into(), pool)?])
        }
        // New leaves have other prefixes, so this must read the record of every entry.
        _ => {
            let kept: Vec<_> = kept.iter().map(|entry| reader.listed(entry.id)).collect();
            let members = kept.iter().chain(changes.added);
            let mut members: Vec<_> =
                members.map(|member| (&member.sort_key[..], member.id)).collect();
            members.sort();
            split_for_leaves(&members).map(|part| build(part.iter().copied(), pool)).collect()
        }
    }
}

/// Returns true if the leaf can take `sort_key` and keep its fence and its prefix.
fn fits(leaf: &SortedLeaf, sort_key: &[u8]) -> bool {
    sort_key >= &*leaf.fence && sort_key.starts_with(prefix(leaf))
}

fn merge(
    leaf: &SortedLeaf,
    mut kept: &[SortedEntry],
    added: &[Member<'_>],
    reader: MemberReader<'_>,
) -> Vec<SortedEntry> {
    let mut entries = Vec::with_capacity(kept.len() + added.len());
    for member in added {
        let abbreviation = abbreviate(&member.sort_key[leaf.prefix_length..]);
        let (before, after) = kept.split_at(position(kept, abbreviation, &member.sort_key, reader));
        entries.extend(before);
        entries.push(SortedEntry { abbreviation, id: member.id });
        kept = after;
    }
    entries.extend(kept);
    entries
}

fn position(
    entries: &[SortedEntry],
    abbreviation: Abbreviation,
    sort_key: &[u8],
    reader: MemberReader<'_>,
) -> usize {
    let smaller = entries.partition_point(|entry| entry.abbreviation < abbreviation);
    let tied = entries[smaller..].partition_point(|entry| entry.abbreviation == abbreviation);
    let is_before = |entry: &SortedEntry| reader.listed(entry.id).sort_key.as_slice() < sort_key;
    smaller + entries[smaller..smaller + tied].partition_point(is_before)
}

fn prefix(leaf: &SortedLeaf) -> &[u8] {
    &leaf.fence[..leaf.prefix_length]
}

fn abbreviate(after_prefix: &[u8]) -> Abbreviation {
    padded(after_prefix)
}
