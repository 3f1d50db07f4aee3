//! A version's records together with its manifest.

use super::{Manifest, PageTable};
use crate::{Error, Result, VersionId};

/// A whole version in memory, checked against its manifest.
#[derive(Clone, Debug)]
pub struct LoadedVersion {
    manifest: Manifest,
    table: PageTable,
}

impl LoadedVersion {
    /// Pairs records with their manifest. Fails if the digest or the number of records differs.
    pub fn new(manifest: Manifest, table: PageTable) -> Result<Self> {
        if table.digest() != manifest.digest || table.records() != manifest.records {
            let version = manifest.version;
            return Err(Error::corrupt(format_args!(
                "version {version} does not match its digest"
            )));
        }
        Ok(Self { manifest, table })
    }

    /// Returns the version's manifest.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Returns the version's records.
    pub fn table(&self) -> &PageTable {
        &self.table
    }

    /// Returns the version's number and digest.
    pub fn id(&self) -> VersionId {
        self.manifest.id()
    }
}
