//! Reads a JSON Schema from its file, and checks records against it.

use std::{
    fs::File,
    io::Read,
    path::Path,
    sync::{Arc, LazyLock},
};

use jsonschema::Validator;
use moka::sync::Cache;
use serde_json::Value;
use snapsync_common::format::{Guard, Schema};

use super::{Part, records::failing_keys};
use crate::quoting::Quoted;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The largest schema, without its white space. Every version's manifest has a copy.
const MAX_SCHEMA_BYTES: usize = 64 << 10;
/// How many records a message names, and how much it shows of each cause.
const MAX_LISTED_RECORDS: usize = 3;
const MAX_CAUSE_BYTES: usize = 200;
const MAX_CACHED_VALIDATORS: u64 = 64;

/// The compiled schemas, by their text. A stream would otherwise compile one for each version.
static VALIDATORS: LazyLock<Cache<String, Arc<Validator>>> =
    LazyLock::new(|| Cache::new(MAX_CACHED_VALIDATORS));

/// Reads and checks the schema that `guard` names, if it names one. Its path starts at `folder`.
pub fn load_schema(guard: &mut Guard, folder: &Path) -> Result<(), String> {
    let Some(schema) = &mut guard.schema else { return Ok(()) };
    let path = folder.join(&schema.file);
    schema.json = read(&path).map_err(|cause| format!("the schema {}: {cause}", path.display()))?;
    Ok(())
}

fn read(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    let file = File::open(path).map_err(|error| error.to_string())?;
    let mut decoded = encoding_rs_io::DecodeReaderBytes::new(file.take(MAX_FILE_BYTES + 1));
    decoded.read_to_string(&mut text).map_err(|error| error.to_string())?;
    let too_large = || format!("it is larger than the limit of {} KiB", MAX_SCHEMA_BYTES >> 10);
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(too_large());
    }
    let schema: Value = serde_json::from_str(&text).map_err(|error| error.to_string())?;
    let json = schema.to_string();
    if json.len() > MAX_SCHEMA_BYTES {
        return Err(too_large());
    }
    validator(&json)?;
    Ok(json)
}

fn validator(json: &str) -> Result<Arc<Validator>, String> {
    let compile = || -> Result<_, String> {
        let schema: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        // Offline, a reference to another file or to a URL is an error.
        let options = jsonschema::options().offline().should_validate_formats(true);
        options.build(&schema).map(Arc::new).map_err(|error| error.to_string())
    };
    VALIDATORS.try_get_with_by_ref(json, compile).map_err(Arc::unwrap_or_clone)
}

/// Describes the records that do not pass `schema`, if there are any.
pub(super) fn violation(part: &Part<'_>, schema: &Schema) -> Option<String> {
    let name = Quoted(&schema.file);
    let validator = match validator(&schema.json) {
        Ok(validator) => validator,
        Err(cause) => return Some(format!("the schema {name} cannot be used: {cause}")),
    };
    let passes = |record: &[u8]| {
        serde_json::from_slice(record).is_ok_and(|record: Value| validator.is_valid(&record))
    };
    let keys = failing_keys(part, |record| !passes(record));
    if keys.is_empty() {
        return None;
    }
    let describe = |entry: snapsync_common::format::Entry<'_>| {
        let cause = first_error(&validator, &entry.value());
        let cause = &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)];
        format!("{}: {cause}", Quoted(&String::from_utf8_lossy(entry.key)))
    };
    let entries = keys.iter().take(MAX_LISTED_RECORDS).filter_map(|key| part.review.new.get(key));
    let examples: Vec<_> = entries.map(describe).collect();
    Some(format!(
        "the schema {name} refuses {} of the records, such as {}",
        keys.len(),
        examples.join("; ")
    ))
}

fn first_error(validator: &Validator, record: &[u8]) -> String {
    let record: Value = match serde_json::from_slice(record) {
        Ok(record) => record,
        Err(error) => return error.to_string(),
    };
    let Err(error) = validator.validate(&record) else { return String::new() };
    match error.instance_path().as_str() {
        // The message would otherwise start with the whole record, and be cut before the cause.
        "" => error.masked_with("the record").to_string(),
        path => format!("at {path}, {error}"),
    }
}
