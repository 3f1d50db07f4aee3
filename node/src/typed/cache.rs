//! Keeps parsed records, and finds them by their content. Nothing ever has to be invalidated.
//!
//! The moka cache is keyed by the record's digest, which is the same in every version. But to
//! decompress a record for its digest and then to ask moka takes about 40% of the time of parsing
//! it. So a small array of slots comes first. It is keyed by a hash of the record as it is stored,
//! which needs neither step. Both keys have 128 bits.

use std::sync::Arc;

use foldhash::fast::RandomState;
use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use snapsync_common::{Digest, KeyHash};

use super::TypedError;
use crate::Record;

/// The most slots in front of the moka cache. The documentation of `Node::typed` states it.
const MAX_SLOTS: u64 = 4096;

/// A bounded cache of records that have been parsed as `T`.
pub(super) struct ParsedRecords<T> {
    /// A record's stored hash chooses its slot, where it replaces any other record.
    slots: Box<[RwLock<Option<Slot<T>>>]>,
    by_digest: Cache<Digest, Arc<T>, RandomState>,
}

struct Slot<T> {
    stored_hash: u128,
    parsed: Arc<T>,
}

impl<T: DeserializeOwned + Send + Sync + 'static> ParsedRecords<T> {
    pub(super) fn new(capacity: u64) -> Self {
        let slot_count = capacity.clamp(1, MAX_SLOTS).next_power_of_two();
        // The default policy would prefer a record that was once read often to its new content.
        let by_digest = Cache::builder()
            .max_capacity(capacity)
            .eviction_policy(EvictionPolicy::lru())
            .build_with_hasher(RandomState::default());
        Self { slots: (0..slot_count).map(|_| RwLock::new(None)).collect(), by_digest }
    }

    /// Returns `record` as a `T`. It never waits for a slot that another thread has locked.
    pub(super) fn get_or_parse(&self, record: Record<'_>) -> Result<Arc<T>, TypedError> {
        let stored_hash = record.0.stored_hash();
        // The number of slots is a power of two, so this takes the low bits of the hash.
        let lock = &self.slots[stored_hash as usize & (self.slots.len() - 1)];
        if let Some(Some(slot)) = lock.try_read().as_deref()
            && slot.stored_hash == stored_hash
        {
            return Ok(slot.parsed.clone());
        }

        let parsed = self.get_by_digest_or_parse(record)?;
        if let Some(mut slot) = lock.try_write() {
            *slot = Some(Slot { stored_hash, parsed: parsed.clone() });
        }
        Ok(parsed)
    }

    fn get_by_digest_or_parse(&self, record: Record<'_>) -> Result<Arc<T>, TypedError> {
        let json = record.to_vec();
        let digest = KeyHash::of(record.0.key).digest(&json);
        if let Some(parsed) = self.by_digest.get(&digest) {
            return Ok(parsed);
        }
        let parsed = serde_json::from_slice(&json)
            .map(Arc::new)
            .map_err(|cause| TypedError::Mismatch { key: record.key().into(), cause })?;
        self.by_digest.insert(digest, Arc::clone(&parsed));
        Ok(parsed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use snapsync_common::{NoCache, PageTable, format::SymbolTable};

    use super::*;
    use crate::testing::{apply, empty_table};

    /// Returns a table with the record `a`, and with symbols that are trained on `sample`.
    fn table_with(value: &str, sample: &str) -> PageTable {
        let symbols = Arc::new(SymbolTable::train([sample.as_bytes(); 100]));
        apply(&PageTable::from_pages(0, symbols, []), &[("a", Some(value))], &NoCache)
    }

    fn record_of(table: &PageTable) -> Record<'_> {
        Record(table.get(b"a").unwrap())
    }

    #[test]
    fn a_record_stays_cached_when_it_is_stored_with_other_symbols() {
        let value = r#"{"name":"Team"}"#;
        let old = table_with(value, value);
        let new = table_with(value, "something else");
        assert_ne!(record_of(&old).0.stored_hash(), record_of(&new).0.stored_hash());

        let cache = ParsedRecords::<Value>::new(10);
        let first = cache.get_or_parse(record_of(&old)).unwrap();
        let second = cache.get_or_parse(record_of(&new)).unwrap();
        assert!(Arc::ptr_eq(&first, &second));
    }

    #[test]
    fn a_small_cache_returns_the_right_records_and_frees_the_others() {
        let texts: Vec<_> = (0..500).map(|number: u32| number.to_string()).collect();
        let changes: Vec<_> = texts.iter().map(|text| (&**text, Some(&**text))).collect();
        let table = apply(&empty_table(), &changes, &NoCache);

        for capacity in [0, 8] {
            let cache = ParsedRecords::<u32>::new(capacity);
            for entry in table.entries_after(None).chain(table.entries_after(None)) {
                let parsed = cache.get_or_parse(Record(entry)).unwrap();
                assert_eq!(parsed.to_string().as_bytes(), entry.key);
            }
            cache.by_digest.run_pending_tasks();
            assert_eq!(cache.by_digest.entry_count(), capacity);
        }
    }
}
