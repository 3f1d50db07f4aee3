//! Chooses the symbols of a snapshot.
//!
//! `fsst` has a trainer, but it ranks symbols by the bytes that they cover, and so fills the table
//! with long rare ones. Every code is one byte, so what counts is how often a symbol is used.
//! Ranking by that makes values with many digits a fifth smaller, and text a few percent.

use std::cmp::Reverse;

use foldhash::HashMap;
use fsst::{Compressor, CompressorBuilder, ESCAPE_CODE, Symbol};

use super::symbols::MAX_SYMBOLS;

/// How many bytes of the values are looked at. More gains under 3%.
const SAMPLE: usize = 64 << 10;
/// The most that is taken from one value, so that a few large ones do not decide alone.
const PIECE: usize = 1 << 10;
/// Each round can join two symbols into one. The table hardly improves after this many.
const ROUNDS: usize = 12;
/// A byte that has no symbol takes two codes wherever it occurs, also in values yet to come.
const BYTE_WEIGHT: u32 = 8;

/// A compressor for values like these. The first ones count, so they should be in no special order.
pub(super) fn train<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Compressor {
    let (sample, mut compressor) = (sample(values), CompressorBuilder::new().build());
    for _ in 0..ROUNDS {
        let next = most_used(count_uses(&compressor, &sample));
        if next.symbol_table() == compressor.symbol_table() {
            break;
        }
        compressor = next;
    }
    compressor
}

fn sample<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
    let piece = |(number, value): (usize, &'a [u8])| {
        value.chunks(PIECE).nth(number % value.len().div_ceil(PIECE).max(1))
    };
    let mut size = 0;
    let has_room = |piece: &&[u8]| {
        size += piece.len();
        size <= SAMPLE
    };
    values.into_iter().enumerate().filter_map(piece).take_while(has_room).collect()
}

/// How often each symbol is used, and how often two that would fit into one follow each other.
fn count_uses(compressor: &Compressor, sample: &[&[u8]]) -> HashMap<Symbol, u32> {
    let mut uses = HashMap::<Symbol, u32>::default();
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

fn most_used(uses: HashMap<Symbol, u32>) -> Compressor {
    let mut ranked: Vec<_> = uses.into_iter().filter(|(_, uses)| *uses > 1).collect();
    ranked.sort_unstable_by_key(|(symbol, uses)| Reverse((*uses, symbol.to_u64())));
    let mut builder = CompressorBuilder::new();
    // It refuses a symbol whose first three bytes hash like those of one that it has.
    let taken = ranked.into_iter().filter(|(symbol, _)| builder.insert(*symbol, symbol.len()));
    taken.take(MAX_SYMBOLS).for_each(drop);
    builder.build()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(number: u64) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(number);
        let (barcode, price, stock) = (rng.u64(..1 << 40), rng.u32(..99_999), rng.u32(..2000));
        let state = ["open", "paid", "shipped"][rng.usize(..3)];
        format!(r#"{{"barcode":"{barcode}","price":{price},"stock":{stock},"state":"{state}"}}"#)
            .into()
    }

    #[test]
    fn it_codes_unseen_values_in_less_than_the_trainer_of_fsst() {
        let values: Vec<_> = (0..2000).map(order).collect();
        let seen: Vec<_> = values.iter().map(Vec::as_slice).collect();
        let size = |compressor: Compressor| -> usize {
            (2000..3000).map(|number| compressor.compress(&order(number)).len()).sum()
        };
        let (theirs, ours) = (size(Compressor::train(&seen)), size(train(seen)));
        assert!(ours < theirs * 95 / 100, "{ours} against {theirs}");
    }

    #[test]
    fn large_values_are_sampled_all_along() {
        let value: Vec<_> = (0..100).flat_map(|byte| [byte; PIECE]).collect();
        let starts = sample(std::iter::repeat(&value[..])).into_iter().map(|piece| piece[0]);
        assert!(starts.eq(0..(SAMPLE / PIECE) as u8));
    }
}
