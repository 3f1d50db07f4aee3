//! Turns one JSON object into a record: validates it, finds its key, and removes its white space.
//!
//! The object is never rebuilt from parsed values, so its fields, their order and the digits of
//! its numbers stay as they were written.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use snapsync_common::{Field, json};

use super::flat;
use crate::{
    KeyFields, Limits,
    formats::error::ParseError,
    publish::collection::RecordBatch,
    quoting::{Quoted, quoted_list},
};

/// How many fields of a record are searched for a key field that the record itself lacks.
const MAX_PARENTS_FOR_HINT: usize = 20;

/// Adds one object that a format has written, and that is from `line` of its input, to `batch`.
pub(super) fn push_object(
    key: &KeyFields,
    object: &[u8],
    line: u32,
    batch: &mut RecordBatch,
) -> Result<(), ParseError> {
    let text = str::from_utf8(object).expect("formats write their JSON in UTF-8");
    let key_type_advice = "; `types` in a config file can make it a string";
    ObjectReader { key_type_advice, ..ObjectReader::new(key) }.push(text, line, batch)
}

/// Turns JSON objects into records. It reuses its buffers from one object to the next.
pub(super) struct ObjectReader<'a> {
    key_fields: &'a [String],
    /// The JSON value of each key field in the current object.
    key_values: Vec<Option<&'a str>>,
    key: String,
    /// The current object without its white space.
    compacted: Vec<u8>,
    /// What to append to the message about a key field of the wrong type.
    key_type_advice: &'static str,
}

impl<'a> ObjectReader<'a> {
    pub(super) fn new(key: &'a KeyFields) -> Self {
        let key_fields = key.names();
        Self {
            key_fields,
            key_values: vec![None; key_fields.len()],
            key: String::new(),
            compacted: Vec::new(),
            key_type_advice: "",
        }
    }

    /// Adds the object `text`, which starts on `line`, to `batch`.
    pub(super) fn push(
        &mut self,
        text: &'a str,
        line: u32,
        batch: &mut RecordBatch,
    ) -> Result<(), ParseError> {
        let record_error = |cause| ParseError::AtLine(line, cause);
        if self.scan_flat(text).is_some() {
            self.build_key(text).map_err(record_error)?;
            return batch.push(&self.key, text.as_bytes(), line).map_err(record_error);
        }

        if !text.starts_with('{') {
            return Err(record_error(not_an_object(text)));
        }
        if text == "{" {
            let cause = "this record spans several lines: set `format` to json";
            return Err(record_error(cause.into()));
        }
        let compact_size = self.scan_any(text).map_err(|error| invalid_json(&error, line))?;
        self.build_key(text).map_err(record_error)?;
        if compact_size == Some(text.len()) {
            // The object has no white space to remove, and no nesting to check.
            return batch.push(&self.key, text.as_bytes(), line).map_err(record_error);
        }
        self.compacted.clear();
        write_compact(text, 0, &mut self.compacted).map_err(record_error)?;
        batch.push(&self.key, &self.compacted, line).map_err(record_error)
    }

    /// Finds the key values with the fast scanner. Returns `None` if serde_json must do it instead.
    fn scan_flat(&mut self, text: &'a str) -> Option<()> {
        self.key_values.fill(None);
        flat::scan(text, |name, value| {
            let Some(index) = self.key_fields.iter().position(|field| field == name) else {
                return Some(());
            };
            // A repeated key field ends this scan, and `scan_any` then reports it.
            let earlier_value = self.key_values[index].replace(value);
            earlier_value.is_none().then_some(())
        })
    }

    /// Validates the object and finds the key values with serde_json.
    ///
    /// Returns the size of the object without white space, or `None` if it has nested values.
    fn scan_any(&mut self, text: &'a str) -> serde_json::Result<Option<usize>> {
        self.key_values.fill(None);
        let visitor = KeyVisitor { key_fields: self.key_fields, key_values: &mut self.key_values };
        let mut deserializer = serde_json::Deserializer::from_str(text);
        let compact_size = deserializer.deserialize_map(visitor)?;
        deserializer.end()?;
        Ok(compact_size)
    }

    /// Sets `self.key` to the key values of the last scan, joined with `:`.
    fn build_key(&mut self, object: &str) -> Result<(), String> {
        self.key.clear();
        for (index, (field, json)) in self.key_fields.iter().zip(&self.key_values).enumerate() {
            let json = match json {
                Some(json) => json,
                None => nested_key_value(object, field)?,
            };
            let Some(part) = key_part(json) else {
                return Err(format!(
                    "the key field {} must be a string or an integer, but is {}{}",
                    Quoted(field),
                    Quoted(json),
                    if json == "null" { "" } else { self.key_type_advice }
                ));
            };
            if part.trim().is_empty() {
                return Err(format!("the key field {} is empty", Quoted(field)));
            }
            if index > 0 {
                self.key.push(':');
            }
            self.key.push_str(&part);
        }
        Ok(())
    }
}

/// Returns the JSON at a path with dots, for a record that has no field with that whole name.
fn nested_key_value<'a>(object: &'a str, path: &str) -> Result<&'a str, String> {
    let mut values = Vec::new();
    find_nested(object.as_bytes(), path, &mut values);
    match values[..] {
        [value] => str::from_utf8(value).map_err(|error| error.to_string()),
        [] => Err(missing_key_field(path, object)),
        _ => Err(format!("the key field {} appears twice", Quoted(path))),
    }
}

fn find_nested<'a>(object: &'a [u8], path: &str, values: &mut Vec<&'a [u8]>) {
    for member in json::members(object) {
        match Field::path_within(path, &member.name()) {
            Some(None) => values.push(member.value),
            Some(Some(rest)) if member.value.starts_with(b"{") => {
                find_nested(member.value, rest, values);
            }
            _ => {}
        }
    }
}

/// Visits the fields of an object, and stores the values of its key fields.
struct KeyVisitor<'v, 'a> {
    key_fields: &'a [String],
    key_values: &'v mut [Option<&'a str>],
}

impl<'a> Visitor<'a> for KeyVisitor<'_, 'a> {
    /// The size of the object without white space, or `None` if it has nested values.
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut compact_size = "{".len();
        let mut has_nesting = false;
        while let Some((quoted_name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let quoted_name = quoted_name.get();
            let value = value.get();
            // The comma that is counted after the last field stands for the closing brace.
            compact_size += quoted_name.len() + value.len() + ":,".len();
            has_nesting |= value.starts_with(['{', '[']);

            let Some(name) = unquote(quoted_name) else { continue };
            let Some(index) = self.key_fields.iter().position(|field| *field == name) else {
                continue;
            };
            let earlier_value = self.key_values[index].replace(value);
            if earlier_value.is_some() {
                return Err(serde::de::Error::custom("the key field appears twice"));
            }
        }
        Ok(if has_nesting { None } else { Some(compact_size) })
    }
}

/// Returns the text of a JSON string, or `None` if `json` is not a string.
fn unquote(json: &str) -> Option<Cow<'_, str>> {
    let has_escapes = json.bytes().any(|byte| byte == b'\\');
    if has_escapes {
        serde_json::from_str::<String>(json).ok().map(Cow::Owned)
    } else {
        json.strip_prefix('"')?.strip_suffix('"').map(Cow::Borrowed)
    }
}

/// Returns the text that a JSON value adds to a key, if the value is a string or an integer.
pub(crate) fn key_part(json: &str) -> Option<Cow<'_, str>> {
    let is_integer = json.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    if is_integer { Some(json.into()) } else { unquote(json) }
}

/// Appends `json`, which must be valid, to `out` without the white space between its tokens.
///
/// `depth` is the number of objects and arrays that will enclose the value. This function enforces
/// the nesting limit, because serde_json does not check it in values that it skips.
pub(super) fn write_compact(json: &str, mut depth: usize, out: &mut Vec<u8>) -> Result<(), String> {
    let mut is_in_string = false;
    let mut is_escaped = false;
    out.reserve(json.len());
    for byte in json.bytes() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            _ if is_in_string => {}
            b' ' | b'\t' | b'\r' | b'\n' => continue,
            b'{' | b'[' if depth == Limits::MAX_NESTING => {
                return Err(format!("the JSON nests deeper than the limit of {depth}"));
            }
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        out.push(byte);
    }
    Ok(())
}

/// Converts a syntax error in a text that starts on `first_line` of the input.
pub(super) fn invalid_json(error: &serde_json::Error, first_line: u32) -> ParseError {
    // serde_json's message ends with a position in that text, not in the input, so it is cut off.
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    let line = first_line + error.line().saturating_sub(1) as u32;
    ParseError::AtLine(line, format!("invalid JSON at column {}: {cause}", error.column()))
}

fn not_an_object(text: &str) -> String {
    let hint =
        if text.starts_with('[') { "; for an array of records, set `format` to json" } else { "" };
    format!("a record must be a JSON object, but this is {}{hint}", Quoted(text))
}

fn missing_key_field(field: &str, object: &str) -> String {
    let fields: BTreeMap<String, IgnoredAny> = serde_json::from_str(object).unwrap_or_default();
    let names = quoted_list(fields.keys());
    let message =
        format!("the record has no key field {}; its fields are [{names}]", Quoted(field));
    let has_it_inside = |parent: &&String| {
        let mut values = Vec::new();
        find_nested(object.as_bytes(), &format!("{parent}.{field}"), &mut values);
        !values.is_empty()
    };
    match fields.keys().take(MAX_PARENTS_FOR_HINT).find(has_it_inside) {
        Some(parent) => {
            format!("{message}; the key may be {}", Quoted(&format!("{parent}.{field}")))
        }
        None => message,
    }
}
