//! Finds where CSV rows end, and rejects broken quoting.
//!
//! The `csv` crate accepts any quoting. Without this check, one stray quote would silently turn
//! the rows after it into one cell.

use memchr::memchr2;

use super::dialect::Dialect;
use crate::formats::blocks::{Framer, FramingError, LineFramer};

const SPACE_BEFORE_QUOTE: &str = "remove the space before the opening quote, \
    or set `quote = false` if quotes are ordinary text";
const TEXT_AFTER_QUOTE: &str = "a quoted cell is not closed and would swallow what follows, or a \
    quote in it is not doubled: correct it, or set `quote = false` if quotes are ordinary text";
const UNCLOSED_QUOTE: &str = "a quote is never closed, and would swallow the rows after it: \
    close it, or set `quote = false` if quotes are ordinary text";

/// Finds the line ends that are outside quoted cells.
#[derive(Clone, Copy)]
pub(super) struct CsvFramer<'a> {
    pub(super) dialect: Dialect,
    /// What a comment line starts with. Quotes in such a line mean nothing.
    pub(super) comment: Option<&'a str>,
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
    Comment,
}

impl Framer for CsvFramer<'_> {
    const TOO_LARGE_HINT: &'static str = ", or a quote in it is never closed";

    fn last_record_end(&self, bytes: &[u8], is_last: bool) -> Result<usize, FramingError> {
        if !self.dialect.has_quoting() {
            return LineFramer.last_record_end(bytes, is_last);
        }
        self.scan(bytes, is_last, |_| {})
    }
}

impl CsvFramer<'_> {
    /// Turns the comments in a block of whole rows into blank lines, which keeps the line numbers.
    pub(super) fn blank_out_comments(&self, block: &mut [u8]) {
        if self.comment.is_none() {
            return;
        }
        let mut starts = Vec::new();
        // The same scan has already accepted this block, so it cannot fail.
        let _ = self.scan(block, true, |start| starts.push(start));
        for start in starts {
            let length = memchr2(b'\r', b'\n', &block[start..]).unwrap_or(block.len() - start);
            block[start..start + length].fill(b' ');
        }
    }

    /// Returns the end of the last whole row, and tells `on_comment` where each comment starts.
    fn scan(
        &self,
        bytes: &[u8],
        is_last: bool,
        mut on_comment: impl FnMut(usize),
    ) -> Result<usize, FramingError> {
        use CellState::*;
        let mut start_row = |start: usize| match self.comment {
            Some(mark) if bytes[start..].starts_with(mark.as_bytes()) => {
                on_comment(start);
                Comment
            }
            _ => CellStart,
        };
        let has_quoting = self.dialect.has_quoting();
        let mut state = start_row(0);
        let mut opening_quote = 0;
        let mut last_row_end = 0;
        for (offset, &byte) in bytes.iter().enumerate() {
            state = match (state, byte) {
                (Quoted, b'"') => AfterQuote,
                (Quoted, _) | (AfterQuote, b'"') => Quoted,
                (_, b'\r' | b'\n') => {
                    last_row_end = offset + 1;
                    start_row(last_row_end)
                }
                (Comment, _) => Comment,
                _ if byte == self.dialect.delimiter => CellStart,
                (CellStart, b'"') if has_quoting => {
                    opening_quote = offset;
                    Quoted
                }
                (CellStart | LeadingSpace, b' ') => LeadingSpace,
                (LeadingSpace, b'"') if has_quoting => {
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
