//! Reads CSV, including untidy files that people save by hand.
//!
//! Each row under the header becomes a JSON object.
//!
//! - `header`: finds the header line and the delimiter.
//! - `framer`: finds where rows end, and checks the quoting.
//! - `cell`: converts one cell to JSON.

pub(super) mod cell;
mod framer;
mod header;

use std::io::Read;

use csv::{Position, ReaderBuilder, StringRecord};

use self::{
    cell::{write_cell, write_key_part},
    framer::CsvFramer,
    header::Header,
};
use super::{
    Delimiter,
    blocks::{BLOCK_SIZE, Block, BlockReader, LineCounter, line_at},
    parser::InputParser,
};
use crate::{formats::error::ParseError, publish::collection::RecordBatch, quoting::Quoted};

/// Parses a whole CSV input. Without a `delimiter`, the header decides which one is used.
pub(super) fn read(
    parser: &InputParser<'_>,
    mut input: impl Read + Send,
    delimiter: Option<Delimiter>,
) -> Result<Vec<RecordBatch>, ParseError> {
    let mut first_block = Vec::new();
    let mut limited_input = input.by_ref().take(BLOCK_SIZE as u64);
    limited_input.read_to_end(&mut first_block).map_err(ParseError::Unreadable)?;
    if first_block.trim_ascii().is_empty() {
        return Ok(Vec::new());
    }
    let header = Header::find(parser, &first_block, delimiter)?;

    let rows = first_block[header.end..].chain(input);
    let first_line = line_at(&first_block, 1, header.end);
    let framer = CsvFramer { delimiter: header.delimiter };
    let blocks = BlockReader::new(rows, framer, parser.rules.limits, first_line);
    parser.parse_in_parallel(blocks, |block| parse_block(parser, &header, &block))
}

/// Returns a reader that treats no row as a header, and accepts rows of any length.
fn row_reader(bytes: &[u8], delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(bytes)
}

fn parse_block(
    parser: &InputParser<'_>,
    header: &Header,
    block: &Block,
) -> Result<RecordBatch, ParseError> {
    parser.check_text(&block.bytes, block.first_line)?;
    // A record is larger than its row, because it repeats the column names.
    let mut batch = parser.new_batch(2 * block.bytes.len());
    let mut rows = row_reader(&block.bytes, header.delimiter);
    let mut lines = LineCounter::new(&block.bytes, block.first_line);

    // Every row reuses these buffers.
    let mut row = StringRecord::new();
    let mut key = String::new();
    let mut object = Vec::new();

    while rows.read_record(&mut row).map_err(|error| ParseError::WholeInput(error.to_string()))? {
        if header.is_padded {
            row.trim();
        }
        let is_blank = row.iter().all(|cell| cell.trim().is_empty());
        if is_blank || header.is_repeated_by(&row) {
            continue;
        }
        let line = lines.advance_to(row_start(&row, &block.bytes));
        let row_error = |cause| ParseError::AtLine(line, cause);
        write_object(header, &row, &mut object).map_err(row_error)?;
        write_key(header, &row, &mut key).map_err(row_error)?;
        batch.push(&key, &object, line).map_err(row_error)?;
    }
    Ok(batch)
}

/// Returns the offset in `bytes` of the first cell of `row`.
#[inline]
fn row_start(row: &StringRecord, bytes: &[u8]) -> usize {
    // The reader reports a position before the line ends that it skipped to reach the row.
    let position = row.position().map_or(0, Position::byte) as usize;
    let line_ends = bytes[position..].iter().take_while(|byte| matches!(byte, b'\r' | b'\n'));
    position + line_ends.count()
}

/// Replaces the content of `object` with `row` as a JSON object.
fn write_object(header: &Header, row: &StringRecord, object: &mut Vec<u8>) -> Result<(), String> {
    let width = header.columns.len();
    if row.len() < width {
        return Err(format!("the row has {} of the header's {width} cells", row.len()));
    }
    object.clear();
    for (index, text) in row.iter().enumerate() {
        match header.columns.get(index) {
            Some(Some(column)) => {
                object.push(if object.is_empty() { b'{' } else { b',' });
                object.extend_from_slice(column.json_prefix.as_bytes());
                write_cell(text, column.cell_type, object)
                    .map_err(|cause| format!("column {}: {cause}", Quoted(&column.name)))?;
            }
            _ if text.trim().is_empty() => {}
            _ => {
                return Err(format!(
                    "cell {}, {}, has no name in the header: name its column, \
                     or quote a cell that holds the delimiter",
                    index + 1,
                    Quoted(text)
                ));
            }
        }
    }
    object.push(b'}');
    Ok(())
}

/// Replaces the content of `key` with the key cells of `row`, joined with `:`.
fn write_key(header: &Header, row: &StringRecord, key: &mut String) -> Result<(), String> {
    key.clear();
    for column in &header.key_columns {
        let text = &row[column.index];
        if text.trim().is_empty() {
            return Err(format!("the key field {} is empty", Quoted(&column.name)));
        }
        if !key.is_empty() {
            key.push(':');
        }
        write_key_part(text, column.cell_type, key)
            .map_err(|cause| format!("the key field {} {cause}", Quoted(&column.name)))?;
    }
    Ok(())
}
