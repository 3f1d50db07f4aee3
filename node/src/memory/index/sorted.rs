//! The index that lists records in the order of their values. An index on several fields is one of
//! these too, so that it can be searched by its leading fields.

use std::sync::Arc;

use rayon::{iter::Either, prelude::*};
use snapsync_common::{IndexSpec, KeyHash, PageTable, Result, format::Entry, runtime::yield_cpu};

use super::{
    MIN_RECORDS_PER_JOB, Update,
    leaves::Leaves,
    members::{Member, MemberId, MemberList, MemberReader, check_count},
    sorted_leaf::{self, SortedEntry},
};
use crate::memory::{PagePool, scratch::Scratch};

#[derive(Clone, Debug)]
pub(in crate::memory) struct SortedIndex {
    spec: Arc<IndexSpec>,
    leaves: Leaves<SortedEntry>,
}

/// The sort keys from `start` up to, but not including, `end`.
#[derive(Debug)]
pub(in crate::memory) struct KeyRange {
    pub(in crate::memory) start: Vec<u8>,
    pub(in crate::memory) end: Vec<u8>,
    pub(in crate::memory) is_descending: bool,
}

impl SortedIndex {
    pub(super) fn build(
        spec: Arc<IndexSpec>,
        table: &PageTable,
        pool: &Arc<PagePool>,
    ) -> Result<Self> {
        let list = MemberList::read(MemberReader { spec: &spec, table }, pool)?;
        let leaves = Leaves::build(&list.members, |members| {
            sorted_leaf::build(
                members.iter().map(|member| (list.sort_key(member), member.id)),
                pool,
            )
        })?;
        Ok(Self { spec, leaves })
    }

    pub(super) fn updated(&self, update: Update<'_>, pool: &Arc<PagePool>) -> Result<Self> {
        let old_reader = self.reader(update.old);
        let new_reader = self.reader(update.new);
        let scratch = Scratch::new(pool);
        let read_changes = |&record| {
            yield_cpu();
            let old = old_reader.of_records(record);
            let new = new_reader.of_records(record);
            check_count(&new)?;
            let size = |member: &Member<'_>| member.sort_key.len() + 2 * size_of::<Member<'_>>();
            scratch.grow(old.iter().chain(&new).map(size).sum())?;
            Ok((old, new))
        };
        let changes = update.changed.par_iter().with_min_len(MIN_RECORDS_PER_JOB).map(read_changes);
        let changes: Vec<_> = changes.collect::<Result<_>>()?;

        let mut removed = Vec::new();
        let mut added = Vec::new();
        for (old, new) in changes {
            removed.extend(old);
            added.extend(new);
        }
        for members in [&mut removed, &mut added] {
            members.par_sort_unstable_by(|a, b| a.sort_key.cmp(&b.sort_key));
        }
        let leaves = self.leaves.updated(
            &removed,
            &added,
            |member| &member.sort_key,
            |changes| sorted_leaf::rewrite(changes, new_reader, pool),
        )?;
        Ok(Self { spec: self.spec.clone(), leaves })
    }

    pub(super) fn is_sparse(&self) -> bool {
        self.leaves.is_sparse()
    }

    /// Returns the records in `range`, each with the ordinal that [`Self::skip_to`] takes.
    pub(in crate::memory) fn scan<'a>(
        &'a self,
        table: &'a PageTable,
        range: KeyRange,
    ) -> impl Iterator<Item = (Entry<'a>, u16)> + use<'a> {
        let reader = self.reader(table);
        let entries = if range.is_descending {
            let mut leaves = self.leaves.descending_from(&range.end);
            let in_first_leaf = leaves.next().map_or(&[][..], |leaf| {
                &leaf.entries[..sorted_leaf::count_before(leaf, &range.end, reader)]
            });
            let earlier = leaves.flat_map(|leaf| leaf.entries.iter().rev());
            Either::Left(in_first_leaf.iter().rev().chain(earlier))
        } else {
            let mut leaves = self.leaves.ascending_from(&range.start);
            let in_first_leaf = leaves.next().map_or(&[][..], |leaf| {
                &leaf.entries[sorted_leaf::count_before(leaf, &range.start, reader)..]
            });
            Either::Right(in_first_leaf.iter().chain(leaves.flat_map(|leaf| &leaf.entries)))
        };
        entries
            .map(move |entry| reader.listed(entry.id))
            .take_while(move |member| range.start <= member.sort_key && member.sort_key < range.end)
            .map(|member| (member.entry, member.id.ordinal))
    }

    /// Narrows `range` to what follows a record that a scan has returned. Returns `None` if no scan
    /// can have returned it.
    pub(in crate::memory) fn skip_to(
        &self,
        table: &PageTable,
        range: KeyRange,
        key: &[u8],
        ordinal: u16,
    ) -> Option<KeyRange> {
        let id = MemberId { record: KeyHash::of(key).short(), ordinal };
        let mut last = self.reader(table).get(id)?.sort_key;
        if range.is_descending {
            return Some(KeyRange { end: last.min(range.end), ..range });
        }
        // This is the smallest sort key above the last one.
        last.push(0);
        Some(KeyRange { start: last.max(range.start), ..range })
    }

    fn reader<'a>(&'a self, table: &'a PageTable) -> MemberReader<'a> {
        MemberReader { spec: &self.spec, table }
    }
}
