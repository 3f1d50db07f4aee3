//! Builds one gzip stream from pieces that were compressed separately, so that clients can share
//! those pieces.
//!
//! One gzip member for each piece would be simpler, but some HTTP libraries read only the first
//! member. RFC 1951 and RFC 1952 describe the bytes.

use std::io::Write;

use flate2::{Compression, Crc, write::DeflateEncoder};

/// A gzip header with no name, time or operating system.
pub(super) const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// An empty deflate block that is marked as the last one.
const LAST_BLOCK: [u8; 2] = [3, 0];
/// Shorter texts are stored as they are, because setting up a compressor costs more than it saves.
const MIN_COMPRESSED_BYTES: usize = 1024;

/// Returns `text` as deflate blocks that end on a whole byte, so that any other piece can follow.
pub(super) fn piece(text: &[u8]) -> Vec<u8> {
    if text.len() < MIN_COMPRESSED_BYTES {
        let length = text.len() as u16;
        return [&[0][..], &length.to_le_bytes(), &(!length).to_le_bytes(), text].concat();
    }
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text).expect("writing to a vector cannot fail");
    // Unlike `finish`, a flush does not mark the last block as the end of the stream.
    encoder.flush().expect("writing to a vector cannot fail");
    std::mem::take(encoder.get_mut())
}

/// Returns the end of a stream. `checksum` covers the texts of all its pieces.
pub(super) fn trailer(checksum: &Crc) -> Vec<u8> {
    [&LAST_BLOCK[..], &checksum.sum().to_le_bytes(), &checksum.amount().to_le_bytes()].concat()
}
