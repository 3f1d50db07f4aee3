//! Where records come from. Each kind of source is one file or folder here, and one line in [`Kind`].

mod command;
mod file;
mod http;
mod reading;
mod section;
pub mod sql;

use std::{
    fmt::{
        Debug, {self},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use indicatif::ProgressBar;
use serde::Deserialize;
use tokio::{sync::Semaphore, time::timeout};

use self::{
    command::CommandSource, file::FileSource, http::HttpSource, reading::Reading, sql::SqlSource,
};
use crate::{CollectError, Collection, Format, FormatOptions, RecordRules};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The `source` of a dataset.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "section::Section")]
pub struct Source {
    kind: Kind,
    timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
enum Kind {
    File(FileSource),
    Command(CommandSource),
    Http(Box<HttpSource>),
    Sql(SqlSource),
    Function(Function),
}

type Collected = Result<Collection, CollectError>;

impl Source {
    /// One file. The path `-` is standard input.
    pub fn file(path: PathBuf, syntax: FormatOptions) -> Self {
        Self {
            kind: Kind::File(FileSource { paths: vec![path], syntax }),
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Records that a function gives, for the simulation.
    pub fn function(
        collect: impl Fn() -> BoxFuture<'static, Collected> + Send + Sync + 'static,
    ) -> Self {
        Self { kind: Kind::Function(Function(Arc::new(collect))), timeout: DEFAULT_TIMEOUT }
    }

    /// Takes relative paths to start at `folder`.
    pub fn resolve_paths(&mut self, folder: &Path) {
        let resolve = |path: &mut PathBuf| *path = folder.join(&path);
        match &mut self.kind {
            Kind::File(source) => source.paths.iter_mut().for_each(resolve),
            Kind::Command(source) => resolve(&mut source.folder),
            Kind::Http(source) => source.ca.iter_mut().for_each(resolve),
            Kind::Sql(source) => source.database.resolve_paths(folder),
            Kind::Function(_) => {}
        }
    }

    /// How the source's text is written, as far as the settings tell.
    pub fn format_options(&self) -> FormatOptions {
        match &self.kind {
            Kind::File(FileSource { paths, syntax }) => {
                let format = syntax.format.or_else(|| Format::of(paths.first()?));
                FormatOptions { format, ..syntax.clone() }
            }
            Kind::Command(source) => source.syntax.clone(),
            Kind::Http(source) => source.syntax.clone(),
            Kind::Sql(_) | Kind::Function(_) => FormatOptions::default(),
        }
    }

    /// Whether its values come with their types, so that `types` would have no effect.
    pub(crate) fn is_typed(&self) -> bool {
        match &self.kind {
            Kind::Sql(source) => source.database.is_postgres(),
            _ => matches!(self.format_options().format, Some(Format::Json | Format::Jsonl)),
        }
    }
}

/// The source's name in messages. It holds no secret.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::File(source) => f.write_str(&file::name(&source.paths[0])),
            Kind::Command(source) => f.write_str(source.name()),
            Kind::Http(source) => f.write_str(&source.name()),
            Kind::Sql(source) => write!(f, "{}", source.database),
            Kind::Function(_) => f.write_str("the source"),
        }
    }
}

/// Reads one source again and again.
#[derive(Debug)]
pub struct SourceReader {
    source: Source,
    rules: RecordRules,
    /// Held by a thread that reads. A read that hangs cannot be stopped, but no second one starts.
    thread: Arc<Semaphore>,
    pages: http::PageCache,
}

impl SourceReader {
    /// A reader that makes records of `source` by `rules`.
    pub fn new(source: Source, rules: RecordRules) -> Self {
        Self {
            source,
            rules,
            thread: Arc::new(Semaphore::new(1)),
            pages: http::PageCache::default(),
        }
    }

    /// Reads the whole source within its timeout, or nothing.
    pub async fn collect(&mut self, progress: &ProgressBar) -> Collected {
        let reading = Reading::new(&self.rules, self.source.timeout, &self.thread, progress);
        let collect = async {
            match &self.source.kind {
                Kind::File(source) => source.collect(&reading).await,
                Kind::Command(source) => source.collect(&reading).await,
                Kind::Http(source) => source.collect(&reading, &mut self.pages).await,
                Kind::Sql(source) => source.collect(&reading).await,
                Kind::Function(Function(collect)) => collect().await,
            }
        };
        let (source, limit) = (&self.source, self.source.timeout);
        timeout(limit, collect).await.unwrap_or_else(|_| {
            Err(CollectError::Source(format!("{source}: timed out after {limit:?} (`timeout`)")))
        })
    }
}

#[derive(Clone)]
struct Function(Arc<dyn Fn() -> BoxFuture<'static, Collected> + Send + Sync>);

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Function")
    }
}
