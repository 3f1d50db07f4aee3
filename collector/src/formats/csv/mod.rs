//! CSV as people save it: each row under the header becomes a JSON object.

pub(super) mod cell;
mod header;
mod quoting;

use std::io::Read;

use csv::{Position, ReaderBuilder, StringRecord};

use self::{header::Header, quoting::Quoting};
use super::{
    Delimiter, Job,
    blocks::{BLOCK, Block, Blocks, Lines},
};
use crate::{
    error::{Flaw, Quoted},
    publish::collection::Batch,
};

pub(super) fn read(
    job: &Job<'_>,
    mut input: impl Read + Send,
    delimiter: Option<Delimiter>,
) -> Result<Vec<Batch>, Flaw> {
    let mut top = Vec::new();
    (&mut input).take(BLOCK as u64).read_to_end(&mut top).map_err(Flaw::Unreadable)?;
    if top.trim_ascii().is_empty() {
        return Ok(Vec::new());
    }
    let header = Header::find(job, &top, delimiter)?;
    let rows = top[header.end..].chain(input);
    let line = Lines::new(&top, 1).at(header.end);
    let blocks = Blocks::new(rows, Quoting { delimiter: header.delimiter }, job.rules.limits, line);
    job.parse_all(blocks, |block| parse(job, &header, &block))
}

fn reader(bytes: &[u8], delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(bytes)
}

fn parse(job: &Job<'_>, header: &Header, block: &Block) -> Result<Batch, Flaw> {
    job.text(&block.bytes, block.line)?;
    let mut batch = job.batch(2 * block.bytes.len());
    let (mut rows, mut lines) =
        (reader(&block.bytes, header.delimiter), Lines::new(&block.bytes, block.line));
    let (mut row, mut key, mut object) = (StringRecord::new(), String::new(), Vec::new());
    while rows.read_record(&mut row).map_err(|error| Flaw::Whole(error.to_string()))? {
        if header.padded {
            row.trim();
        }
        if row.iter().all(|cell| cell.trim().is_empty()) || header.is_repeated_by(&row) {
            continue;
        }
        // A row's position is before the line ends that the reader skipped to reach it.
        let before = row.position().map_or(0, Position::byte) as usize;
        let skipped =
            block.bytes[before..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let line = lines.at(before + skipped);
        write_object(header, &row, &mut object)
            .and_then(|()| write_key(header, &row, &mut key))
            .and_then(|()| batch.push(&key, &object, line))
            .map_err(|cause| Flaw::At(line, cause))?;
    }
    Ok(batch)
}

fn write_object(header: &Header, row: &StringRecord, object: &mut Vec<u8>) -> Result<(), String> {
    if row.len() < header.columns.len() {
        let (found, wanted) = (row.len(), header.columns.len());
        return Err(format!("the row has {found} of the header's {wanted} cells"));
    }
    object.clear();
    for (index, text) in row.iter().enumerate() {
        match header.columns.get(index) {
            Some(Some(column)) => {
                object.push(if object.is_empty() { b'{' } else { b',' });
                object.extend_from_slice(column.label.as_bytes());
                let in_column = |cause| format!("column {}: {cause}", Quoted(&column.name));
                cell::write(text, column.kind, object).map_err(in_column)?;
            }
            _ if text.trim().is_empty() => {}
            _ => {
                let (number, text) = (index + 1, Quoted(text));
                return Err(format!(
                    "cell {number}, {text}, has no name in the header: name its column, \
                     or quote a cell that holds the delimiter"
                ));
            }
        }
    }
    object.push(b'}');
    Ok(())
}

fn write_key(header: &Header, row: &StringRecord, key: &mut String) -> Result<(), String> {
    key.clear();
    for (index, column) in &header.key {
        if row[*index].trim().is_empty() {
            return Err(format!("the key field {} is empty", Quoted(&column.name)));
        }
        key.push_str(if key.is_empty() { "" } else { ":" });
        cell::write_key(&row[*index], column.kind, key)
            .map_err(|cause| format!("the key field {} {cause}", Quoted(&column.name)))?;
    }
    Ok(())
}
