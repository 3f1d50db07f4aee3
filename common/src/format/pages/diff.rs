//! Finds the records that differ between two page tables.

use super::{Entry, PageTable};

/// How one record differs between an old table and a new one.
#[derive(Clone, Copy, Debug)]
pub enum RecordDiff<'a> {
    /// Only the new table has the record.
    Added(Entry<'a>),
    /// The value has changed. The old record comes first, and the new one second.
    Changed(Entry<'a>, Entry<'a>),
    /// Only the old table has the record.
    Removed(Entry<'a>),
}

impl<'a> RecordDiff<'a> {
    /// Returns the record's key.
    pub fn key(&self) -> &'a [u8] {
        match self {
            Self::Added(entry) | Self::Changed(entry, _) | Self::Removed(entry) => entry.key,
        }
    }
}

impl PageTable {
    /// Returns the records that differ from `old`, in hash order.
    ///
    /// It does not read the pages that the two tables have in common.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = RecordDiff<'a>> {
        let mut old_entries = old.entries_in_pages_not_in(self).peekable();
        let mut new_entries = self.entries_in_pages_not_in(old).peekable();
        // Both sides are in hash order, so they are merged like two sorted lists.
        std::iter::from_fn(move || {
            loop {
                let Some(old_entry) = old_entries.peek().copied() else {
                    return new_entries.next().map(RecordDiff::Added);
                };
                let Some(new_entry) = new_entries.peek().copied() else {
                    return old_entries.next().map(RecordDiff::Removed);
                };
                if old_entry.key == new_entry.key {
                    old_entries.next();
                    new_entries.next();
                    if !old_entry.has_same_value(&new_entry) {
                        return Some(RecordDiff::Changed(old_entry, new_entry));
                    }
                } else if new_entry.sort_key() < old_entry.sort_key() {
                    return new_entries.next().map(RecordDiff::Added);
                } else {
                    return old_entries.next().map(RecordDiff::Removed);
                }
            }
        })
    }

    fn entries_in_pages_not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Entry<'a>> {
        self.pages_not_in([other]).flat_map(|page| page.entries())
    }
}
