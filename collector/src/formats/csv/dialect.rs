//! How the rows of a CSV input are split into cells.

use csv::ReaderBuilder;
use memchr::{memchr2, memmem};

/// The refusal of a row for which [`Dialect::swallows_rows`] is true.
pub(super) const SWALLOWED_ROWS_MESSAGE: &str = "the quote that opens a cell here would swallow \
    lines that look like rows: set `quote = false` if quotes are ordinary text, or `quote = true` \
    if the cell does have several lines";

/// The delimiter and the quoting of an input.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub(super) delimiter: u8,
    /// The `quote` setting. If it is not set, quotes enclose cells, unless that is doubtful.
    pub(super) quote: Option<bool>,
}

impl Dialect {
    pub(super) fn has_quoting(self) -> bool {
        self.quote != Some(false)
    }

    /// Returns a reader that treats no row as a header, and accepts rows of any length.
    pub(super) fn row_reader(self, bytes: &[u8]) -> csv::Reader<&[u8]> {
        ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(self.delimiter)
            .quoting(self.has_quoting())
            .from_reader(bytes)
    }

    /// Returns whether the text of one `row` is probably several rows of `width` cells, from a
    /// program to which quotes are ordinary text. The sign is that each line is a whole row.
    pub(super) fn swallows_rows(self, row: &[u8], width: usize) -> bool {
        let is_line_end = |byte: &u8| matches!(byte, b'\r' | b'\n');
        let Some(first_line_end) = memchr2(b'\r', b'\n', row) else { return false };
        if self.quote.is_some() || row[first_line_end..].iter().all(is_line_end) {
            return false;
        }
        // Sentences and addresses contain commas and semicolons, so these need a stronger sign.
        let is_punctuation = matches!(self.delimiter, b',' | b';');
        let has_prose = |line: &[u8]| memmem::find(line, &[self.delimiter, b' ']).is_some();
        if is_punctuation && has_prose(&row[first_line_end..]) {
            return false;
        }
        let min_lines = if self.delimiter == b',' { 3 } else { 2 };

        let mut lines = row.split(is_line_end).filter(|line| !line.trim_ascii().is_empty());
        lines.clone().count() >= min_lines && lines.all(|line| self.is_whole_row(line, width))
    }

    /// Returns whether `line`, without quoting, has `width` cells and then only empty ones.
    fn is_whole_row(self, line: &[u8], width: usize) -> bool {
        let mut cells = line.split(|&byte| byte == self.delimiter);
        cells.by_ref().take(width).count() == width
            && cells.all(|cell| cell.trim_ascii().is_empty())
    }
}
