//! Compresses values with FSST, so that each value can be decoded on its own.
//!
//! FSST replaces frequent strings of up to 8 bytes, called symbols, with one-byte codes. Any other
//! byte is written as an escape code and then the byte itself.

use std::{fmt, sync::Arc};

use fsst::{Compressor, CompressorBuilder, Decompressor, ESCAPE_CODE, Symbol};
use xxhash_rust::xxh3::xxh3_128;

use super::training;
use crate::{Digest, Error, KeyHash, Result};

pub(super) const MAX_SYMBOLS: usize = 255;
pub(super) const MAX_SYMBOL_BYTES: usize = 8;
/// A longer encoded value is hashed in pieces of this size, so that the buffer stays small.
const MAX_PIECE_BYTES: usize = 32 << 10;

/// An FSST symbol table, which has the symbol for each one-byte code.
#[derive(PartialEq, Eq)]
pub struct SymbolTable {
    symbols: [Symbol; MAX_SYMBOLS],
    lengths: [u8; MAX_SYMBOLS],
    count: usize,
    /// A hash of the used symbols.
    hash: u128,
}

impl SymbolTable {
    /// Chooses the symbols for values like these. Only the first values are sampled, so their order
    /// must not depend on their content.
    pub fn train<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let parts = training::train(values).into_parts();
        Self::from_symbols(&parts.symbols[..parts.n_symbols.into()])
    }

    /// Creates a table of the `used` symbols. The remaining codes decode to nothing.
    fn from_symbols(used: &[Symbol]) -> Self {
        let mut symbols = [Symbol::ZERO; MAX_SYMBOLS];
        let mut lengths = [0; MAX_SYMBOLS];
        for (code, &symbol) in used.iter().enumerate() {
            symbols[code] = symbol;
            lengths[code] = symbol.len() as u8;
        }
        let bytes: Vec<_> = used.iter().flat_map(|symbol| symbol.to_u64().to_le_bytes()).collect();
        Self { symbols, lengths, count: used.len(), hash: xxh3_128(&bytes) }
    }

    /// Parses a stored table. It refuses any table that would later make `fsst` panic.
    pub(crate) fn from_hex(texts: &[String]) -> Result<Self> {
        let invalid = || Error::corrupt("a symbol table is invalid");
        let mut builder = CompressorBuilder::new();
        let mut used = Vec::new();
        for text in texts {
            let mut bytes = [0; MAX_SYMBOL_BYTES];
            let prefix = bytes.get_mut(..text.len() / 2).ok_or_else(invalid)?;
            hex::decode_to_slice(text, prefix).map_err(|_| invalid())?;
            let symbol = Symbol::from_slice(&bytes);
            let length = symbol.len();
            if used.len() == MAX_SYMBOLS || length * 2 != text.len() {
                return Err(invalid());
            }
            let is_accepted = builder.insert(symbol, length);
            if !is_accepted {
                return Err(invalid());
            }
            used.push(symbol);
        }
        // FSST orders symbols by length: 2 to 8, then 1.
        let rank = |symbol: &Symbol| match symbol.len() {
            1 => MAX_SYMBOL_BYTES + 1,
            length => length,
        };
        if !used.is_sorted_by_key(rank) {
            return Err(invalid());
        }
        Ok(Self::from_symbols(&used))
    }

    /// Returns the stored form, which is one hex string for each symbol.
    pub(crate) fn to_hex(&self) -> Vec<String> {
        let text = |symbol: &Symbol| hex::encode(&symbol.to_u64().to_le_bytes()[..symbol.len()]);
        self.symbols[..self.count].iter().map(text).collect()
    }

    /// Returns false if `encoded` ends in the middle of an escape. [`Self::decode`] must not be
    /// called on such a value.
    pub(super) fn is_complete(encoded: &[u8]) -> bool {
        let trailing_escapes =
            encoded.iter().rev().take_while(|&&code| code == ESCAPE_CODE).count();
        trailing_escapes % 2 == 0
    }

    /// Returns the digest of the record with this key and encoded value, and the value's decoded
    /// size. `buffer` is scratch space that calls can share.
    #[inline]
    pub(super) fn digest_and_size(
        &self,
        key: KeyHash,
        mut encoded: &[u8],
        buffer: &mut Vec<u8>,
    ) -> (Digest, usize) {
        if encoded.len() <= MAX_PIECE_BYTES {
            let value = self.decode_into(encoded, buffer);
            return (key.digest(value), value.len());
        }
        let mut hasher = key.digest_hasher();
        let mut size = 0;
        while !encoded.is_empty() {
            let mut end = encoded.len().min(MAX_PIECE_BYTES);
            // An escape code must stay together with the byte after it.
            if !Self::is_complete(&encoded[..end]) {
                end += 1;
            }
            let piece = self.decode_into(&encoded[..end], buffer);
            hasher.update(piece);
            size += piece.len();
            encoded = &encoded[end..];
        }
        (hasher.digest128().into(), size)
    }

    /// Decodes a value into `buffer`, which saves one allocation for each record.
    ///
    /// It is written by hand, because `fsst` has no safe function that reuses a buffer.
    #[inline]
    fn decode_into<'a>(&self, encoded: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        let max_decoded_bytes = MAX_SYMBOL_BYTES * encoded.len();
        if buffer.len() < max_decoded_bytes {
            buffer.resize(max_decoded_bytes, 0);
        }
        let output = &mut buffer[..];
        let mut codes = encoded.iter();
        let mut end = 0;
        while let Some(&code) = codes.next() {
            if code == ESCAPE_CODE {
                output[end] = codes.next().copied().unwrap_or_default();
                end += 1;
            } else {
                // A copy of a fixed size is faster. The next symbol overwrites the padding.
                let padded_symbol = self.symbols[usize::from(code)].to_u64().to_le_bytes();
                output[end..end + MAX_SYMBOL_BYTES].copy_from_slice(&padded_symbol);
                end += usize::from(self.lengths[usize::from(code)]);
            }
        }
        &output[..end]
    }

    /// Hashes an encoded value together with the symbols, which give its codes their meaning.
    #[inline]
    pub(super) fn hash_encoded(&self, encoded: &[u8]) -> u128 {
        xxh3_128(encoded).wrapping_sub(self.hash)
    }

    #[inline]
    pub(super) fn decode(&self, encoded: &[u8]) -> Vec<u8> {
        Decompressor::new(&self.symbols, &self.lengths).decompress(encoded)
    }
}

impl fmt::Debug for SymbolTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymbolTable").field("count", &self.count).finish_non_exhaustive()
    }
}

/// Encodes values with a symbol table.
///
/// Its lookup tables take 160 KB, so create one for a whole job and not for each page.
pub struct ValueEncoder {
    symbols: Arc<SymbolTable>,
    compressor: Compressor,
}

impl ValueEncoder {
    /// Creates an encoder that uses `symbols`.
    pub fn new(symbols: Arc<SymbolTable>) -> Self {
        let used = ..symbols.count;
        let compressor = Compressor::rebuild_from(&symbols.symbols[used], &symbols.lengths[used]);
        Self { symbols, compressor }
    }

    /// Returns the symbol table.
    pub fn symbols(&self) -> &Arc<SymbolTable> {
        &self.symbols
    }

    pub(super) fn encode(&self, value: &[u8]) -> Vec<u8> {
        self.compressor.compress(value)
    }

    /// Encodes several values in one call, which is faster than one call for each.
    ///
    /// Returns the encoded values in one buffer, and the offset at which each of them ends.
    pub(super) fn encode_all(&self, values: &[&[u8]]) -> (Vec<u8>, Vec<u64>) {
        let mut encoded = Vec::new();
        let mut ends = Vec::new();
        self.compressor.compress_bulk_into::<{ Compressor::DEFAULT_BULK_LANES }>(
            values,
            &mut encoded,
            &mut ends,
        );
        (encoded, ends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_codes_have_the_same_hash_only_with_the_same_symbols() {
        let hash =
            |symbol: &str| SymbolTable::from_hex(&[symbol.into()]).unwrap().hash_encoded(&[0]);
        assert_eq!(hash("6162"), hash("6162"));
        assert_ne!(hash("6162"), hash("6163"));
    }

    #[test]
    fn a_large_value_is_hashed_with_a_small_buffer_wherever_its_escapes_are() {
        let symbols = Arc::new(SymbolTable::train([&b"aaaaaaaa bbbb"[..]; 50]));
        let encoder = ValueEncoder::new(symbols.clone());
        let key = KeyHash::of(b"key");
        for prefix in [&b""[..], b"a", b"aaaaaaaa", b"aaaaaaaa bbbb"] {
            for filler in [b'a', b'z', ESCAPE_CODE] {
                let value = [prefix, &vec![filler; 1 << 20]].concat();
                let mut buffer = Vec::new();
                let result = symbols.digest_and_size(key, &encoder.encode(&value), &mut buffer);
                assert_eq!(result, (key.digest(&value), value.len()));
                assert!(buffer.len() < value.len() / 2);
            }
        }
    }
}
