//! A target that keeps a copy of each row in Redis.
//!
//! - `hash` keeps the rows in one hash, and `keys` gives each a key of its own.
//! - `marker` records the owner, and counts the writes.

mod hash;
mod keys;
mod marker;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use snapsync_common::store::RedisUrl;

use self::{hash::RowHash, keys::RowKeys, marker::MirrorMarker};
use super::{
    KeyError, LeaseDeadline, ScanContent, Target, TargetCapabilities, TargetRow, WriteBatch,
    ownership::{Ownership, format_counts, restore_counts},
};
use crate::{config::MirrorLayout, context::StreamContext, error::Result, model::Key};

pub(super) struct MirrorTarget {
    marker: MirrorMarker,
    rows: Rows,
    capabilities: TargetCapabilities,
}

enum Rows {
    Hash(RowHash),
    Keys(RowKeys),
}

impl MirrorTarget {
    pub(super) fn new(
        context: &StreamContext,
        url: RedisUrl,
        layout: MirrorLayout,
        key_columns: &[String],
        ownership: Ownership,
    ) -> Self {
        let marker = MirrorMarker::new(url, &layout, ownership);
        let rows_expire = matches!(layout, MirrorLayout::Keys { ttl: Some(_), .. });
        let rows = match layout {
            MirrorLayout::Hash(name) => Rows::Hash(RowHash(name)),
            MirrorLayout::Keys { template, ttl } => Rows::Keys(RowKeys {
                template,
                ttl,
                key_columns: key_columns.into(),
                namespace_prefix: format!("{}:", context.store.namespace()),
            }),
        };
        let capabilities = TargetCapabilities { rows_expire, ..TargetCapabilities::KEY_VALUE };
        Self { marker, rows, capabilities }
    }
}

#[async_trait]
impl Target for MirrorTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        &self.capabilities
    }

    fn start_term(&self, lease: &LeaseDeadline) {
        self.marker.ownership.start_term(lease);
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        match &self.rows {
            Rows::Hash(hash) => hash.write(&self.marker, &batch.mutations).await?,
            Rows::Keys(keys) => keys.write(&self.marker, &batch.mutations).await?,
        }
        Ok(Vec::new())
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        match &self.rows {
            Rows::Hash(hash) => hash.get(&self.marker, keys).await,
            Rows::Keys(row_keys) => row_keys.get(&self.marker, keys).await,
        }
    }

    fn scan(&self, _: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        match &self.rows {
            Rows::Hash(hash) => hash.scan(&self.marker),
            Rows::Keys(keys) => keys.scan(&self.marker),
        }
    }

    async fn check(&self) -> Result<()> {
        self.marker.ownership.check(&self.marker).await
    }

    async fn heartbeat(&self, _: bool) -> Result<()> {
        self.marker.ownership.confirm(&self.marker).await
    }

    fn state_token(&self) -> Option<String> {
        format_counts([&self.marker.ownership.writes])
    }

    fn restore_state(&self, token: &str) {
        restore_counts([&self.marker.ownership.writes], token);
    }
}
