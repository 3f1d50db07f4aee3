//! Turns the changed rows of lookup tables in a batch into the keys of their documents.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::batch_writer::{BatchWriter, PendingBatch};
use crate::{
    error::Result,
    model::{Key, KeyOperation, LookupKey, RowAction},
    origin::KeyPage,
    targets::KeyError,
};

/// The most rows of a lookup table in one query.
const MAX_ROWS_PER_QUERY: usize = 100;
/// If a query returns this many documents, its rows become fan-outs, which use the overflow lane.
const MIN_FAN_OUT_KEYS: usize = 1000;

impl BatchWriter {
    /// Adds the documents of the batch's lookup rows to its follow-ups, or marks the rows as large
    /// fan-outs. Returns an error for each row whose query has failed.
    pub(super) async fn resolve_lookups(&self, batch: &mut PendingBatch) -> Vec<KeyError> {
        let mut keys_by_table = BTreeMap::<_, Vec<_>>::new();
        let mut last_changed_at = None;
        for item in batch.items.iter().filter(|item| item.operation.action == RowAction::FanOut) {
            if let Some(LookupKey { table, key }) = LookupKey::from_queue_key(&item.key) {
                keys_by_table.entry(table).or_default().push(key);
                last_changed_at = last_changed_at.max(Some(item.changed_at));
            }
        }
        let mut key_errors = Vec::new();
        let Some(changed_at) = last_changed_at else { return key_errors };
        let fetch = KeyOperation::fetch(self.target.capabilities().locations_follow_row);
        for (table, keys) in keys_by_table {
            for keys in keys.chunks(MAX_ROWS_PER_QUERY) {
                let to_queue_key = |key: &Key| LookupKey { table, key: key.clone() }.to_queue_key();
                let queue_keys = keys.iter().map(to_queue_key);
                match self.first_page(table, keys, batch, changed_at).await {
                    Ok(KeyPage { keys, next: None }) => batch.add_follow_ups(keys, &fetch),
                    Ok(_) => batch.large_fan_outs.extend(queue_keys),
                    Err(error) => key_errors
                        .extend(queue_keys.map(|key| KeyError::retryable(&key, error.to_string()))),
                }
            }
        }
        key_errors
    }

    async fn first_page(
        &self,
        table: usize,
        keys: &[Key],
        batch: &PendingBatch,
        changed_at: Instant,
    ) -> Result<KeyPage> {
        let origin = self.fetcher.origin()?;
        origin.wait_until_visible(batch.newest_position.as_deref(), changed_at).await?;
        self.fetcher.affected_keys(table, keys, None, MIN_FAN_OUT_KEYS).await
    }
}
