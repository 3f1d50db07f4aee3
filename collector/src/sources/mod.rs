//! Reads the records of a dataset from its source.
//!
//! Each kind of source is one file or folder here, and one variant of [`SourceKind`].
//!
//! - `file`: files, or standard input.
//! - `command`: the output of a program.
//! - `http`: an HTTP API.
//! - `sql`: the result of a query.
//! - `input`: reads a dataset's one source, or those of its tables.
//! - `section`: the `source` table of the config file.
//! - `context`: what every kind of source needs during one read.

mod command;
mod context;
mod file;
mod http;
mod input;
mod section;
mod sql;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use indicatif::ProgressBar;
use serde::Deserialize;
use tokio::{sync::Semaphore, time::timeout};

pub(crate) use self::input::InputReader;
pub use self::input::{Input, TableInput};
use self::{
    command::CommandSource,
    context::ReadContext,
    file::FileSource,
    http::{HttpSource, HttpState},
    sql::{Session, SqlSource},
};
use crate::{CollectError, Collection, Format, FormatOptions, RecordRules};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The `source` setting of a dataset.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "section::SourceSection")]
pub struct Source {
    kind: SourceKind,
    /// How long one read of the whole source may take.
    timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
enum SourceKind {
    File(FileSource),
    Command(CommandSource),
    Http(Box<HttpSource>),
    Sql(SqlSource),
    Function(FunctionSource),
}

type CollectResult = Result<Collection, CollectError>;

impl Source {
    /// Returns a source that reads one file. The path `-` means standard input.
    pub fn file(path: PathBuf, options: FormatOptions) -> Self {
        let source = FileSource { paths: vec![path], options };
        Self { kind: SourceKind::File(source), timeout: DEFAULT_TIMEOUT }
    }

    /// Returns a source that calls a function for its records. The simulation uses this.
    pub fn function(
        collect: impl Fn() -> BoxFuture<'static, CollectResult> + Send + Sync + 'static,
    ) -> Self {
        let source = FunctionSource(Arc::new(collect));
        Self { kind: SourceKind::Function(source), timeout: DEFAULT_TIMEOUT }
    }

    /// Makes the source's relative paths start at `folder`.
    pub fn resolve_paths(&mut self, folder: &Path) {
        match &mut self.kind {
            SourceKind::File(source) => {
                for path in &mut source.paths {
                    *path = folder.join(&path);
                }
            }
            SourceKind::Command(source) => source.program.resolve_paths(folder),
            SourceKind::Http(source) => source.ca = source.ca.as_ref().map(|ca| folder.join(ca)),
            SourceKind::Sql(source) => source.database.resolve_paths(folder),
            SourceKind::Function(_) => {}
        }
    }

    /// Returns what the settings say about how the source's text is written.
    pub fn format_options(&self) -> FormatOptions {
        match &self.kind {
            SourceKind::File(FileSource { paths, options }) => {
                let format = options.format.or_else(|| Format::from_extension(paths.first()?));
                FormatOptions { format, ..options.clone() }
            }
            SourceKind::Command(source) => source.options.clone(),
            SourceKind::Http(source) => source.options.clone(),
            SourceKind::Sql(_) | SourceKind::Function(_) => FormatOptions::default(),
        }
    }

    /// Returns whether the source's values already have types, so that `types` has no effect.
    pub(crate) fn has_typed_values(&self) -> bool {
        match &self.kind {
            SourceKind::Sql(source) => source.database.is_postgres(),
            _ => matches!(self.format_options().format, Some(Format::Json | Format::Jsonl)),
        }
    }
}

/// Writes the name that messages use for the source. It contains no secret.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            SourceKind::File(source) => f.write_str(&file::input_name(&source.paths[0])),
            SourceKind::Command(source) => f.write_str(source.name()),
            SourceKind::Http(source) => f.write_str(&source.name()),
            SourceKind::Sql(source) => write!(f, "{}", source.database),
            SourceKind::Function(_) => f.write_str("the source"),
        }
    }
}

/// Reads one source repeatedly, and keeps what is needed from one read to the next.
#[derive(Debug)]
pub struct SourceReader {
    source: Source,
    rules: RecordRules,
    /// Allows one reading thread at a time. A thread that hangs in a read cannot be stopped, so
    /// later reads wait for it instead of starting more threads.
    thread_limit: Arc<Semaphore>,
    http_state: HttpState,
}

impl SourceReader {
    /// Returns a reader that turns the data of `source` into records according to `rules`.
    pub fn new(source: Source, rules: RecordRules) -> Self {
        Self {
            source,
            rules,
            thread_limit: Arc::new(Semaphore::new(1)),
            http_state: HttpState::default(),
        }
    }

    /// Reads the whole source within its timeout. It never returns only some of the records.
    pub async fn collect(&mut self, progress: &ProgressBar) -> CollectResult {
        self.collect_in(&mut Session::for_queries(1), progress).await
    }

    /// Does the same as [`Self::collect`]. An SQL source runs its query in `session`.
    async fn collect_in(&mut self, session: &mut Session, progress: &ProgressBar) -> CollectResult {
        let time_limit = self.source.timeout;
        let context = ReadContext::new(&self.rules, time_limit, &self.thread_limit, progress);
        let collect = async {
            match &self.source.kind {
                SourceKind::File(source) => source.collect(&context).await,
                SourceKind::Command(source) => source.collect(&context).await,
                SourceKind::Http(source) => source.collect(&context, &mut self.http_state).await,
                SourceKind::Sql(source) => source.collect(&context, session).await,
                SourceKind::Function(FunctionSource(collect)) => collect().await,
            }
        };
        let Ok(result) = timeout(time_limit, collect).await else {
            let message = format!("{}: timed out after {time_limit:?} (`timeout`)", self.source);
            return Err(CollectError::Source(message));
        };
        result
    }
}

/// A function that returns the records of a dataset.
#[derive(Clone)]
struct FunctionSource(Arc<dyn Fn() -> BoxFuture<'static, CollectResult> + Send + Sync>);

impl PartialEq for FunctionSource {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for FunctionSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Function")
    }
}
