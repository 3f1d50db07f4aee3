//! Finds where rows end, and refuses broken quoting.
//!
//! The `csv` crate accepts any quoting, so one stray quote would silently swallow the rows after it.

use crate::formats::blocks::Cutter;

pub(super) struct Quoting {
    pub(super) delimiter: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    CellStart,
    LeadingSpace,
    Bare,
    Quoted,
    /// After a quote in a quoted cell: its end, or the first half of a doubled quote.
    Quote,
    TrailingSpace,
}

impl Cutter for Quoting {
    const HINT: &str = ", or a quote in it is never closed";

    fn cut(&self, bytes: &[u8], is_last: bool) -> Result<usize, (usize, &'static str)> {
        use State::*;
        let (mut state, mut opened, mut end) = (CellStart, 0, 0);
        for (at, &byte) in bytes.iter().enumerate() {
            state = match (state, byte) {
                (Quoted, b'"') => Quote,
                (Quoted, _) | (Quote, b'"') => Quoted,
                (_, b'\r' | b'\n') => {
                    end = at + 1;
                    CellStart
                }
                _ if byte == self.delimiter => CellStart,
                (CellStart, b'"') => {
                    opened = at;
                    Quoted
                }
                (CellStart | LeadingSpace, b' ') => LeadingSpace,
                (LeadingSpace, b'"') => {
                    return Err((at, "remove the space before the opening quote"));
                }
                (Quote | TrailingSpace, b' ') => TrailingSpace,
                (Quote | TrailingSpace, _) => {
                    return Err((
                        opened,
                        "a quoted cell is not closed, or a quote in it is not doubled",
                    ));
                }
                _ => Bare,
            };
        }
        if is_last && state == Quoted { Err((opened, "a quote is never closed")) } else { Ok(end) }
    }
}
