//! A row as a JSON object.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Serialize;

pub use crate::formats::write_cell;
use crate::{
    CellType,
    error::{Quoted, list},
};

/// Writes the rows of one result.
#[derive(Debug)]
pub(super) struct RowWriter {
    /// Each column's name, its start in an object (`,"name":`), and the type that `types` gives it.
    columns: Vec<(String, String, Option<CellType>)>,
}

impl RowWriter {
    pub(super) fn new(
        names: Vec<String>,
        types: &BTreeMap<String, CellType>,
    ) -> Result<Self, String> {
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
            return Err(format!("two columns are called {}: rename one with AS", Quoted(name)));
        }
        if names.is_empty() {
            return Err("the query returns no columns: it must be a SELECT".into());
        }
        if let Some(name) = types.keys().find(|name| !seen.contains(name)) {
            let (name, names) = (Quoted(name), list(&names));
            return Err(format!("`types` names {name}, but the columns are [{names}]"));
        }
        let column = |(index, name): (usize, String)| {
            let label = field_prefix(index, &name);
            let kind = types.get(&name).copied();
            (name, label, kind)
        };
        Ok(Self { columns: names.into_iter().enumerate().map(column).collect() })
    }

    /// Appends one line. `value` appends the JSON of the column at an index.
    pub(super) fn write(
        &self,
        out: &mut Vec<u8>,
        mut value: impl FnMut(usize, &mut Vec<u8>) -> Result<(), String>,
    ) -> Result<(), String> {
        for (index, (name, label, kind)) in self.columns.iter().enumerate() {
            out.extend_from_slice(label.as_bytes());
            let start = out.len();
            value(index, out)
                .and_then(|()| kind.map_or(Ok(()), |kind| retype(out, start, kind)))
                .map_err(|cause| format!("column {}: {cause}", Quoted(name)))?;
        }
        out.extend_from_slice(b"}\n");
        Ok(())
    }
}

/// Reads the JSON value from `start` on as if it were a CSV cell of type `kind`.
pub fn retype(out: &mut Vec<u8>, start: usize, kind: CellType) -> Result<(), String> {
    if &out[start..] == b"null" {
        return Ok(());
    }
    let json = out.split_off(start);
    let text = serde_json::from_slice(&json).unwrap_or_else(|_| String::from_utf8_lossy(&json));
    write_cell(&text, kind, out)
}

/// Returns the text that comes before a column's value in a JSON object, such as `,"name":`.
pub fn field_prefix(index: usize, name: &str) -> String {
    let opener = if index == 0 { '{' } else { ',' };
    format!("{opener}{}:", serde_json::Value::from(name))
}

/// Appends a string or a number. A float that JSON cannot hold becomes null.
pub fn write_json(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a vector takes every write");
}

/// Appends text as a JSON string.
pub fn write_text(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), String> {
    write_json(str::from_utf8(bytes).map_err(|_| "the text is not UTF-8")?, out);
    Ok(())
}

/// Appends bytes as a JSON string in Base64.
pub fn write_binary(bytes: &[u8], out: &mut Vec<u8>) {
    write_json(&STANDARD.encode(bytes), out);
}
