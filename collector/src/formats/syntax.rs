use std::{path::Path, str::FromStr};

use serde::Deserialize;

/// How a source's text is written. What is not set is taken from the name or the text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FormatOptions {
    /// The format, if the name does not tell.
    pub format: Option<Format>,
    /// The encoding, if it is not UTF-8 and there is no byte-order mark.
    pub encoding: Option<Encoding>,
    /// What separates CSV cells, if it is not a comma, semicolon, tab or bar.
    pub delimiter: Option<Delimiter>,
    /// The JSON Pointer to the array of records, if that is not the whole document.
    pub at: Option<String>,
}

impl FormatOptions {
    /// These settings, with `defaults` for those that are not set.
    pub fn or(self, defaults: Self) -> Self {
        Self {
            format: self.format.or(defaults.format),
            encoding: self.encoding.or(defaults.encoding),
            delimiter: self.delimiter.or(defaults.delimiter),
            at: self.at.or(defaults.at),
        }
    }
}

/// A text format that holds records.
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
    /// The format that a file's extension stands for.
    pub fn of(path: &Path) -> Option<Self> {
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

/// A text encoding, by any of its names in the WHATWG Encoding Standard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Encoding {
    /// UTF-8 is checked rather than converted, so that a bad byte is an error and is not replaced.
    pub(super) fn unless_utf8(self) -> Option<&'static encoding_rs::Encoding> {
        (self.0 != encoding_rs::UTF_8).then_some(self.0)
    }
}

impl FromStr for Encoding {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        encoding_rs::Encoding::for_label_no_replacement(name.as_bytes()).map(Self).ok_or(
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

macro_rules! from_string {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = &'static str;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }
    )*};
}

from_string!(Format, Encoding, Delimiter);
