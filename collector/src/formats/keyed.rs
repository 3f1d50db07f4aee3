//! Reads a JSON object whose names are the keys of the records, such as `{"EUR": 1.08}`.

use std::{io::Read, iter::from_fn};

use serde_json::value::RawValue;
use snapsync_common::json::{self, Member};

use super::{
    FormatOptions,
    blocks::LineCounter,
    error::ParseError,
    json::{check_json_text, read_whole_document, resolve_pointer},
    object::{invalid_json, push_object},
    parser::InputParser,
};
use crate::{
    publish::collection::RecordBatch,
    quoting::Quoted,
    sql::row_writer::{field_prefix, write_json},
};

/// The field that takes a value which is not an object.
const VALUE_FIELD: &str = "value";
const MEMBERS_PER_BLOCK: usize = 4096;

/// Parses a whole document. The `at` setting may point to the object.
pub(super) fn read(
    parser: &InputParser<'_>,
    input: impl Read,
    options: &FormatOptions,
) -> Result<Vec<RecordBatch>, ParseError> {
    let [key_field] = parser.rules.key.names() else {
        let cause = "with `keyed = true`, the key is one field, which gets the names";
        return Err(ParseError::WholeInput(cause.into()));
    };
    let bytes = read_whole_document(input, options, parser.rules.limits)?;
    let text = check_json_text(parser, &bytes, 1)?;
    if text.trim_ascii().is_empty() {
        return Ok(Vec::new());
    }
    let object = find_object(text, options.at.as_deref())?;

    let mut lines = LineCounter::new(&bytes, 1);
    let mut members = json::members(object.get().as_bytes()).map(|member| {
        // Each value is a slice of `bytes`, so its address gives its offset.
        let offset = member.value.as_ptr().addr() - bytes.as_ptr().addr();
        (member, lines.advance_to(offset))
    });
    let blocks = from_fn(|| {
        let block: Vec<_> = members.by_ref().take(MEMBERS_PER_BLOCK).collect();
        (!block.is_empty()).then_some(Ok(block))
    });
    parser.parse_in_parallel(blocks, |block| {
        let mut batch = parser.new_batch(0);
        let mut record = Vec::new();
        for (member, line) in block {
            write_record(key_field, &member, &mut record)
                .map_err(|cause| ParseError::AtLine(line, cause))?;
            push_object(&parser.rules.key, &record, line, &mut batch)?;
        }
        Ok(batch.shrunk())
    })
}

fn find_object<'a>(text: &'a str, pointer: Option<&str>) -> Result<&'a RawValue, ParseError> {
    let mut value = serde_json::from_str(text).map_err(|error| invalid_json(&error, 1))?;
    if let Some(pointer) = pointer.filter(|pointer| !pointer.is_empty()) {
        value = resolve_pointer(value, pointer)?;
    }
    if !value.get().starts_with('{') {
        let cause = format!("`keyed = true` needs an object, but this is {}", Quoted(value.get()));
        return Err(ParseError::WholeInput(cause));
    }
    Ok(value)
}

/// Replaces the content of `record` with the member's value, and its name in `key_field`.
fn write_record(key_field: &str, member: &Member<'_>, record: &mut Vec<u8>) -> Result<(), String> {
    let name_bytes = member.name();
    let name = String::from_utf8_lossy(&name_bytes);
    record.clear();

    let is_object = member.value.starts_with(b"{");
    let is_key_field = |field: &Member<'_>| *field.name() == *key_field.as_bytes();
    if is_object && let Some(own_key) = json::members(member.value).find(is_key_field) {
        if json::text(own_key.value).is_none_or(|text| text != name) {
            return Err(format!(
                "the object {} has another value in its field {}: choose a new field as the key",
                Quoted(&name),
                Quoted(key_field)
            ));
        }
        record.extend_from_slice(member.value);
        return Ok(());
    }

    if !is_object && key_field == VALUE_FIELD {
        return Err(format!(
            "the values go into the field {VALUE_FIELD:?}: choose another as the key"
        ));
    }

    record.extend_from_slice(field_prefix(0, key_field).as_bytes());
    write_json(&name, record);
    if is_object {
        let fields_and_brace = member.value[1..].trim_ascii_start();
        if fields_and_brace != b"}" {
            record.push(b',');
        }
        record.extend_from_slice(fields_and_brace);
    } else {
        record.extend_from_slice(field_prefix(1, VALUE_FIELD).as_bytes());
        record.extend_from_slice(member.value);
        record.push(b'}');
    }
    Ok(())
}
