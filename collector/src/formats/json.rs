//! JSON Lines, and JSON documents that hold an array of records.

use std::{collections::BTreeMap, io::Read};

use memchr::{memchr2_iter, memrchr2};
use serde_json::value::RawValue;

use super::{
    Job, NOT_UTF8,
    blocks::{BLOCK, Block, Blocks, Cutter, Lines},
    object::{ObjectReader, invalid_json},
};
use crate::{
    error::{Flaw, Quoted, list},
    publish::collection::Batch,
};

struct LineEnds;

impl Cutter for LineEnds {
    const HINT: &str = "";

    fn cut(&self, bytes: &[u8], _: bool) -> Result<usize, (usize, &'static str)> {
        Ok(memrchr2(b'\n', b'\r', bytes).map_or(0, |at| at + 1))
    }
}

pub(super) fn read_lines(job: &Job<'_>, input: impl Read + Send) -> Result<Vec<Batch>, Flaw> {
    job.parse_all(Blocks::new(input, LineEnds, job.rules.limits, 1), |Block { bytes, mut line }| {
        let text = json_text(job, &bytes, line)?;
        let mut batch = job.batch(bytes.len() + bytes.len() / 8);
        let (mut reader, mut start) = (ObjectReader::new(&job.rules.key), 0);
        for end in memchr2_iter(b'\n', b'\r', &bytes).chain([bytes.len()]) {
            let object = text[start..end].trim_ascii();
            if !object.is_empty() {
                reader.push(object, line, &mut batch)?;
            }
            line = line.saturating_add((!bytes[end..].starts_with(b"\r\n")).into());
            start = end + 1;
        }
        Ok(batch)
    })
}

/// Reads a document whole, since only parsing it tells where its records are.
pub(super) fn read_document(
    job: &Job<'_>,
    input: impl Read,
    at: Option<&str>,
) -> Result<Vec<Batch>, Flaw> {
    let (mut bytes, limit) = (Vec::new(), job.rules.limits.dataset.0);
    input.take(limit.saturating_add(1)).read_to_end(&mut bytes).map_err(Flaw::Unreadable)?;
    if bytes.len() as u64 > limit {
        return Err(job.dataset_too_large());
    }
    let text = json_text(job, &bytes, 1)?;
    let objects = find_records(text, at, &job.rules.key.0[0])?;

    let offset = |object: &RawValue| object.get().as_ptr().addr() - text.as_ptr().addr();
    let mut lines = Lines::new(&bytes, 1);
    let pieces = objects.chunk_by(|a, b| offset(a) / BLOCK == offset(b) / BLOCK).map(|piece| {
        Ok(piece.iter().map(|object| (object.get(), lines.at(offset(object)))).collect::<Vec<_>>())
    });
    job.parse_all(pieces, |piece| {
        let mut batch = job.batch(piece.iter().map(|(object, _)| object.len() * 9 / 8).sum());
        let mut reader = ObjectReader::new(&job.rules.key);
        piece.into_iter().try_for_each(|(object, line)| reader.push(object, line, &mut batch))?;
        Ok(batch)
    })
}

/// UTF-16 without a byte-order mark can be valid UTF-8, but JSON never starts with a NUL.
fn json_text<'a>(job: &Job<'_>, bytes: &'a [u8], line: u32) -> Result<&'a str, Flaw> {
    if line == 1 && bytes.iter().take(2).any(|&byte| byte == 0) {
        return Err(Flaw::At(1, NOT_UTF8.into()));
    }
    job.text(bytes, line)
}

/// The elements of the array that `at` points to, or else the objects that make up the text.
fn find_records<'a>(text: &'a str, at: Option<&str>, key: &str) -> Result<Vec<&'a RawValue>, Flaw> {
    let invalid = |error| invalid_json(&error, 1);
    let at = at.unwrap_or_default();
    if !at.is_empty() && !text.trim_ascii().is_empty() {
        let array = follow(serde_json::from_str(text).map_err(invalid)?, at)?;
        let not_an_array = |_| Flaw::Whole(format!("`at` = {} is not an array", Quoted(at)));
        return serde_json::from_str(array.get())
            .map(Option::unwrap_or_default)
            .map_err(not_an_array);
    }
    if text.trim_ascii_start().starts_with('[') {
        return serde_json::from_str(text).map_err(invalid);
    }
    let values =
        serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<&RawValue>, _>>();
    let values = values.map_err(invalid)?;
    // One object that holds an array of objects is more likely an envelope than a record.
    if let [only] = values[..]
        && let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(only.get())
        && let Some((name, _)) = fields.iter().find(|(_, value)| holds_objects(value))
    {
        let pointer = format!("/{}", name.replace('~', "~0").replace('/', "~1"));
        let otherwise =
            if fields.contains_key(key) { ", or wrap this one record in [ ]" } else { "" };
        return Err(Flaw::Whole(format!(
            "the document is an object, not an array of records: set `at`, perhaps to {}{otherwise}",
            Quoted(&pointer)
        )));
    }
    Ok(values)
}

fn holds_objects(value: &RawValue) -> bool {
    value.get().strip_prefix('[').is_some_and(|rest| rest.trim_ascii_start().starts_with('{'))
}

/// Follows a JSON Pointer without parsing the values that it passes, which would change digits.
pub(crate) fn follow<'a>(document: &'a RawValue, pointer: &str) -> Result<&'a RawValue, Flaw> {
    let refuse = |cause: String| Flaw::Whole(format!("`at` = {}: {cause}", Quoted(pointer)));
    let steps =
        pointer.strip_prefix('/').ok_or_else(|| refuse("a JSON Pointer starts with /".into()))?;
    steps.split('/').try_fold(document, |value, step| {
        let step = step.replace("~1", "/").replace("~0", "~");
        if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(value.get()) {
            let missing =
                || format!("there is no field {} among [{}]", Quoted(&step), list(fields.keys()));
            return fields.get(&step).copied().ok_or_else(|| refuse(missing()));
        }
        let items: Vec<&RawValue> = serde_json::from_str(value.get()).unwrap_or_default();
        let item = step.parse().ok().and_then(|index: usize| items.get(index).copied());
        item.ok_or_else(|| refuse(format!("there is no item {}", Quoted(&step))))
    })
}
