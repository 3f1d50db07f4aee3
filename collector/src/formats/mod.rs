//! Turns CSV, JSON and JSON Lines into records.
//!
//! Each format splits its input into blocks of whole records, and all cores parse the blocks.
//!
//! - `options`: the settings that say how an input is written.
//! - `builder`: [`CollectionBuilder`], which sources give their inputs to.
//! - `parser`: what all formats share: the UTF-8 check, the threads and the dataset's size limit.
//! - `binary`: recognises input that is not text.
//! - `blocks`: splits an input into blocks, and counts lines.
//! - `csv`: CSV.
//! - `json`: JSON documents and JSON Lines.
//! - `object`: turns one JSON object into a record.
//! - `flat`: the fast path for JSON objects without nesting.
//! - `error`: the error of the parsers.

mod binary;
mod blocks;
mod builder;
mod csv;
mod error;
mod flat;
mod json;
mod object;
mod options;
mod parser;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    binary::Sample,
    builder::CollectionBuilder,
    json::{object_fields, resolve_pointer},
};
pub use self::{
    csv::cell::write_cell,
    options::{Delimiter, Encoding, Format, FormatOptions},
};
