//! Reads a zip archive, and chooses the data file in it.

use std::{
    fmt::Display,
    io::{BufRead, BufReader, Cursor, Read},
};

use memchr::memrchr;
use zip::{ZipArchive, read::ZipFile, result::ZipError};

use super::{Format, error::ParseError, file_stem, unpack::unpacks_past_limit};
use crate::{
    Limits,
    publish::collection::record_too_large,
    quoting::{Quoted, quoted_list},
};

/// The names of the documentation that comes with data, without their extensions.
const DOCUMENTATION_NAMES: [&str; 5] = ["readme", "license", "licence", "copyright", "notice"];
const DOCUMENTATION_EXTENSIONS: [&str; 3] = [".md", ".pdf", ".html"];

const SMALL_FILE_SIZE: u64 = 1 << 20;

/// A file in an archive. Reading it unpacks it.
pub(super) type Member<'a, 'b> = ZipFile<'a, Cursor<&'b [u8]>>;

/// A zip archive in memory.
pub(super) struct Archive<'a> {
    zip: ZipArchive<Cursor<&'a [u8]>>,
    /// The paths of the files in it.
    paths: Vec<String>,
}

impl<'a> Archive<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let zip = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
        if zip.has_duplicate_names() {
            return Err(damaged("two files in it have the same name"));
        }
        let names = zip.file_names().map(|name| name.map(String::from));
        let mut paths: Vec<_> = names.collect::<Result<_, _>>().map_err(damaged)?;
        paths.retain(|path| !path.ends_with('/'));
        Ok(Self { zip, paths })
    }

    /// Returns whether the archive is a document of Microsoft Office or LibreOffice.
    pub(super) fn is_office_document(&self) -> bool {
        self.has_member("[Content_Types].xml") || self.is_open_document()
    }

    /// Returns whether the archive is a document in LibreOffice's own format.
    pub(super) fn is_open_document(&self) -> bool {
        self.has_member("mimetype") && self.has_member("META-INF/manifest.xml")
    }

    pub(super) fn has_member(&self, path: &str) -> bool {
        self.paths.iter().any(|own_path| own_path == path)
    }

    /// Returns the path of the file to read. `wanted` is its path, or its name without the folder.
    pub(super) fn choose_member(&self, wanted: Option<&str>) -> Result<String, ParseError> {
        let is_candidate = |path: &&String| match wanted {
            Some(wanted) => file_name(path) == wanted,
            None => may_be_data(file_name(path)),
        };
        if let Some(path) = wanted.filter(|path| self.has_member(path)) {
            return Ok(path.into());
        }
        let candidates: Vec<_> = self.paths.iter().filter(is_candidate).collect();
        let cause = match (&candidates[..], wanted) {
            ([only], _) => return Ok(only.to_string()),
            ([], Some(wanted)) => format!(
                "`member` is {}, but the archive has [{}]",
                Quoted(wanted),
                quoted_list(&self.paths)
            ),
            ([], None) => format!(
                "the archive seems to have no data file: set `member` to one of [{}]",
                quoted_list(&self.paths)
            ),
            _ => format!(
                "the archive has several files: set `member` to one of [{}]",
                quoted_list(candidates)
            ),
        };
        Err(ParseError::WholeInput(cause))
    }

    pub(super) fn member(&mut self, path: &str) -> Result<Member<'_, 'a>, ParseError> {
        let position = self.zip.file_names().position(|name| name.is_ok_and(|name| name == path));
        let index = position.ok_or_else(|| damaged(format!("it lacks {}", Quoted(path))))?;
        self.zip.by_index(index).map_err(explain)
    }

    /// Returns the start of a small text file, such as a manifest.
    pub(super) fn read_start(&mut self, path: &str) -> Result<String, ParseError> {
        let mut bytes = Vec::new();
        self.member(path)?.take(SMALL_FILE_SIZE).read_to_end(&mut bytes).map_err(damaged)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// Unpacks all files of a spreadsheet without keeping them, and fails if they are too large.
    ///
    /// An XML parser holds each text in memory whole, so this must come before it.
    pub(super) fn check_xml_sizes(&mut self, limits: Limits) -> Result<(), ParseError> {
        let too_large = || Err(ParseError::WholeInput(unpacks_past_limit(limits)));
        if self.zip.decompressed_size().is_some_and(|size| size > limits.dataset.0.into()) {
            return too_large();
        }
        // The sizes that the archive declares may be wrong.
        let mut total_size = 0;
        for index in 0..self.zip.len() {
            let mut member = BufReader::new(self.zip.by_index(index).map_err(explain)?);
            let mut size_since_tag = 0;
            while let piece @ [_, ..] = member.fill_buf().map_err(damaged)? {
                let size = piece.len();
                size_since_tag = match memrchr(b'<', piece) {
                    Some(offset) => size - offset,
                    None => size_since_tag + size,
                };
                member.consume(size);
                total_size += size as u64;
                if total_size > limits.dataset.0 {
                    return too_large();
                }
                if size_since_tag as u64 > limits.max_record_text() {
                    return Err(ParseError::WholeInput(record_too_large(limits)));
                }
            }
        }
        Ok(())
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Returns false for documentation, and for the hidden files that macOS adds.
fn may_be_data(file_name: &str) -> bool {
    let name = file_name.to_ascii_lowercase();
    let has_data_extension = Format::from_file_name(&name).is_some();
    let is_documentation = DOCUMENTATION_NAMES.contains(&file_stem(&name))
        || DOCUMENTATION_EXTENSIONS.iter().any(|extension| name.ends_with(extension));
    !name.starts_with('.') && (has_data_extension || !is_documentation)
}

fn explain(error: ZipError) -> ParseError {
    match error {
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => {
            ParseError::WholeInput(format!(
                "{error}: pack it with the usual method, Deflate, and without a password"
            ))
        }
        _ => damaged(error),
    }
}

fn damaged(cause: impl Display) -> ParseError {
    let cause = format!("this spreadsheet or zip archive is damaged or cut short: {cause}");
    ParseError::WholeInput(cause)
}
