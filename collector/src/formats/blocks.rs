//! Cutting a stream of text into blocks of whole records, and counting its lines.

use std::io::Read;

use memchr::{memchr, memchr_iter};

use crate::{Limits, error::Flaw, publish::collection::record_too_large};

/// How much is read at a time. A block this size stays in the core's cache while it is parsed.
pub(super) const BLOCK: usize = 512 << 10;

/// Some whole records.
pub(super) struct Block {
    pub(super) bytes: Vec<u8>,
    /// The line on which it starts.
    pub(super) line: u32,
}

/// Knows where the records of a format end.
pub(super) trait Cutter {
    /// Said of a record that passes the size limit, beside the limit.
    const HINT: &str;

    /// How many of `bytes` are whole records; or an offset, and what is wrong there.
    fn cut(&self, bytes: &[u8], is_last: bool) -> Result<usize, (usize, &'static str)>;
}

/// The blocks of an input.
pub(super) struct Blocks<R, C> {
    /// `None` once it has ended or failed.
    input: Option<R>,
    cutter: C,
    limits: Limits,
    /// The start of a record that the last read cut short.
    rest: Vec<u8>,
    line: u32,
}

impl<R: Read, C: Cutter> Blocks<R, C> {
    pub(super) fn new(input: R, cutter: C, limits: Limits, line: u32) -> Self {
        Self { input: Some(input), cutter, limits, rest: Vec::new(), line }
    }

    fn read(&mut self, mut input: R) -> Result<Block, Flaw> {
        let (mut bytes, line) = (std::mem::take(&mut self.rest), self.line);
        loop {
            // Doubling keeps the search for the end of a long record linear.
            let wanted = BLOCK.max(bytes.len());
            bytes.reserve_exact(wanted);
            let got = (&mut input)
                .take(wanted as u64)
                .read_to_end(&mut bytes)
                .map_err(Flaw::Unreadable)?;
            let flaw = |(offset, cause): (usize, &str)| {
                Flaw::At(Lines::new(&bytes, line).at(offset), cause.into())
            };
            let is_last = got < wanted;
            let end = self.cutter.cut(&bytes, is_last).map_err(flaw)?;
            if is_last {
                return Ok(Block { bytes, line });
            }
            // A line feed may be about to follow, and the pair counts as one line end.
            if end > 0 && !(end == bytes.len() && bytes.ends_with(b"\r")) {
                self.rest = bytes.split_off(end);
                self.line = Lines::new(&bytes, line).at(end);
                self.input = Some(input);
                return Ok(Block { bytes, line });
            }
            if end == 0 && bytes.len() as u64 > self.limits.record.0 {
                return Err(Flaw::At(line, record_too_large(self.limits) + C::HINT));
            }
        }
    }
}

impl<R: Read, C: Cutter> Iterator for Blocks<R, C> {
    type Item = Result<Block, Flaw>;

    fn next(&mut self) -> Option<Self::Item> {
        let input = self.input.take()?;
        Some(self.read(input))
    }
}

/// Tells the line of each of a rising series of offsets.
pub(super) struct Lines<'a> {
    bytes: &'a [u8],
    /// A line feed, or a carriage return in text that has none.
    line_end: u8,
    offset: usize,
    line: u32,
}

impl<'a> Lines<'a> {
    /// Counts in `bytes`, which start on `line`.
    pub(super) fn new(bytes: &'a [u8], line: u32) -> Self {
        let line_end = if memchr(b'\n', bytes).is_some() { b'\n' } else { b'\r' };
        Self { bytes, line_end, offset: 0, line }
    }

    pub(super) fn at(&mut self, offset: usize) -> u32 {
        let passed = memchr_iter(self.line_end, &self.bytes[self.offset..offset]).count();
        (self.offset, self.line) = (offset, self.line.saturating_add(passed as u32));
        self.line
    }
}
