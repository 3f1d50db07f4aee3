//! A target that keeps an index in Elasticsearch or OpenSearch, with a document for each row.
//!
//! - `api` sends requests.
//! - `bulk` writes documents, and `read` reads them.
//! - `routing` decides in which shards a document is written and deleted.
//! - `alias` moves an alias to another index.
//! - `index` reads what the server says about the index, and keeps the marker in its mapping.
//! - `history` decides what it means that the index is another one than before.

mod alias;
mod api;
mod bulk;
mod history;
mod index;
mod read;
mod routing;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) use self::alias::Alias;
use self::{
    api::SearchApi,
    bulk::BulkOutcome,
    history::{IndexChange, IndexHistory},
    index::Index,
    read::AbandonedScrolls,
    routing::DocumentWrite,
};
use super::{
    KeyError, LeaseDeadline, MissingColumn, ScanContent, StartMode, Target, TargetCapabilities,
    TargetRow, WriteBatch,
    ownership::{Ownership, VersionClock, format_counts, restore_counts},
    remove_invalid,
};
use crate::{
    Error,
    config::SearchConfig,
    context::StreamContext,
    error::Result,
    model::{Key, Location, Row},
    state::Checkpoint,
};

/// The longest id that an index accepts. A longer one would fail its whole bulk request.
const MAX_ID_BYTES: usize = 512;

pub(super) struct SearchTarget {
    api: Arc<SearchApi>,
    capabilities: TargetCapabilities,
    versions: VersionClock,
    ownership: Ownership,
    history: Mutex<IndexHistory>,
    /// The index that the last inspection has found fit for writing.
    approved: Mutex<Option<Arc<Index>>>,
    /// Lets one inspection run at a time.
    inspection: tokio::sync::Mutex<()>,
    abandoned_scrolls: AbandonedScrolls,
}

/// The target's state token. Checkpoints store it as JSON, so its names must not change.
#[derive(Serialize, Deserialize)]
struct SavedState {
    /// The index and its server. The rest does not apply if the config names others.
    target: String,
    history: IndexHistory,
    writes: Option<String>,
}

impl SearchTarget {
    pub(super) fn new(
        context: &StreamContext,
        config: SearchConfig,
        ownership: Ownership,
    ) -> Result<Self> {
        let capabilities = TargetCapabilities {
            location_columns: config.routing.iter().cloned().collect(),
            locations_follow_row: config.routing.is_some(),
            ..TargetCapabilities::KEY_VALUE
        };
        Ok(Self {
            api: Arc::new(SearchApi::new(config)?),
            capabilities,
            versions: VersionClock::new(context.clock.clone()),
            ownership,
            history: Mutex::new(IndexHistory::Absent),
            approved: Mutex::new(None),
            inspection: tokio::sync::Mutex::new(()),
            abandoned_scrolls: AbandonedScrolls::default(),
        })
    }

    /// Returns a document version that is higher than all earlier ones, and lower than those of
    /// any later leader.
    fn take_version(&self) -> Result<u64> {
        let version = self.versions.next();
        self.ownership.check_lease()?;
        Ok(version)
    }

    /// Returns the index that a write goes to, or `None` if the write may create it.
    ///
    /// A bulk request would create a deleted index and follow a moved alias, so each write first
    /// asks what the name stands for.
    async fn index_for_write(&self) -> Result<Option<Arc<Index>>> {
        let resolution = self.api.resolve().await?;
        let approved = self.approved.lock().clone();
        match approved {
            Some(index) if index.resolution == resolution => Ok(Some(index)),
            _ => self.inspect().await,
        }
    }

    /// Claims the index, and returns it if it exists. Fails if the route may not write it, and with
    /// [`Error::Diverged`] if it is not the index that the route has filled.
    async fn inspect(&self) -> Result<Option<Arc<Index>>> {
        let _one_at_a_time = self.inspection.lock().await;
        let result = self.read_and_claim_index().await;
        *self.approved.lock() = result.clone().ok().flatten();
        result
    }

    async fn read_index(&self) -> Result<Option<Index>> {
        Index::read(&self.api, self.api.resolve().await?, self.ownership.slot()).await
    }

    async fn read_and_claim_index(&self) -> Result<Option<Arc<Index>>> {
        let index = self.read_index().await?;
        let instance = index.as_ref().map(Index::instance);
        let mut claim_result = Ok(());
        if let Some(index) = &index {
            if self.approved.lock().as_deref().map(Index::instance) != instance {
                self.api.check_routing().await?;
            }
            claim_result = self.ownership.confirm(index).await;
            if !matches!(claim_result, Ok(()) | Err(Error::Diverged(_))) {
                return claim_result.map(|()| None);
            }
        }
        let change = self.history.lock().record(instance);
        let api = &self.api;
        match change {
            IndexChange::None => claim_result.map(|()| index.map(Arc::new)),
            IndexChange::Lost => Err(Error::Diverged(format!("{api} was deleted or replaced"))),
            IndexChange::MustBeCreatedByUser => Err(Error::Setup(format!(
                "{api} was deleted or is missing: create it with its mapping, \
                 and the route will resync it"
            ))),
        }
    }

    /// Splits a request that is too large into halves, until the server accepts them.
    async fn write_chunks(
        &self,
        writes: &[DocumentWrite<'_>],
        index: Option<&Index>,
    ) -> Result<Vec<KeyError>> {
        let mut key_errors = Vec::new();
        let mut unsent = vec![writes];
        while let Some(chunk) = unsent.pop() {
            match (self.api.send_bulk(chunk, self.take_version()?).await?, chunk) {
                (BulkOutcome::Answered { errors, written_index }, _) => {
                    if let Some((index, written_index)) = index.zip(written_index) {
                        index.check_received_write(written_index).await?;
                    }
                    key_errors.extend(errors);
                }
                (BulkOutcome::TooLarge, [write]) => {
                    let cause = "the document is too large for the server";
                    key_errors.push(KeyError::permanent(write.key, cause));
                }
                (BulkOutcome::TooLarge, _) => {
                    let (first_half, second_half) = chunk.split_at(chunk.len() / 2);
                    unsent.extend([first_half, second_half]);
                }
            }
        }
        Ok(key_errors)
    }
}

#[async_trait]
impl Target for SearchTarget {
    fn capabilities(&self) -> &TargetCapabilities {
        &self.capabilities
    }

    /// Returns no location for a row without a routing value, as it was never written.
    fn locations(&self, row: &Row, _: MissingColumn) -> Result<Vec<Location>, String> {
        Ok(Vec::from_iter(self.api.routing_of_row(row).unwrap_or_default()))
    }

    async fn open(&self, saved: Option<Checkpoint>) -> Result<StartMode> {
        if saved.as_ref().is_some_and(|saved| saved.state_token.is_none()) {
            *self.history.lock() = IndexHistory::Unrecorded;
        }
        Ok(saved.into())
    }

    fn start_term(&self, lease: &LeaseDeadline) {
        self.ownership.start_term(lease);
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let mut mutations = batch.mutations;
        let mut key_errors = remove_invalid(&mut mutations, |mutation| match mutation.key.len() {
            1..=MAX_ID_BYTES => {
                mutation.json.iter().try_for_each(|json| self.api.routing_of(json).map(drop))
            }
            _ => Err(format!("an id must have 1 to {MAX_ID_BYTES} bytes")),
        });
        let index = self.index_for_write().await?;
        let writes = self.api.plan_writes(&mutations).await?;
        if writes.is_empty() {
            return Ok(key_errors);
        }
        if index.is_none() {
            self.history.lock().record_creating_write();
        }
        key_errors.extend(self.write_chunks(&writes, index.as_deref()).await?);
        if index.is_none() {
            self.inspect().await?;
        }
        Ok(key_errors)
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        if self.api.routing.is_none() {
            return self.api.get_all_copies(keys).await;
        }
        let hits = self.api.search_by_id(keys, ScanContent::Rows).await?;
        Ok(hits.into_iter().map(|hit| self.api.to_target_row(hit)).collect())
    }

    /// Returns nothing unless the index is known to store each document as it was sent, and
    /// the id alone finds it.
    async fn get_for_patch(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let approved = self.approved.lock().clone();
        if self.api.routing.is_some()
            || !approved.is_some_and(|index| index.stores_documents_unchanged())
        {
            return Ok(Vec::new());
        }
        self.api.get(keys).await
    }

    fn scan(&self, content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        self.api.scan(content, &self.abandoned_scrolls)
    }

    async fn check(&self) -> Result<()> {
        // Reading an arbitrary id tests the address and the credentials.
        match self.api.routing {
            Some(_) => self.get(&["0".into()]).await?,
            None => self.api.get(&["0".into()]).await?,
        };
        let Some(index) = self.read_index().await? else { return Ok(()) };
        self.ownership.check(&index).await?;
        self.api.check_routing().await
    }

    async fn heartbeat(&self, _: bool) -> Result<()> {
        self.api.clear_scrolls(&self.abandoned_scrolls).await;
        self.inspect().await?;
        Ok(())
    }

    fn state_token(&self) -> Option<String> {
        let state = SavedState {
            target: self.api.to_string(),
            history: self.history.lock().clone(),
            writes: format_counts([&self.ownership.writes]),
        };
        serde_json::to_string(&state).ok()
    }

    fn restore_state(&self, token: &str) {
        if let Ok(state) = serde_json::from_str::<SavedState>(token)
            && state.target == self.api.to_string()
        {
            *self.history.lock() = state.history;
            restore_counts([&self.ownership.writes], &state.writes.unwrap_or_default());
        }
    }

    async fn close(&self) {
        self.api.clear_scrolls(&self.abandoned_scrolls).await;
    }
}
