//! The records of a version, in pages that have the same bytes in memory as in a snapshot.
//!
//! - `table`: all pages of one version.
//! - `diff`: the records that differ between two tables.
//! - `cache`: lets versions share the pages that they have in common.
//! - `page`: builds, checks and searches one page.
//! - `patch`: a page that shares its unchanged rows with the page that it replaces.
//! - `layout`: the bytes of a page.
//! - `symbols`: compresses the values in a page with FSST.
//! - `training`: chooses the FSST symbols.

mod cache;
mod diff;
mod layout;
mod page;
mod patch;
mod symbols;
mod table;
mod training;

pub use self::{
    cache::{NoCache, PageCache, ScratchGuard},
    diff::RecordDiff,
    page::{Entry, Page},
    symbols::{SymbolTable, ValueEncoder},
    table::PageTable,
};
