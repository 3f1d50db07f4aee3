//! Chooses the symbols of a snapshot.
//!
//! `fsst` has a trainer, but it ranks symbols only by the bytes that they cover, and so fills the
//! table with long rare ones. Every code is one byte, so what counts in the end is how often a
//! symbol is used. Ending on that makes values with many digits up to a quarter smaller, and text a twentieth.

use std::cmp::Reverse;

use foldhash::HashMap;
use fsst::{Compressor, CompressorBuilder, ESCAPE_CODE, Symbol};

use super::symbols::MAX_SYMBOLS;

/// How many values the sample is drawn from, and how many pieces make a dataset worth the effort.
const VALUES: usize = 4096;
/// How many of their bytes it has.
const SAMPLE: usize = 64 << 10;
/// A large value is cut into pieces of this size, so that each part of it has the same chance.
const PIECE: usize = 512;
/// Rounds of each kind. Each can join two symbols into one, and more hardly improve the table.
const ROUNDS: usize = 7;
/// A byte that has no symbol takes two codes wherever it occurs, also in values yet to come.
const BYTE_WEIGHT: usize = 8;

pub(super) fn train<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Compressor {
    let pieces = pieces(values);
    // Ours takes several times as long, which adds up over many small datasets and saves them little.
    if pieces.len() < VALUES { Compressor::train(&pieces) } else { train_by_uses(pieces) }
}

fn train_by_uses(mut sample: Vec<&[u8]>) -> Compressor {
    let (mut compressor, mut size) = (CompressorBuilder::new().build(), 0);
    sample.retain(|piece| {
        size += piece.len();
        size <= SAMPLE
    });
    // A symbol and a longer one with the same start compete for one place, and the shorter has more
    // uses. So symbols first grow, by the bytes that they cover, and are then thinned out by uses.
    for worth in [Symbol::len, |_| 1] {
        for _ in 0..ROUNDS {
            let next = worthiest(count_uses(&compressor, &sample), worth);
            if next.symbol_table() == compressor.symbol_table() {
                break;
            }
            compressor = next;
        }
    }
    compressor
}

/// Pieces of the first values, in a random order that is the same every time.
fn pieces<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
    let pieces = values.into_iter().take(VALUES).flat_map(|value| value.chunks(PIECE));
    let mut rng = fastrand::Rng::with_seed(0);
    let mut pieces = rng.choose_multiple(pieces, VALUES);
    rng.shuffle(&mut pieces);
    pieces
}

/// How often each symbol is used, and how often two that would fit into one follow each other.
fn count_uses(compressor: &Compressor, sample: &[&[u8]]) -> HashMap<Symbol, usize> {
    let mut uses = HashMap::<Symbol, usize>::default();
    for piece in sample {
        let (mut codes, mut before) = (compressor.compress(piece).into_iter(), None::<Symbol>);
        while let Some(code) = codes.next() {
            let symbol = match code {
                ESCAPE_CODE => Symbol::from_u8(codes.next().unwrap_or_default()),
                _ => compressor.symbol_table()[usize::from(code)],
            };
            *uses.entry(symbol).or_default() += if symbol.len() == 1 { BYTE_WEIGHT } else { 1 };
            if let Some(before) = before.replace(symbol)
                && before.len() + symbol.len() <= size_of::<Symbol>()
            {
                *uses.entry(before.concat(symbol)).or_default() += 1;
            }
        }
    }
    uses
}

/// The table of the symbols that are worth most, if each use of one is `worth` that much.
fn worthiest(uses: HashMap<Symbol, usize>, worth: fn(Symbol) -> usize) -> Compressor {
    let mut ranked: Vec<_> = uses.into_iter().filter(|(_, uses)| *uses > 1).collect();
    ranked.sort_unstable_by_key(|&(symbol, uses)| Reverse((uses * worth(symbol), symbol.to_u64())));
    let (mut builder, mut count) = (CompressorBuilder::new(), 0);
    for (symbol, _) in ranked {
        // It refuses a symbol whose first three bytes hash like those of one that it has.
        if count < MAX_SYMBOLS && builder.insert(symbol, symbol.len()) {
            count += 1;
        }
    }
    builder.build()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// The coded size of `count` values, in percent of that with the trainer of `fsst`.
    fn percent(count: usize, mut value: impl FnMut(&mut Rng) -> String) -> usize {
        let mut rng = Rng::with_seed(1);
        let values: Vec<_> = (0..count).map(|_| value(&mut rng)).collect();
        let values: Vec<_> = values.iter().map(String::as_bytes).collect();
        let size = |compressor: Compressor| -> usize {
            values.iter().map(|value| compressor.compress(value).len()).sum()
        };
        100 * size(train_by_uses(pieces(values.clone()))) / size(Compressor::train(&values))
    }

    #[test]
    fn records_with_many_digits_shrink() {
        let percent = percent(5000, |rng| {
            let (code, price, stock) = (rng.u64(..1 << 40), rng.u32(..99_999), rng.u32(..2000));
            let (month, day, hour) = (rng.u8(1..13), rng.u8(1..29), rng.u8(..24));
            let time = format!("2026-{month:02}-{day:02}T{hour:02}:{:02}:00Z", rng.u8(..60));
            format!(
                r#"{{"barcode":"{code}","price":{price},"stock":{stock},"updated_at":"{time}"}}"#
            )
        });
        assert!(percent < 95, "{percent}");
    }

    #[test]
    fn runs_get_long_symbols() {
        for unit in ["a", " ", "0,"] {
            let percent = percent(500, |rng| format!("[{}]", unit.repeat(rng.usize(200..220))));
            assert!(percent < 105, "{unit:?}: {percent}");
        }
    }

    #[test]
    fn the_end_of_a_large_value_counts_too() {
        let percent = percent(3, |rng| {
            let digits: String = (0..100_000).map(|_| rng.digit(10)).collect();
            let words = (0..40_000).map(|_| ["green ", "tea ", "with ", "rice "][rng.usize(..4)]);
            digits + &words.collect::<String>()
        });
        assert!(percent < 105, "{percent}");
    }
}
