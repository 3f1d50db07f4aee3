//! Chooses the FSST symbols of a snapshot.
//!
//! `fsst` has a trainer, but it ranks symbols only by the bytes that they cover, and so fills the
//! table with long, rare symbols. Every code takes one byte, so what matters in the end is how
//! often a symbol is used. This trainer ranks by that in its last rounds. That makes values with
//! many digits up to 25% smaller, and text about 5% smaller.

use std::cmp::Reverse;

use foldhash::HashMap;
use fsst::{Compressor, CompressorBuilder, ESCAPE_CODE, Symbol};

use super::symbols::{MAX_SYMBOL_BYTES, MAX_SYMBOLS};

/// The sample is drawn from at most this many values.
const MAX_SAMPLED_VALUES: usize = 4096;
/// How many pieces are drawn. A dataset that has fewer is left to the trainer of `fsst`.
const SAMPLE_PIECES: usize = 4096;
/// The most bytes of those pieces that are used for training.
const MAX_SAMPLE_BYTES: usize = 64 << 10;
/// A large value is cut into pieces of this size, so that all its parts are equally likely to be
/// sampled.
const PIECE_BYTES: usize = 512;
/// The most rounds for each way of ranking. A round can join two symbols into one, and more rounds
/// hardly improve the table.
const MAX_ROUNDS: usize = 7;
/// How many uses one use of a one-byte symbol counts as. A byte without a symbol takes two codes
/// wherever it occurs, also in values that are added later.
const SINGLE_BYTE_WEIGHT: usize = 8;

/// Returns a compressor whose symbols suit `values`.
pub(super) fn train<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Compressor {
    let pieces = sample_pieces(values);
    // Our trainer takes several times as long as that of `fsst`. That adds up over many small
    // datasets, and saves them little.
    if pieces.len() < SAMPLE_PIECES { Compressor::train(&pieces) } else { train_by_uses(pieces) }
}

fn train_by_uses(pieces: Vec<&[u8]>) -> Compressor {
    let mut sample = Vec::new();
    let mut sample_bytes = 0;
    for piece in pieces {
        sample_bytes += piece.len();
        if sample_bytes > MAX_SAMPLE_BYTES {
            break;
        }
        sample.push(piece);
    }
    // A symbol competes for one slot with any longer symbol that starts in the same way, and the
    // shorter one has more uses. So the first rounds rank by bytes covered, which lets symbols
    // grow. The later rounds rank by uses, which removes the rare ones.
    let by_bytes_covered: fn(Symbol) -> usize = Symbol::len;
    let by_uses: fn(Symbol) -> usize = |_| 1;
    let mut compressor = CompressorBuilder::new().build();
    for score_per_use in [by_bytes_covered, by_uses] {
        for _ in 0..MAX_ROUNDS {
            let uses = count_uses(&compressor, &sample);
            let next = choose_symbols(uses, score_per_use);
            if next.symbol_table() == compressor.symbol_table() {
                break;
            }
            compressor = next;
        }
    }
    compressor
}

/// Returns random pieces of the first values. The same values always give the same result.
fn sample_pieces<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
    let first_values = values.into_iter().take(MAX_SAMPLED_VALUES);
    let all_pieces = first_values.flat_map(|value| value.chunks(PIECE_BYTES));
    let mut rng = fastrand::Rng::with_seed(0);
    let mut pieces = rng.choose_multiple(all_pieces, SAMPLE_PIECES);
    rng.shuffle(&mut pieces);
    pieces
}

/// Counts how often each symbol is used in `sample`.
///
/// Two adjacent symbols that would fit into one also count as a use of that joined symbol.
fn count_uses(compressor: &Compressor, sample: &[&[u8]]) -> HashMap<Symbol, usize> {
    let mut uses = HashMap::<Symbol, usize>::default();
    for piece in sample {
        let mut codes = compressor.compress(piece).into_iter();
        let mut previous: Option<Symbol> = None;
        while let Some(code) = codes.next() {
            let symbol = match code {
                ESCAPE_CODE => Symbol::from_u8(codes.next().unwrap_or_default()),
                _ => compressor.symbol_table()[usize::from(code)],
            };
            let weight = if symbol.len() == 1 { SINGLE_BYTE_WEIGHT } else { 1 };
            *uses.entry(symbol).or_default() += weight;
            if let Some(previous) = previous
                && previous.len() + symbol.len() <= MAX_SYMBOL_BYTES
            {
                *uses.entry(previous.concat(symbol)).or_default() += 1;
            }
            previous = Some(symbol);
        }
    }
    uses
}

/// Builds a compressor from the symbols with the highest scores.
fn choose_symbols(uses: HashMap<Symbol, usize>, score_per_use: fn(Symbol) -> usize) -> Compressor {
    let mut ranked: Vec<_> = uses.into_iter().filter(|(_, count)| *count > 1).collect();
    ranked.sort_unstable_by_key(|&(symbol, count)| {
        let score = count * score_per_use(symbol);
        Reverse((score, symbol.to_u64()))
    });
    let mut builder = CompressorBuilder::new();
    let mut chosen = 0;
    for (symbol, _) in ranked {
        if chosen == MAX_SYMBOLS {
            break;
        }
        // The builder refuses a symbol if its first three bytes have the same hash as those of a
        // symbol that was chosen earlier.
        let is_accepted = builder.insert(symbol, symbol.len());
        if is_accepted {
            chosen += 1;
        }
    }
    builder.build()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Generates `count` values, and returns their encoded size as a percentage of the size that
    /// the trainer of `fsst` achieves.
    fn size_percent(count: usize, mut generate: impl FnMut(&mut Rng) -> String) -> usize {
        let mut rng = Rng::with_seed(1);
        let values: Vec<_> = (0..count).map(|_| generate(&mut rng)).collect();
        let values: Vec<_> = values.iter().map(String::as_bytes).collect();
        let size = |compressor: Compressor| -> usize {
            values.iter().map(|value| compressor.compress(value).len()).sum()
        };
        let our_size = size(train_by_uses(sample_pieces(values.clone())));
        let fsst_size = size(Compressor::train(&values));
        100 * our_size / fsst_size
    }

    #[test]
    fn records_with_many_digits_shrink() {
        let percent = size_percent(5000, |rng| {
            let code = rng.u64(..1 << 40);
            let price = rng.u32(..99_999);
            let stock = rng.u32(..2000);
            let month = rng.u8(1..13);
            let day = rng.u8(1..29);
            let hour = rng.u8(..24);
            let minute = rng.u8(..60);
            let time = format!("2026-{month:02}-{day:02}T{hour:02}:{minute:02}:00Z");
            format!(
                r#"{{"barcode":"{code}","price":{price},"stock":{stock},"updated_at":"{time}"}}"#
            )
        });
        assert!(percent < 95, "{percent}");
    }

    #[test]
    fn repeated_characters_get_long_symbols() {
        for unit in ["a", " ", "0,"] {
            let percent =
                size_percent(500, |rng| format!("[{}]", unit.repeat(rng.usize(200..220))));
            assert!(percent < 105, "{unit:?}: {percent}");
        }
    }

    #[test]
    fn the_end_of_a_large_value_is_sampled_too() {
        let percent = size_percent(3, |rng| {
            let digits: String = (0..100_000).map(|_| rng.digit(10)).collect();
            let words = (0..40_000).map(|_| ["green ", "tea ", "with ", "rice "][rng.usize(..4)]);
            digits + &words.collect::<String>()
        });
        assert!(percent < 105, "{percent}");
    }
}
