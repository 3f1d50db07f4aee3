//! One JSON object: checking it, finding its key, and taking out the white space between tokens.
//!
//! The object is never rebuilt from parsed values, so its fields, order and digits survive.

use std::{borrow::Cow, fmt};

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::flat;
use crate::{
    KeyFields, Limits,
    error::{Flaw, Quoted, list},
    publish::collection::Batch,
};

/// Makes records of JSON objects, reusing its buffers.
pub(super) struct ObjectReader<'a> {
    fields: &'a [String],
    /// The value of each key field in the current object, as JSON.
    found: Vec<Option<&'a str>>,
    key: String,
    compacted: Vec<u8>,
}

impl<'a> ObjectReader<'a> {
    pub(super) fn new(key: &'a KeyFields) -> Self {
        let found = vec![None; key.0.len()];
        Self { fields: &key.0, found, key: String::new(), compacted: Vec::new() }
    }

    /// Adds the object `text`, which starts on `line`, to `batch`.
    pub(super) fn push(&mut self, text: &'a str, line: u32, batch: &mut Batch) -> Result<(), Flaw> {
        let flaw = |cause| Flaw::At(line, cause);
        if self.scan_flat(text).is_some() {
            return self
                .join_key(text)
                .and_then(|()| batch.push(&self.key, text.as_bytes(), line))
                .map_err(flaw);
        }
        if !text.starts_with('{') {
            return Err(flaw(not_an_object(text)));
        }
        if text == "{" {
            return Err(flaw("this record spans several lines: set `format` to json".into()));
        }
        self.found.fill(None);
        let mut parser = serde_json::Deserializer::from_str(text);
        let scan = Scan { fields: self.fields, found: &mut self.found };
        let scanned = parser.deserialize_map(scan).and_then(|size| parser.end().map(|()| size));
        let flat_size = scanned.map_err(|error| invalid_json(&error, line))?;
        self.join_key(text).map_err(flaw)?;
        if flat_size == Some(text.len()) {
            return batch.push(&self.key, text.as_bytes(), line).map_err(flaw);
        }
        self.compacted.clear();
        compact(text, 0, &mut self.compacted).map_err(flaw)?;
        batch.push(&self.key, &self.compacted, line).map_err(flaw)
    }

    fn scan_flat(&mut self, text: &'a str) -> Option<()> {
        self.found.fill(None);
        flat::scan(text, |name, value| match self.fields.iter().position(|field| field == name) {
            Some(index) => self.found[index].replace(value).is_none().then_some(()),
            None => Some(()),
        })
    }

    fn join_key(&mut self, object: &str) -> Result<(), String> {
        self.key.clear();
        for (index, (field, json)) in self.fields.iter().zip(&self.found).enumerate() {
            let json = json.ok_or_else(|| missing_field(field, object))?;
            let part = key_text(json).ok_or_else(|| {
                let (field, json) = (Quoted(field), Quoted(json));
                format!("the key field {field} must be a string or an integer, but is {json}")
            })?;
            if part.trim().is_empty() {
                return Err(format!("the key field {} is empty", Quoted(field)));
            }
            self.key.push_str(if index == 0 { "" } else { ":" });
            self.key.push_str(&part);
        }
        Ok(())
    }
}

/// Walks an object's fields. Yields its size without white space, unless values nest.
struct Scan<'s, 'a> {
    fields: &'a [String],
    found: &'s mut [Option<&'a str>],
}

impl<'a> Visitor<'a> for Scan<'_, 'a> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut size, mut nests) = (1, false);
        while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let (name, value) = (name.get(), value.get());
            size += name.len() + value.len() + ":,".len();
            nests |= value.starts_with(['{', '[']);
            let name = unquote(name);
            if let Some(index) =
                self.fields.iter().position(|field| Some(&**field) == name.as_deref())
                && self.found[index].replace(value).is_some()
            {
                return Err(serde::de::Error::custom("the key field appears twice"));
            }
        }
        Ok((!nests).then_some(size))
    }
}

/// The text of a JSON string.
pub(super) fn unquote(json: &str) -> Option<Cow<'_, str>> {
    if json.bytes().any(|byte| byte == b'\\') {
        serde_json::from_str::<String>(json).ok().map(Cow::Owned)
    } else {
        json.strip_prefix('"')?.strip_suffix('"').map(Cow::Borrowed)
    }
}

fn key_text(json: &str) -> Option<Cow<'_, str>> {
    let is_integer = json.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    if is_integer { Some(json.into()) } else { unquote(json) }
}

/// Appends valid `json` without its white space. `depth` is how deep it will be nested itself.
///
/// This also enforces the nesting limit, which serde_json does not for values that it skips.
pub(super) fn compact(json: &str, mut depth: usize, out: &mut Vec<u8>) -> Result<(), String> {
    let (mut in_string, mut escaped) = (false, false);
    out.reserve(json.len());
    for byte in json.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b' ' | b'\t' | b'\r' | b'\n' => continue,
            b'{' | b'[' if depth == Limits::NESTING => {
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

/// A syntax error in text that starts on `line`.
pub(super) fn invalid_json(error: &serde_json::Error, line: u32) -> Flaw {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let line = line + error.line().saturating_sub(1) as u32;
    Flaw::At(line, format!("invalid JSON at column {}: {cause}", error.column()))
}

fn not_an_object(text: &str) -> String {
    let hint =
        if text.starts_with('[') { "; for an array of records, set `format` to json" } else { "" };
    format!("a record must be a JSON object, but this is {}{hint}", Quoted(text))
}

fn missing_field(field: &str, object: &str) -> String {
    let fields: std::collections::BTreeMap<String, IgnoredAny> =
        serde_json::from_str(object).unwrap_or_default();
    format!(
        "the record has no key field {}; its fields are [{}]",
        Quoted(field),
        list(fields.keys())
    )
}
