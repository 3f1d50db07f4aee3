//! Reading a dataset's versions, for the commands that only look.

use std::sync::Arc;

use snapsync_common::{
    DatasetName, History, LoadPath, LoadedVersion, NoCache, PageCache, Version, format::Manifest,
    load::load, store::VersionSource,
};

use crate::exit::Failure;

pub(super) struct Versions<'a> {
    store: &'a dyn VersionSource,
    dataset: &'a DatasetName,
    pub(super) history: History,
}

impl<'a> Versions<'a> {
    pub(super) async fn read(
        store: &'a dyn VersionSource,
        dataset: &'a DatasetName,
    ) -> Result<Self, Failure> {
        Ok(Self { store, dataset, history: History::read(store, dataset, Version(0)).await? })
    }

    /// The manifest of `version`, or of the head.
    pub(super) fn manifest(&self, version: Option<Version>) -> Result<&Manifest, Failure> {
        let dataset = self.dataset;
        let head = self.history.head()?.ok_or_else(|| {
            Failure::input(format!(
                "Redis has no dataset {dataset}; `snapsync status` lists those it has"
            ))
        })?;
        let version = version.unwrap_or(head.version);
        self.history.get(version).ok_or_else(|| {
            Failure::input(format!(
                "Redis has no version {version}; `snapsync history {dataset}` lists those it has"
            ))
        })
    }

    /// The records of `target`, by way of those of `known` if that is shorter.
    pub(super) async fn load(
        &self,
        target: &Manifest,
        known: Option<&LoadedVersion>,
    ) -> Result<LoadedVersion, Failure> {
        let path = LoadPath::to(target, known.map(|known| known.id().digest), &self.history)?;
        let cache: Arc<dyn PageCache> = Arc::new(NoCache);
        Ok(load(self.store, self.dataset, &path, known.map(LoadedVersion::table), &cache)
            .await?
            .content)
    }
}
