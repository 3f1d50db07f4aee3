use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::Digest;

/// The hash of a key. Records are ordered by it, then by key, and its top bits choose the page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyHash(u64);

impl KeyHash {
    /// Hashes a key.
    #[inline]
    pub fn of(key: &[u8]) -> Self {
        Self(xxh3_64(key))
    }

    /// The key's page among `2^bits` pages.
    #[inline]
    pub fn page(self, bits: u8) -> usize {
        self.0.checked_shr(64 - u32::from(bits)).unwrap_or(0) as usize
    }

    /// How far along in that page the key probably is, in 65,536ths.
    #[inline]
    pub(crate) fn place(self, bits: u8) -> u16 {
        (self.0 << bits >> 48) as u16
    }

    /// The digest of the record that has this key and `value`.
    #[inline]
    pub fn digest(self, value: &[u8]) -> Digest {
        xxh3_128_with_seed(value, self.0).into()
    }

    /// A byte that tells most keys of one page apart.
    #[inline]
    pub(crate) fn tag(self) -> u8 {
        self.0 as u8
    }
}

/// A UTF-8 key and a JSON object, carried as bytes, with their hashes.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The hash of `key`.
    pub hash: KeyHash,
    /// The hash of the whole record.
    pub digest: Digest,
    /// At most [`Record::MAX_KEY`] bytes.
    pub key: &'a [u8],
    /// The JSON object.
    pub value: &'a [u8],
}

impl<'a> Record<'a> {
    /// The longest key that the format can hold, in bytes.
    pub const MAX_KEY: usize = u16::MAX as usize;

    /// Hashes a key and its value.
    #[inline]
    pub fn new(key: &'a [u8], value: &'a [u8]) -> Self {
        let hash = KeyHash::of(key);
        Self { hash, digest: hash.digest(value), key, value }
    }
}

/// An upsert or a delete of one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    /// The hash of `key`.
    pub hash: KeyHash,
    /// The key that changes.
    pub key: &'a [u8],
    /// The new value, or `None` to delete.
    pub value: Option<&'a [u8]>,
}

impl<'a> Change<'a> {
    /// Hashes the key of a change.
    pub fn new(key: &'a [u8], value: Option<&'a [u8]>) -> Self {
        Self { hash: KeyHash::of(key), key, value }
    }

    /// What changes are sorted by.
    pub fn order(&self) -> (KeyHash, &'a [u8]) {
        (self.hash, self.key)
    }
}
