//! Reads JSON Lines, and JSON documents that contain an array of records.

use std::{collections::BTreeMap, io::Read};

use memchr::{memchr2_iter, memrchr2};
use serde_json::value::RawValue;

use super::{
    FormatOptions,
    blocks::{BLOCK_SIZE, Block, BlockReader, LineCounter, LineFramer},
    object::{ObjectReader, invalid_json},
    parser::{InputParser, NOT_UTF8_MESSAGE},
};
use crate::{
    Limits,
    formats::error::ParseError,
    publish::collection::{RecordBatch, dataset_too_large, record_too_large},
    quoting::{Quoted, quoted_list},
};

const KEYED_ADVICE: &str = "if an object has a name for each record, set `keyed = true`, \
    and `at` if that object is inside the document";

/// Parses a whole input in the JSON Lines format.
pub(super) fn read_lines(
    parser: &InputParser<'_>,
    input: impl Read + Send,
) -> Result<Vec<RecordBatch>, ParseError> {
    let blocks = BlockReader::new(input, LineFramer, parser.rules.limits, 1);
    parser.parse_in_parallel(blocks, |block| parse_lines(parser, block))
}

fn parse_lines(parser: &InputParser<'_>, block: Block) -> Result<RecordBatch, ParseError> {
    let Block { bytes, first_line } = block;
    let text = check_json_text(parser, &bytes, first_line)?;
    let mut batch = parser.new_batch(size_with_keys(bytes.len()));
    let mut reader = ObjectReader::new(&parser.rules.key);
    let mut line = first_line;
    let mut start = 0;
    for end in memchr2_iter(b'\n', b'\r', &bytes).chain([bytes.len()]) {
        let object = text[start..end].trim_ascii();
        if !object.is_empty() {
            reader.push(object, line, &mut batch)?;
        }
        // `\r\n` is one line end, which is counted at its `\n`.
        if !bytes[end..].starts_with(b"\r\n") {
            line = line.saturating_add(1);
        }
        start = end + 1;
    }
    Ok(batch)
}

/// The text of one record in a JSON document, and the line on which it starts.
struct LocatedObject<'a> {
    text: &'a str,
    line: u32,
}

/// Parses a whole JSON document. The `at` setting may point to its array of records.
///
/// The document is first read into memory, because only parsing it shows where its records are.
pub(super) fn read_document(
    parser: &InputParser<'_>,
    input: impl Read,
    options: &FormatOptions,
) -> Result<Vec<RecordBatch>, ParseError> {
    let bytes = read_whole_document(input, options, parser.rules.limits)?;
    let text = check_json_text(parser, &bytes, 1)?;
    let objects = find_records(parser, text, options.at.as_deref())?;

    // Each object is a slice of `text`, so its address gives its offset.
    let offset_of = |object: &RawValue| object.get().as_ptr().addr() - text.as_ptr().addr();
    let block_of = |object: &RawValue| offset_of(object) / BLOCK_SIZE;
    let mut lines = LineCounter::new(&bytes, 1);
    let blocks = objects.chunk_by(|a, b| block_of(a) == block_of(b)).map(|block| {
        let mut located = Vec::with_capacity(block.len());
        for object in block {
            let line = lines.advance_to(offset_of(object));
            located.push(LocatedObject { text: object.get(), line });
        }
        Ok(located)
    });
    let is_one_object = objects.len() == 1 && text.trim_ascii() == objects[0].get();
    parser
        .parse_in_parallel(blocks, |block| parse_objects(parser, &block))
        .map_err(|error| error.with_advice(is_one_object.then_some(KEYED_ADVICE)))
}

/// Reads a JSON document into memory.
///
/// Every record ends with a closing brace, or with a comma in a keyed object. A very long text
/// without such an end is refused at once, so that an endless record cannot use all the memory that
/// `limits.dataset` allows.
pub(super) fn read_whole_document(
    mut input: impl Read,
    options: &FormatOptions,
    limits: Limits,
) -> Result<Vec<u8>, ParseError> {
    let other_record_end = if options.is_keyed() { b',' } else { b'}' };
    let mut bytes = Vec::new();
    let mut last_record_end = 0;
    loop {
        let start = bytes.len();
        let mut block = input.by_ref().take(BLOCK_SIZE as u64);
        let received = block.read_to_end(&mut bytes).map_err(ParseError::Unreadable)?;
        if bytes.len() as u64 > limits.dataset.0 {
            return Err(ParseError::WholeInput(dataset_too_large(limits)));
        }
        if received < BLOCK_SIZE {
            return Ok(bytes);
        }
        if let Some(offset) = memrchr2(b'}', other_record_end, &bytes[start..]) {
            last_record_end = start + offset;
        }
        if (bytes.len() - last_record_end) as u64 > limits.max_record_text() {
            return Err(ParseError::WholeInput(record_too_large(limits)));
        }
    }
}

fn parse_objects(
    parser: &InputParser<'_>,
    objects: &[LocatedObject<'_>],
) -> Result<RecordBatch, ParseError> {
    let capacity = objects.iter().map(|object| size_with_keys(object.text.len())).sum();
    let mut batch = parser.new_batch(capacity);
    let mut reader = ObjectReader::new(&parser.rules.key);
    for object in objects {
        reader.push(object.text, object.line, &mut batch)?;
    }
    Ok(batch)
}

/// Estimates the room that JSON of this size needs in a batch, which also stores the keys.
fn size_with_keys(json_size: usize) -> usize {
    json_size + json_size / 8
}

/// Does the same as [`InputParser::check_text`], and also detects UTF-16.
pub(super) fn check_json_text<'a>(
    parser: &InputParser<'_>,
    bytes: &'a [u8],
    first_line: u32,
) -> Result<&'a str, ParseError> {
    // UTF-16 without a byte-order mark can be valid UTF-8. It then has a NUL in its first two
    // bytes, which JSON never has.
    if first_line == 1 && bytes.iter().take(2).any(|&byte| byte == 0) {
        return Err(ParseError::AtLine(1, NOT_UTF8_MESSAGE.into()));
    }
    parser.check_text(bytes, first_line)
}

/// Returns the records of a document.
///
/// They are the items of the array at `pointer`. Without a pointer, the document is either one
/// array, or a sequence of objects.
fn find_records<'a>(
    parser: &InputParser<'_>,
    text: &'a str,
    pointer: Option<&str>,
) -> Result<Vec<&'a RawValue>, ParseError> {
    let syntax_error = |error| invalid_json(&error, 1);
    if let Some(pointer) = pointer.filter(|pointer| !pointer.is_empty())
        && !text.trim_ascii().is_empty()
    {
        let document = serde_json::from_str(text).map_err(syntax_error)?;
        let array = resolve_pointer(document, pointer)?;
        // `null` counts as an empty array.
        let items: Option<Vec<&RawValue>> = serde_json::from_str(array.get()).map_err(|_| {
            let cause = format!("`at` = {} is not an array", Quoted(pointer));
            let is_object = array.get().starts_with('{');
            ParseError::WholeInput(cause).with_advice(is_object.then_some(KEYED_ADVICE))
        })?;
        return Ok(items.unwrap_or_default());
    }
    if text.trim_ascii_start().starts_with('[') {
        return serde_json::from_str(text).map_err(syntax_error);
    }
    let sequence = serde_json::Deserializer::from_str(text).into_iter();
    let values: Vec<&RawValue> = sequence.collect::<Result<_, _>>().map_err(syntax_error)?;
    if let [only_value] = values[..] {
        let Some(fields) = object_fields(only_value) else { return Ok(values) };
        if let Some(features) = geojson_features(&fields) {
            return Ok(features);
        }
        reject_envelope(&fields, parser.rules.key.names())?;
        if parser.is_reply && pointer.is_none() {
            return Err(object_reply_error(&fields));
        }
    }
    Ok(values)
}

/// Returns the features, if the object with these `fields` is a feature collection of GeoJSON.
fn geojson_features<'a>(fields: &Fields<'a>) -> Option<Vec<&'a RawValue>> {
    if fields.get("type")?.get() != "\"FeatureCollection\"" {
        return None;
    }
    serde_json::from_str(fields.get("features")?.get()).ok()
}

/// Fails if the document with these `fields` contains an array of objects.
///
/// Such an object is more likely an envelope around the records than a record itself.
fn reject_envelope(fields: &Fields<'_>, key_fields: &[String]) -> Result<(), ParseError> {
    let Some((name, _)) = fields.iter().find(|(_, value)| is_array_of_objects(value)) else {
        return Ok(());
    };
    let pointer = format!("/{}", name.replace('~', "~0").replace('/', "~1"));
    let has_key = key_fields.first().is_some_and(|field| fields.contains_key(field));
    let alternative = if has_key { ", or wrap this one record in [ ]" } else { "" };
    Err(ParseError::WholeInput(format!(
        "the document is one object where an array of records was expected: \
         set `at`, perhaps to {}{alternative}",
        Quoted(&pointer)
    )))
}

/// Refuses a reply that is one object, which is how most services report an error.
fn object_reply_error(fields: &Fields<'_>) -> ParseError {
    let cause = format!(
        "the reply is one object where an array of records was expected; its fields are [{}]. \
         If it is the only record, set `format = \"jsonl\"`, or `at = \"\"` if it has several lines",
        quoted_list(fields.keys())
    );
    ParseError::WholeInput(cause).with_advice(Some(KEYED_ADVICE))
}

fn is_array_of_objects(value: &RawValue) -> bool {
    value.get().strip_prefix('[').is_some_and(|items| items.trim_ascii_start().starts_with('{'))
}

/// The fields of an object, by name.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Returns the fields of `value`, or `None` if it is not an object.
pub(crate) fn object_fields(value: &RawValue) -> Option<Fields<'_>> {
    serde_json::from_str(value.get()).ok()
}

/// Returns the value that a JSON Pointer refers to.
///
/// Values stay raw text, because parsing a number could change its digits.
pub(crate) fn resolve_pointer<'a>(
    document: &'a RawValue,
    pointer: &str,
) -> Result<&'a RawValue, ParseError> {
    let pointer_error =
        |cause: String| ParseError::WholeInput(format!("`at` = {}: {cause}", Quoted(pointer)));
    let Some(tokens) = pointer.strip_prefix('/') else {
        return Err(pointer_error("a JSON Pointer starts with /".into()));
    };
    let mut value = document;
    for token in tokens.split('/') {
        let name = token.replace("~1", "/").replace("~0", "~");
        value = child(value, &name).map_err(pointer_error)?;
    }
    Ok(value)
}

/// Returns the field `name` of an object, or the item of an array whose index is `name`.
fn child<'a>(parent: &'a RawValue, name: &str) -> Result<&'a RawValue, String> {
    if let Some(fields) = object_fields(parent) {
        return fields.get(name).copied().ok_or_else(|| {
            format!("there is no field {} among [{}]", Quoted(name), quoted_list(fields.keys()))
        });
    }
    let items: Vec<&RawValue> = serde_json::from_str(parent.get()).unwrap_or_default();
    let index = name.parse::<usize>().ok();
    let item = index.and_then(|index| items.get(index).copied());
    item.ok_or_else(|| format!("there is no item {}", Quoted(name)))
}
