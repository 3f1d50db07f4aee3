//! Decodes a row image from the binlog into the same JSON that a query of that row returns.

use std::sync::Arc;

use mysql_common::{binlog::events::TableMapEvent, io::ParseBuf};

use super::cells::CellDecoder;
use crate::model::{Row, TableSchema};

/// The size of the hidden column in which MariaDB stores the hash for a hashed index.
const HIDDEN_COLUMN_BYTES: usize = size_of::<u64>();

/// How the rows of one table are stored in the binlog.
#[derive(Debug)]
pub(super) struct RowLayout {
    table: Arc<TableSchema>,
    /// One decoder for each column in the binlog. Hidden columns follow the table's own columns.
    cells: Vec<CellDecoder>,
}

impl RowLayout {
    /// Pairs the columns in `event` with those of `table`. The error says how they differ.
    pub(super) fn new(event: &TableMapEvent<'_>, table: &Arc<TableSchema>) -> Result<Self, String> {
        let logged = event.columns_count() as usize;
        let declared = table.columns.len();
        let max_hidden = table.indexes.values().filter(|index| index.is_hashed).count();
        if logged < declared || logged > declared + max_hidden {
            return Err(format!("the binlog has {logged} columns, and the table {declared}"));
        }
        let cells = (0..logged)
            .map(|index| CellDecoder::new(event, index, table.columns.get(index)))
            .collect::<Result<_, _>>()?;
        Ok(Self { table: table.clone(), cells })
    }

    /// Reads one full row image from the front of `data`.
    ///
    /// An image is a bitmap of the columns that are NULL, followed by the values of the others.
    pub(super) fn read_row<'a>(&'a self, data: &mut ParseBuf<'a>) -> Result<Row, String> {
        const TRUNCATED: &str = "a row is cut short";
        let null_bitmap = data.checked_eat(self.cells.len().div_ceil(8)).ok_or(TRUNCATED)?;
        let is_null = |index: usize| null_bitmap[index / 8] >> (index % 8) & 1 == 1;
        let row = Row::build(&self.table.header, |index, out| {
            if is_null(index) {
                out.extend_from_slice(b"null");
                return Ok(());
            }
            let column = &self.table.columns[index];
            self.cells[index].decode(column, data, out).map_err(|error| error.to_string())
        })?;
        let hidden_columns = self.table.columns.len()..self.cells.len();
        let hidden_values = hidden_columns.filter(|&index| !is_null(index)).count();
        data.checked_eat(hidden_values * HIDDEN_COLUMN_BYTES).ok_or(TRUNCATED)?;
        Ok(row)
    }
}
