//! Reads the `source` table of the config file. Which keys it may have depends on its kind.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Deserializer};
use snapsync_common::{
    config::{duration, one_or_many},
    net::http::{parse_headers, parse_url},
};

use super::{
    BucketOptions, CommandSource, DEFAULT_TIMEOUT, FileSource, HttpSource, S3Source, Source,
    SourceKind, SqlSource,
    http::{CursorPaging, NumberPaging, Paging},
    sql::Database,
};
use crate::{Delimiter, Encoding, Format, FormatOptions};

/// The keys of every kind of source.
///
/// Each kind takes out the keys that it uses. A key that remains is an error.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { file = \"data.csv\" }")]
pub(super) struct SourceSection {
    #[serde(deserialize_with = "read_paths")]
    file: Option<Vec<PathBuf>>,
    command: Option<Vec<String>>,
    http: Option<String>,
    s3: Option<String>,
    sql: Option<String>,
    #[serde(deserialize_with = "duration::read")]
    timeout: Option<Duration>,
    format: Option<Format>,
    encoding: Option<Encoding>,
    delimiter: Option<Delimiter>,
    quote: Option<bool>,
    skip: Option<u32>,
    at: Option<String>,
    columns: Option<Vec<String>>,
    comment: Option<String>,
    keyed: Option<bool>,
    sheet: Option<String>,
    member: Option<String>,
    endpoint: Option<String>,
    region: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    next: Option<String>,
    cursor: Option<CursorPaging>,
    page: Option<NumberPaging>,
    ignore_body_errors: Option<bool>,
    query: Option<String>,
    ca: Option<PathBuf>,
}

fn read_paths<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<PathBuf>>, D::Error> {
    one_or_many(deserializer).map(Some)
}

impl TryFrom<SourceSection> for Source {
    type Error = String;

    fn try_from(mut section: SourceSection) -> Result<Self, String> {
        let kind = section.take_kind()?;
        if let Some(key) = section.first_unused_key() {
            return Err(format!("`{key}` does not go with the rest of this source"));
        }
        Ok(Self { kind, timeout: section.timeout.unwrap_or(DEFAULT_TIMEOUT) })
    }
}

impl SourceSection {
    /// Decides which kind of source this is, and takes out the keys that this kind uses.
    fn take_kind(&mut self) -> Result<SourceKind, String> {
        if let Some(paths) = self.file.take() {
            if paths.is_empty() {
                return Err("`file` lists no file".into());
            }
            return Ok(SourceKind::File(FileSource { paths, options: self.take_format_options() }));
        }
        if let Some(command_line) = self.command.take() {
            let source = CommandSource::new(command_line, self.take_format_options())?;
            return Ok(SourceKind::Command(source));
        }
        if let Some(url) = self.http.take() {
            let source = HttpSource {
                url: parse_url(&url)?,
                headers: parse_headers(self.headers.take().unwrap_or_default())?,
                paging: self.take_paging().validated()?,
                ignore_body_errors: self.ignore_body_errors.take().unwrap_or(false),
                ca: self.ca.take(),
                options: self.take_format_options(),
            };
            return Ok(SourceKind::Http(Box::new(source)));
        }
        if let Some(address) = self.s3.take() {
            let bucket =
                BucketOptions { endpoint: self.endpoint.take(), region: self.region.take() };
            let source =
                S3Source::new(&address, bucket, self.ca.take(), self.take_format_options())?;
            return Ok(SourceKind::S3(Box::new(source)));
        }
        if let Some(url) = self.sql.take() {
            let query = self.query.take().ok_or("`sql` needs a `query`")?;
            let database = Database::parse(&url, self.ca.take())?;
            return Ok(SourceKind::Sql(SqlSource { database, query }));
        }
        Err("a source needs one of `file`, `sql`, `http`, `s3` and `command`".into())
    }

    /// Takes out one paging key. If there are several, the others remain and cause an error.
    fn take_paging(&mut self) -> Paging {
        if let Some(pointer) = self.next.take() {
            Paging::NextUrl(pointer)
        } else if let Some(cursor) = self.cursor.take() {
            Paging::Cursor(cursor)
        } else if let Some(number) = self.page.take() {
            Paging::Number(number)
        } else {
            Paging::LinkHeader
        }
    }

    fn take_format_options(&mut self) -> FormatOptions {
        FormatOptions {
            format: self.format.take(),
            encoding: self.encoding.take(),
            delimiter: self.delimiter.take(),
            quote: self.quote.take(),
            skip: self.skip.take(),
            at: self.at.take(),
            columns: self.columns.take(),
            comment: self.comment.take(),
            keyed: self.keyed.take(),
            sheet: self.sheet.take(),
            member: self.member.take(),
        }
    }

    /// Returns the first key that is still set after [`Self::take_kind`], other than `timeout`.
    fn first_unused_key(&self) -> Option<&'static str> {
        let keys = [
            ("command", self.command.is_some()),
            ("http", self.http.is_some()),
            ("s3", self.s3.is_some()),
            ("sql", self.sql.is_some()),
            ("format", self.format.is_some()),
            ("encoding", self.encoding.is_some()),
            ("delimiter", self.delimiter.is_some()),
            ("quote", self.quote.is_some()),
            ("skip", self.skip.is_some()),
            ("at", self.at.is_some()),
            ("columns", self.columns.is_some()),
            ("comment", self.comment.is_some()),
            ("keyed", self.keyed.is_some()),
            ("sheet", self.sheet.is_some()),
            ("member", self.member.is_some()),
            ("endpoint", self.endpoint.is_some()),
            ("region", self.region.is_some()),
            ("headers", self.headers.is_some()),
            ("next", self.next.is_some()),
            ("cursor", self.cursor.is_some()),
            ("page", self.page.is_some()),
            ("ignore_body_errors", self.ignore_body_errors.is_some()),
            ("query", self.query.is_some()),
            ("ca", self.ca.is_some()),
        ];
        keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
    }
}
