use serde::{Deserialize, Serialize};

use super::{Controls, Document, Segment, SegmentKind, Settings, settings::is_default};
use crate::{Digest, PageTable, Timestamp, Version, VersionId};

/// Describes one version. Adding it to the store is what commits the version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The version's number.
    pub version: Version,
    /// The digest of all its records.
    pub digest: Digest,
    /// How many records it has.
    pub records: u64,
    /// The size of its keys and values.
    pub raw_bytes: u64,
    /// The head that it replaced, if that was readable.
    pub parent: Option<VersionId>,
    /// How it differs from the version before.
    pub counts: ChangeCounts,
    /// The segments that turn the parent into this version.
    pub delta: Option<SegmentStats>,
    /// The segments of a full copy. May be added after the commit.
    pub snapshot: Option<SegmentStats>,
    /// When it was published.
    pub time: Timestamp,
    /// When the source last had this content, as known at that time.
    pub checked: Timestamp,
    /// Why it was published.
    pub reason: Reason,
    /// What operators have decided.
    #[serde(default, skip_serializing_if = "is_default")]
    pub controls: Controls,
    /// What the config file said.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Settings,
    /// For a held collection, why it is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// How far the owner had read its source. A version that anyone else made has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
}

impl Document for Manifest {
    const NAME: &str = "manifest";
}

impl Manifest {
    /// A manifest that describes the records of `table`, and nothing else yet.
    pub fn of(table: &PageTable) -> Self {
        let (digest, records, raw_bytes) = (table.digest(), table.records(), table.raw_bytes());
        Self { digest, records, raw_bytes, ..Self::default() }
    }

    /// Names this version's content.
    pub fn id(&self) -> VersionId {
        VersionId { version: self.version, digest: self.digest }
    }

    /// The segments of one kind that this version has; none is an empty run.
    pub fn segment_stats(&self, kind: SegmentKind) -> SegmentStats {
        match kind {
            SegmentKind::Delta => self.delta.unwrap_or_default(),
            SegmentKind::Snapshot => self.snapshot.unwrap_or_default(),
            SegmentKind::Manifest => SegmentStats::default(),
        }
    }
}

/// The segments of one kind and version. Their positions count from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentStats {
    /// How many there are.
    pub segments: u32,
    /// Their size as stored.
    pub bytes: u64,
}

impl SegmentStats {
    /// Counts one more segment.
    pub fn add(&mut self, segment: &Segment) {
        self.segments += 1;
        self.bytes += segment.bytes().len() as u64;
    }
}

/// How many records differ between two versions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeCounts {
    /// Keys that are new.
    pub added: u64,
    /// Keys with another value.
    pub changed: u64,
    /// Keys that are gone.
    pub removed: u64,
}

/// Why a version was published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The source was collected.
    #[default]
    Collected,
    /// The dataset's owner applied changes.
    Streamed,
    /// The store had lost or damaged the newest version, which was written again from a copy.
    Restored,
    /// A collection was published past the guards and any pause.
    Forced,
    /// A person approved a held collection.
    Approved,
    /// An earlier content was published again.
    RolledBack,
    /// The dataset was paused.
    Paused,
    /// The pause was ended.
    Resumed,
    /// The dataset was deleted.
    Deleted,
    /// A reason from a newer release.
    #[serde(other)]
    Other,
}

/// A dataset's entry in the catalog: the last time that its source was read and found good.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatalogEntry {
    /// The version that equalled the source; 0 if all collections so far were held.
    #[serde(flatten)]
    pub id: VersionId,
    /// When it did.
    pub time: Timestamp,
    /// When a later collection was held, or met a pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempted: Option<Timestamp>,
    /// The running collector that checked; `None` after a one-shot publish.
    pub collector: Option<String>,
}

impl Document for CatalogEntry {
    const NAME: &str = "catalog entry";
}
