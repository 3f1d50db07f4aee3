//! The stored manifests of a dataset, from which a reader plans what to load.

use std::ops::RangeInclusive;

use bytes::Bytes;

use crate::{
    DatasetName, Error, LoadPath, Result, Version,
    format::{Document, Manifest, Rollout},
    store::{VersionSource, VersionStore},
};

/// How many manifests are read first from one end of the history. Each further read doubles that.
const FIRST_READ_MANIFESTS: i64 = 16;

/// The manifests that the store has for one dataset.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The manifests that could be decoded, oldest first.
    manifests: Vec<Manifest>,
    /// Set if the manifest with the highest score cannot be used.
    unreadable_head: Option<UnreadableHead>,
    /// Whether only one end of the history was read, so that the store may have more.
    is_partial: bool,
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
        Ok(Self::decode(store.manifests(dataset, since).await?))
    }

    /// Reads the newest manifests: at least those that lead from a snapshot to the head, and those
    /// from version `since` on.
    pub async fn read_newest(
        store: &dyn VersionStore,
        dataset: &DatasetName,
        since: Option<Version>,
    ) -> Result<Self> {
        let mut count = FIRST_READ_MANIFESTS;
        let mut history = Self::read_ranks(store, dataset, -count..=-1).await?;
        while history.is_partial && !history.leads_to_head(since) {
            history.merge(Self::read_ranks(store, dataset, -2 * count..=-count - 1).await?);
            count *= 2;
        }
        Ok(history)
    }

    /// Reads more and more of the oldest manifests, until `is_enough` accepts them or all are read.
    pub async fn read_oldest(
        store: &dyn VersionStore,
        dataset: &DatasetName,
        is_enough: impl Fn(&Self) -> bool,
    ) -> Result<Self> {
        let mut count = FIRST_READ_MANIFESTS;
        let mut history = Self::read_ranks(store, dataset, 0..=count - 1).await?;
        while history.is_partial && !is_enough(&history) {
            history.merge(Self::read_ranks(store, dataset, count..=2 * count - 1).await?);
            count *= 2;
        }
        Ok(history)
    }

    async fn read_ranks(
        store: &dyn VersionStore,
        dataset: &DatasetName,
        ranks: RangeInclusive<i64>,
    ) -> Result<Self> {
        let stored = store.manifests_by_rank(dataset, ranks.clone()).await?;
        let is_partial = stored.len() == ranks.count();
        Ok(Self { is_partial, ..Self::decode(stored) })
    }

    /// Adds the manifests of a further read. A commit between two reads makes them overlap.
    fn merge(&mut self, more: Self) {
        self.manifests.extend(more.manifests);
        self.manifests.sort_by_key(|manifest| manifest.version);
        self.manifests.dedup_by_key(|manifest| manifest.version);
        self.is_partial = more.is_partial;
    }

    /// Returns true if the head can be restored, and no manifest from `since` on is left out.
    fn leads_to_head(&self, since: Option<Version>) -> bool {
        self.head_version().is_some_and(|head| self.can_restore(head))
            && since.is_none_or(|since| self.starts_by(since))
    }

    /// Returns true if the oldest manifest is not above `version`.
    fn starts_by(&self, version: Version) -> bool {
        self.manifests.first().is_some_and(|first| first.version <= version)
    }

    fn decode(stored: Vec<(Version, Bytes)>) -> Self {
        let mut history = Self::default();
        for (score, bytes) in stored {
            match decode_manifest(score, &bytes) {
                Ok(manifest) => history.push(manifest),
                Err(error) => {
                    history.unreadable_head = Some(UnreadableHead { version: score, error });
                }
            }
        }
        history
    }

    /// Returns true if only one end of the history was read.
    pub fn is_partial(&self) -> bool {
        self.is_partial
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
        if self.starts_by(oldest) {
            self.is_partial = false;
        }
        self.manifests.retain(|manifest| manifest.version >= oldest);
    }

    /// Returns the manifest of the highest version, or an error if that manifest is unreadable.
    pub fn head(&self) -> Result<Option<&Manifest>> {
        match &self.unreadable_head {
            Some(head) => Err(head.error.clone()),
            None => Ok(self.manifests.last()),
        }
    }

    /// Returns the rollout in progress.
    pub fn rollout(&self) -> Option<&Rollout> {
        self.head().ok()??.rollout.as_deref()
    }

    /// Returns the oldest manifest that a reader of `version` has not reached yet.
    pub(crate) fn first_after(&self, version: Option<Version>) -> Option<&Manifest> {
        self.manifests.iter().find(|manifest| Some(manifest.version) > version)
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
        Self { manifests: oldest_first.into_iter().collect(), ..Self::default() }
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
