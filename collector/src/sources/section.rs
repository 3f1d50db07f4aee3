//! A source as the config file writes it: one table, whose keys depend on its kind.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::Deserialize;
use snapsync_common::{config::duration, net::http::parse_url};

use super::{
    CommandSource, DEFAULT_TIMEOUT, FileSource, HttpSource, Kind, Source, SqlSource,
    http::{CursorPaging, NumberPaging, Paging, header_map},
    sql::Database,
};
use crate::{Delimiter, Encoding, Format, FormatOptions, rules::OneOrMany};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { file = \"data.csv\" }")]
pub(super) struct Section {
    file: Option<OneOrMany<PathBuf>>,
    command: Option<Vec<String>>,
    http: Option<String>,
    sql: Option<String>,
    #[serde(deserialize_with = "duration::read")]
    timeout: Option<Duration>,
    format: Option<Format>,
    encoding: Option<Encoding>,
    delimiter: Option<Delimiter>,
    at: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    next: Option<String>,
    cursor: Option<CursorPaging>,
    page: Option<NumberPaging>,
    query: Option<String>,
    ca: Option<PathBuf>,
}

impl TryFrom<Section> for Source {
    type Error = String;

    fn try_from(mut section: Section) -> Result<Self, String> {
        let kind = section.take_kind()?;
        match section.first_left_over() {
            Some(key) => Err(format!("`{key}` does not go with the rest of this source")),
            None => Ok(Self { kind, timeout: section.timeout.unwrap_or(DEFAULT_TIMEOUT) }),
        }
    }
}

impl Section {
    /// Takes out the keys that the source's kind uses.
    fn take_kind(&mut self) -> Result<Kind, String> {
        if let Some(paths) = self.file.take().map(Vec::from) {
            if paths.is_empty() {
                return Err("`file` lists no file".into());
            }
            Ok(Kind::File(FileSource { paths, syntax: self.take_syntax() }))
        } else if let Some(words) = self.command.take() {
            CommandSource::new(words, self.take_syntax()).map(Kind::Command)
        } else if let Some(url) = self.http.take() {
            let paging = (self.next.take().map(Paging::Next))
                .or_else(|| self.cursor.take().map(Paging::Cursor))
                .or_else(|| self.page.take().map(Paging::Number));
            Ok(Kind::Http(Box::new(HttpSource {
                url: parse_url(&url)?,
                headers: header_map(self.headers.take().unwrap_or_default())?,
                paging: paging.unwrap_or(Paging::Link).validated()?,
                ca: self.ca.take(),
                syntax: self.take_syntax(),
            })))
        } else if let Some(url) = self.sql.take() {
            let query = self.query.take().ok_or("`sql` needs a `query`")?;
            Ok(Kind::Sql(SqlSource { database: Database::new(&url, self.ca.take())?, query }))
        } else {
            Err("a source needs one of `file`, `sql`, `http` and `command`".into())
        }
    }

    fn take_syntax(&mut self) -> FormatOptions {
        let (format, encoding) = (self.format.take(), self.encoding.take());
        FormatOptions { format, encoding, delimiter: self.delimiter.take(), at: self.at.take() }
    }

    fn first_left_over(&self) -> Option<&'static str> {
        macro_rules! first_set {
            ($($key:ident),*) => {
                [$(self.$key.is_some().then_some(stringify!($key))),*].into_iter().flatten().next()
            };
        }
        first_set!(
            command, http, sql, format, encoding, delimiter, at, headers, next, cursor, page,
            query, ca
        )
    }
}
