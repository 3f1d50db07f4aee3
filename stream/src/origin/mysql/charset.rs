//! Converts text from a column's character set to Unicode, exactly as the server does.
//!
//! A server's conversion tables differ from the web's, and between servers. So for every character
//! set that is not an encoding of Unicode, the table is read from the server itself.

use std::{borrow::Cow, ops::RangeInclusive, sync::Arc};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use foldhash::HashMap;
use mysql_async::prelude::Queryable;

use super::{MysqlDatabase, quote_identifier};
use crate::error::Result;

/// A set of byte sequences, given by the possible values of each byte.
type ByteRanges = &'static [RangeInclusive<u8>];

const ONE_BYTE: ByteRanges = &[0x00..=0xFF];
const TWO_BYTES: ByteRanges = &[0x80..=0xFF, 0x20..=0xFF];
const EUC_JP_THREE_BYTES: ByteRanges = &[0x8F..=0x8F, 0xA1..=0xFE, 0xA1..=0xFE];
/// The four-byte sequences of GB18030 that stand for characters below U+10000.
const GB18030_FOUR_BYTES: ByteRanges = &[0x81..=0x84, 0x30..=0x39, 0x81..=0xFE, 0x30..=0x39];

/// What a server shows for bytes that stand for no character.
const UNKNOWN_CHARACTER: char = '?';
const MAX_LENGTH_SQL: &str =
    "SELECT MAXLEN FROM information_schema.CHARACTER_SETS WHERE CHARACTER_SET_NAME = ?";

/// A character set of the server.
#[derive(Debug)]
pub(crate) enum Charset {
    Unicode(&'static Encoding),
    Utf32,
    Table(ConversionTable),
}

impl Charset {
    /// Returns the text that a query shows for `bytes`.
    pub(crate) fn decode<'a>(&self, bytes: &'a [u8]) -> Cow<'a, str> {
        match self {
            Self::Unicode(encoding) => encoding.decode_without_bom_handling(bytes).0,
            Self::Utf32 => {
                let decode = |bytes| char::from_u32(to_code(bytes)).unwrap_or(UNKNOWN_CHARACTER);
                bytes.chunks(size_of::<u32>()).map(decode).collect()
            }
            Self::Table(table) => table.decode(bytes),
        }
    }
}

/// The character for each valid byte sequence of a character set.
#[derive(Debug)]
pub(crate) struct ConversionTable {
    /// The characters of one byte, by that byte.
    single_byte: Vec<Option<char>>,
    /// The longer characters, by their bytes as a big-endian number.
    multi_byte: HashMap<u32, char>,
    is_ascii_compatible: bool,
    is_gb18030: bool,
}

impl ConversionTable {
    fn new(mut characters: HashMap<u32, char>, is_gb18030: bool) -> Self {
        // MySQL also reports the first byte of a longer character as an unknown character.
        characters.retain(|&code, &mut character| {
            !(0x80..=0xFF).contains(&code) || character != UNKNOWN_CHARACTER
        });
        let single_byte: Vec<_> = (0..=0xFF).map(|code| characters.remove(&code)).collect();
        let is_ascii_compatible =
            (0..0x80).all(|byte: u8| single_byte[usize::from(byte)] == Some(byte.into()));
        Self { single_byte, multi_byte: characters, is_ascii_compatible, is_gb18030 }
    }

    fn decode<'a>(&self, mut bytes: &'a [u8]) -> Cow<'a, str> {
        if self.is_ascii_compatible && bytes.is_ascii() {
            return UTF_8.decode_without_bom_handling(bytes).0;
        }
        let mut text = String::with_capacity(2 * bytes.len());
        while !bytes.is_empty() {
            let (character, length) = self.first_character(bytes).unwrap_or((UNKNOWN_CHARACTER, 1));
            text.push(character);
            bytes = &bytes[length..];
        }
        text.into()
    }

    /// Returns the character that `bytes` starts with, and how many bytes it has.
    fn first_character(&self, bytes: &[u8]) -> Option<(char, usize)> {
        if let Some(character) = self.single_byte[usize::from(bytes[0])] {
            return Some((character, 1));
        }
        for length in 2..=4 {
            if let Some(&character) = self.multi_byte.get(&to_code(bytes.get(..length)?)) {
                return Some((character, length));
            }
        }
        let sequence = bytes.first_chunk().filter(|_| self.is_gb18030)?;
        Some((gb18030_supplementary(*sequence).unwrap_or(UNKNOWN_CHARACTER), sequence.len()))
    }
}

/// Decodes a character from U+10000 upwards. GB18030 numbers these in order, from `90 30 81 30`.
fn gb18030_supplementary([first, second, third, fourth]: [u8; 4]) -> Option<char> {
    let digit = |byte: u8, lowest| byte.checked_sub(lowest).map(u32::from);
    let high = digit(first, 0x90)? * 10 + digit(second, 0x30)?;
    let low = digit(third, 0x81)? * 10 + digit(fourth, 0x30)?;
    char::from_u32(0x10000 + high * 1260 + low)
}

fn to_code(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |code, &byte| code << 8 | u32::from(byte))
}

impl MysqlDatabase {
    /// Returns the character set `name`, or `None` if its text cannot be decoded.
    pub(crate) async fn charset(&self, name: &str) -> Result<Option<Arc<Charset>>> {
        if let Some(charset) = self.charsets.lock().get(name) {
            return Ok(Some(charset.clone()));
        }
        let charset = match name {
            "utf8mb4" | "utf8mb3" | "utf8" => Charset::Unicode(UTF_8),
            "ucs2" | "utf16" => Charset::Unicode(UTF_16BE),
            "utf16le" => Charset::Unicode(UTF_16LE),
            "utf32" => Charset::Utf32,
            _ => match self.with_timeout(self.read_conversion_table(name)).await? {
                Some(table) => Charset::Table(table),
                None => return Ok(None),
            },
        };
        let charset = Arc::new(charset);
        self.charsets.lock().insert(name.into(), charset.clone());
        Ok(Some(charset))
    }

    /// Asks the server to convert each byte sequence that may be a character of `charset`.
    async fn read_conversion_table(&self, charset: &str) -> Result<Option<ConversionTable>> {
        let mut connection = self.get_connection().await?;
        let max_length: Option<u32> = connection.exec_first(MAX_LENGTH_SQL, (charset,)).await?;
        let candidates: &[ByteRanges] = match (charset, max_length) {
            (_, Some(1)) => &[ONE_BYTE],
            (_, Some(2)) => &[ONE_BYTE, TWO_BYTES],
            ("ujis" | "eucjpms", _) => &[ONE_BYTE, TWO_BYTES, EUC_JP_THREE_BYTES],
            ("gb18030", _) => &[ONE_BYTE, TWO_BYTES, GB18030_FOUR_BYTES],
            _ => return Ok(None),
        };
        let mut characters = HashMap::default();
        for ranges in candidates {
            let rows: Vec<(u32, Option<Vec<u8>>)> =
                connection.query(conversion_query(charset, ranges)).await?;
            for (code, text) in rows {
                let character = String::from_utf8_lossy(&text.unwrap_or_default()).chars().next();
                characters.insert(code, character.unwrap_or(UNKNOWN_CHARACTER));
            }
        }
        Ok(Some(ConversionTable::new(characters, charset == "gb18030")))
    }
}

/// Returns a query for the code and the text of each sequence in `ranges` that is one character.
fn conversion_query(charset: &str, ranges: ByteRanges) -> String {
    let mut code = String::from("0");
    let mut tables = Vec::new();
    for (index, range) in ranges.iter().enumerate() {
        let rows: Vec<_> = range.clone().map(|byte| format!("SELECT {byte} AS n")).collect();
        tables.push(format!("({}) byte{index}", rows.join(" UNION ALL ")));
        code = format!("({code}) * 256 + byte{index}.n");
    }
    let character = format!("CHAR({code} USING {})", quote_identifier(charset));
    format!(
        "SELECT {code}, CONVERT({character} USING utf8mb4) FROM {} \
         WHERE LENGTH({character}) = {} AND CHAR_LENGTH({character}) = 1",
        tables.join(", "),
        ranges.len()
    )
}
