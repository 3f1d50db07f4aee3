//! A key-value target in memory. Like a hash in another Redis, it outlives the stream's processes.

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;

use super::Rows;
use crate::{
    error::Result,
    model::Key,
    targets::{KeyError, Mutation, ScanContent, Target, TargetCapabilities, TargetRow, WriteBatch},
};

static CAPABILITIES: TargetCapabilities = TargetCapabilities::KEY_VALUE;

#[derive(Default)]
pub(super) struct MemoryMirror {
    pub(super) rows: Mutex<Rows>,
    /// Writes to these keys fail with a permanent error.
    pub(super) refused_keys: Mutex<BTreeSet<Key>>,
}

#[async_trait]
impl Target for MemoryMirror {
    fn capabilities(&self) -> &TargetCapabilities {
        &CAPABILITIES
    }

    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let mut rows = self.rows.lock();
        let mut key_errors = Vec::new();
        for Mutation { key, json, .. } in batch.mutations {
            if self.refused_keys.lock().contains(key) {
                key_errors.push(KeyError::permanent(key, "the mirror refuses this key"));
            } else if let Some(json) = json {
                rows.insert(key.clone(), json.into_owned());
            } else {
                rows.remove(key);
            }
        }
        Ok(key_errors)
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let rows = self.rows.lock();
        Ok(keys.iter().filter_map(|key| rows.get_key_value(key)).map(to_target_row).collect())
    }

    fn scan(&self, _content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        let rows = self.rows.lock().iter().map(to_target_row).collect();
        stream::iter([Ok(rows)]).boxed()
    }

    async fn check(&self) -> Result<()> {
        Ok(())
    }
}

fn to_target_row((key, json): (&Key, &String)) -> TargetRow {
    TargetRow { key: key.clone(), json: json.clone(), is_misplaced: false }
}
