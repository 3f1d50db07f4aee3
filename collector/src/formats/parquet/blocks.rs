//! Decodes the columns of a Parquet file, for some rows at a time.

use std::ops::Range;

use bytes::Bytes;
use parquet::{
    column::reader::{ColumnReader, ColumnReaderImpl},
    data_type::{ByteArray, DataType, FixedLenByteArray, Int96},
    errors::{ParquetError, Result},
    file::reader::{FileReader, SerializedFileReader},
};

use crate::formats::blocks::BLOCK_SIZE;

/// Roughly the memory that a value takes in a block, and again as JSON, besides its stored bytes.
const OVERHEAD_PER_VALUE: usize = 16;

/// The decoded columns of consecutive rows.
pub(super) struct Block {
    /// The numbers of the rows. The first row of a file has the number 1.
    pub(super) rows: Range<u32>,
    pub(super) columns: Vec<Column>,
}

/// One column of a block. A list of levels is empty if they would all be 0.
pub(super) struct Column {
    pub(super) definition_levels: Vec<i16>,
    pub(super) repetition_levels: Vec<i16>,
    /// The values that are not null.
    pub(super) values: Values,
}

/// Values in one of the types that Parquet stores.
pub(super) enum Values {
    Boolean(Vec<bool>),
    Int32(Vec<i32>),
    Int64(Vec<i64>),
    Int96(Vec<Int96>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Bytes(Vec<ByteArray>),
    FixedBytes(Vec<FixedLenByteArray>),
}

/// Reads the blocks of a file in their order.
pub(super) struct BlockReader<'a> {
    file: &'a SerializedFileReader<Bytes>,
    next_group: usize,
    next_row: u32,
    /// The readers of the columns in the current row group.
    columns: Vec<ColumnReader>,
    rows_left_in_group: usize,
    rows_per_block: usize,
}

impl<'a> BlockReader<'a> {
    pub(super) fn new(file: &'a SerializedFileReader<Bytes>) -> Self {
        Self {
            file,
            next_group: 0,
            next_row: 1,
            columns: Vec::new(),
            rows_left_in_group: 0,
            rows_per_block: 0,
        }
    }

    pub(super) fn next_block(&mut self) -> Result<Option<Block>> {
        while self.rows_left_in_group == 0 {
            if self.next_group == self.file.num_row_groups() {
                return Ok(None);
            }
            self.open_next_group()?;
        }
        let row_count = self.rows_per_block.min(self.rows_left_in_group);
        let columns = self.columns.iter_mut().map(|reader| decode(reader, row_count));
        let columns = columns.collect::<Result<_>>()?;
        let rows = self.next_row..self.next_row + row_count as u32;
        self.next_row = rows.end;
        self.rows_left_in_group -= row_count;
        Ok(Some(Block { rows, columns }))
    }

    fn open_next_group(&mut self) -> Result<()> {
        let group = self.file.get_row_group(self.next_group)?;
        let readers = (0..group.num_columns()).map(|index| group.get_column_reader(index));
        self.columns = readers.collect::<Result<_>>()?;
        self.next_group += 1;
        self.rows_left_in_group = group.metadata().num_rows().try_into()?;

        let mut group_size = 0;
        for column in group.metadata().columns() {
            group_size += usize::try_from(column.uncompressed_size())?;
            group_size += usize::try_from(column.num_values())? * OVERHEAD_PER_VALUE;
        }
        let row_size = group_size / self.rows_left_in_group.max(1);
        self.rows_per_block = BLOCK_SIZE.div_ceil(row_size.max(1));
        Ok(())
    }
}

fn decode(reader: &mut ColumnReader, rows: usize) -> Result<Column> {
    use ColumnReader::*;
    match reader {
        BoolColumnReader(reader) => decode_as(reader, rows, Values::Boolean),
        Int32ColumnReader(reader) => decode_as(reader, rows, Values::Int32),
        Int64ColumnReader(reader) => decode_as(reader, rows, Values::Int64),
        Int96ColumnReader(reader) => decode_as(reader, rows, Values::Int96),
        FloatColumnReader(reader) => decode_as(reader, rows, Values::Float),
        DoubleColumnReader(reader) => decode_as(reader, rows, Values::Double),
        ByteArrayColumnReader(reader) => decode_as(reader, rows, Values::Bytes),
        FixedLenByteArrayColumnReader(reader) => decode_as(reader, rows, Values::FixedBytes),
    }
}

fn decode_as<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    rows: usize,
    wrap: fn(Vec<T::T>) -> Values,
) -> Result<Column> {
    let mut definition_levels = Vec::new();
    let mut repetition_levels = Vec::new();
    let mut values = Vec::new();
    let (decoded_rows, ..) = reader.read_records(
        rows,
        Some(&mut definition_levels),
        Some(&mut repetition_levels),
        &mut values,
    )?;
    if decoded_rows != rows {
        return Err(ParquetError::EOF("a column has fewer rows than the others".into()));
    }
    Ok(Column { definition_levels, repetition_levels, values: wrap(values) })
}
