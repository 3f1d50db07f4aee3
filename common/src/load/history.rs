//! The stored manifests of a dataset, from which a reader plans what to load.

use crate::{
    DatasetName, Error, LoadPath, Result, Version,
    format::{Document, Manifest},
    store::VersionSource,
};

/// The manifests that the store has for one dataset.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The manifests that could be decoded, oldest first.
    manifests: Vec<Manifest>,
    /// Set if the manifest with the highest score cannot be used.
    unreadable_head: Option<UnreadableHead>,
}

#[derive(Clone, Debug)]
struct UnreadableHead {
    /// The manifest's score in the store.
    version: Version,
    error: Error,
}

impl History {
    /// Reads the manifests from version `since` on.
    pub async fn read(
        store: &dyn VersionSource,
        dataset: &DatasetName,
        since: Version,
    ) -> Result<Self> {
        let mut history = Self::default();
        for (score, bytes) in store.manifests(dataset, since).await? {
            match decode_manifest(score, &bytes) {
                Ok(manifest) => history.push(manifest),
                Err(error) => {
                    history.unreadable_head = Some(UnreadableHead { version: score, error });
                }
            }
        }
        Ok(history)
    }

    /// Adds a new head, or replaces the manifest that has the same version.
    pub fn push(&mut self, manifest: Manifest) {
        match self.manifests.binary_search_by_key(&manifest.version, |known| known.version) {
            Ok(index) => self.manifests[index] = manifest,
            Err(index) => self.manifests.insert(index, manifest),
        }
        self.unreadable_head = None;
    }

    /// Removes the manifests below `oldest`, as a trim of the store does.
    pub fn trim(&mut self, oldest: Version) {
        self.manifests.retain(|manifest| manifest.version >= oldest);
    }

    /// Returns the manifest of the highest version, or an error if that manifest is unreadable.
    pub fn head(&self) -> Result<Option<&Manifest>> {
        match &self.unreadable_head {
            Some(head) => Err(head.error.clone()),
            None => Ok(self.manifests.last()),
        }
    }

    /// Returns the highest version, whether or not its manifest can be read.
    pub fn head_version(&self) -> Option<Version> {
        let unreadable = self.unreadable_head.as_ref().map(|head| head.version);
        unreadable.or(self.manifests.last().map(|head| head.version))
    }

    /// Returns the manifest of `version`.
    pub fn get(&self, version: Version) -> Option<&Manifest> {
        let found = self.manifests.binary_search_by_key(&version, |manifest| manifest.version);
        found.ok().map(|index| &self.manifests[index])
    }

    /// Returns whether a snapshot and its deltas lead to `version`.
    pub fn can_restore(&self, version: Version) -> bool {
        self.get(version).is_some_and(|manifest| LoadPath::to(manifest, None, self).is_ok())
    }

    /// Returns the readable manifests, oldest first.
    pub fn manifests(&self) -> &[Manifest] {
        &self.manifests
    }
}

impl FromIterator<Manifest> for History {
    fn from_iter<I: IntoIterator<Item = Manifest>>(oldest_first: I) -> Self {
        Self { manifests: oldest_first.into_iter().collect(), unreadable_head: None }
    }
}

/// Decodes a stored manifest, and checks that it is stored under its own version.
fn decode_manifest(score: Version, bytes: &[u8]) -> Result<Manifest> {
    let manifest = Manifest::decode(bytes)?;
    if manifest.version != score {
        return Err(Error::corrupt("a manifest has the wrong score"));
    }
    Ok(manifest)
}
