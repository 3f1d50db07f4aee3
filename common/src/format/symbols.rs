use std::{fmt, sync::Arc};

use fsst::{Compressor, CompressorBuilder, Decompressor, ESCAPE_CODE, Symbol};

use super::training;
use crate::{Error, Result};

pub(super) const MAX_SYMBOLS: usize = 255;

/// An FSST symbol table: what each one-byte code of a coded value stands for.
#[derive(PartialEq, Eq)]
pub struct Symbols {
    symbols: [Symbol; MAX_SYMBOLS],
    lengths: [u8; MAX_SYMBOLS],
    count: usize,
}

impl Symbols {
    /// Chooses the symbols for values like these, which must be in no special order.
    pub fn train<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let parts = training::train(values).into_parts();
        Self::padded(&parts.symbols[..parts.n_symbols.into()])
    }

    fn padded(used: &[Symbol]) -> Self {
        let symbols = std::array::from_fn(|code| used.get(code).copied().unwrap_or(Symbol::ZERO));
        let lengths = std::array::from_fn(|code| used.get(code).map_or(0, |s| s.len() as u8));
        Self { symbols, lengths, count: used.len() }
    }

    /// Reads a stored table, refusing whatever would make `fsst` panic later.
    pub(super) fn from_hex(texts: &[String]) -> Result<Self> {
        let invalid = || Error::corrupt("a symbol table is invalid");
        let mut builder = CompressorBuilder::new();
        let mut used = Vec::new();
        for text in texts {
            let mut bytes = [0; 8];
            let prefix = bytes.get_mut(..text.len() / 2).ok_or_else(invalid)?;
            hex::decode_to_slice(text, prefix).map_err(|_| invalid())?;
            let symbol = Symbol::from_slice(&bytes);
            let length = symbol.len();
            if used.len() == MAX_SYMBOLS || length * 2 != text.len() {
                return Err(invalid());
            }
            builder.insert(symbol, length).then(|| used.push(symbol)).ok_or_else(invalid)?;
        }
        // FSST orders symbols by length: 2 to 8, then 1.
        let rank = |symbol: &Symbol| if symbol.len() == 1 { 9 } else { symbol.len() };
        used.is_sorted_by_key(rank).then(|| Self::padded(&used)).ok_or_else(invalid)
    }

    pub(super) fn to_hex(&self) -> Vec<String> {
        let text = |symbol: &Symbol| hex::encode(&symbol.to_u64().to_le_bytes()[..symbol.len()]);
        self.symbols[..self.count].iter().map(text).collect()
    }

    /// Whether `coded` does not stop in the middle of an escape, which [`Self::decode`] needs.
    pub(super) fn is_whole(coded: &[u8]) -> bool {
        coded.iter().rev().take_while(|&&code| code == ESCAPE_CODE).count() % 2 == 0
    }

    /// Decodes into `buffer`, which saves an allocation per record. `fsst` has no safe way to do so.
    #[inline]
    pub(super) fn decode_in<'a>(&self, coded: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        if buffer.len() < 8 * coded.len() {
            buffer.resize(8 * coded.len(), 0);
        }
        let (out, mut codes, mut end) = (&mut buffer[..], coded.iter(), 0);
        while let Some(&code) = codes.next() {
            if code == ESCAPE_CODE {
                out[end] = codes.next().copied().unwrap_or_default();
                end += 1;
            } else {
                out[end..end + 8]
                    .copy_from_slice(&self.symbols[usize::from(code)].to_u64().to_le_bytes());
                end += usize::from(self.lengths[usize::from(code)]);
            }
        }
        &out[..end]
    }

    #[inline]
    pub(super) fn decode(&self, coded: &[u8]) -> Vec<u8> {
        Decompressor::new(&self.symbols, &self.lengths).decompress(coded)
    }
}

impl fmt::Debug for Symbols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symbols").field("count", &self.count).finish_non_exhaustive()
    }
}

/// Codes values with a symbol table. Its lookup tables take 160 KB, so make one per job.
pub struct Coder {
    symbols: Arc<Symbols>,
    compressor: Compressor,
}

impl Coder {
    /// Prepares to code with `symbols`.
    pub fn new(symbols: Arc<Symbols>) -> Self {
        let used = ..symbols.count;
        let compressor = Compressor::rebuild_from(&symbols.symbols[used], &symbols.lengths[used]);
        Self { symbols, compressor }
    }

    /// The table that it codes with.
    pub fn symbols(&self) -> &Arc<Symbols> {
        &self.symbols
    }

    pub(super) fn code(&self, value: &[u8]) -> Vec<u8> {
        self.compressor.compress(value)
    }

    /// Codes several values at once, which is faster. Gives the codes and where each value ends.
    pub(super) fn code_all(&self, values: &[&[u8]]) -> (Vec<u8>, Vec<u64>) {
        let (mut coded, mut ends) = (Vec::new(), Vec::new());
        self.compressor.compress_bulk_into::<{ Compressor::DEFAULT_BULK_LANES }>(
            values, &mut coded, &mut ends,
        );
        (coded, ends)
    }
}
