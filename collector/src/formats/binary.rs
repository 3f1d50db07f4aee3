//! Recognises input that is not text, so that it can be read in its own way or refused by name.

use std::{
    collections::BTreeSet,
    io::{self, Read},
};

use super::error::ParseError;
use crate::{Limits, publish::collection::dataset_too_large};

/// How many bytes at the start of an input are examined.
const SAMPLE_SIZE: u64 = 4096;
/// Text may use a few control characters as separators, as the exports of Hive do.
const MAX_CONTROL_KINDS_IN_TEXT: usize = 3;

/// The first bytes of well-known files that cannot be read, and what to say about each.
const UNREADABLE_SIGNATURES: [(&[u8], &str); 5] = [
    (b"BZh91AY&SY", "this is binary, compressed with bzip2: unpack it with `bunzip2`"),
    (b"\xFD7zXZ\0", "this is binary, compressed with xz: unpack it with `unxz`"),
    (b"SQLite format 3\0", "this is a binary SQLite database: read it with an `sql` source"),
    (b"%PDF-", BINARY_MESSAGE),
    (b"\xFF\xFE\0\0", "this is UTF-32 text, which cannot be read: save it as UTF-8"),
];
/// Where a tar archive has its signature.
const TAR_SIGNATURE_OFFSET: usize = 257;
const BINARY_MESSAGE: &str = "this is binary data, not text: export it as CSV, JSON or JSON Lines";

/// A binary form that can be read, as the first bytes of an input show it.
#[derive(Clone, Copy)]
pub(super) enum Signature {
    Gzip,
    Zstd,
    /// An archive, or an xlsx or ods file.
    Zip,
    /// An xls file, or another file of Microsoft Office before 2007.
    OldOffice,
    Parquet,
}

impl Signature {
    pub(super) fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1F, 0x8B, 0x08, ..] => Some(Self::Gzip),
            // The second pattern is a frame to skip, with which `pzstd` starts its files.
            [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => Some(Self::Zstd),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Self::Zip),
            [0xD0, 0xCF, 0x11, 0xE0, ..] => Some(Self::OldOffice),
            [b'P', b'A', b'R', b'1', 0x15 | 0, ..] => Some(Self::Parquet),
            _ => None,
        }
    }
}

/// Reads an input into memory, for a format whose table of contents is at its end.
pub(super) fn read_whole(input: impl Read, limits: Limits) -> Result<Vec<u8>, ParseError> {
    let mut bytes = Vec::new();
    let mut limited_input = input.take(limits.dataset.0.saturating_add(1));
    limited_input.read_to_end(&mut bytes).map_err(ParseError::Unreadable)?;
    if bytes.len() as u64 > limits.dataset.0 {
        return Err(ParseError::WholeInput(dataset_too_large(limits)));
    }
    Ok(bytes)
}

/// The first bytes of an input.
pub(super) struct Sample {
    pub(super) bytes: Vec<u8>,
}

impl Sample {
    /// Takes the first bytes from `input`.
    pub(super) fn read(input: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        input.take(SAMPLE_SIZE).read_to_end(&mut bytes)?;
        Ok(Self { bytes })
    }

    /// Returns the whole input again, of which `rest` is what follows this sample.
    pub(super) fn followed_by<R: Read>(&self, rest: R) -> impl Read + use<'_, R> {
        // A terminal that has ended would wait for more if it were read again.
        let has_ended = (self.bytes.len() as u64) < SAMPLE_SIZE;
        self.bytes.as_slice().chain(rest.take(if has_ended { 0 } else { u64::MAX }))
    }

    pub(super) fn signature(&self) -> Option<Signature> {
        Signature::of(&self.bytes)
    }

    /// Says what an input that should be text is instead, if it has a well-known signature.
    pub(super) fn describe_known_kind(&self) -> Option<&'static str> {
        match self.signature() {
            Some(Signature::Zip | Signature::OldOffice) => {
                Some("this is a spreadsheet, not text: set `format` to xlsx")
            }
            Some(Signature::Parquet) => Some("this is Parquet, not text: set `format` to parquet"),
            _ if self.is_tar_archive() => {
                Some("this is a binary tar archive: unpack it with `tar`")
            }
            _ => {
                let mut known = UNREADABLE_SIGNATURES.iter();
                known.find(|(start, _)| self.bytes.starts_with(start)).map(|(_, message)| *message)
            }
        }
    }

    fn is_tar_archive(&self) -> bool {
        let rest = self.bytes.get(TAR_SIGNATURE_OFFSET..).unwrap_or_default();
        rest.starts_with(b"ustar\0") || rest.starts_with(b"ustar  \0")
    }

    /// Says what the input is, if it has a well-known signature or otherwise seems to be binary.
    ///
    /// Text can contain control characters too, so use this only to explain another failure.
    pub(super) fn describe_if_binary(&self) -> Option<&'static str> {
        if let Some(message) = self.describe_known_kind() {
            return Some(message);
        }
        let bytes = &self.bytes;
        let is_utf16 =
            is_utf16_text(bytes, u16::from_le_bytes) || is_utf16_text(bytes, u16::from_be_bytes);
        if is_utf16 || !has_binary_controls(bytes) {
            return None;
        }
        Some(BINARY_MESSAGE)
    }
}

/// Returns whether `bytes` have more control characters than text has, unless it is UTF-16.
fn has_binary_controls(bytes: &[u8]) -> bool {
    let controls: Vec<u8> = bytes.iter().copied().filter(|&byte| is_control(byte)).collect();
    let kinds = BTreeSet::from_iter(&controls).len();
    // The sample may end in the middle of a character, which gives an error without a length.
    let is_utf8 = str::from_utf8(bytes).err().is_none_or(|error| error.error_len().is_none());
    let max_kinds = if is_utf8 { MAX_CONTROL_KINDS_IN_TEXT } else { 1 };
    let are_frequent = controls.len() > 1 && controls.len() * 100 >= bytes.len();
    are_frequent && (controls.contains(&0) || kinds > max_kinds)
}

/// Returns whether `bytes` are valid UTF-16 with some ASCII in it, and no control character.
fn is_utf16_text(bytes: &[u8], to_unit: fn([u8; 2]) -> u16) -> bool {
    let units = bytes.as_chunks().0.iter().map(|&pair| to_unit(pair));
    let mut characters: Vec<_> = char::decode_utf16(units).map(Result::ok).collect();
    // The sample may end in the middle of a surrogate pair.
    characters.pop_if(|last| last.is_none());
    let is_text = |character: char| !u8::try_from(character).is_ok_and(is_control);
    characters.iter().all(|character| character.is_some_and(is_text))
        && characters.iter().flatten().any(char::is_ascii)
}

/// Returns whether `byte` is a control character other than white space and the escape character,
/// which ISO-2022-JP uses.
fn is_control(byte: u8) -> bool {
    byte < b' ' && !byte.is_ascii_whitespace() && byte != 0x1B
}
