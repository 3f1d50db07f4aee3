//! Recognises input that is not text, so that its refusal can say what it is.

use std::{
    collections::BTreeSet,
    io::{self, Read},
};

/// How many bytes at the start of an input are examined.
const SAMPLE_SIZE: u64 = 4096;
/// Text may use a few control characters as separators, as the exports of Hive do.
const MAX_CONTROL_KINDS_IN_TEXT: usize = 3;

/// The first bytes of well-known kinds of file, and what to say about each.
const SIGNATURES: [(&[u8], &str); 11] = [
    (b"PK\x03\x04", ZIP_MESSAGE),
    (b"PK\x05\x06", ZIP_MESSAGE),
    (b"\xD0\xCF\x11\xE0", "this is a spreadsheet or another Office file: save the sheet as CSV"),
    (b"\x1F\x8B\x08", "this is compressed with gzip: unpack it first, for example with `gunzip`"),
    (b"\x28\xB5\x2F\xFD", "this is binary, compressed with zstd: unpack it with `unzstd`"),
    (b"\xFD7zXZ\0", "this is binary, compressed with xz: unpack it with `unxz`"),
    (b"PAR1\x15", PARQUET_MESSAGE),
    (b"PAR1\0", PARQUET_MESSAGE),
    (b"SQLite format 3\0", "this is a binary SQLite database: read it with an `sql` source"),
    (b"%PDF-", BINARY_MESSAGE),
    (b"\xFF\xFE\0\0", "this is UTF-32 text, which cannot be read: save it as UTF-8"),
];
const ZIP_MESSAGE: &str =
    "this is a spreadsheet or a zip archive: save the sheet as CSV, or unzip the archive";
const PARQUET_MESSAGE: &str =
    "this is a Parquet file: convert it to CSV or JSON Lines, for example with DuckDB";
const BINARY_MESSAGE: &str = "this is binary data, not text: export it as CSV, JSON or JSON Lines";

/// The first bytes of an input.
pub(crate) struct Sample(pub(super) Vec<u8>);

impl Sample {
    /// Takes the first bytes from `input`.
    pub(crate) fn read(input: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        input.take(SAMPLE_SIZE).read_to_end(&mut bytes)?;
        Ok(Self(bytes))
    }

    /// Says what the input is and how to make text of it, if it has a well-known signature.
    pub(super) fn describe_known_kind(&self) -> Option<&'static str> {
        let known = SIGNATURES.iter().find(|(signature, _)| self.0.starts_with(signature));
        known.map(|(_, message)| *message)
    }

    /// Does the same for any input that seems to be binary.
    ///
    /// Text can contain control characters too, so use this only to explain another failure.
    pub(crate) fn describe_if_binary(&self) -> Option<&'static str> {
        if let Some(message) = self.describe_known_kind() {
            return Some(message);
        }
        let bytes = &self.0;
        let is_utf16 =
            is_utf16_text(bytes, u16::from_le_bytes) || is_utf16_text(bytes, u16::from_be_bytes);
        if is_utf16 || !has_binary_controls(bytes) {
            return None;
        }
        Some(if bytes.starts_with(b"PAR1") { PARQUET_MESSAGE } else { BINARY_MESSAGE })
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
