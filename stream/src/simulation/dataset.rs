//! Reads the published dataset from the store, as a node would.

use snapsync_common::{
    DatasetName, Digest, History, LoadPath, LoadedVersion, Version,
    format::{Document, Reason},
    load::load_uncached,
    store::VersionSource,
};

use super::{Rows, with_clock_stopped};
use crate::state::Checkpoint;

pub(super) const DATASET: &str = "items";

/// Follows the head of the dataset.
#[derive(Default)]
pub(super) struct DatasetReader {
    current: Option<LoadedVersion>,
    /// The records of the current version.
    pub(super) rows: Rows,
    /// The contents that a person has approved.
    approved: Vec<Digest>,
}

impl DatasetReader {
    /// Starts again from no version, after the store has lost its data.
    pub(super) fn forget_version(&mut self) {
        self.current = None;
        self.rows.clear();
    }

    /// Loads the head, if there is a new one.
    pub(super) async fn refresh(&mut self, store: &dyn VersionSource) {
        let name = DatasetName::try_from(DATASET.to_owned()).unwrap();
        let current_id = self.current.as_ref().map(LoadedVersion::id);
        let since = current_id.map_or(Version(0), |id| id.version);
        let history = History::read(store, &name, since).await.unwrap();
        let approvals =
            history.manifests().iter().filter(|manifest| manifest.reason == Reason::Approved);
        self.approved.extend(approvals.map(|manifest| manifest.digest));
        let Some(head) = history.head().unwrap() else { return };
        if Some(head.id()) == current_id {
            return;
        }

        let path = LoadPath::to(head, current_id.map(|id| id.digest), &history).unwrap();
        let table = self.current.as_ref().map(LoadedVersion::table);
        let loaded = with_clock_stopped(load_uncached(store, &name, &path, table)).await.unwrap();
        self.rows.clear();
        for entry in loaded.table().entries_after(None) {
            let key = str::from_utf8(entry.key).unwrap();
            self.rows.insert(key.into(), String::from_utf8(entry.value()).unwrap());
        }
        self.current = Some(loaded);
    }

    /// Checks that the route has published no new records that its guard should have held.
    pub(super) fn check_guard(&self, min_records: Option<usize>) {
        if let Some(current) = &self.current
            && self.rows.len() < min_records.unwrap_or(0)
        {
            let is_approved = self.approved.contains(&current.id().digest);
            assert!(is_approved, "a guard was bypassed: {:?}", current.manifest());
        }
    }

    /// Returns the checkpoint in the manifest of the current version.
    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        let encoded = self.current.as_ref()?.manifest().checkpoint.as_ref()?;
        Some(Checkpoint::decode(encoded.as_bytes()).unwrap())
    }

    /// Returns true if `checkpoint` was saved for the records of the current version.
    ///
    /// A new leader ignores any other checkpoint in the stream's state, and uses the manifest's.
    pub(super) fn is_described_by(&self, checkpoint: &Checkpoint) -> bool {
        let digest = self.current.as_ref().map(|version| version.id().digest.to_string());
        digest.is_some() && checkpoint.state_token == digest
    }
}
