//! The settings that say how the text of a source is written.

use std::{borrow::Cow, path::Path, str::FromStr};

use serde::Deserialize;

/// How a source's text is written. An option that is not set is detected from its name or text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FormatOptions {
    /// The format, if the file name or the URL does not show it.
    pub format: Option<Format>,
    /// The encoding, if it is not UTF-8 and there is no byte-order mark.
    pub encoding: Option<Encoding>,
    /// The character between CSV cells, if it is not a comma, semicolon, tab or vertical bar.
    pub delimiter: Option<Delimiter>,
    /// Whether double quotes enclose CSV cells. By default they do, but a doubtful one is refused.
    pub quote: Option<bool>,
    /// How many lines to drop from the top of a CSV input.
    pub skip: Option<u32>,
    /// The JSON Pointer to the array of records, if that is not the whole document.
    pub at: Option<String>,
}

impl FormatOptions {
    /// Returns these options, with `defaults` in place of those that are not set.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            format: self.format.or(defaults.format),
            encoding: self.encoding.or(defaults.encoding),
            delimiter: self.delimiter.or(defaults.delimiter),
            quote: self.quote.or(defaults.quote),
            skip: self.skip.or(defaults.skip),
            at: self.at.or(defaults.at),
        }
    }

    /// Converts a whole input to UTF-8, and replaces the bytes that are not valid in its encoding.
    pub(crate) fn decode_lossy<'a>(&self, bytes: &'a [u8]) -> Cow<'a, str> {
        let encoding = self.encoding.map_or(encoding_rs::UTF_8, |encoding| encoding.0);
        let (text, _, _) = encoding.decode(bytes);
        text
    }
}

/// A text format for records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Format {
    /// A header, then one record per row.
    Csv,
    /// An array of objects.
    Json,
    /// One object per line.
    Jsonl,
}

impl Format {
    /// Returns the format that the extension of `path` names.
    pub fn from_extension(path: &Path) -> Option<Self> {
        path.extension()?.to_str()?.parse().ok()
    }
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "csv" | "tsv" => Ok(Self::Csv),
            "json" => Ok(Self::Json),
            "jsonl" | "ndjson" => Ok(Self::Jsonl),
            _ => Err("the formats are csv, json and jsonl"),
        }
    }
}

/// A text encoding. It is parsed from any of its names in the WHATWG Encoding Standard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Encoding {
    /// Returns the encoding to convert from, or `None` for UTF-8.
    ///
    /// UTF-8 is validated instead of converted, so that a bad byte is an error and is not replaced.
    pub(super) fn unless_utf8(self) -> Option<&'static encoding_rs::Encoding> {
        (self.0 != encoding_rs::UTF_8).then_some(self.0)
    }
}

impl FromStr for Encoding {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let encoding = encoding_rs::Encoding::for_label_no_replacement(name.as_bytes());
        encoding.map(Self).ok_or(
            "unknown encoding; some names are utf-8, utf-16le, gbk, shift_jis and windows-1252",
        )
    }
}

/// The character between CSV cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Delimiter(pub(super) u8);

impl FromStr for Delimiter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.as_bytes() {
            b"\\t" | b"tab" => Ok(Self(b'\t')),
            &[byte] if !b"\"\r\n".contains(&byte) => Ok(Self(byte)),
            _ => Err("a delimiter is one ASCII character other than a quote, or the word tab"),
        }
    }
}

/// Implements `TryFrom<String>`, which serde uses, for types that implement `FromStr`.
macro_rules! impl_try_from_string {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = &'static str;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }
    )*};
}

impl_try_from_string!(Format, Encoding, Delimiter);
