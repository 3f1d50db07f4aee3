//! Compares a collection with the version before it, and chooses the form in which to publish it.

use std::sync::Arc;

use rayon::prelude::*;
use snapsync_common::{
    Change, NoCache, PageTable, Result,
    format::{ChangeCounts, Coder, Page, Symbols, delta::Delta},
};

use crate::{Collection, publish::collection::Slot};

/// Pages that are worth a thread.
const PAGES_PER_JOB: usize = 16;

/// A version that is ready to be written.
pub(crate) struct Draft {
    pub(crate) table: PageTable,
    pub(crate) counts: ChangeCounts,
    /// What turns the previous version into `table`; `None` if a snapshot is the better form.
    pub(crate) delta: Option<Delta>,
}

impl Draft {
    pub(crate) fn new(collection: &Collection, previous: Option<&PageTable>) -> Result<Self> {
        let bits = PageTable::bits_for(collection.records(), collection.raw_bytes());
        let Some(previous) = previous else {
            let counts = ChangeCounts { added: collection.records(), ..ChangeCounts::default() };
            return Ok(Self { table: build(collection, bits), counts, delta: None });
        };
        let changes = diff(collection, previous);
        let counts = count(&changes, previous.records(), collection.records());
        let size: usize =
            changes.iter().map(|c| c.key.len() + c.value.map_or(0, <[u8]>::len)).sum();
        // Only a snapshot brings new symbols, and pages of the right size after growth.
        if size as u64 > collection.raw_bytes() / 2 || bits.abs_diff(previous.bits()) >= 2 {
            return Ok(Self { table: build(collection, bits), counts, delta: None });
        }
        let mut delta = Delta::default();
        changes.iter().for_each(|change| delta.push(change.key, change.value));
        Ok(Self { table: previous.apply(&changes, &NoCache)?, counts, delta: Some(delta) })
    }
}

/// Codes a whole collection into pages.
fn build(collection: &Collection, bits: u8) -> PageTable {
    let coder = Coder::new(Arc::new(Symbols::train(collection.values())));
    let page = |(index, slots): (usize, &[Slot])| {
        let records: Vec<_> = slots.iter().map(|slot| collection.record(slot)).collect();
        (!records.is_empty()).then(|| (index, Page::build(&records, &coder)))
    };
    let pages = collection.pages(bits).into_par_iter().enumerate().with_min_len(PAGES_PER_JOB);
    PageTable::from_pages(bits, coder.symbols().clone(), pages.filter_map(page).collect::<Vec<_>>())
}

/// What turns `previous` into `collection`, in hash order. Pages with equal digests are skipped.
fn diff<'a>(collection: &'a Collection, previous: &'a PageTable) -> Vec<Change<'a>> {
    let pages = collection.pages(previous.bits()).into_par_iter().enumerate();
    (pages.with_min_len(PAGES_PER_JOB))
        .map(|(index, slots)| (slots, previous.page(index)))
        .filter(|(slots, old)| old.map(Page::digest) != Some(slots.iter().map(|s| s.digest).sum()))
        .flat_map_iter(|(slots, old)| diff_page(collection, slots, old))
        .collect()
}

fn diff_page<'a>(
    collection: &'a Collection,
    slots: &[Slot],
    old: Option<&'a Page>,
) -> Vec<Change<'a>> {
    let mut changes = Vec::new();
    let mut old = old.into_iter().flat_map(Page::entries).peekable();
    for record in slots.iter().map(|slot| collection.record(slot)) {
        while let Some(gone) = old.next_if(|entry| entry.order() < (record.hash, record.key)) {
            changes.push(Change::new(gone.key, None));
        }
        let before = old.next_if(|entry| entry.key == record.key);
        if before.is_none_or(|entry| record.hash.digest(&entry.value()) != record.digest) {
            changes.push(Change::new(record.key, Some(record.value)));
        }
    }
    changes.extend(old.map(|gone| Change::new(gone.key, None)));
    changes
}

fn count(changes: &[Change<'_>], before: u64, after: u64) -> ChangeCounts {
    let removed = changes.iter().filter(|change| change.value.is_none()).count() as u64;
    let added = after + removed - before;
    ChangeCounts { added, changed: changes.len() as u64 - added - removed, removed }
}
