//! Finds where CSV rows end, and rejects broken quoting.
//!
//! The `csv` crate accepts any quoting. Without this check, one stray quote would silently turn
//! the rows after it into one cell.

use super::dialect::Dialect;
use crate::formats::blocks::{Framer, FramingError, LineFramer};

const SPACE_BEFORE_QUOTE: &str = "remove the space before the opening quote, \
    or set `quote = false` if quotes are ordinary text";
const TEXT_AFTER_QUOTE: &str = "a quoted cell is not closed and would swallow what follows, or a \
    quote in it is not doubled: correct it, or set `quote = false` if quotes are ordinary text";
const UNCLOSED_QUOTE: &str = "a quote is never closed, and would swallow the rows after it: \
    close it, or set `quote = false` if quotes are ordinary text";

/// Finds the line ends that are outside quoted cells.
pub(super) struct CsvFramer {
    pub(super) dialect: Dialect,
}

/// Where in a cell the framer is.
#[derive(Clone, Copy, PartialEq)]
enum CellState {
    CellStart,
    /// In the spaces at the start of a cell.
    LeadingSpace,
    Unquoted,
    Quoted,
    /// After a quote in a quoted cell. It closes the cell, or is the first of a doubled quote.
    AfterQuote,
    /// In the spaces after a closing quote.
    TrailingSpace,
}

impl Framer for CsvFramer {
    const TOO_LARGE_HINT: &str = ", or a quote in it is never closed";

    fn last_record_end(&self, bytes: &[u8], is_last: bool) -> Result<usize, FramingError> {
        use CellState::*;
        if !self.dialect.has_quoting() {
            return LineFramer.last_record_end(bytes, is_last);
        }
        let mut state = CellStart;
        let mut opening_quote = 0;
        let mut last_row_end = 0;
        for (offset, &byte) in bytes.iter().enumerate() {
            state = match (state, byte) {
                (Quoted, b'"') => AfterQuote,
                (Quoted, _) | (AfterQuote, b'"') => Quoted,
                (_, b'\r' | b'\n') => {
                    last_row_end = offset + 1;
                    CellStart
                }
                _ if byte == self.dialect.delimiter => CellStart,
                (CellStart, b'"') => {
                    opening_quote = offset;
                    Quoted
                }
                (CellStart | LeadingSpace, b' ') => LeadingSpace,
                (LeadingSpace, b'"') => {
                    return Err(FramingError { offset, cause: SPACE_BEFORE_QUOTE });
                }
                (AfterQuote | TrailingSpace, b' ') => TrailingSpace,
                (AfterQuote | TrailingSpace, _) => {
                    return Err(FramingError { offset: opening_quote, cause: TEXT_AFTER_QUOTE });
                }
                _ => Unquoted,
            };
        }
        if is_last && state == Quoted {
            return Err(FramingError { offset: opening_quote, cause: UNCLOSED_QUOTE });
        }
        Ok(last_row_end)
    }
}
