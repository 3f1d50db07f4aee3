//! Finds the header line and the delimiter of a CSV file.
//!
//! Both are found in one search. The header is the first line in which some delimiter makes the
//! name of each key field a whole cell.

use std::{cmp::Reverse, collections::BTreeSet, iter::once};

use csv::{ByteRecord, StringRecord};
use memchr::memchr2_iter;

use super::row_reader;
use crate::{
    CellType, Delimiter, RecordRules,
    formats::{
        blocks::line_at,
        error::ParseError,
        parser::{InputParser, NOT_UTF8_MESSAGE},
    },
    quoting::{Quoted, quoted_list},
};

/// The delimiters that are tried when the settings name none, in order of preference.
const DEFAULT_DELIMITERS: [u8; 4] = *b",;\t|";
/// How many non-empty lines are searched for the header.
const MAX_SEARCHED_LINES: usize = 50;
/// How many lines at the top are considered for the error that says that no header was found.
const MAX_LINES_FOR_HINT: usize = 5;

/// The layout of a CSV file, as its header line shows it.
pub(super) struct Header {
    pub(super) delimiter: u8,
    /// The columns in order. `None` is a column without a name, whose cells must be empty.
    pub(super) columns: Vec<Option<Column>>,
    pub(super) key_columns: Vec<Column>,
    /// Whether a space follows every delimiter, as in `code, name`. If so, cells are trimmed.
    pub(super) is_padded: bool,
    /// The offset at which the header ends and the rows start.
    pub(super) end: usize,
    /// The column names as the file spells them.
    original_names: Vec<String>,
}

/// A column that has a name.
pub(super) struct Column {
    /// The index of its cell in a row.
    pub(super) index: usize,
    pub(super) name: String,
    /// The text that comes before its value in a JSON object: `"name":`.
    pub(super) json_prefix: String,
    pub(super) cell_type: CellType,
}

/// A possible header: one line, split by one delimiter.
struct HeaderCandidate {
    delimiter: u8,
    start: usize,
    end: usize,
    names: Vec<String>,
    is_padded: bool,
}

impl HeaderCandidate {
    /// Reads the line that begins at the offset `start`.
    fn read(first_block: &[u8], start: usize, delimiter: u8) -> Self {
        let mut reader = row_reader(&first_block[start..], delimiter);
        let mut row = ByteRecord::new();
        // This cannot fail: the input is in memory, and any bytes are a valid row.
        let _ = reader.read_byte_record(&mut row);
        Self {
            delimiter,
            start,
            end: start + reader.position().byte() as usize,
            names: row.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect(),
            is_padded: row.len() > 1 && row.iter().skip(1).all(|cell| cell.starts_with(b" ")),
        }
    }

    fn non_empty_cells(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }

    /// Returns the index of the column `wanted`. If none matches exactly, letter case is ignored.
    fn column_index(&self, wanted: &str) -> Option<usize> {
        let lowercase = wanted.to_lowercase();
        let exact = self.names.iter().position(|name| name == wanted);
        exact.or_else(|| self.names.iter().position(|name| name.to_lowercase() == lowercase))
    }
}

/// The search for the header in the first block of a file.
struct HeaderSearch<'a> {
    first_block: &'a [u8],
    /// The offsets of the non-empty lines that are searched.
    line_starts: Vec<usize>,
    delimiters: Vec<u8>,
}

impl<'a> HeaderSearch<'a> {
    fn new(first_block: &'a [u8], delimiter: Option<Delimiter>) -> Self {
        let delimiters = match delimiter {
            Some(delimiter) => vec![delimiter.0],
            None => DEFAULT_DELIMITERS.to_vec(),
        };
        let after_line_ends = memchr2_iter(b'\n', b'\r', first_block).map(|offset| offset + 1);
        let has_text = |start: &usize| {
            first_block.get(*start).is_some_and(|byte| !matches!(byte, b'\r' | b'\n'))
        };
        let line_starts =
            once(0).chain(after_line_ends).filter(has_text).take(MAX_SEARCHED_LINES).collect();
        Self { first_block, line_starts, delimiters }
    }

    /// Returns the first line that names all `key_fields`.
    fn find_line_with(&self, key_fields: &[String]) -> Option<HeaderCandidate> {
        let has_key = |candidate: &HeaderCandidate| {
            key_fields.iter().all(|field| candidate.column_index(field).is_some())
        };
        let mut candidates =
            self.line_starts.iter().filter_map(|&start| self.best_split(start, has_key));
        let first = candidates.next()?;
        // A line with only the key's name may be a title, so a later, wider line is preferred.
        if first.non_empty_cells() == 1 {
            let wider = candidates.find(|later| later.non_empty_cells() > 1);
            return Some(wider.unwrap_or(first));
        }
        Some(first)
    }

    /// Returns the line that was most likely meant as the header: the first with the most cells.
    fn most_likely_line(&self) -> Option<HeaderCandidate> {
        let first_starts = self.line_starts.iter().take(MAX_LINES_FOR_HINT);
        let candidates = first_starts.filter_map(|&start| self.best_split(start, |_| true));
        candidates.min_by_key(|candidate| Reverse(candidate.names.len()))
    }

    /// Splits a line by each delimiter, and returns the acceptable result with the most non-empty
    /// cells.
    fn best_split(
        &self,
        start: usize,
        is_acceptable: impl Fn(&HeaderCandidate) -> bool,
    ) -> Option<HeaderCandidate> {
        // `max_by_key` returns the last of equal items, so the preferred delimiter must come last.
        let delimiters = self.delimiters.iter().rev();
        let splits = delimiters.map(|&byte| HeaderCandidate::read(self.first_block, start, byte));
        splits.filter(is_acceptable).max_by_key(HeaderCandidate::non_empty_cells)
    }

    /// Returns whether the line directly above `header` looks like a data row.
    ///
    /// The lines above the header are skipped, so such a row would be lost without an error.
    fn has_row_above(&self, header: &HeaderCandidate) -> bool {
        let Some(&start) = self.line_starts.iter().rfind(|&&start| start < header.start) else {
            return false;
        };
        let above = HeaderCandidate::read(self.first_block, start, header.delimiter);
        let gap = self.first_block.get(above.end..header.start);
        let is_adjacent = matches!(gap, Some(b"" | b"\n"));
        let is_comment = self.first_block[start..].starts_with(b"#");
        is_adjacent && !is_comment && above.non_empty_cells() >= header.non_empty_cells()
    }

    /// Returns an error that gives the most likely reason why no header was found.
    fn explain_failure(&self, parser: &InputParser<'_>) -> ParseError {
        let Some(likely) = self.most_likely_line() else {
            return ParseError::WholeInput("there is no header".into());
        };
        let searched = &self.first_block[..likely.end];
        if let Err(error) = parser.check_text(searched, 1) {
            return error;
        }
        let line = line_at(self.first_block, 1, likely.start);
        // UTF-16 without a byte-order mark can be valid UTF-8, but it has NUL bytes.
        if searched.contains(&0) {
            return ParseError::AtLine(line, NOT_UTF8_MESSAGE.into());
        }
        let hint = if self.first_block.trim_ascii_start().starts_with(b"{") {
            "; this looks like JSON, so set `format`"
        } else if likely.names.len() == 1 {
            "; is `delimiter` or `format` needed?"
        } else {
            ""
        };
        let key = quoted_list(parser.rules.key.names());
        let columns = quoted_list(&likely.names);
        let cause = format!("no header has the key {key}; the columns here are [{columns}]{hint}");
        ParseError::AtLine(line, cause)
    }
}

impl Header {
    /// Finds the header in the first block of a file. `delimiter` is the one from the settings.
    pub(super) fn find(
        parser: &InputParser<'_>,
        first_block: &[u8],
        delimiter: Option<Delimiter>,
    ) -> Result<Self, ParseError> {
        let search = HeaderSearch::new(first_block, delimiter);
        let Some(found) = search.find_line_with(parser.rules.key.names()) else {
            return Err(search.explain_failure(parser));
        };
        parser.check_text(&first_block[..found.end], 1)?;

        let header_error = |cause| ParseError::AtLine(line_at(first_block, 1, found.start), cause);
        if search.has_row_above(&found) {
            let cause = "this looks like the header, but the line above it looks like a row: \
                         move the header to the top, or put an empty line above it";
            return Err(header_error(cause.into()));
        }
        Self::new(parser.rules, &found).map_err(header_error)
    }

    fn new(rules: &RecordRules, found: &HeaderCandidate) -> Result<Self, String> {
        let index_of = |name: &str| {
            found.column_index(name).ok_or_else(|| {
                let columns = quoted_list(&found.names);
                format!("`types` names {}, but the columns are [{columns}]", Quoted(name))
            })
        };

        // A column that the settings name takes their spelling, so that a change of letter case in
        // the file does not change the records.
        let mut names = found.names.clone();
        let mut cell_types = vec![CellType::String; names.len()];
        for (name, cell_type) in &rules.types {
            let index = index_of(name)?;
            names[index].clone_from(name);
            cell_types[index] = *cell_type;
        }
        let mut key_indexes = Vec::new();
        for name in rules.key.names() {
            let index = index_of(name)?;
            names[index].clone_from(name);
            key_indexes.push(index);
        }

        let mut seen = BTreeSet::new();
        for name in &names {
            if !name.is_empty() && !seen.insert(name) {
                return Err(format!("two columns are called {}", Quoted(name)));
            }
        }

        let column = |index: usize| Column {
            index,
            name: names[index].clone(),
            json_prefix: format!("{}:", serde_json::Value::from(names[index].as_str())),
            cell_type: cell_types[index],
        };
        let column_if_named = |index: usize| (!names[index].is_empty()).then(|| column(index));
        // Unnamed columns at the end are left out, so a row does not need cells for them.
        let last_named = names.iter().rposition(|name| !name.is_empty());
        let width = last_named.map_or(0, |index| index + 1);
        Ok(Self {
            delimiter: found.delimiter,
            columns: (0..width).map(column_if_named).collect(),
            key_columns: key_indexes.into_iter().map(column).collect(),
            is_padded: found.is_padded,
            end: found.end,
            original_names: found.names.clone(),
        })
    }

    /// Returns whether `row` repeats the header, which happens when files are concatenated.
    pub(super) fn is_repeated_by(&self, row: &StringRecord) -> bool {
        self.columns.len() > 1 && row.iter().map(str::trim).eq(&self.original_names)
    }
}
