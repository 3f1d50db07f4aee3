//! The basic types that all other modules use.
//!
//! - `name`: validated names of datasets and namespaces.
//! - `record`: records, changes to them, and the hashes of their keys.
//! - `field`: finds the values of a field in a record's JSON.
//! - `version`: version numbers and digests.

mod field;
mod name;
mod record;
mod version;

pub use self::{
    field::Field,
    name::{DatasetName, InvalidName, Namespace},
    record::{Change, KeyHash, Record},
    version::{Digest, Version, VersionId},
};
