//! Reads the start of a CSV input, in which the header is searched.

use std::io::{self, BufRead, Read};

use memchr::{memchr2, memrchr2};

use crate::{
    Limits,
    formats::{
        blocks::{BLOCK_SIZE, line_at},
        error::ParseError,
    },
    publish::collection::record_too_large,
};

/// The first lines of an input after those that `skip` drops.
pub(crate) struct FirstBlock {
    pub(crate) bytes: Vec<u8>,
    pub(crate) first_line: u32,
}

impl FirstBlock {
    /// Drops `skip` lines, and reads a block. The block ends with a whole line, so that a header of
    /// any length up to `limits.record` is in it.
    pub(super) fn read(
        input: &mut impl BufRead,
        skip: u32,
        limits: Limits,
    ) -> Result<Self, ParseError> {
        for _ in 0..skip {
            let has_more = read_line(input, |_| Ok(()))?;
            if !has_more {
                break;
            }
        }
        let first_line = skip.saturating_add(1);

        let mut bytes = Vec::new();
        input.take(BLOCK_SIZE as u64).read_to_end(&mut bytes).map_err(ParseError::Unreadable)?;
        if bytes.len() < BLOCK_SIZE {
            return Ok(Self { bytes, first_line });
        }
        let last_line_start = memrchr2(b'\n', b'\r', &bytes).map_or(0, |offset| offset + 1);
        read_line(input, |piece| {
            bytes.extend_from_slice(piece);
            let line_size = bytes.len() - last_line_start;
            if line_size > BLOCK_SIZE && line_size as u64 > limits.record.0 {
                let line = line_at(&bytes, first_line, last_line_start);
                return Err(ParseError::AtLine(line, record_too_large(limits)));
            }
            Ok(())
        })?;
        Ok(Self { bytes, first_line })
    }

    /// Returns the line of the input that `offset` in this block is on.
    pub(crate) fn line_at(&self, offset: usize) -> u32 {
        line_at(&self.bytes, self.first_line, offset)
    }
}

/// Passes the pieces of one line to `on_piece`, with its end, which is `\n`, `\r\n` or `\r`.
///
/// Returns false if the input ended before the line did.
fn read_line(
    input: &mut impl BufRead,
    mut on_piece: impl FnMut(&[u8]) -> Result<(), ParseError>,
) -> Result<bool, ParseError> {
    let mut is_after_return = false;
    loop {
        let buffer = match input.fill_buf() {
            Ok([]) => return Ok(false),
            Ok(buffer) => buffer,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(ParseError::Unreadable(error)),
        };
        if is_after_return && buffer[0] != b'\n' {
            return Ok(true);
        }
        let size = memchr2(b'\n', b'\r', buffer).map_or(buffer.len(), |offset| offset + 1);
        let last_byte = buffer[size - 1];
        on_piece(&buffer[..size])?;
        input.consume(size);
        if last_byte == b'\n' {
            return Ok(true);
        }
        is_after_return = last_byte == b'\r';
    }
}
