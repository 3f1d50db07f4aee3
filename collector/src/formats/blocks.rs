//! Splits a stream of text into blocks of whole records, and counts its lines.

use std::io::Read;

use memchr::{memchr, memchr_iter, memrchr2};

use crate::{Limits, formats::error::ParseError, publish::collection::record_too_large};

/// How many bytes are read at a time. A block this size stays in the CPU cache while it is parsed.
pub(super) const BLOCK_SIZE: usize = 512 * 1024;

/// A part of an input that contains only whole records.
pub(super) struct Block {
    pub(super) bytes: Vec<u8>,
    pub(super) first_line: u32,
}

/// Finds where the records of a format end.
pub(super) trait Framer {
    /// What to append to the message about a record that exceeds the size limit.
    const TOO_LARGE_HINT: &str;

    /// Returns the offset just after the last whole record in `bytes`, or 0 if there is none.
    ///
    /// `is_last` says that the input ends with these bytes.
    fn last_record_end(&self, bytes: &[u8], is_last: bool) -> Result<usize, FramingError>;
}

/// Ends a record at every line end.
pub(super) struct LineFramer;

impl Framer for LineFramer {
    const TOO_LARGE_HINT: &str = "";

    fn last_record_end(&self, bytes: &[u8], _is_last: bool) -> Result<usize, FramingError> {
        Ok(memrchr2(b'\n', b'\r', bytes).map_or(0, |offset| offset + 1))
    }
}

/// A syntax error that makes it impossible to tell where a record ends.
pub(super) struct FramingError {
    pub(super) offset: usize,
    pub(super) cause: &'static str,
}

/// An iterator over the blocks of an input.
pub(super) struct BlockReader<R, F> {
    /// The input, or `None` after it has ended or failed.
    input: Option<R>,
    framer: F,
    limits: Limits,
    /// The start of the record that the last read ended in.
    partial_record: Vec<u8>,
    /// The line on which the next block starts.
    next_line: u32,
}

impl<R: Read, F: Framer> BlockReader<R, F> {
    pub(super) fn new(input: R, framer: F, limits: Limits, first_line: u32) -> Self {
        Self {
            input: Some(input),
            framer,
            limits,
            partial_record: Vec::new(),
            next_line: first_line,
        }
    }

    /// Reads the next block, and puts `input` back into `self` if more blocks may follow.
    fn read_block(&mut self, mut input: R) -> Result<Block, ParseError> {
        let mut bytes = std::mem::take(&mut self.partial_record);
        let first_line = self.next_line;
        loop {
            // The buffer doubles, so that searching for the end of a long record takes linear time.
            let wanted = BLOCK_SIZE.max(bytes.len());
            bytes.reserve_exact(wanted);
            let mut limited_input = input.by_ref().take(wanted as u64);
            let received = limited_input.read_to_end(&mut bytes).map_err(ParseError::Unreadable)?;
            let is_last = received < wanted;

            let end = self.framer.last_record_end(&bytes, is_last).map_err(|error| {
                ParseError::AtLine(line_at(&bytes, first_line, error.offset), error.cause.into())
            })?;
            if is_last {
                return Ok(Block { bytes, first_line });
            }
            // A block must not end between `\r` and `\n`, because the pair is one line end.
            let may_split_line_end = end == bytes.len() && bytes.ends_with(b"\r");
            if end > 0 && !may_split_line_end {
                self.partial_record = bytes.split_off(end);
                self.next_line = line_at(&bytes, first_line, end);
                self.input = Some(input);
                return Ok(Block { bytes, first_line });
            }
            if end == 0 && bytes.len() as u64 > self.limits.record.0 {
                let cause = record_too_large(self.limits) + F::TOO_LARGE_HINT;
                return Err(ParseError::AtLine(first_line, cause));
            }
        }
    }
}

impl<R: Read, F: Framer> Iterator for BlockReader<R, F> {
    type Item = Result<Block, ParseError>;

    fn next(&mut self) -> Option<Self::Item> {
        let input = self.input.take()?;
        Some(self.read_block(input))
    }
}

/// Converts increasing byte offsets to line numbers, without counting any byte twice.
pub(super) struct LineCounter<'a> {
    bytes: &'a [u8],
    /// The byte that ends a line: `\n`, or `\r` in text that has no `\n`.
    line_end: u8,
    /// How far lines have been counted.
    offset: usize,
    /// The line that `offset` is on.
    line: u32,
}

impl<'a> LineCounter<'a> {
    pub(super) fn new(bytes: &'a [u8], first_line: u32) -> Self {
        let line_end = if memchr(b'\n', bytes).is_some() { b'\n' } else { b'\r' };
        Self { bytes, line_end, offset: 0, line: first_line }
    }

    /// Returns the line that `offset` is on. It must not be less than in the previous call.
    pub(super) fn advance_to(&mut self, offset: usize) -> u32 {
        let line_ends = memchr_iter(self.line_end, &self.bytes[self.offset..offset]).count();
        self.offset = offset;
        self.line = self.line.saturating_add(line_ends as u32);
        self.line
    }
}

/// Returns the line that `offset` is on, in `bytes` that start on `first_line`.
pub(super) fn line_at(bytes: &[u8], first_line: u32, offset: usize) -> u32 {
    LineCounter::new(bytes, first_line).advance_to(offset)
}
