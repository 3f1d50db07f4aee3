//! Finds the delimiter of a CSV file that has no header, and whose columns the settings name.

use csv::ByteRecord;

use super::{
    dialect::Dialect,
    search::{HeaderCandidate, HeaderSearch, is_padded},
    start::FirstBlock,
};
use crate::{formats::error::ParseError, quoting::quoted_list};

/// Returns a header with these `names`, which stands before the first line.
///
/// The delimiter is the one that gives each of the first rows a cell for every name.
pub(super) fn header_from_names(
    names: &[String],
    first_block: &FirstBlock,
    search: &HeaderSearch<'_>,
) -> Result<HeaderCandidate, ParseError> {
    let first_rows = |dialect: Dialect| {
        let rows = search.line_starts().iter().map(move |&start| {
            let mut row = ByteRecord::new();
            // This cannot fail: the input is in memory, and any bytes are a valid row.
            let _ = dialect.row_reader(&first_block.bytes[start..]).read_byte_record(&mut row);
            row
        });
        rows.filter(|row| row.iter().any(|cell| !cell.trim_ascii().is_empty()))
    };
    let fits = |row: &ByteRecord| {
        let mut extra_cells = row.iter().skip(names.len());
        row.len() >= names.len() && extra_cells.all(|cell| cell.trim_ascii().is_empty())
    };
    // If the number of names is wrong, the rows' errors are clearest with the commonest delimiter.
    let score = |dialect: Dialect| {
        let fitting_rows =
            if names.len() > 1 { first_rows(dialect).filter(fits).count() } else { 0 };
        let cells: usize = first_rows(dialect).map(|row| row.len()).sum();
        (fitting_rows, cells)
    };
    let scores: Vec<_> = search.dialects().iter().map(|&each| (each, score(each))).collect();

    // `max_by_key` returns the last of equal items, so the preferred delimiter must come last.
    let best = scores.iter().rev().max_by_key(|(_, score)| *score);
    let &(dialect, (fitting_rows, _)) = best.expect("at least one delimiter is tried");
    let equally_good = scores.iter().filter(|(_, (rows, _))| *rows == fitting_rows);
    let delimiters: Vec<_> =
        equally_good.map(|(each, _)| char::from(each.delimiter).to_string()).collect();
    if fitting_rows > 0 && delimiters.len() > 1 {
        return Err(ParseError::WholeInput(format!(
            "each of [{}] splits the rows into {} cells: set `delimiter`",
            quoted_list(delimiters),
            names.len()
        )));
    }
    let is_padded = first_rows(dialect).all(|row| is_padded(&row));
    let names = names.iter().map(|name| name.trim().into()).collect();
    Ok(HeaderCandidate { dialect, start: 0, end: 0, names, is_padded })
}
