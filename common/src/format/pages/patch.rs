//! A page that has only its changed rows, and reads the others from the page that it replaces.
//!
//! A change to 1% of the records touches a quarter of the pages. Copying them all beside the old
//! version would leave that much of the heap in holes once the old version is freed. So a node
//! switches to small patches first. It then folds them into ordinary pages a few at a time, and
//! each step reuses the memory that the step before has freed.

use std::borrow::Cow;

use super::{Page, layout::Row};

/// A page is patched only if its changed rows are at most this fraction of its size.
const MAX_CHANGED_SHARE_DIVISOR: usize = 4;
/// Marks a row that is in the patch itself.
const OWN_ROW: u16 = u16::MAX;

/// Where a patched page finds the rows that it does not have. In its own bytes, they are empty.
#[derive(Debug)]
pub(super) struct Patch {
    /// An ordinary page with the same symbols.
    pub(super) base: Page,
    /// For each row, its index in `base`.
    base_indexes: Box<[u16]>,
    /// The size that the page will have when it is folded.
    pub(super) folded_size: usize,
}

impl Patch {
    /// Empties the rows that come from `base`, and returns the patch that finds them there. Returns
    /// `None`, and leaves the rows alone, if that would save too little.
    pub(super) fn new(base: &Page, rows: &mut [Row<'_>], folded_size: usize) -> Option<Self> {
        let own_rows = rows.iter().filter(|row| row.old_index.is_none());
        let own_bytes: usize = own_rows.map(Row::size).sum();
        if own_bytes > folded_size / MAX_CHANGED_SHARE_DIVISOR
            || base.entries().len() >= usize::from(OWN_ROW)
        {
            return None;
        }
        let base_indexes =
            rows.iter().map(|row| row.old_index.map_or(OWN_ROW, |index| index as u16)).collect();
        for row in rows.iter_mut().filter(|row| row.old_index.is_some()) {
            row.key = &[];
            row.encoded_value = Cow::Borrowed(&[]);
        }
        Some(Self { base: base.clone(), base_indexes, folded_size })
    }

    /// Returns the index in `base` of the row at `index`, unless the patch has that row itself.
    #[inline]
    pub(super) fn base_index(&self, index: usize) -> Option<usize> {
        let base_index = self.base_indexes[index];
        (base_index != OWN_ROW).then_some(base_index.into())
    }
}
