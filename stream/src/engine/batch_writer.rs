//! Writes one batch to a target, after it has fetched the documents that the batch needs.

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;

use super::{offsets::AckGuard, scheduler::QueueItem};
use crate::{
    error::Result,
    model::{Key, Position, Row, RowAction},
    origin::{Documents, Fetcher},
    state::Checkpoint,
    targets::{KeyError, Mutation, SyncPhase, Target, WriteBatch},
};

/// The I/O side of a route. The tasks that do the route's requests share it.
pub(super) struct BatchWriter {
    pub(super) target: Arc<dyn Target>,
    pub(super) fetcher: Fetcher,
}

/// The keys of one request to a target.
pub(super) struct PendingBatch {
    pub(super) items: Vec<QueueItem<AckGuard>>,
    pub(super) phase: SyncPhase,
    /// The route's checkpoint before these keys are delivered.
    pub(super) checkpoint: Checkpoint,
    /// The route's position once these keys are delivered.
    pub(super) position_after: Option<Arc<Position>>,
    /// The end of the last change that the route has read. A fetch must see that change.
    pub(super) newest_position: Option<Arc<Position>>,
}

impl BatchWriter {
    /// Writes `batch` to the target, and returns the keys that failed.
    pub(super) async fn write(&self, batch: &PendingBatch) -> Result<Vec<KeyError>> {
        self.look_for_shared_keys(batch).await?;
        let mut documents = self.load_documents(batch).await?;
        let tenant_filter = &batch.checkpoint.tenant_filter;
        let tenant_column = self.fetcher.route.tenant_column.as_deref();
        let mut key_errors = Vec::new();
        let mut mutations = Vec::with_capacity(batch.items.len());
        for QueueItem { key, operation, .. } in &batch.items {
            let old_locations = Some(&operation.old_locations[..]);
            match &operation.action {
                RowAction::Put(json) => {
                    mutations.push(Mutation {
                        key,
                        json: Some(Cow::Borrowed(json)),
                        old_locations,
                    });
                }
                RowAction::Delete => mutations.push(Mutation { key, json: None, old_locations }),
                RowAction::Patch(_) | RowAction::Fetch => match documents.remove(key) {
                    Some(Some(json)) if tenant_filter.excludes_document(&json, tenant_column) => {}
                    Some(document) => {
                        let json = document.map(Cow::Owned);
                        mutations.push(Mutation { key, json, old_locations: None });
                    }
                    None => {
                        let cause = "the answer to `fetch` leaves a key out; write null for none";
                        key_errors.push(KeyError::retryable(key, cause));
                    }
                },
            }
        }
        // The position must not pass a key whose document is missing.
        let position_after =
            if key_errors.is_empty() { batch.position_after.as_deref() } else { None };
        let write_batch = WriteBatch {
            mutations,
            phase: batch.phase,
            checkpoint: &batch.checkpoint,
            position_after,
        };
        key_errors.extend(self.target.write(write_batch).await?);
        Ok(key_errors)
    }

    /// Looks up the new rows that seem to take the key of another row, so that the fetcher logs it.
    ///
    /// The origin is asked only for the keys that the target or the batch already has, because a
    /// lookup costs one query for each table of a glob.
    async fn look_for_shared_keys(&self, batch: &PendingBatch) -> Result<()> {
        let Some(origin) = &self.fetcher.origin else { return Ok(()) };
        let mut new_keys = Vec::new();
        let mut suspects = Vec::new();
        for item in &batch.items {
            match item.operation.ambiguous_inserts {
                0 => {}
                1 => new_keys.push(item.key.clone()),
                _ => suspects.push(item.key.clone()),
            }
        }
        // Reading from a sharded target would cost one query for each shard.
        if !new_keys.is_empty() && self.target.capabilities().all_locations.len() <= 1 {
            suspects.extend(self.target.get(&new_keys).await?.into_iter().map(|row| row.key));
        }
        let changed_at = batch.items.iter().map(|item| item.changed_at).max();
        let Some(changed_at) = changed_at.filter(|_| !suspects.is_empty()) else { return Ok(()) };
        // The lookup only leads to a warning, so a failure of the origin must not stop the write.
        if origin.wait_until_visible(batch.newest_position.as_deref(), changed_at).await.is_ok() {
            let _ = self.fetcher.get_rows(&suspects, self.fetcher.route.key_columns()).await;
        }
        Ok(())
    }

    /// Returns the whole documents of the keys that must be patched or fetched.
    async fn load_documents(&self, batch: &PendingBatch) -> Result<Documents> {
        let mut documents = self.apply_patches(batch).await?;
        let mut keys = Vec::new();
        let mut last_changed_at = None;
        for item in &batch.items {
            let needs_document =
                matches!(item.operation.action, RowAction::Patch(_) | RowAction::Fetch);
            if needs_document && !documents.contains_key(&item.key) {
                keys.push(item.key.clone());
                last_changed_at = last_changed_at.max(Some(item.changed_at));
            }
        }
        let Some(last_changed_at) = last_changed_at else { return Ok(documents) };

        if let Some(origin) = &self.fetcher.origin {
            origin.wait_until_visible(batch.newest_position.as_deref(), last_changed_at).await?;
        }
        if self.fetcher.can_fetch() {
            documents.extend(self.fetcher.fetch(&keys).await?);
        } else if !self.target.capabilities().stores_rows {
            // A cache needs no document, because its keys are only deleted.
            documents.extend(keys.into_iter().map(|key| (key, None)));
        }
        Ok(documents)
    }

    /// Applies the batch's patches to the target's documents. It leaves out those that do not fit.
    async fn apply_patches(&self, batch: &PendingBatch) -> Result<Documents> {
        let mut patches = HashMap::<Key, Row>::default();
        for item in &batch.items {
            if let RowAction::Patch(json) = &item.operation.action
                && let Ok(patch) = Row::parse(json)
            {
                patches.insert(item.key.clone(), patch);
            }
        }
        let mut documents = Documents::default();
        if patches.is_empty() {
            return Ok(documents);
        }
        let keys: Vec<_> = patches.keys().cloned().collect();
        let existing_rows = self.target.get_for_patch(&keys).await?;
        for existing in existing_rows {
            if let Ok(document) = Row::parse(&existing.json)
                && let Some(patch) = patches.get(&existing.key)
                && patch_fits(&document, patch)
            {
                documents.insert(existing.key, Some(document.merged_with(patch).into_json()));
            }
        }
        Ok(documents)
    }
}

/// Returns true if `document` has each field of `patch`, with the same name and JSON type.
fn patch_fits(document: &Row, patch: &Row) -> bool {
    patch.fields().all(|(name, new)| {
        document
            .fields()
            .any(|(existing, old)| existing == name && json_type(old) == json_type(new))
    })
}

/// Returns a byte that is the same for all JSON values of one type.
fn json_type(json: &str) -> u8 {
    match json.as_bytes()[0] {
        b'-' | b'0'..=b'9' => b'0',
        b't' | b'f' => b't',
        first => first,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_fits_only_fields_with_the_same_name_and_type() {
        let document = Row::parse(r#"{"price":-1,"sold":true,"name":"a"}"#).unwrap();
        let fits = |patch| patch_fits(&document, &Row::parse(patch).unwrap());
        assert!(fits(r#"{"price":2.5,"sold":false}"#));
        assert!(!fits(r#"{"price":"2.5"}"#));
        assert!(!fits(r#"{"name":null}"#));
        assert!(!fits(r#"{"price":2,"Name":"b"}"#));
    }
}
