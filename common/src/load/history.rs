use crate::{
    DatasetName, Error, LoadPath, Result, Version,
    format::{Document, Manifest},
    store::VersionSource,
};

/// The manifests that the store has for one dataset.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The readable ones, oldest first.
    manifests: Vec<Manifest>,
    /// The highest score, and why its manifest cannot be used.
    unreadable_head: Option<(Version, Error)>,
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
            history.unreadable_head = match Manifest::decode(&bytes) {
                Ok(manifest) if manifest.version == score => {
                    history.push(manifest);
                    None
                }
                Ok(_) => Some((score, Error::corrupt("a manifest has the wrong score"))),
                Err(error) => Some((score, error)),
            };
        }
        Ok(history)
    }

    /// Records a new head, or a manifest that was amended.
    pub fn push(&mut self, manifest: Manifest) {
        match self.manifests.binary_search_by_key(&manifest.version, |known| known.version) {
            Ok(index) => self.manifests[index] = manifest,
            Err(index) => self.manifests.insert(index, manifest),
        }
        self.unreadable_head = None;
    }

    /// Forgets the manifests below `oldest`, as a trim does.
    pub fn trim(&mut self, oldest: Version) {
        self.manifests.retain(|manifest| manifest.version >= oldest);
    }

    /// The manifest of the highest version, if there is any version.
    pub fn head(&self) -> Result<Option<&Manifest>> {
        match &self.unreadable_head {
            Some((_, error)) => Err(error.clone()),
            None => Ok(self.manifests.last()),
        }
    }

    /// The highest version, whether or not its manifest can be read.
    pub fn head_version(&self) -> Option<Version> {
        let unreadable = self.unreadable_head.as_ref().map(|(version, _)| *version);
        unreadable.or(self.manifests.last().map(|head| head.version))
    }

    /// The manifest of one version.
    pub fn get(&self, version: Version) -> Option<&Manifest> {
        let found = self.manifests.binary_search_by_key(&version, |manifest| manifest.version);
        found.ok().map(|index| &self.manifests[index])
    }

    /// Whether a snapshot and its deltas lead to `version`.
    pub fn can_restore(&self, version: Version) -> bool {
        self.get(version).is_some_and(|manifest| LoadPath::to(manifest, None, self).is_ok())
    }

    /// The readable manifests, oldest first.
    pub fn manifests(&self) -> &[Manifest] {
        &self.manifests
    }
}

impl FromIterator<Manifest> for History {
    fn from_iter<I: IntoIterator<Item = Manifest>>(oldest_first: I) -> Self {
        Self { manifests: oldest_first.into_iter().collect(), unreadable_head: None }
    }
}
