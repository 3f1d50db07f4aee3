//! The things that snapsync is about: names, records, versions, and the pages that hold a version.

mod field;
mod name;
mod page_table;
mod record;
mod version;

pub use self::{
    field::Field,
    name::{DatasetName, InvalidName, Namespace},
    page_table::{NoCache, PageCache, PageTable, RecordDiff},
    record::{Change, KeyHash, Record},
    version::{Digest, Version, VersionId},
};
