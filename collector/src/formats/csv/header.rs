//! Finds the header and the delimiter together: they are what makes the key's name a whole cell.

use std::{cmp::Reverse, collections::BTreeSet};

use csv::{ByteRecord, StringRecord};
use memchr::memchr2_iter;

use crate::{
    CellType, Delimiter,
    error::{Flaw, Quoted, list},
    formats::{Job, NOT_UTF8, blocks::Lines},
};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header may be.
const SEARCHED_LINES: usize = 50;

pub(super) struct Header {
    pub(super) delimiter: u8,
    /// `None` for a column without a name, whose cells must be empty.
    pub(super) columns: Vec<Option<Column>>,
    /// The key's columns, with their indexes.
    pub(super) key: Vec<(usize, Column)>,
    /// Whether a space follows every delimiter, as in `code, name`. Cells are then trimmed.
    pub(super) padded: bool,
    /// Where the rows start.
    pub(super) end: usize,
    as_written: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Column {
    pub(super) name: String,
    /// The name as it starts a JSON field: `"name":`.
    pub(super) label: String,
    pub(super) kind: CellType,
}

/// One line, read with one delimiter.
struct Candidate {
    delimiter: u8,
    start: usize,
    end: usize,
    names: Vec<String>,
    padded: bool,
}

impl Candidate {
    fn read(top: &[u8], start: usize, delimiter: u8) -> Self {
        let (mut reader, mut row) = (super::reader(&top[start..], delimiter), ByteRecord::new());
        let _bytes_always_parse = reader.read_byte_record(&mut row);
        Self {
            delimiter,
            start,
            end: start + reader.position().byte() as usize,
            names: row.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect(),
            padded: row.len() > 1 && row.iter().skip(1).all(|cell| cell.starts_with(b" ")),
        }
    }

    fn filled(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }

    /// The column that is called `name`, in that letter case or else in another.
    fn position(&self, name: &str) -> Option<usize> {
        let lowercase = name.to_lowercase();
        let exact = self.names.iter().position(|own| own == name);
        exact.or_else(|| self.names.iter().position(|own| own.to_lowercase() == lowercase))
    }
}

impl Header {
    /// Finds the header in `top`, the start of the text.
    pub(super) fn find(
        job: &Job<'_>,
        top: &[u8],
        delimiter: Option<Delimiter>,
    ) -> Result<Self, Flaw> {
        let delimiters = delimiter.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter.0]);
        let after_line_ends = memchr2_iter(b'\n', b'\r', top).map(|at| at + 1);
        let starts = [0].into_iter().chain(after_line_ends);
        let starts: Vec<_> = (starts
            .filter(|&at| top.get(at).is_some_and(|byte| !b"\r\n".contains(byte))))
        .take(SEARCHED_LINES)
        .collect();
        // The widest reading of a line, among those that pass a test.
        let widest = |start, wanted: &dyn Fn(&Candidate) -> bool| {
            let readings =
                delimiters.iter().rev().map(|&delimiter| Candidate::read(top, start, delimiter));
            readings.filter(wanted).max_by_key(Candidate::filled)
        };
        let has_key =
            |line: &Candidate| job.rules.key.0.iter().all(|field| line.position(field).is_some());
        let mut candidates = starts.iter().filter_map(|&start| widest(start, &has_key));
        let Some(mut found) = candidates.next() else {
            let lines = starts.iter().take(5).filter_map(|&start| widest(start, &|_| true));
            return Err(not_found(job, top, lines.min_by_key(|line| Reverse(line.names.len()))));
        };
        // A title can be the key's name and nothing else.
        if found.filled() == 1 {
            found = candidates.find(|later| later.filled() > 1).unwrap_or(found);
        }

        job.text(&top[..found.end], 1)?;
        let flaw = |cause| Flaw::At(Lines::new(top, 1).at(found.start), cause);
        let above = starts.iter().rfind(|&&start| start < found.start);
        if above.is_some_and(|&start| {
            is_row_above(&Candidate::read(top, start, found.delimiter), &found, top)
        }) {
            return Err(flaw(
                "this looks like the header, but the line above it looks like a row: \
                 move the header to the top, or put an empty line above it"
                    .into(),
            ));
        }
        Self::new(job, &found).map_err(flaw)
    }

    fn new(job: &Job<'_>, found: &Candidate) -> Result<Self, String> {
        // Columns that the settings name take that spelling, so the file's letter case is no change.
        let mut names = found.names.clone();
        let position = |name: &String| {
            found.position(name).ok_or_else(|| {
                format!(
                    "`types` names {}, but the columns are [{}]",
                    Quoted(name),
                    list(&found.names)
                )
            })
        };
        let mut kinds = vec![CellType::String; names.len()];
        for (name, kind) in &job.rules.types {
            let index = position(name)?;
            (names[index], kinds[index]) = (name.clone(), *kind);
        }
        let key = job.rules.key.0.iter().map(position).collect::<Result<Vec<_>, _>>()?;
        for (index, name) in key.iter().zip(&job.rules.key.0) {
            names[*index].clone_from(name);
        }
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            return Err(format!("two columns are called {}", Quoted(name)));
        }

        let column = |index: usize| {
            let name = names[index].clone();
            Column {
                label: format!("{}:", serde_json::Value::from(&*name)),
                name,
                kind: kinds[index],
            }
        };
        let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Ok(Self {
            delimiter: found.delimiter,
            columns: (0..width)
                .map(|index| (!names[index].is_empty()).then(|| column(index)))
                .collect(),
            key: key.into_iter().map(|index| (index, column(index))).collect(),
            padded: found.padded,
            end: found.end,
            as_written: found.names.clone(),
        })
    }

    /// Whether `row` is the header again, as where files were joined end to end.
    pub(super) fn is_repeated_by(&self, row: &StringRecord) -> bool {
        self.columns.len() > 1 && row.iter().map(str::trim).eq(&self.as_written)
    }
}

/// Whether `line` touches the header and fills its columns, so that skipping it could lose data.
fn is_row_above(line: &Candidate, header: &Candidate, top: &[u8]) -> bool {
    let touches = matches!(top.get(line.end..header.start), Some(b"" | b"\n"));
    touches && line.filled() >= header.filled() && !top[line.start..].starts_with(b"#")
}

fn not_found(job: &Job<'_>, top: &[u8], likeliest: Option<Candidate>) -> Flaw {
    let Some(likeliest) = likeliest else { return Flaw::Whole("there is no header".into()) };
    if let Err(flaw) = job.text(&top[..likeliest.end], 1) {
        return flaw;
    }
    let line = Lines::new(top, 1).at(likeliest.start);
    if top[..likeliest.end].contains(&0) {
        return Flaw::At(line, NOT_UTF8.into());
    }
    let hint = match likeliest.names.len() {
        _ if top.trim_ascii_start().starts_with(b"{") => "; this looks like JSON, so set `format`",
        1 => "; is `delimiter` or `format` needed?",
        _ => "",
    };
    let (key, columns) = (list(&job.rules.key.0), list(&likeliest.names));
    Flaw::At(line, format!("no header has the key {key}; the columns here are [{columns}]{hint}"))
}
