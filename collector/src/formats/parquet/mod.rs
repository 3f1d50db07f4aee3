//! Reads Parquet files. Each row becomes a JSON object.
//!
//! The `parquet` crate only decodes the columns. Its own rows would lose the nanoseconds of
//! timestamps, so the rows are put together here.
//!
//! - `schema`: how the columns form lists, maps and structs.
//! - `blocks`: decodes the columns of some rows at a time.
//! - `rows`: writes the rows of such a block as JSON.
//! - `value`: the types of values, and their spelling in JSON.

mod blocks;
mod rows;
mod schema;
mod value;

use std::{fmt::Display, iter::from_fn};

use bytes::Bytes;
use parquet::{
    basic::Compression,
    file::{
        metadata::ParquetMetaData,
        reader::{FileReader, SerializedFileReader},
    },
};

use self::{blocks::BlockReader, rows::RowReader};
use super::{
    error::ParseError, object::push_object, parser::InputParser, unpack::unpacks_past_limit,
};
use crate::{
    Limits,
    publish::collection::{OVERHEAD_PER_RECORD, RecordBatch},
    quoting::Quoted,
    sql::row_writer::RowWriter,
};

/// The least memory that a decoded value takes, even if it is null.
const MIN_BYTES_PER_VALUE: u128 = 2;

/// Parses a whole file.
pub(super) fn read(parser: &InputParser<'_>, bytes: Bytes) -> Result<Vec<RecordBatch>, ParseError> {
    let rules = parser.rules;
    let file = SerializedFileReader::new(bytes).map_err(damaged)?;
    check_metadata(file.metadata(), rules.limits)?;
    let fields = schema::read(file.metadata().file_metadata()).map_err(ParseError::WholeInput)?;
    let names = fields.iter().map(|field| field.name.clone()).collect();
    let writer = RowWriter::new(names, &rules.types).map_err(ParseError::WholeInput)?;

    let mut blocks = BlockReader::new(&file);
    let blocks = from_fn(|| blocks.next_block().map_err(damaged).transpose());
    parser.parse_in_parallel(blocks, |block| {
        let mut batch = parser.new_batch(0);
        let mut reader = RowReader::new(&block, rules.limits);
        let mut object = Vec::new();
        for row in block.rows.clone() {
            object.clear();
            writer
                .write(&mut object, |index, out| reader.write(&fields[index].node, out))
                .map_err(|cause| ParseError::AtLine(row, cause))?;
            push_object(&rules.key, object.trim_ascii_end(), row, &mut batch)?;
        }
        Ok(batch.shrunk())
    })
}

/// Refuses a file that is too large or cannot be unpacked, before any of it is decoded.
fn check_metadata(metadata: &ParquetMetaData, limits: Limits) -> Result<(), ParseError> {
    let unsigned = |number: i64| u128::from(number.unsigned_abs());
    let mut unpacked_size = 0;
    let mut decoded_size = 0;
    for group in metadata.row_groups() {
        decoded_size += unsigned(group.num_rows()) * u128::from(OVERHEAD_PER_RECORD);
        for column in group.columns() {
            unpacked_size += unsigned(column.uncompressed_size());
            decoded_size += unsigned(column.num_values()) * MIN_BYTES_PER_VALUE;
            if matches!(column.compression(), Compression::BROTLI(_) | Compression::LZO) {
                return Err(ParseError::WholeInput(format!(
                    "the column {} is compressed with Brotli or LZO: use Snappy, gzip, zstd or LZ4",
                    Quoted(&column.column_path().string())
                )));
            }
        }
    }
    if unpacked_size.max(decoded_size) > limits.dataset.0.into() {
        return Err(ParseError::WholeInput(unpacks_past_limit(limits)));
    }
    let rows_in_groups: u128 =
        metadata.row_groups().iter().map(|group| unsigned(group.num_rows())).sum();
    if rows_in_groups < unsigned(metadata.file_metadata().num_rows()) {
        return Err(damaged("it has fewer rows than it declares"));
    }
    Ok(())
}

fn damaged(cause: impl Display) -> ParseError {
    ParseError::WholeInput(format!(
        "this is no Parquet file, or it is damaged or cut short: {cause}"
    ))
}
