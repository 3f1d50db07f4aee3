//! A collection that a guard has stopped. It sits in its own key, unnumbered, where no node looks.
//!
//! Its snapshot's segments have the indexes from 1 on. Its manifest is written last, at index 0.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use crate::{
    Content, DatasetName, Error, NoCache, PageCache, Result,
    format::{Kind, Manifest, Segment, archive, snapshot},
    store::Store,
};

/// What describes the held collection, if there is one. Its `note` is the guard's objection.
pub async fn manifest(store: &dyn Store, dataset: &DatasetName) -> Result<Option<Manifest>> {
    let stored = store.held(dataset, 0).await?;
    stored.map(|bytes| archive::unseal(&Segment::parse(bytes)?)).transpose()
}

/// The held collection, if there is one.
pub async fn load(store: &dyn Store, dataset: &DatasetName) -> Result<Option<Content>> {
    let Some(manifest) = manifest(store, dataset).await? else { return Ok(None) };
    let segments =
        stream::iter(1..=manifest.run(Kind::Snapshot).segments).then(|index| async move {
            let stored = store.held(dataset, index).await?;
            Segment::parse(stored.ok_or(Error::Damaged("a held segment is missing".into()))?)
        });
    let table =
        snapshot::read(segments.boxed(), &(Arc::new(NoCache) as Arc<dyn PageCache>)).await?;
    Content::new(manifest, table).map(Some)
}
