use std::sync::Arc;

use rayon::prelude::*;
use snapsync_common::{Digest, KeyHash, PageTable, Record};

use crate::{CollectError, Limits, error::Quoted};

/// How many pages of a table one thread decodes at a time.
const PAGES_PER_BATCH: usize = 16;

/// Everything that one read of a source gave: records with distinct keys, in hash order.
#[derive(Debug)]
pub struct Collection {
    /// The text of the records, as it was parsed: key length (2 bytes), key, value.
    buffers: Vec<Vec<u8>>,
    slots: Vec<Slot>,
    digest: Digest,
    raw_bytes: u64,
}

/// Where a record is. Sorting moves these, and leaves the text in place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub(crate) hash: KeyHash,
    pub(crate) digest: Digest,
    buffer: u32,
    start: u32,
    end: u32,
    line: u32,
}

/// The records that one thread parsed from one piece of input.
#[derive(Debug)]
pub(crate) struct Batch {
    origin: Arc<str>,
    limits: Limits,
    buffer: Vec<u8>,
    slots: Vec<Slot>,
    records: usize,
}

impl Batch {
    /// An empty batch of records from `origin`, with room for about `bytes`.
    pub(crate) fn new(origin: &Arc<str>, limits: Limits, bytes: usize) -> Self {
        Self {
            origin: origin.clone(),
            limits,
            buffer: Vec::with_capacity(bytes),
            slots: Vec::new(),
            records: 0,
        }
    }

    /// Hashes and adds a record, or says which limit it passes.
    pub(crate) fn push(&mut self, key: &str, value: &[u8], line: u32) -> Result<(), String> {
        if key.len() as u64 > self.limits.key.0 {
            let (key, limit) = (Quoted(key), self.limits.key);
            return Err(format!(
                "the key {key} is longer than the limit of {limit} (`limits.key`)"
            ));
        }
        if value.len() as u64 > self.limits.record.0 {
            return Err(record_too_large(self.limits));
        }
        self.append(key.as_bytes(), value, line)
    }

    fn append(&mut self, key: &[u8], value: &[u8], line: u32) -> Result<(), String> {
        let Record { hash, digest, .. } = Record::new(key, value);
        let start = self.buffer.len() as u32;
        self.buffer.extend((key.len() as u16).to_le_bytes());
        self.buffer.extend_from_slice(key);
        self.buffer.extend_from_slice(value);
        let end = u32::try_from(self.buffer.len()).map_err(|_| "these rows expand past 4 GiB")?;
        self.slots.push(Slot { hash, digest, buffer: 0, start, end, line });
        self.records += 1;
        Ok(())
    }

    /// Moves its slots to those of the whole collection, in which it will be the batch `number`.
    ///
    /// Doing so early lets the next batch reuse their memory.
    pub(crate) fn spill(&mut self, number: usize, all: &mut Vec<Slot>) {
        let own = std::mem::take(&mut self.slots).into_iter();
        all.extend(own.map(|slot| Slot { buffer: number as u32, ..slot }));
    }

    pub(crate) fn records(&self) -> usize {
        self.records
    }

    /// The size of its keys and values.
    pub(crate) fn raw_bytes(&self) -> u64 {
        (self.buffer.len() - 2 * self.records) as u64
    }
}

pub(crate) fn record_too_large(limits: Limits) -> String {
    format!("the record is larger than the limit of {} (`limits.record`)", limits.record)
}

impl Collection {
    /// Joins batches, in the order of their input, and refuses a key that comes twice.
    ///
    /// `slots` are those that the batches have spilled.
    pub(crate) fn from_batches(
        batches: Vec<Batch>,
        mut slots: Vec<Slot>,
        unit: &str,
    ) -> Result<Self, CollectError> {
        let raw_bytes = batches.iter().map(Batch::raw_bytes).sum();
        let (mut origins, mut buffers) = (Vec::new(), Vec::new());
        for (number, mut batch) in batches.into_iter().enumerate() {
            batch.spill(number, &mut slots);
            origins.push(batch.origin);
            buffers.push(batch.buffer);
        }
        let key = |slot: &Slot| split(&buffers, slot).0;
        slots.par_sort_unstable_by(|a, b| {
            a.hash.cmp(&b.hash).then_with(|| (key(a), a.place()).cmp(&(key(b), b.place())))
        });

        let repeats = slots.array_windows().filter(|[a, b]| a.hash == b.hash && key(a) == key(b));
        if let Some([first, second]) = repeats.min_by_key(|[_, second]| second.place()) {
            let origin = |slot: &Slot| &origins[slot.buffer as usize];
            let elsewhere = if origin(first) == origin(second) {
                String::new()
            } else {
                format!(" of {}", origin(first))
            };
            return Err(CollectError::Input(format!(
                "{}, {unit} {}: the key {} is already used on {unit} {}{elsewhere}",
                origin(second),
                second.line,
                Quoted(&String::from_utf8_lossy(key(second))),
                first.line,
            )));
        }
        let digest = slots.iter().map(|slot| slot.digest).sum();
        Ok(Self { buffers, slots, digest, raw_bytes })
    }

    /// A collection of keys and JSON objects that the caller vouches for.
    pub fn from_records<K: AsRef<str>, V: AsRef<[u8]>>(
        records: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, CollectError> {
        let mut batch = Batch::new(&"records".into(), Limits::default(), 0);
        for ((key, value), number) in records.into_iter().zip(1..) {
            batch.push(key.as_ref(), value.as_ref(), number).map_err(CollectError::Input)?;
        }
        Self::from_batches(vec![batch], Vec::new(), "record")
    }

    /// The records of a version that was published or held, so that it can be published anew.
    pub(crate) fn from_table(table: &PageTable) -> Result<Self, CollectError> {
        let (origin, pages) = ("records".into(), table.pages().collect::<Vec<_>>());
        let batches = pages.par_chunks(PAGES_PER_BATCH).map(|pages| {
            let bytes =
                pages.iter().map(|(_, page)| page.raw_bytes() as usize + 2 * page.entries().len());
            let mut batch = Batch::new(&origin, Limits::default(), bytes.sum());
            let mut entries = pages.iter().flat_map(|(_, page)| page.entries());
            entries.try_for_each(|entry| batch.append(entry.key, &entry.value(), 0)).map(|()| batch)
        });
        Self::from_batches(
            batches.collect::<Result<_, _>>().map_err(CollectError::Input)?,
            Vec::new(),
            "record",
        )
    }

    /// How many records there are.
    pub fn records(&self) -> u64 {
        self.slots.len() as u64
    }

    /// The digest of all records.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub(crate) fn raw_bytes(&self) -> u64 {
        self.raw_bytes
    }

    /// The slots of each of `2^bits` pages, empty ones too.
    pub(crate) fn pages(&self, bits: u8) -> Vec<&[Slot]> {
        let mut pages = vec![&self.slots[..0]; 1 << bits];
        for slots in self.slots.chunk_by(|a, b| a.hash.page(bits) == b.hash.page(bits)) {
            pages[slots[0].hash.page(bits)] = slots;
        }
        pages
    }

    /// The values in hash order, which is as good as a random one.
    pub(crate) fn values(&self) -> impl Iterator<Item = &[u8]> {
        self.slots.iter().map(|slot| self.record(slot).value)
    }

    pub(crate) fn all(&self) -> impl IndexedParallelIterator<Item = Record<'_>> {
        self.slots.par_iter().with_min_len(1024).map(|slot| self.record(slot))
    }

    pub(crate) fn nth(&self, index: usize) -> Record<'_> {
        self.record(&self.slots[index])
    }

    pub(crate) fn record(&self, slot: &Slot) -> Record<'_> {
        let (key, value) = split(&self.buffers, slot);
        Record { hash: slot.hash, digest: slot.digest, key, value }
    }
}

impl Slot {
    /// Orders records as the input did.
    fn place(&self) -> (u32, u32) {
        (self.buffer, self.start)
    }
}

/// The key and the value of a slot.
fn split<'a>(buffers: &'a [Vec<u8>], slot: &Slot) -> (&'a [u8], &'a [u8]) {
    let bytes = &buffers[slot.buffer as usize][slot.start as usize..slot.end as usize];
    bytes[2..].split_at(u16::from_le_bytes([bytes[0], bytes[1]]).into())
}
