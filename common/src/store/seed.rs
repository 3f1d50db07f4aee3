use std::sync::Arc;

use futures_util::TryStreamExt;

use super::{Lease, Notice, VersionStore};
use crate::{
    Change, History, NoCache, PageTable, Result, Timestamp, Version,
    format::{CatalogEntry, Manifest, SegmentStats, Symbols, snapshot},
};

/// Publishes `records` with `indexes`, for examples that have no collector.
pub async fn seed(
    store: &dyn VersionStore,
    dataset: &str,
    records: &[(&str, &str)],
    indexes: &[&str],
) -> Result<()> {
    let lease = Lease::new(dataset.parse().expect("the example's name is valid"));
    let mut changes: Vec<_> = records
        .iter()
        .map(|(key, value)| Change::new(key.as_bytes(), Some(value.as_bytes())))
        .collect();
    changes.sort_by_key(Change::order);
    let table =
        PageTable::from_pages(0, Arc::new(Symbols::train([])), []).apply(&changes, &NoCache)?;
    let head = History::read(store, &lease.dataset, Version(0)).await?.head_version();
    let mut manifest =
        Manifest { version: head.unwrap_or_default().next(Timestamp(0)), ..Manifest::of(&table) };
    manifest.settings.indexes.fields = indexes.iter().map(|&field| field.into()).collect();

    store.force_acquire(&lease).await?;
    for segment in snapshot::write(&table, manifest.version).try_collect::<Vec<_>>().await? {
        store.put_segment(&lease, &segment).await?;
        manifest.snapshot.get_or_insert(SegmentStats::default()).add(&segment);
    }
    store.commit(&lease, head, &manifest).await?;
    store
        .put_catalog_entry(
            &lease.dataset,
            &CatalogEntry {
                id: manifest.id(),
                time: Timestamp(0),
                attempted: None,
                collector: None,
            },
        )
        .await?;
    store.notify(&Notice::Published(lease.dataset)).await.map(drop)
}
