//! Decodes a row image from the binlog into the same JSON that a query of that row returns.

use std::{io, sync::Arc};

use mysql_common::{binlog::events::TableMapEvent, io::ParseBuf};

use super::{
    cells::{CellDecoder, Charsets},
    labels::{FoundLabels, MemberId},
};
use crate::model::{Row, TableSchema};

/// The size of the hidden column in which MariaDB stores the hash for a hashed index.
const HIDDEN_COLUMN_BYTES: usize = size_of::<u64>();

/// Why a row cannot be decoded.
pub(super) enum RowError {
    /// The row does not fit the table's columns.
    Mismatch(String),
    /// The label of `member` must be found first. `row` has all values but such labels.
    UnknownLabel { member: MemberId, row: Row },
}

/// The row before an update. Most of its values are the same afterwards, and are then copied.
#[derive(Default)]
pub(super) struct BeforeImage<'a> {
    pub(super) row: Option<Row>,
    /// The bytes of each value in the binlog. They are empty for NULL.
    cells: Vec<&'a [u8]>,
}

/// How the rows of one table are stored in the binlog.
#[derive(Debug)]
pub(super) struct RowLayout {
    table: Arc<TableSchema>,
    /// One decoder for each column in the binlog. Hidden columns follow the table's own columns.
    cells: Vec<CellDecoder>,
}

impl RowLayout {
    /// Pairs the columns in `event` with those of `table`. The error says how they differ.
    pub(super) fn new(
        event: &TableMapEvent<'_>,
        table: &Arc<TableSchema>,
        charsets: &Charsets,
        found_labels: &FoundLabels,
    ) -> Result<Self, String> {
        let logged = event.columns_count() as usize;
        let declared = table.columns.len();
        let max_hidden = table.indexes.values().filter(|index| index.is_hashed).count();
        if logged < declared || logged > declared + max_hidden {
            return Err(format!("the binlog has {logged} columns, and the table {declared}"));
        }
        let cells = (0..logged)
            .map(|index| {
                CellDecoder::new(event, index, table.columns.get(index), charsets, found_labels)
            })
            .collect::<Result<_, _>>()?;
        Ok(Self { table: table.clone(), cells })
    }

    /// Reads the row before a change into `before`.
    pub(super) fn read_before<'a>(
        &'a self,
        data: &mut ParseBuf<'a>,
        before: &mut BeforeImage<'a>,
    ) -> Result<(), RowError> {
        before.cells.clear();
        before.cells.resize(self.cells.len(), &[]);
        let read_cell = |index: usize, data: &mut ParseBuf<'a>, out: &mut Vec<u8>| {
            let start = data.0;
            let result = self.cells[index].decode(&self.table.columns[index], data, out);
            before.cells[index] = &start[..start.len() - data.len()];
            result
        };
        before.row = Some(self.read_row(data, read_cell)?);
        Ok(())
    }

    /// Reads the row after a change.
    pub(super) fn read_after<'a>(
        &'a self,
        data: &mut ParseBuf<'a>,
        before: &BeforeImage<'a>,
    ) -> Result<Row, RowError> {
        self.read_row(data, |index, data, out| {
            // A value's first bytes decide its length, so these bytes can only be the same value.
            if let Some(row) = &before.row
                && !before.cells[index].is_empty()
                && let Some(rest) = data.0.strip_prefix(before.cells[index])
            {
                data.0 = rest;
                out.extend_from_slice(row.value_at(index).as_bytes());
                return Ok(None);
            }
            self.cells[index].decode(&self.table.columns[index], data, out)
        })
    }

    /// Reads one full row image from the front of `data`. `read_cell` does what
    /// [`CellDecoder::decode`] does, for the column with the given index.
    ///
    /// An image is a bitmap of the columns that are NULL, followed by the values of the others.
    fn read_row<'a>(
        &self,
        data: &mut ParseBuf<'a>,
        mut read_cell: impl FnMut(usize, &mut ParseBuf<'a>, &mut Vec<u8>) -> io::Result<Option<usize>>,
    ) -> Result<Row, RowError> {
        let truncated = || RowError::Mismatch("a row is cut short".into());
        let null_bitmap = data.checked_eat(self.cells.len().div_ceil(8)).ok_or_else(truncated)?;
        let is_null = |index: usize| null_bitmap[index / 8] >> (index % 8) & 1 == 1;
        let mut unknown_label = None;
        let row = Row::build(&self.table.header, |index, out| {
            if is_null(index) {
                out.extend_from_slice(b"null");
                return Ok(());
            }
            if let Some(member) = read_cell(index, data, out).map_err(|error| error.to_string())? {
                unknown_label = Some(MemberId { column: index, member });
            }
            Ok(())
        });
        let row = row.map_err(RowError::Mismatch)?;
        let hidden_columns = self.table.columns.len()..self.cells.len();
        let hidden_values = hidden_columns.filter(|&index| !is_null(index)).count();
        data.checked_eat(hidden_values * HIDDEN_COLUMN_BYTES).ok_or_else(truncated)?;
        match unknown_label {
            Some(member) => Err(RowError::UnknownLabel { member, row }),
            None => Ok(row),
        }
    }
}
