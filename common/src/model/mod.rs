//! The basic types that all other modules use.
//!
//! - `name`: validated names of datasets and namespaces.
//! - `record`: records, changes to them, and the hashes of their keys.
//! - `field`, `json`: find the values of a field in a record's JSON.
//! - `index`, `sort_key`: define an index, and encode its values so that they sort as bytes.
//! - `table`: the keys of a dataset that has tables.
//! - `version`: version numbers and digests.

mod field;
mod index;
pub mod json;
mod name;
mod record;
mod sort_key;
mod table;
mod version;

pub use self::{
    field::Field,
    index::{FieldList, IndexField, IndexKind, IndexSpec},
    name::{DatasetName, InvalidName, Namespace},
    record::{Change, KeyHash, Record, ShortHash},
    sort_key::{AFTER_ALL, Collation},
    table::{is_in_table, key_in_table, table_of},
    version::{Digest, Version, VersionId},
};
